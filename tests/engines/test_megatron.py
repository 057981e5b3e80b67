"""The Megatron engine on the real megatron-core, against the PyTorch engine on one device."""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import contract
import forked
import naive
import pytest
import tiny
import torch
from safetensors import safe_open

import truestep
from truestep.engines.config import EngineConfig
from truestep.interfaces import Loss
from truestep.models.config import ModelConfig
from truestep.records import ForwardOptions, SampledFrom, Targets
from truestep.system import devices

pytestmark = pytest.mark.ranks

LAYOUTS = {
    "data 2": {"data_parallel": 2},
    "tensor 2": {"tensor_parallel": 2},
    "pipeline 2": {"pipeline_parallel": 2},
    "data 2 x tensor 2": {"data_parallel": 2, "tensor_parallel": 2, "sequence_parallel": False},
}
LAYOUTS = {name: {"name": "megatron"} | layout for name, layout in LAYOUTS.items()}
OWN_CASES = {
    "llama 3, pooled ends": contract.Case("llama 3", {"name": "distill", "loss": "forward_kl"}, teacher="other ends"),
    "yarn, window, wide head": contract.Case(
        "long", {"name": "distill", "loss": "reverse_kl"}, contract.WHOLE, "other ends", teacher_top_k=0
    ),
    "frozen tower, recomputed": contract.Case(
        "qwen3_vl",
        {"kl_coef": 0.5},
        model={"freeze_vision": True},
        engine={"gradient_checkpointing": True},
        rows=contract.IMAGE_ROWS,
    ),
}
CASES = contract.CASES | OWN_CASES
TIED, IMAGES = "grpo, tied, with KL and entropy", "images, then none"


def names_for(layout):
    return [name for name, case in CASES.items() if "pipeline" not in layout or case.student != "qwen3_vl"]


