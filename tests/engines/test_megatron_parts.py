"""What the Megatron engine refuses, where its weights lie, and its redirects: none of it needs Megatron or ranks."""

import math

import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from truestep import UserError
from truestep.engines.config import EngineConfig
from truestep.engines.cpu_shim import cuda_calls_redirected
from truestep.engines.megatron import check
from truestep.engines.megatron.placement import Placement, TensorSlice, fill
from truestep.engines.megatron.settings import expert_settings
from truestep.models.config import ModelConfig

FIRST, LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"


def check_supported(family="llama", config=None, model=None, **engine):
    sizes = {} if family == "qwen3_vl" else tiny.FAMILIES[family]
    architecture = transformers.AutoConfig.for_model(family, **sizes | (config or {}))
    check.check_supported(ModelConfig(**model or {}), EngineConfig(name="megatron", **engine), architecture)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"family": "gemma2"}, "models of type gemma2.*llama, qwen2, qwen3, qwen3_vl"),
        ({"family": "qwen3_moe", "config": {"num_experts_per_tok": 1, "norm_topk_prob": True}}, "one expert per token"),
        ({"family": "deepseek_v3", "config": {"rope_interleave": False}}, "DeepSeek-V3's own"),
        ({"model": {"dtype": "fp64"}}, "model.dtype: .* fp64"),
        ({"offload": True}, "engine.offload"),
        ({"family": "qwen3_vl", "pipeline_parallel": 2}, "engine.pipeline_parallel: models of type qwen3_vl"),
        ({"config": {"attention_bias": True}}, "attention_bias"),
        ({"config": {"hidden_act": "gelu"}}, "activation gelu"),
        ({"config": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}}, "rope type dynamic"),
        ({"tensor_parallel": 4}, "4 ranks cannot share the model's 2 key-value heads. Use 1 or 2"),
        ({"tensor_parallel": 2, "config": {"intermediate_size": 47}}, "47 feed-forward units. Use 1"),
        ({"sequence_parallel": True}, "needs engine.tensor_parallel above 1"),
        ({"pipeline_parallel": 3}, "2 layers cannot be dealt evenly to 3 stages"),
        ({"pipeline_parallel": 2, "options": {FIRST: 2}}, "2 stages, with 2 at the ends"),
        ({"pipeline_parallel": 2, "options": {FIRST: 1, LAST: 2}}, "with 1 and 2 at the ends"),
        ({"options": {LAST: 2}}, "need engine.pipeline_parallel above 1"),
        ({"options": {"context_parallel_size": 2}}, "options.context_parallel_size: .* no such option"),
        ({"options": {"apply_rope_fusion": "no"}}, "options.apply_rope_fusion: .* boolean"),
    ],
)
def test_an_unsupported_combination_is_refused_by_name(arguments, message):
    with pytest.raises(UserError, match=message):
        check_supported(**arguments)


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["embed_tokens"], "reaches model.embed_tokens"), (["layers.1.self_attn.q_proj"], "nothing to train")],
)
def test_an_adapter_that_megatron_cannot_hold_is_refused_with_targets_that_it_can(tiny_llama, targets, message):
    with pytest.raises(UserError, match=rf"{message}.*targets=\[q_proj, k_proj, v_proj, o_proj\]"):
        check_supported(model={"path": tiny_llama, "lora": {"targets": targets}}, pipeline_parallel=2)


def test_qwen3_vl_normalises_its_chosen_experts_whatever_its_config_says():
    architecture = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config={"norm_topk_prob": False})
    assert not expert_settings(architecture, EngineConfig(name="megatron"))["moe_router_pre_softmax"]


def test_without_megatron_the_extra_is_named(monkeypatch):
    check_supported(config={"num_hidden_layers": 5}, pipeline_parallel=3, options={LAST: 1})
    monkeypatch.setattr(check.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"pip install '\.\[megatron\]'"):
        check_supported()


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_any_run_of_a_parameters_elements_is_a_few_blocks_of_its_tensors(shape, data):
    size = math.prod(shape)
    whole = torch.arange(3 * size).view(3 * shape[0], *shape[1:])
    pieces = [
        TensorSlice("w", tuple(shape), (third * shape[0], *[0] * len(shape[1:])), whole.shape) for third in (2, 0)
    ]
    expected = torch.cat([torch.arange(2 * size, 3 * size), torch.arange(size), torch.full((3,), -1)])
    start = data.draw(st.integers(0, len(expected)))
    values = torch.full((data.draw(st.integers(0, len(expected) - start)),), -1)
    shards = list(Placement(None, pieces, False).shards(values, start))
    fill(shards, {"w": whole}.get)
    assert torch.equal(values, expected[start : start + len(values)]) and len(shards) <= 2 * len(shape)


def test_the_redirects_end_with_their_block():
    current_device = torch.cuda.current_device
    with cuda_calls_redirected(torch.device("cpu")):
        tensor = torch.zeros(1, device="cuda").cuda()
        assert (tensor.type(), torch.cuda.current_device()) == ("torch.cuda.FloatTensor", "cpu")
    assert tensor.type() == "torch.FloatTensor" and torch.cuda.current_device is current_device
