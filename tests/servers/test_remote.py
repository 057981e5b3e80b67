"""Servers on other nodes, without Ray: their commands, and how the parts of one are started together."""

from functools import partial

import pytest
import torch
import toy
from fake_vllm import FakeVllm

import truestep
from truestep.models.config import ModelConfig
from truestep.servers import command
from truestep.servers.client import Client
from truestep.servers.config import ServerConfig
from truestep.servers.remote import ServerHost, remote_servers


def test_a_server_across_nodes_has_one_head_and_all_its_parts_meet(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "count_accelerators", lambda _: 2)
    fake, hosts = FakeVllm(tiny_llama), [ServerHost("127.0.0.1") for _ in range(4)]
    config = ServerConfig(nodes=4, devices=[0, 1], tensor_parallel=4, install=fake.program(tmp_path))
    model, cuda = ModelConfig(path=tiny_llama, dtype="bf16"), torch.device("cuda")
    commands = partial(command.server_commands, "teacher", config, model, cuda, command.Command({}, []))
    asks = [lambda method, *arguments, host=host: getattr(host, method)(*arguments) for host in hosts]
    try:
        first, _second = remote_servers("teacher", asks, commands, tmp_path)
        first.start()
        client = Client(30)
        while len(fake.starts) < 2 or not client.healthy([first.url]):
            assert first.is_running
        client.close()
        head, other = sorted((set(start["words"]) for start in fake.starts), key=len)
        assert {"--tensor-parallel-size=4", "--nnodes=2", "--master-addr=127.0.0.1"} < head & other
        assert {word for word in head ^ other if "--port" not in word} == {
            "--node-rank=0",
            "--node-rank=1",
            "--headless",
        }
        assert {start["environment"]["CUDA_VISIBLE_DEVICES"] for start in fake.starts} == {"0,1"}
        hosts[1].stop_servers()
        assert not first.is_running
        with pytest.raises(truestep.UserError, match="takes 2 nodes, and there are 3"):
            remote_servers("teacher", asks[:3], commands, tmp_path / "other")
    finally:
        for host in hosts:
            host.stop_servers()
        fake.close()


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ({"nodes": 1}, "Set cluster.address"),
        ({"devices": [0, 1], "tensor_parallel": 4}, "Set cluster.address"),
        ({"nodes": 3, "devices": [0, 1], "tensor_parallel": 4}, "cannot be dealt to servers of 4"),
        ({"nodes": 1, "colocate": True}, "on the trainer's nodes"),
    ],
)
def test_servers_that_no_cluster_could_place_are_refused(tiny_llama, tmp_path, sampler, message):
    with pytest.raises(truestep.UserError, match=message):
        toy.train(tiny_llama, tmp_path, sampler={"name": "vllm", **sampler})
