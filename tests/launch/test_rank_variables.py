"""The environment variables that ranks get."""

import os

import pytest
import torch

from truestep.launch import group
from truestep.recipes.load import load_recipe

HCCL = {"HCCL_HOST_SOCKET_PORT_RANGE": "auto", "HCCL_NPU_SOCKET_PORT_RANGE": "auto", "HCCL_CONNECT_TIMEOUT": "1500"}


class Device:
    """Without `torch_npu`, torch has no such type."""

    index = None

    def __init__(self, kind):
        self.type = kind


@pytest.mark.parametrize(
    ("kind", "own", "expected"),
    [
        ("npu", {}, HCCL),
        ("npu", {"HCCL_CONNECT_TIMEOUT": "300"}, HCCL | {"HCCL_CONNECT_TIMEOUT": "300"}),
        ("cuda", {}, {}),
    ],
)
def test_a_rank_on_an_npu_has_hccls_settings_when_its_group_forms(monkeypatch, kind, own, expected):
    def form_group(*_, **__):
        raise InterruptedError({name: value for name, value in os.environ.items() if name.startswith("HCCL")})

    monkeypatch.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"} | own)
    monkeypatch.setattr(group, "pick_device", lambda _: Device(kind))
    monkeypatch.setattr(group, "claim_device", lambda *_: "gloo")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.distributed, "init_process_group", form_group)
    with pytest.raises(InterruptedError) as seen:
        group.join_ranks(load_recipe({"model": {"device": "cpu"}}))
    assert seen.value.args == (expected,)
