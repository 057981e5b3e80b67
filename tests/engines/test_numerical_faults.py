"""Gradients that are not finite, too little memory, and updates too small for bf16."""

import naive
import pytest
import tiny
import torch
import toy
from safetensors.torch import load_file
from toy import weights

import truestep
from truestep.engines.config import OptimizerConfig
from truestep.engines.optimizer import MasterOptimizer
from truestep.engines.torch import engine as torch_engine


def poisoned(calls):
    """A loss that is finite, and whose gradient is NaN in these calls."""
    seen = []

    def loss(tokens, config):
        seen.append(1)
        zero = tokens.logprobs - tokens.logprobs.detach()
        return -tokens.advantages * tokens.ratio + (zero.abs().sqrt() if len(seen) in calls else 0)

    return loss


def test_a_gradient_that_is_not_finite_reaches_neither_weights_nor_moments(tiny_llama, tmp_path):
    checkpoint = {"every": 1, "keep_last": 3}
    result = toy.train(tiny_llama, tmp_path, algorithm={"loss": poisoned({9})}, steps=3, checkpoint=checkpoint)
    assert [line["skipped_updates"] for line in result.metrics] == [0, 1, 0]
    for part in ("weights", "optimizer"):
        first, second, third = (
            next((tmp_path / f"checkpoints/step-00000{step}" / part).glob("*.safetensors")) for step in (1, 2, 3)
        )
        assert all(torch.equal(tensor, load_file(second)[name]) for name, tensor in load_file(first).items())
        assert all(tensor.isfinite().all() for tensor in load_file(third).values())


def test_repeated_bad_gradients_stop_the_run(tiny_llama, tmp_path):
    with pytest.raises(truestep.RunFailed, match="3 gradients in a row"):
        toy.train(tiny_llama, tmp_path, algorithm={"loss": poisoned(range(999))}, steps=9)
    assert len(toy.lines(tmp_path / "metrics.jsonl")) == 2


def limit_memory(monkeypatch, tokens):
    """A pass over `tokens` runs out of memory late, when some gradients have been added already."""
    states, failures = torch_engine.hidden_states, []

    def limited(model, examples, watch):
        hidden = states(model, examples, watch)
        if torch_engine.micro_batch_tokens(examples, True) > tokens:
            failures.append(1)
            hidden.sum().backward()
            torch.empty(2**50)
        return hidden

    monkeypatch.setattr(torch_engine, "hidden_states", limited)
    return failures


def test_running_out_of_memory_redoes_the_update_with_a_budget_that_is_kept(tiny_llama, tmp_path, monkeypatch):
    expected = toy.train(tiny_llama, tmp_path / "roomy", optimizer={"eps": 1e-4}, steps=3).metrics
    failures = limit_memory(monkeypatch, 60)
    toy.train(tiny_llama, tmp_path / "tight", optimizer={"eps": 1e-4})
    actual = toy.train(tiny_llama, tmp_path / "tight", optimizer={"eps": 1e-4}, steps=3).metrics
    assert len(failures) == 1
    assert [line["grad_norm"] for line in actual] == pytest.approx([line["grad_norm"] for line in expected], rel=1e-4)


def test_a_sequence_that_never_fits_ends_the_run_with_the_remedy(tiny_llama, tmp_path, monkeypatch):
    limit_memory(monkeypatch, 5)
    with pytest.raises(truestep.RunFailed, match=r"single sequence.*model\.lora"):
        toy.train(tiny_llama, tmp_path)


def test_masters_start_from_the_files_even_if_the_config_misstates_their_dtype(tmp_path):
    path = tiny.save_model(tmp_path / "model")
    config = tmp_path / "model/config.json"
    config.write_text(config.read_text().replace('"float32"', '"bfloat16"'))
    assert "bfloat16" in config.read_text()
    naive.build(path, model={"dtype": "bf16"}).save(tmp_path / "saved")
    torch.testing.assert_close(weights(tmp_path / "saved"), weights(path), rtol=0, atol=0)


def test_small_updates_of_a_bf16_weight_add_up_across_a_save():
    def optimizer():
        weight = torch.nn.Parameter(torch.full((1,), 0.02, dtype=torch.bfloat16))
        return weight, MasterOptimizer({"w": weight}, OptimizerConfig())

    weight, adamw = optimizer()
    start = weight.item()
    for step in range(200):
        if step == 100:
            saved = adamw.masters | adamw.state()
            weight, adamw = optimizer()
            for name, tensor in (adamw.masters | adamw.state()).items():
                tensor.copy_(saved[name])
        weight.sum().backward()
        adamw.step(1e-6)
    assert adamw.masters["w"].item() == pytest.approx(start - 200e-6, abs=3e-7)
    assert weight.item() < start


def test_a_bf16_run_keeps_fp32_masters_in_its_checkpoints_and_its_model(tiny_llama, tmp_path):
    settings = {"model": {"dtype": "bf16"}, "optimizer": {"lr": 1e-6}}
    toy.train(tiny_llama, tmp_path / "whole", steps=4, **settings)
    toy.assert_went_on(*(toy.train(tiny_llama, tmp_path / "parts", steps=n, **settings).metrics for n in (2, 4)))
    start, whole = weights(tiny_llama), weights(tmp_path / "whole/model")
    assert all(torch.equal(weight, whole[name]) for name, weight in weights(tmp_path / "parts/model").items())
    change = (whole["model.layers.0.mlp.up_proj.weight"] - start["model.layers.0.mlp.up_proj.weight"]).abs()
    assert 1e-6 < change.mean() < change.max() < 5e-6
    assert toy.lines(tmp_path / "whole/metrics.jsonl")[-1]["logp_diff_abs_mean"] < 0.05