@pytest.fixture(scope="module")
def models(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("more-models")
    scaled = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
    llama3 = scaled | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    settings = {
        # Two ranks cannot halve its head, and its padding id is in every prompt.
        "llama 3": ("llama", {"rope_parameters": llama3, "vocab_size": 263, "pad_token_id": tiny.EOS}),
        # The second rank's half of its head is all padding.
        "long": (
            "qwen2",
            {"rope_parameters": scaled | {"rope_type": "yarn"}, "max_position_embeddings": 128, "vocab_size": 600}
            | {"use_sliding_window": True, "sliding_window": tiny.WINDOW, "max_window_layers": 1},
        ),
        "other ends": ("qwen3", {"eos_token_id": [tiny.EOS, 200], "seed": 1}),
    }
    return models | {name: tiny.save_model(folder / name, family, **kw) for name, (family, kw) in settings.items()}


def in_small_chunks():
    from truestep.engines.megatron import head

    head.device_limits = lambda _: devices.DeviceLimits(1536, 64, logits_per_chunk=1500)


def observe_layout(models, layout, folder):
    seen = {}
    for name in names_for(layout):
        seen[name] = contract.observe(models, CASES[name], LAYOUTS[layout], save_to=folder / name)
        in_small_chunks()  # so the first case has one chunk a pass, and the others several
    return seen


@pytest.fixture(scope="module")
def observed(models, tmp_path_factory):
    @cache
    def observed(layout):
        folder = tmp_path_factory.mktemp("checkpoints")
        ranks = math.prod(size for size in LAYOUTS[layout].values() if size == 2)
        return forked.on_ranks(ranks, observe_layout, models, layout, folder), folder

    return observed


@pytest.mark.parametrize(("layout", "case"), [(layout, case) for layout in LAYOUTS for case in names_for(layout)])
def test_a_layout_computes_on_every_rank_what_one_device_does(models, observed, layout, case):
    for seen in observed(layout)[0]:
        contract.assert_agree(seen[case], contract.expected(models, CASES[case]))


@pytest.mark.parametrize(("layout", "case"), [("pipeline 2", TIED), ("data 2 x tensor 2", IMAGES)])
def test_one_device_resumes_from_megatrons_files(models, observed, layout, case):
    resumed = contract.observe(models, CASES[case], {}, resume_from=observed(layout)[1] / case)
    contract.assert_agree(resumed, contract.expected(models, CASES[case]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_value_is_written_once_in_fp32(models, observed, layout):
    written = []
    for path in (observed(layout)[1] / TIED / "weights").glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            written += map(file.get_tensor, file.keys())
    assert sum(map(torch.numel, written)) == naive.load(models["qwen2"]).num_parameters()
    assert {tensor.dtype for tensor in written} == {torch.float32}


def flat(tensors):
    return torch.cat([tensor.flatten() for _, tensor in sorted(tensors, key=lambda pair: pair[0])])


def learner(models, engine, case=CASES["grpo"], **model):
    parts = contract.build(models, replace(case, model=model), engine)
    examples = contract.examples_for(parts, case.rows)
    return parts, examples, parts.algorithm.loss(examples)


def accumulated(models, engine):
    """Two calls add up, whether or not the gradients are looked at in between."""
    parts, examples, loss = learner(models, engine)
    parts.engine.forward_backward(examples[:2], loss)
    parts.engine.discard_gradients()
    parts.engine.forward_backward(examples[:4], loss)
    list(parts.engine.gradients())
    parts.engine.forward_backward(examples[4:], loss)
    return flat(parts.engine.gradients())


def after_useless_updates(models, engine):
    parts, examples, loss = learner(models, engine)
    before, norms = flat(parts.engine.weights()), []
    for total in (lambda *_: torch.zeros(()), lambda *given: loss.total(*given) * math.nan):
        parts.engine.forward_backward(examples, Loss(loss.options, total))
        norms.append(parts.engine.step(contract.LR))
    norms.append(parts.engine.step(contract.LR))
    return norms, torch.equal(before, flat(parts.engine.weights()))


def sizes_of_passes(models, engine):
    parts, examples, loss = learner(models, engine | {"tokens_per_pass": 1})
    sizes = []

    def total(batch, scores):
        sizes.append(len(batch))
        return loss.total(batch, scores)

    for whole_groups in (False, True):
        parts.engine.forward_backward(examples[:3], Loss(replace(loss.options, whole_groups=whole_groups), total))
    return sizes


def in_bf16(models, engine, folder):
    """The gradient, and the masters after an update that is too small for bf16."""
    parts, examples, loss = learner(models, engine, dtype="bf16")
    parts.engine.forward_backward(examples, loss)
    gradient = flat(parts.engine.gradients())
    parts.engine.step(1e-6)
    parts.ranks.each(lambda: parts.engine.save_weights(folder))
    return gradient, flat(parts.engine.weights())


def scored_targets(models, engine):
    """Three ids at each token, every other token at a temperature of its own. Also what the plain model gives."""
    parts, examples, _ = learner(models, engine)
    module, given, expected = naive.load(models["qwen3"]), [], []
    for example in examples:
        ids = (example.ids[:, None] + torch.tensor([0, 90, 180])) % 250 + 5
        temperatures = torch.tensor([0.5 + index % 2 for index in range(len(ids))])
        given.append(replace(example, targets=Targets(ids, list(map(SampledFrom, temperatures.tolist())))))
        logits = naive.logits(module, example.prompt, example.ids.tolist()).detach()
        expected.append((logits / temperatures[:, None]).log_softmax(1).gather(1, ids).float())
    return torch.cat([one.logprobs for one in parts.engine.forward(given, ForwardOptions(targets=True))]), torch.cat(
        expected
    )


def failed_load(models, engine, checkpoint):
    parts, _, _ = learner(models, engine, CASES[TIED])
    try:
        parts.ranks.each(lambda: parts.engine.load(checkpoint if parts.ranks.rank != 1 else checkpoint.parent / "grpo"))
    except truestep.UserError as error:
        return str(error)


def without_summing_head_norms(models, engine):
    from truestep.engines.megatron import optimizer

    finalize = optimizer.finalize_model_grads

    def finalize_without(model):
        model[0].config.qk_layernorm = False
        finalize(model)

    optimizer.finalize_model_grads = finalize_without
    return contract.observe(models, "grpo", engine | {"sequence_parallel": False})


def try_the_rest(models, checkpoints, folder):
    both = {"name": "megatron", "tensor_parallel": 2, "pipeline_parallel": 2}
    replicas = {"name": "megatron", "data_parallel": 2, "pipeline_parallel": 2}
    return {
        TIED: contract.observe(models, CASES[TIED], both, resume_from=checkpoints / TIED),
        "tied replicas": contract.observe(models, CASES[TIED], replicas),
        "accumulated": accumulated(models, replicas),
        "useless": after_useless_updates(models, replicas),
        "passes": sizes_of_passes(models, replicas),
        "bf16": in_bf16(models, replicas, folder),
        "targets": scored_targets(models, both),
        "fp16": contract.overflow_then_update(models, both),
        "flex": contract.observe_with_flex_attention(models, "grpo", both),
        "failed load": failed_load(models, replicas, checkpoints / TIED),
        IMAGES: contract.observe(
            models, CASES[IMAGES], {"name": "megatron", "data_parallel": 4}, resume_from=checkpoints / IMAGES
        ),
        "broken": without_summing_head_norms(models, both),
    }


@pytest.fixture(scope="module")
def rest(models, observed, tmp_path_factory):
    """One start of four ranks serves all the tests below."""
    folder = tmp_path_factory.mktemp("bf16")
    by_rank = forked.on_ranks(4, try_the_rest, models, observed("data 2 x tensor 2")[1], folder)
    return {name: [results[name] for results in by_rank] for name in by_rank[0]} | {"folder": folder}


@pytest.mark.parametrize("case", [TIED, IMAGES])
def test_another_layout_resumes(models, rest, case):
    contract.assert_agree(rest[case][0], contract.expected(models, CASES[case]))


def test_a_tied_head_stays_tied_across_stages_and_replicas(models, rest):
    contract.assert_agree(rest["tied replicas"][0], contract.expected(models, CASES[TIED]))


def test_the_contract_fails_when_per_head_norms_are_not_summed(models, rest):
    with pytest.raises(AssertionError, match=r"gradient 1 of .*[qk]_norm"):
        contract.assert_agree(rest["broken"][0], contract.expected(models, CASES["grpo"]))


def test_calls_add_up_and_discarded_ones_do_not(models, rest):
    expected = flat(contract.expected(models, CASES["grpo"]).gradients[0].items())
    assert (rest["accumulated"][0] - expected).norm() < 1e-4 * expected.norm()


def test_targets_are_scored_over_the_split_vocabulary(rest):
    for actual, expected in rest["targets"]:
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_an_update_with_no_gradient_or_a_nan_changes_nothing(rest):
    for (zero, nan, after), is_unchanged in rest["useless"]:
        assert zero == after == 0 and math.isnan(nan) and is_unchanged


def test_the_loss_sees_only_real_micro_batches_and_whole_groups_when_it_asks(rest):
    assert sorted(rest["passes"]) == [[], [], [], [1, 1, 1, 3]]


def test_bf16_starts_its_masters_from_the_fp32_file_and_keeps_small_updates(models, rest, tmp_path):
    from truestep.engines.storage import load_tensors

    (gradient, weights), (expected, _) = rest["bf16"][0], in_bf16(models, {}, tmp_path)
    assert gradient.dtype == torch.float32 and (gradient - expected).norm() < 0.1 * expected.norm()
    start = dict(naive.load(models["qwen3"]).named_parameters())
    masters = {name: torch.empty_like(tensor) for name, tensor in start.items()}
    load_tensors(masters, Path(rest["folder"]))
    assert 0 < (flat(masters.items()) - flat(start.items())).abs().max() < 2e-6
    assert torch.equal(weights, flat(masters.items()).bfloat16())


def test_fp16_overflows_on_all_ranks_together_and_its_scale_changes_no_gradient(models, rest):
    contract.assert_scaling_changes_nothing(models, rest["fp16"])


def test_flex_attention_serves_megatrons_layers(models, rest):
    seen, graphs = rest["flex"][0]
    contract.assert_agree(seen, contract.expected(models, "grpo"))
    assert 2 <= graphs <= 4


def test_a_checkpoint_that_one_rank_cannot_read_is_an_error_on_all(rest):
    assert all("was saved from another model" in message for message in rest["failed load"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (torch.float32, {}, "local"),
        (torch.bfloat16, {}, "transformer_engine"),
        (torch.float32, {"transformer_impl": "transformer_engine"}, "transformer_engine"),
    ],
)
def test_transformer_engine_is_no_default_in_fp32_which_it_would_round(monkeypatch, dtype, options, expected):
    from transformers import AutoConfig

    from truestep.engines.megatron import gpt

    monkeypatch.setattr(gpt.gpt_layer_specs, "HAVE_TE", True)
    monkeypatch.setattr(gpt.gpt_layer_specs, "get_gpt_layer_with_transformer_engine_spec", dict)
    like = SimpleNamespace(
        module=SimpleNamespace(config=AutoConfig.for_model("llama", **tiny.FAMILIES["llama"])), routers=None
    )
    engine = EngineConfig(name="megatron", options=options)
    setup = SimpleNamespace(like=like, model=ModelConfig(), engine=engine, device=torch.device("cuda"), dtype=dtype)
    assert gpt.megatron_blueprint(setup).config.transformer_impl == expected
