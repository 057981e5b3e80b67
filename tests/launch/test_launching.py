"""The ways in which ranks are started, and how they end when one of them does."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import toy
import yaml

import truestep
from truestep.launch import node
from truestep.launch.layout import Layout, plan_layout
from truestep.launch.supervisor import launch
from truestep.recipes.load import load_recipe
from truestep.system.devices import ray_resource

pytestmark = pytest.mark.ranks

REWARD = """
import os, pathlib, time
def reward(completion_ids, trainer_state, **_):
    here = pathlib.Path(__file__).parent
    while (here / f"wait-at-{trainer_state.global_step + 1}").exists():
        (here / "waiting").touch()
        time.sleep(0.05)
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]
"""
TWO_RANKS = load_recipe({"engine": {"data_parallel": 2}, "model": {"device": "cpu"}})


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def completions(run):
    return [[line["completion_ids"] for line in toy.lines(file)] for file in sorted(run.glob("samples/step-*"))]


def test_a_run_survives_a_dead_rank_and_a_stop_and_ends_under_torchrun(tiny_llama, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    data = {"train": toy.write_rows(tmp_path / "rows.jsonl")}
    recipe = toy.recipe(tiny_llama, tmp_path / "run", data=data, rewards=["mine.py:reward"], steps=5)
    recipe |= {"checkpoint": {"every": 2}, "optimizer": {"lr": 1e-3, "eps": 1e-4}, "scoring": {"workers": 1}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    command = ["-m", "truestep", "train", tmp_path / "recipe.yaml", "engine.data_parallel=2"]

    def disturbed(step, disturb):
        (tmp_path / f"wait-at-{step}").touch()
        with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as launcher:
            wait_for(lambda: (tmp_path / "waiting").exists() or launcher.poll() is not None)
            assert launcher.poll() is None, launcher.stderr.read()
            started = psutil.Process(launcher.pid).children(recursive=True)
            disturb(psutil.Process(launcher.pid))
            printed = launcher.communicate(timeout=60)[1]
        wait_for(lambda: not alive(started), seconds=10)
        for name in (f"wait-at-{step}", "waiting"):
            (tmp_path / name).unlink()
        return launcher.returncode, printed

    status, printed = disturbed(4, lambda launcher: max(launcher.children(), key=lambda p: p.environ()["RANK"]).kill())
    assert status == 1 and "Rank 1 on" in printed and "killed by SIGKILL" in printed and "Traceback" not in printed
    assert printed.count("step 3/5") == 1

    status, printed = disturbed(4, lambda launcher: launcher.send_signal(signal.SIGINT))
    assert status == 75 and "from step 2" in printed and "Step 3 is saved" in printed

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ended = subprocess.run([*torchrun, *command], capture_output=True, text=True, env=os.environ | loopback)
    assert ended.returncode == 0 and "from step 3" in ended.stderr, ended.stderr

    single = truestep.train(tmp_path / "recipe.yaml", {"output": str(tmp_path / "single")})
    assert completions(tmp_path / "run") == completions(single.path) and len(single.metrics) == 5


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: os._exit(3), truestep.RunFailed, "Rank 1 on .* exited with status 3"),
        (lambda: {}["key"], truestep.RunFailed, "(?s)Rank 1 failed.*KeyError: 'key'"),
        (lambda: load_recipe({"stepz": 1}), truestep.UserError, "Did you mean steps"),
    ],
)
def test_a_failing_rank_ends_the_others_and_its_cause_is_raised(tmp_path, fault, error, message):
    def work():
        if os.environ["RANK"] == "0":
            child = subprocess.Popen(["sleep", "600"])
            (tmp_path / "pids").write_text(f"{os.getpid()} {child.pid}")
            child.wait()
        while not (tmp_path / "pids").exists():
            time.sleep(0.01)
        fault()

    with pytest.raises(error, match=message):
        launch(work, TWO_RANKS)
    pids = set(map(int, (tmp_path / "pids").read_text().split()))
    wait_for(lambda: not alive(process for process in psutil.process_iter() if process.pid in pids), seconds=10)


def test_ranks_end_with_a_killed_launcher(tmp_path):
    program = (
        "import time; from truestep.launch.supervisor import launch; from truestep.recipes.load import load_recipe\n"
        "launch(lambda: time.sleep(600), load_recipe({'engine': {'data_parallel': 2}, 'model': {'device': 'cpu'}}))"
    )
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)}) as launcher:
        wait_for(lambda: len(psutil.Process(launcher.pid).children()) == 2)
        ranks = psutil.Process(launcher.pid).children()
        launcher.kill()
    wait_for(lambda: not alive(ranks), seconds=30)


@pytest.mark.parametrize(
    ("sections", "accelerators", "nodes", "expected"),
    [
        ({}, 0, 1, Layout(1, 1)),
        ({}, 0, 3, Layout(3, 1)),
        ({}, 8, 1, Layout(8, 8)),
        ({"model": {"device": "cuda:1"}}, 8, 1, Layout(1, 1)),
        ({"engine": {"tensor_parallel": 2}}, 0, 1, Layout(2, 2)),
        ({"engine": {"tensor_parallel": 2}}, 7, 1, Layout(6, 6)),
        ({"engine": {"name": "megatron", "tensor_parallel": 8, "pipeline_parallel": 2}}, 8, 4, Layout(32, 8)),
        ({"engine": {"data_parallel": 3}}, 8, 2, "2 nodes cannot have equal shares"),
        ({"engine": {"data_parallel": 4}}, 2, 1, "4 ranks on a node need an accelerator each, and it has 2"),
        ({"engine": {"data_parallel": 2}, "model": {"device": "cuda:1"}}, 2, 1, "model.device names one device"),
    ],
)
def test_layouts_fill_the_accelerators_or_are_refused(sections, accelerators, nodes, expected):
    if isinstance(expected, Layout):
        assert plan_layout(load_recipe(sections), accelerators, nodes) == expected
    else:
        with pytest.raises(truestep.UserError, match=expected):
            plan_layout(load_recipe(sections), accelerators, nodes)


@pytest.mark.parametrize(("allowed", "expected"), [({3, 4}, 2), (set(range(256)), 128)])
def test_ranks_share_only_the_cores_that_the_process_may_use(monkeypatch, allowed, expected):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    assert node._usable_cores() == expected


def test_ray_is_asked_for_the_accelerator_that_the_recipe_means():
    asked = [ray_resource(name, {"CPU", "NPU"}) for name in ("auto", "cpu", "cuda", "npu")]
    assert asked == ["NPU", None, "GPU", "NPU"] and ray_resource("auto", {"CPU"}) is None


def on_loopback_alone(script, *arguments):
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    isolated += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("Ray only starts in a network namespace, which needs Linux, unshare and ip")
    tests = Path(__file__).parent.parent
    ended = subprocess.run(
        [*isolated, sys.executable, tests / "launch" / script, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tests), *sys.path[1:]])},
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended


@pytest.mark.cluster
def test_ray_gives_samplers_and_teachers_nodes_of_their_own_beside_split_experts():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        on_loopback_alone("ray_servers.py", folder)
        assert len(list(Path(folder, "run/vllm").rglob("node-0-server-0.log"))) == 2


@pytest.mark.cluster
def test_a_run_on_two_ray_nodes_survives_a_killed_worker_by_resuming(tiny_llama, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        ended = on_loopback_alone("ray_cluster.py", tiny_llama, folder)
        written = [file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()]  # Ray's logs too
        assert not any(b"secret-of-the-shell" in text for text in [*written, (ended.stdout + ended.stderr).encode()])
        (seconds,) = (line.split()[1] for line in ended.stdout.splitlines() if "0 left: Rank 1 was lost" in line)
        assert int(seconds) < 60 and "Resuming" in ended.stdout + ended.stderr
        assert completions(Path(folder, "run")) == completions(toy.train(tiny_llama, tmp_path / "single", steps=4).path)
