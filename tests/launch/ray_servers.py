"""Distils experts on a Ray cluster of four nodes: two train, one samples, one teaches. Run it on loopback alone."""

import os
import socket
import sys
from pathlib import Path

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
folder = Path(sys.argv[1])
(folder / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks cloud metadata services who it is
os.environ |= {"HOME": str(folder), "RAY_TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def main():
    import tiny
    import torch
    import toy
    from fake_vllm import GENERATE, Answer, FakeVllm
    from ray.cluster_utils import Cluster
    from safetensors.torch import load_file

    student = FakeVllm(tiny.save_model(folder / "student", "qwen3_moe"), routed_experts=True, routes_otherwise=True)
    teacher = FakeVllm(tiny.save_model(folder / "teacher", seed=1))

    def fail_once(route, _body):
        if route == GENERATE and (folder / "run/samples").exists() and len(teacher.starts) == 1:
            raise Answer(500, "lost")

    def recipe(of_sampler, of_teacher):
        return {
            "sampler": {"name": "vllm", **of_sampler},
            "teacher": {"name": "vllm", "path": teacher.path, "top_k": 8, **of_teacher},
            "algorithm": {"name": "distill", "router_aux_coef": 0.1},
            "optimizer": {"lr": 1e-3, "eps": 1e-4},
            "steps": 2,
        }

    teacher.before, installs = fail_once, []
    for fake in (student, teacher):
        (home := Path(fake.path, "program")).mkdir()
        installs.append({"install": fake.program(home), "nodes": 1})
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        for _ in range(3):
            cluster.add_node(**node)
        engine = {"name": "megatron", "context_parallel": 2, "expert_parallel": 2}
        layout = {"cluster": {"address": cluster.address, "nodes": 2}, "engine": engine}
        spread = toy.train(student.path, folder / "run", **recipe(*installs), **layout)
    finally:
        cluster.shutdown()
    nodes = [start["environment"]["RAY_RAYLET_PID"] for start in (*student.starts, *teacher.starts)]
    assert len(nodes) == 3 and nodes[0] != nodes[1] == nodes[2], "the teacher starts again, and on a node of its own"
    assert all(line["logp_diff_abs_max"] < 1e-4 < line["route_mismatch_share"] for line in spread.metrics)

    student.restart()
    single = toy.train(student.path, folder / "single", **recipe({"url": student.url}, {"url": teacher.url}))
    weights = (load_file(run.path / "model/model.safetensors") for run in (spread, single))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


main()
