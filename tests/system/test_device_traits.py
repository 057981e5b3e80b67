"""What is assumed of accelerators, held to their libraries' sources."""

from types import SimpleNamespace

import pytest
import torch

from truestep.system.devices import fuses_grouped_heads, keep_fp32_exact


@pytest.mark.parametrize(("kind", "expected"), [("npu", True), ("cpu", True), ("mps", False), ("cuda", False)])
def test_grouped_heads_in_fp32_under_a_mask_are_repeated_only_where_no_kernel_takes_them(kind, expected):
    heads = SimpleNamespace(device=SimpleNamespace(type=kind), dtype=torch.float32, shape=(1, 8, 16, 128))
    assert fuses_grouped_heads(heads, heads, has_dense_mask=True) is expected


@pytest.mark.parametrize(
    ("kind", "dtype", "expected"),
    [
        ("cuda", torch.float32, (False, True)),
        ("npu", torch.float32, (True, False)),
        ("npu", torch.bfloat16, (True, True)),
    ],
)
def test_convolutions_of_an_fp32_run_are_not_rounded(monkeypatch, kind, dtype, expected):
    npu = SimpleNamespace(conv=SimpleNamespace(allow_hf32=True))
    monkeypatch.setattr(torch, "get_device_module", {"npu": npu}.get)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    keep_fp32_exact(SimpleNamespace(type=kind), dtype)
    assert (torch.backends.cudnn.allow_tf32, npu.conv.allow_hf32) == expected
