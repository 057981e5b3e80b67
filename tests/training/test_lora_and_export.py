"""Adapters on the fast path, and models that leave truestep."""

import os
import shutil

import naive
import peft
import pytest
import tiny
import torch
import toy
import transformers
from on_policy import ROLLOUT, grpo_examples, naive_loss
from toy import as_sample, weights

import truestep
from truestep.cli import main
from truestep.engines import memory
from truestep.engines.config import EngineConfig
from truestep.models import sizes
from truestep.models.config import ModelConfig
from truestep.models.loading import prepare_for_training
from truestep.records import ForwardOptions
from truestep.system import devices

WITH_HEAD = {"rank": 4, "alpha": 12, "targets": ["q_proj", "down_proj", "lm_head"]}


def with_trained_adapter(path, lora, **model):
    parts = naive.build(path, model={"lora": lora} | model, rollout=ROLLOUT)
    examples = grpo_examples(parts)
    parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
    parts.engine.step(0.05)
    return parts


def export(*arguments):
    with pytest.raises(SystemExit) as leaving:
        main(["export", *map(str, arguments)])
    return leaving.value.code


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("family", "lora"), [("llama", {"rank": 4}), ("qwen2", WITH_HEAD), ("qwen3_5_text", {"rank": 4})]
)
def test_an_adapters_gradients_are_those_of_peft_and_its_reference_is_the_base(tmp_path, family, lora):
    path = tiny.save_model(tmp_path, family)
    parts = with_trained_adapter(path, lora)
    assert parts.model.features.support_head and parts.model.features.shared_prompts == (family != "qwen3_5_text")
    settings = parts.recipe.model.lora
    module = naive.load(path)
    peft.get_peft_model(module, peft.LoraConfig(r=4, lora_alpha=settings.alpha, target_modules=settings.targets))
    assert not module.load_state_dict(dict(parts.engine.weights()), strict=False).unexpected_keys

    examples = grpo_examples(parts)
    references = parts.engine.forward(examples, ForwardOptions(0.7, replay=True), reference=True)
    for example, reference in zip(examples, references, strict=True):
        assert torch.allclose(example.logprobs, naive.logprobs(module, example, 0.7), atol=1e-4)
        assert torch.allclose(reference.logprobs.double(), naive.logprobs(naive.load(path), example, 0.7), atol=1e-4)
    naive_loss(module, examples).backward()
    naive.assert_same_gradients(naive.backward(parts, examples)[1], naive.gradients(module))


def test_a_bf16_base_is_one_copy_that_a_thousand_syncs_leave_untouched(tiny_llama):
    parts = with_trained_adapter(tiny_llama, {"rank": 4}, dtype="bf16")
    parts.engine.forward(grpo_examples(parts), ForwardOptions(), reference=True)
    assert parts.engine._reference is None and parts.sampler._sampler._model is parts.engine._model

    # That sampler shares the engine's tensors, and copies none. This one has its own, as beside a sharded engine.
    apart = naive.build(tiny_llama, model={"lora": {"rank": 4}, "dtype": "bf16"})
    for version in range(1000):
        apart.sampler.load_weights(parts.engine.weights(), version)
    start, trained = weights(tiny_llama), dict(parts.engine.weights())
    for name, weight in [*parts.model.module.named_parameters(), *apart.model.module.named_parameters()]:
        if "lora_" in name:
            assert weight.dtype == torch.float32 and weight.any() and torch.equal(weight, trained[name])
        else:
            assert torch.equal(weight, start[name.replace(".base_layer", "")].bfloat16())


def test_the_plan_for_a_7b_base_stays_within_24_gb(monkeypatch):
    for module in (memory, devices):
        monkeypatch.setattr(module, "total_memory", lambda _: 24 * 10**9)
    shape = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    with torch.device("meta"):
        config = transformers.Qwen2Config(vocab_size=152064, num_hidden_layers=28, **shape)
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    prepare_for_training(module, ModelConfig(lora={"rank": 32}), seed=0)
    size, gpu = sizes.Sizes.of(module, torch.bfloat16, lora=True), torch.device("cuda")
    held = size.weights + size.training_state
    assert held == pytest.approx(7.616e9 * 2 + 80.7e6 * 16, rel=0.01)
    budget, recompute_above = memory.plan_memory(size, EngineConfig(), gpu, memory.spare_memory(gpu, held))
    assert recompute_above < budget and budget > 2048
    assert held + 4096 * size.recomputed_activations_per_token < 22e9


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("family", "lora", "flags"),
    [
        ("qwen2", None, []),
        ("qwen3_moe", None, []),
        ("llama", {"rank": 4}, []),
        ("qwen2", WITH_HEAD, []),
        ("qwen2", WITH_HEAD, ["--merge"]),
    ],
)
def test_an_export_loads_without_truestep_and_gives_the_logprobs_of_the_next_step(tmp_path, family, lora, flags):
    path = tiny.save_model(
        tmp_path / "base", family, edit=lambda model: model.generation_config.update(do_sample=True, top_k=1)
    )
    config = tmp_path / "base/generation_config.json"
    config.write_text(config.read_text().replace('"do_sample": true', '"do_sample": false'))
    before = (tmp_path / "base/model.safetensors").read_bytes()
    recipe = toy.recipe(path, tmp_path / "run", steps=3, checkpoint={"every": 2}, log={"supports": True})
    result = truestep.train(recipe, {"model.lora": lora}, rewards=[toy.low_ids], train_rows=toy.ROWS)
    assert export(tmp_path / "run@2", tmp_path / "out", *flags) == 0

    as_adapter = bool(lora and not flags)
    assert (tmp_path / "out/adapter_config.json").exists() == as_adapter
    module = (
        peft.PeftModel.from_pretrained(naive.load(path), tmp_path / "out")
        if as_adapter
        else naive.load(tmp_path / "out")
    )
    for line in toy.samples(result, 3):
        assert naive.logprobs(module, as_sample(line)).tolist() == pytest.approx(line["logprobs"], abs=1e-4)
    assert naive.logprobs(naive.load(path), as_sample(line)).tolist() != pytest.approx(line["logprobs"], abs=1e-2)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.CHATML
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").config.model_type == family
    assert (tmp_path / "base/model.safetensors").read_bytes() == before
    assert export(tmp_path / "run", tmp_path / "out") == 2


