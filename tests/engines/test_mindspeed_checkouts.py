"""The contract through the real Python code of MindSpeed-LLM, MindSpeed and Megatron-LM, with stand-in kernels.

TRUESTEP_MINDSPEED_CHECKOUTS names a folder that holds the three checkouts under those names.
"""

import logging
import math
import os
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import contract
import forked
import pytest
import torch
import torch.nn.functional as F

CHECKOUTS = os.environ.get("TRUESTEP_MINDSPEED_CHECKOUTS")
pytestmark = pytest.mark.skipif(not CHECKOUTS, reason="TRUESTEP_MINDSPEED_CHECKOUTS is not set")

LOCAL = {"transformer_impl": "local", "use_fused_rmsnorm": False, "use_fused_rotary_pos_emb": False}
LAYOUTS = {
    "data 2": {"data_parallel": 2},
    "tensor 2": {"tensor_parallel": 2},
    "pipeline 2": {"pipeline_parallel": 2},
    "data 2 x tensor 2": {"data_parallel": 2, "tensor_parallel": 2, "sequence_parallel": False, "options": LOCAL},
    "tensor 2 x pipeline 2": {"tensor_parallel": 2, "pipeline_parallel": 2},
}
NAMES = [name for name, case in contract.CASES.items() if case.student != "qwen3_vl" and not case.model]


def rms_norm(x, weight, epsilon):
    return F.rms_norm(x, weight.shape, weight, epsilon), None


def swiglu(x, dim):
    gate, up = x.chunk(2, dim)
    return F.silu(gate) * up


def rotate(x, cos, sin, mode):
    assert mode == 0
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def stand_in_for_the_device():
    parts = ("torch_npu.contrib", "torch_npu.npu", "torch_npu.utils", "torch_npu.utils.collect_env", "torchair.ge")
    for name in ("torch_npu", "torchair", "acl", *parts):
        module = sys.modules[name] = mock.MagicMock(name=name)
        vars(module).update(__file__=__file__, __path__=[], __spec__=ModuleSpec(name, None), __version__="2.13.0")
    npu = sys.modules["torch_npu"]
    npu.npu_rms_norm, npu.npu_swiglu, torch.npu = rms_norm, swiglu, npu.npu
    npu.npu.is_available.return_value = False
    name = "mindspeed.ops.npu_rotary_position_embedding"  # which would compile its kernel
    sys.modules[name] = SimpleNamespace(npu_rotary_position_embedding=rotate)


def observe_layout(models, layout, folder):
    sys.path[:0] = [str(Path(CHECKOUTS, name)) for name in ("MindSpeed-LLM", "MindSpeed", "Megatron-LM")]
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder / "extensions")
    stand_in_for_the_device()
    engine = {"name": "mindspeed_llm"} | LAYOUTS[layout]
    seen = {name: contract.observe(models, name, engine, save_to=folder / name) for name in NAMES}
    seen["resumed"] = contract.observe(models, "grpo", engine, resume_from=folder / "grpo")
    assert logging.getLogger().level == logging.WARNING
    assert Path(sys.modules["megatron.core"].__file__).is_relative_to(CHECKOUTS)
    return seen


@pytest.fixture(scope="module")
def observed(models, tmp_path_factory):
    @cache
    def observed(layout):
        ranks = math.prod(size for size in LAYOUTS[layout].values() if size == 2)
        return forked.on_ranks(ranks, observe_layout, models, layout, tmp_path_factory.mktemp("checkpoints"))[0]

    return observed


@pytest.mark.parametrize("case", [*NAMES, "resumed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_computes_what_one_device_does(models, observed, layout, case):
    contract.assert_agree(observed(layout)[case], contract.expected(models, "grpo" if case == "resumed" else case))
