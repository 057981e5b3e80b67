"""Trains on a two-node Ray cluster, kills a worker, and resumes. Run it where loopback is the only network."""

import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
model, folder = sys.argv[1], Path(sys.argv[2])
(folder / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks cloud metadata services who it is
os.environ |= {"HOME": str(folder), "RAY_TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def ranks_of_this_cluster():
    import psutil

    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        is_rank = "truestep.launch.worker" in (process.info["cmdline"] or ())
        if is_rank and (process.info["environ"] or {}).get("HOME") == str(folder):
            found.append(process)
    return found


def kill_the_worker_of_rank_1(killed_at):
    while not (folder / "run/checkpoints/step-000001").exists():
        time.sleep(0.01)
    (rank,) = (process for process in ranks_of_this_cluster() if process.environ()["RANK"] == "1")
    os.kill(rank.ppid(), signal.SIGKILL)
    killed_at.append(time.monotonic())


def main():
    import toy
    from ray.cluster_utils import Cluster

    import truestep
    from truestep.launch.ray_nodes import survey
    from truestep.recipes.sections import ClusterConfig

    def reward(completion_ids, trainer_state, **_):
        names = ("HF_TOKEN", "NCCL_DEBUG", "MINE", "VLLM_HOST_IP")
        assert [os.environ.get(name) for name in names] == ["secret-of-the-shell", "node", "shell", None]
        while trainer_state.global_step == 2 and not (folder / "failed").exists():
            time.sleep(0.1)
        return toy.low_ids(completion_ids)

    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    (folder / "vllm").touch(0o755)
    path = os.environ["PATH"]
    os.environ |= {"NCCL_DEBUG": "node", "MINE": "node", "PATH": f"{folder}:{path}"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node, resources={"NPU": 4})
        os.environ |= {"NCCL_DEBUG": "shell", "MINE": "shell", "PATH": path, "TRUESTEP_FORWARD": "MINE"}
        os.environ |= {"HF_TOKEN": "secret-of-the-shell", "VLLM_HOST_IP": "127.0.0.1"}
        assert survey(ClusterConfig(address=cluster.address)) == (True, 4)
        settings = {"cluster": {"address": cluster.address, "nodes": 2}, "checkpoint": {"every": 1}, "steps": 4}
        killed_at = []
        threading.Thread(target=kill_the_worker_of_rank_1, args=(killed_at,), daemon=True).start()
        try:
            toy.train(model, folder / "run", [reward], **settings)
        except truestep.RunFailed as error:
            print(f"after {time.monotonic() - killed_at[0]:.0f} s, {len(ranks_of_this_cluster())} left: {error}")
        (folder / "failed").touch()
        toy.train(model, folder / "run", [reward], **settings)
    finally:
        cluster.shutdown()


main()