def test_a_checkpoint_is_exported_with_the_alpha_that_it_was_trained_with(tiny_llama, tmp_path):
    for steps, alpha in ((1, 4), (2, 64)):
        lora = {"lora": {"rank": 2, "alpha": alpha}}
        toy.train(tiny_llama, tmp_path / "run", model=lora, steps=steps, allow_change=["model.lora.alpha"])
    for step, alpha in ((1, 4), (2, 64)):
        assert export(tmp_path / f"run@{step}", tmp_path / str(step)) == 0
        assert peft.PeftConfig.from_pretrained(tmp_path / str(step)).lora_alpha == alpha


def test_an_adapter_is_merged_into_the_working_directory_which_stays(tiny_llama, tmp_path, monkeypatch):
    result = toy.train(tiny_llama, tmp_path / "run", model={"lora": {"rank": 2}}, checkpoint={"every": 1})
    adapter = shutil.copytree(result.path / "model", tmp_path / "adapter")
    (tmp_path / "here/.staging-whole").mkdir(parents=True)  # as a kill would leave it
    monkeypatch.chdir(tmp_path / "here")
    assert export(adapter, ".") == 2
    assert export(adapter, ".", "--merge") == 0
    assert not [name for name in os.listdir() if name.startswith(".")]
    ids = torch.tensor([[9, 8, 7]])
    expected = peft.PeftModel.from_pretrained(naive.load(tiny_llama), adapter)(ids).logits
    assert torch.allclose(naive.load(".")(ids).logits, expected, atol=1e-4)


@pytest.mark.parametrize("start", ["first@best", "first/model"])
def test_a_run_starts_from_another_and_outlives_it(tiny_llama, tmp_path, start):
    def unlearns(completion_ids, held_out, trainer_state):
        """After step 3, so that the best weights are neither the first nor the last."""
        sign = 1 if held_out[0] or trainer_state.global_step < 3 else -1
        return [sign * reward for reward in toy.low_ids(completion_ids)]

    def run(name, path, **overrides):
        recipe = toy.recipe(path, tmp_path / name, eval={"temperature": 1, "samples": 4, "every": 3}, **overrides)
        rows = {f"{kind}_rows": [row | {"held_out": kind == "eval"} for row in toy.ROWS] for kind in ("train", "eval")}
        return truestep.train(recipe, {"model.lora.rank": 4}, rewards=[unlearns], **rows)

    scores = [line["eval_reward_mean"] for line in run("first", tiny_llama, steps=6).metrics if "eval_rows" in line]
    assert scores[0] < scores[1] > scores[2] != scores[0]
    second = run("second", str(tmp_path / start))
    assert second.metrics[0]["eval_reward_mean"] == (max(scores) if "best" in start else scores[-1])
    shutil.rmtree(tmp_path / "first")
    assert len(run("second", str(tmp_path / start), steps=3).metrics) == 4
    assert peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "second/model").peft_config["default"].r == 8


def test_the_parts_of_an_own_loop_save_what_they_sample_from(tiny_llama, tmp_path):
    start = tiny_llama
    for name in ("first", "second"):
        parts = with_trained_adapter(start, {"rank": 4})
        parts.save(start := str(tmp_path / name))
        assert peft.PeftConfig.from_pretrained(start).base_model_name_or_path == tiny_llama
        module, example = transformers.AutoModelForCausalLM.from_pretrained(start), grpo_examples(parts)[0]
        assert torch.allclose(example.logprobs, naive.logprobs(module, example, 0.7), atol=1e-4)
    with pytest.raises(truestep.UserError, match="exists already"):
        parts.save(start)


def test_an_adapter_is_never_merged_into_other_weights_than_it_was_trained_on(tiny_llama, tmp_path, capsys):
    lora = {"lora": {"rank": 2}}
    toy.train(tiny_llama, tmp_path / "first")
    toy.train(str(tmp_path / "first/model"), tmp_path / "second", model=lora)
    assert not (tmp_path / "second/model/adapter_config.json").exists()  # its base would be a folder of a run
    assert export(tmp_path / "second", tmp_path / "before", "--merge") == 0
    toy.train(tiny_llama, tmp_path / "first", steps=4)
    assert export(tmp_path / "second", tmp_path / "after", "--merge") == 0
    assert all(torch.equal(w, weights(tmp_path / "after")[name]) for name, w in weights(tmp_path / "before").items())
    assert len(toy.train(str(tmp_path / "first/model"), tmp_path / "second", model=lora, steps=3).metrics) == 3

    toy.train(tiny.save_model(tmp_path / "base"), tmp_path / "third", model=lora)
    tiny.save_model(tmp_path / "base", seed=1)
    assert export(tmp_path / "third", tmp_path / "wrong", "--merge") == 2
    assert "now holds other weights" in capsys.readouterr().err
