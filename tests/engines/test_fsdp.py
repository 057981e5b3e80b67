"""The PyTorch engine under FSDP2 and tensor parallelism, against itself on one device."""

import shutil
from dataclasses import replace
from functools import cache

import contract
import forked
import naive
import pytest
import tiny
import torch
from safetensors import safe_open

import truestep
from truestep.engines.micro_batches import balance

pytestmark = pytest.mark.ranks

LAYOUTS = {
    "data 2": {"data_parallel": 2},
    "tensor 2": {"tensor_parallel": 2},
    "data 2 x tensor 2": {"data_parallel": 2, "tensor_parallel": 2},
}
NAMES = list(contract.CASES)


@pytest.fixture(scope="module")
def observed(models, tmp_path_factory):
    @cache
    def observed(layout):
        folder = tmp_path_factory.mktemp("checkpoints")
        return contract.observe_all(models, LAYOUTS[layout], NAMES, folder), folder

    return observed


@pytest.mark.parametrize("case", NAMES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_computes_what_one_device_does(models, observed, layout, case):
    contract.assert_agree(observed(layout)[0][case], contract.expected(models, case))


@pytest.mark.parametrize("case", ["grpo, tied, with KL and entropy", "images, then none", "lora"])
def test_one_device_resumes_from_shards(models, observed, case):
    checkpoint = observed("data 2 x tensor 2")[1] / str(NAMES.index(case))
    contract.assert_agree(contract.observe(models, case, {}, resume_from=checkpoint), contract.expected(models, case))


def test_three_offloaded_replicas_resume_from_tensor_shards(models, observed):
    layout, cases = {"data_parallel": 3, "offload": True}, NAMES[:2]
    for case, seen in contract.observe_all(models, layout, cases, None, observed("tensor 2")[1]).items():
        contract.assert_agree(seen, contract.expected(models, case))


def test_each_rank_writes_its_part_and_every_value_is_written_once(models, observed):
    sizes = [0] * 4
    for path in (observed("data 2 x tensor 2")[1] / "0/weights").glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            sizes[int(path.name.split("-")[1]) - 1] += sum(file.get_tensor(name).numel() for name in file.keys())  # noqa: SIM118
    assert sum(sizes) == naive.load(models["qwen3"]).num_parameters()
    assert min(sizes) > 0 and max(sizes) < sum(sizes) / 2


def test_a_checkpoint_without_one_ranks_file_is_refused(models, observed, tmp_path):
    shutil.copytree(observed("data 2")[1] / "0", tmp_path, dirs_exist_ok=True)
    min((tmp_path / "weights").glob("*.safetensors")).unlink()
    with pytest.raises(truestep.UserError, match="lacks a part of"):
        contract.build(models, contract.CASES["grpo"], {}).engine.load(tmp_path)


def embedding_after_unequal_rounding(models):
    parts = contract.build(models, contract.CASES["grpo"], LAYOUTS["tensor 2"])
    examples = contract.examples_for(parts, contract.TEXT_ROWS)
    parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
    embedding = parts.engine._trained["model.embed_tokens.weight"]
    embedding.grad.to_local().add_(1e-4 * parts.ranks.rank)
    parts.engine.step(contract.LR)
    return embedding.to_local().detach()


def test_the_copies_of_a_weight_stay_alike(models):
    assert torch.equal(*forked.on_ranks(2, embedding_after_unequal_rounding, models))


def observe_without_summing_head_norms(models):
    from truestep.engines.torch import sharding

    sharding._PER_HEAD_NORMS = ()
    return contract.observe(models, "grpo", LAYOUTS["tensor 2"])


def test_the_contract_fails_when_per_head_norms_are_not_summed(models):
    broken, _ = forked.on_ranks(2, observe_without_summing_head_norms, models)
    with pytest.raises(AssertionError, match=r"gradient 1 of .*[qk]_norm"):
        contract.assert_agree(broken, contract.expected(models, "grpo"))


def observe_in_bf16(models, engine):
    seen = []
    for case in (contract.CASES["grpo"], contract.CASES["lora"]):
        parts = contract.build(models, replace(case, model=case.model | {"dtype": "bf16"}), engine)
        examples = [replace(e, reference_logprobs=e.old_logprobs) for e in contract.examples_for(parts, case.rows)]
        parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
        gradient = torch.cat([gradient.flatten() for _, gradient in sorted(parts.engine.gradients())])
        seen.append((gradient, {weight.dtype for _, weight in parts.engine.weights()}))
    return seen


def test_bf16_keeps_fp32_gradients_and_agrees_with_one_device(models):
    (sharded, _), single = forked.on_ranks(2, observe_in_bf16, models, LAYOUTS["data 2"]), observe_in_bf16(models, {})
    assert [dtypes for _, dtypes in sharded] == [{torch.bfloat16}, {torch.float32}]
    for (ours, _), (theirs, _) in zip(sharded, single, strict=True):
        assert ours.dtype == torch.float32 and (ours - theirs).norm() < 0.05 * theirs.norm()


def test_fp16_overflows_on_all_ranks_together_and_its_scale_changes_no_gradient(models):
    results = forked.on_ranks(2, contract.overflow_then_update, models, LAYOUTS["data 2"])
    contract.assert_scaling_changes_nothing(models, results)


@pytest.mark.parametrize("layout", ["data 2", "tensor 2"])
def test_flex_attention_and_compiled_layers_work_on_shards(models, layout):
    (seen, graphs), _ = forked.on_ranks(2, contract.observe_with_flex_attention, models, "grpo", LAYOUTS[layout], True)
    contract.assert_agree(seen, contract.expected(models, "grpo"))
    assert 2 <= graphs <= 4


def test_other_families_shard_too(tmp_path):
    paths = {family: tiny.save_model(tmp_path / family, family) for family in ("qwen3_moe", "gemma2", "qwen3_5_text")}
    cases = [contract.Case(family) for family in paths]
    for case, seen in contract.observe_all(paths, LAYOUTS["data 2"], cases, tmp_path).items():
        contract.assert_agree(seen, contract.observe(paths, case, {}))


def test_replicas_get_whole_groups_of_about_equal_tokens():
    assert balance([1, 3, 9, 27, 14], 2) == [[3], [4, 2, 1, 0]]
    assert balance([5], 3) == [[0], [], []]


@pytest.mark.parametrize(
    ("family", "engine", "message"),
    [
        ("gpt2", {"tensor_parallel": 2}, "has a gpt2 decoder"),
        ("llama", {"tensor_parallel": 4}, "4 does not divide the num_key_value_heads"),
        ("llama", {"pipeline_parallel": 2}, "has no pipeline_parallel.*engine.name=megatron"),
        ("llama", {"data_parallel": 2}, "Start your program with torchrun"),
    ],
)
def test_what_cannot_be_laid_out_is_refused_by_name(tmp_path, family, engine, message):
    with pytest.raises(truestep.UserError, match=message):
        naive.build(tiny.save_model(tmp_path, family), engine=engine)
