"""The environment variables that ranks get."""

import os

import pytest
import torch

from truestep.launch import group
from truestep.launch.variables import Forwarded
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


OF_THE_RUN = """
    WANDB_PROJECT=mine WANDB_API_KEY=secret WANDB_BASE_URL=https://wandb.example HF_TOKEN=secret HF_HUB_OFFLINE=1
    NCCL_DEBUG=INFO HCCL_HOST_SOCKET_PORT_RANGE=60000-60050 VLLM_ASCEND_ENABLE_NZ=0 VLLM_DISABLE_COMPILE_CACHE=1
"""
OF_THE_MACHINE = """
    CUDA_VISIBLE_DEVICES=0 ASCEND_RT_VISIBLE_DEVICES=0 RANK=0 PATH=bin AWS_SECRET_ACCESS_KEY=secret
    NCCL_SOCKET_IFNAME=eth0 NCCL_IB_HCA=mlx5 NCCL_IB_GID_INDEX=3 NCCL_COMM_ID=head:1 NCCL_TOPO_FILE=topo.xml
    HCCL_IF_IP=10.0.0.1 VLLM_HOST_IP=10.0.0.1 VLLM_PORT=8000 VLLM_DP_RANK=1 VLLM_TARGET_DEVICE=cpu
    NCCL_HOSTID=head HCCL_LOGIC_SUPERPOD_ID=0
    HF_HOME=hf HF_HUB_CACHE=hub HF_ENDPOINT=http://127.0.0.1:8080 VLLM_XLA_CACHE=~/xla WANDB_DIR=logs WANDB_SERVICE=3-1
"""


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("shell", "node", "expected"),
    [
        (OF_THE_RUN + OF_THE_MACHINE, "", OF_THE_RUN),
        ("NCCL_DEBUG=INFO", "NCCL_DEBUG=WARN", "NCCL_DEBUG=WARN"),
        (
            "TRUESTEP_FORWARD=MINE,NCCL_SOCKET_IFNAME,UNSET MINE=1 NCCL_SOCKET_IFNAME=ib0",
            "MINE=2",
            "MINE=1 NCCL_SOCKET_IFNAME=ib0",
        ),
        (
            "TRUESTEP_FORWARD=CUDA_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES=0",
            "CUDA_VISIBLE_DEVICES=4,5",
            "CUDA_VISIBLE_DEVICES=4,5",
        ),
    ],
)
def test_a_node_gets_what_is_the_runs_and_keeps_what_is_its_own(monkeypatch, shell, node, expected):
    monkeypatch.setattr(os, "environ", variables(shell))
    forwarded = Forwarded.from_shell()
    assert forwarded.applied_to(variables(node)) == variables(expected) and "secret" not in repr(forwarded)
