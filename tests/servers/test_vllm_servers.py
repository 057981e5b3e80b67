"""The servers that a run starts: their commands, and that they end with it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import toy
from fake_vllm import GENERATE, Answer
from vllm_helpers import at, worst_gap

import truestep
from truestep.launch.layout import trainer_accelerators
from truestep.recipes.load import load_recipe
from truestep.samplers.vllm import command
from truestep.training import api

DISTILL = ["algorithm.name=distill", "teacher.path=org/big", "teacher.name=vllm"]


def have_ended(pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(runs, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(runs, pids))


def checked(path, tmp_path, **sections):
    recipe = toy.recipe(path, tmp_path / "run", **sections)
    return "\n".join(
        api.check(recipe | {"rewards": ["gsm8k"], "data": {"train": toy.write_rows(tmp_path / "rows.jsonl")}}, [], [])
    )


@pytest.mark.parametrize(("rollout", "masks"), [({"top_k": 0}, True), ({"top_k": 0, "top_p": 1.0}, False)])
def test_a_run_starts_what_check_prints_restarts_it_and_ends_it(
    serve, tiny_llama, tmp_path, monkeypatch, rollout, masks
):
    server = serve(tiny_llama)

    def die_once(route, _):
        if route == GENERATE and len(server.starts) == 1 and len(server.samples_asked()) == 4:
            os.kill(server.starts[0]["pids"][0], signal.SIGKILL)
            raise Answer

    server.before = die_once
    monkeypatch.setenv("MASTER_PORT", "1")
    sampler = {"name": "vllm", "install": server.program(tmp_path / "venv"), "args": ["--max-num-seqs=32"]}
    printed = checked(tiny_llama, tmp_path, sampler=sampler, rollout=rollout)
    assert not server.starts
    assert worst_gap(toy.train(tiny_llama, tmp_path / "run", sampler=sampler, rollout=rollout)) < 1e-4
    first, second = server.starts
    assert " ".join(first["words"][:-1]) in printed and "--max-num-seqs=32 --host=127.0.0.1" in printed
    assert ("--return-sampling-mask" in first["words"]) == masks
    assert first["environment"]["VLLM_NO_USAGE_STATS"] == "1" and "MASTER_PORT" not in first["environment"]
    assert have_ended(first["pids"] + second["pids"])
    assert not (tmp_path / "run/vllm/sampler/weights").exists()


def test_a_server_ends_when_its_trainer_is_killed(serve, tiny_llama, tmp_path):
    server = serve(tiny_llama)
    script = f"""if True:
        import pathlib, time
        from truestep.servers.processes import Command, ServerProcess
        command = Command(words=["{server.program(tmp_path)}/bin/vllm"], environment={{}})
        ServerProcess(command, pathlib.Path("{tmp_path}/log")).start()
        time.sleep(600)
    """
    with subprocess.Popen([sys.executable, "-c", script]) as trainer:
        deadline = time.monotonic() + 60
        while not server.starts and time.monotonic() < deadline:
            time.sleep(0.02)
        trainer.kill()
    assert have_ended(server.starts[0]["pids"])


def test_a_server_that_cannot_start_is_quoted(serve, tiny_llama, tmp_path):
    sampler = {"name": "vllm", "install": serve(tiny_llama).program(tmp_path / "venv"), "args": ["--no-such-flag"]}
    with pytest.raises(truestep.UserError, match=r"(?s)ended as it started.*\.log.*unrecognized arguments"):
        toy.train(tiny_llama, tmp_path / "run", sampler=sampler)


def test_check_finds_what_would_stop_the_servers(serve, tiny_llama, tmp_path):
    gone = serve(tiny_llama)
    gone.before = lambda *_: (_ for _ in ()).throw(Answer(503, "loading"))
    for sampler, message in [
        (at(gone), r"(?s)no vLLM server answers.*vllm serve.*--return-sampling-mask"),
        ({"name": "vllm", "install": str(tmp_path)}, "sampler.install"),
        ({"name": "vllm", "devices": [0]}, "this run has none"),
        (at(gone, transfer="broadcast"), "transfer=folder"),
    ]:
        with pytest.raises(truestep.UserError, match=message):
            checked(tiny_llama, tmp_path, sampler=sampler)


@pytest.mark.parametrize(("kind", "variable"), [("cuda", "CUDA_VISIBLE_DEVICES"), ("npu", "ASCEND_RT_VISIBLE_DEVICES")])
def test_accelerators_are_dealt_to_servers(tiny_llama, monkeypatch, kind, variable):
    device = type("Device", (), {"type": kind, "index": None})
    monkeypatch.setattr(command, "pick_device", lambda *_: device)
    monkeypatch.setattr("truestep.servers.command.pick_dtype", lambda *_: torch.bfloat16)
    monkeypatch.setattr("truestep.servers.command.count_accelerators", lambda _: 6)
    monkeypatch.setattr(command, "count_accelerators", lambda _: 6)
    monkeypatch.setenv(variable, "2,3,4,5,6,7")

    def commands(*words):
        common = [f"model.path={tiny_llama}", "sampler.name=vllm", f"sampler.install={sys.executable}"]
        recipe = load_recipe({}, [*common, "sampler.tensor_parallel=2", *words])
        return trainer_accelerators(recipe, 6), command.sampler_commands(recipe.served, recipe.sampler, 4, trains=True)

    free, apart = commands("sampler.devices=[0, 1, 4, 5]", "model.lora.rank=20")
    assert (free, [one.environment[variable] for one in apart]) == ([2, 3], ["2,3", "6,7"])
    assert {"--tensor-parallel-size=2", "--max-lora-rank=32", "--dtype=bfloat16"} <= set(apart[0].words)
    free, shared = commands("sampler.colocate=true")
    assert (len(free), [one.environment[variable] for one in shared]) == (6, ["2,3", "4,5"])
    recipe = load_recipe({"model": {"path": tiny_llama}, "sampler": {"name": "vllm", "install": sys.executable}})
    colocated = recipe.sampler.model_copy(update={"colocate": True, "tensor_parallel": 2})
    (for_evaluation,) = command.sampler_commands(recipe.served, colocated, 1, trains=False)
    assert for_evaluation.environment[variable] == "2,3"
    assert {"--enable-sleep-mode", "--gpu-memory-utilization=0.5"} <= set(shared[0].words)
    assert ("worker-extension" in str(shared[0])) == (kind == "npu")
    for words, message in [([], "devices is empty.*colocate"), (["sampler.devices=[5, 6]"], "0 to 5")]:
        with pytest.raises(truestep.UserError, match=message):
            commands(*words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sampler.url=node1:8000"], "http://HOST:PORT"),
        (["sampler.url=[http://a:1, 'http://a:1/v1']"], "twice"),
        (["sampler.url=http://a:1", "sampler.devices=[1]"], "devices is for servers that the run starts"),
        (["sampler.devices=[0, 1, 2]", "sampler.tensor_parallel=2"], "multiple"),
        (["sampler.max_staleness=2"], "at most 1"),
        (["sampler.colocate=true", "sampler.max_staleness=1"], "take turns"),
        (["sampler.max_rows=4"], "a key of sampler.name=builtin"),
        (["sampler.name=builtin", "sampler.url=http://a:1"], "a key of sampler.name=vllm"),
        (["rollout.temperature=2.5"], "0.01 to 2"),
        ([*DISTILL, "teacher.top_k=0"], "teacher.name=local"),
        ([*DISTILL, "teacher.temperature=2"], "temperature 1 only"),
        ([*DISTILL, "teacher.url=http://a:1", "sampler.url=http://a:1/"], "two models"),
        ([*DISTILL, "teacher.devices=[1]", "sampler.devices=[1]"], "all of device 1"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(words, message):
    with pytest.raises(truestep.UserError, match=message):
        api.check_for_training(load_recipe({"rewards": ["gsm8k"]}, ["sampler.name=vllm", *words]), has_eval=False)


def test_stale_samples_are_always_corrected():
    stale = ["sampler.name=vllm", "sampler.max_staleness=1"]
    choices = [[], ["algorithm.importance_weights=sequence"], ["algorithm.old_logprobs=sampler"]]
    assert [load_recipe({}, stale + more).algorithm.importance_weights for more in choices] == [
        "token",
        "sequence",
        None,
    ]
