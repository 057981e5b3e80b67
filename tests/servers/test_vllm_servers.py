"""The servers that a run starts: their commands, and that they end with it."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import tiny
import toy
from fake_vllm import GENERATE, Answer
from vllm_helpers import at, commands_for, install, pretend_accelerators, worst_gap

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


@pytest.mark.slow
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
    pretend_accelerators(monkeypatch, kind)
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


TOP_K, HEAD, COLOCATE = "rollout.top_k=20", "model.lora.targets=[q_proj, lm_head]", "sampler.colocate=true"


@pytest.mark.parametrize(
    ("kind", "version", "words", "message"),
    [
        ("npu", "0.23.0+empty", [TOP_K], r"masks, which vLLM 0\.23 does not.*top_k=0.*min_p=0\)\.$"),
        ("npu", "0.23.0", [TOP_K, "rollout.temperature=0.7"], "top_k=0.*temperature=1"),
        ("npu", "0.23.0", ["rollout.temperature=0.7"], "rollout.temperature.*Set it to 1"),
        ("cuda", "0.27.1", [TOP_K], r"vLLM 0\.27 does not"),
        ("npu", "0.35.0", ["sampler.transfer=broadcast"], "set it to folder"),
        ("npu", "0.35.0", ["model.lora.rank=8", "model.dtype=fp32"], "model.dtype=bf16"),
        ("old cuda", "0.36.0", ["model.lora.rank=8"], "model.dtype=fp16"),
        ("cuda", "0.36.0", ["model.lora.rank=513"], "at most 512"),
    ],
)
def test_what_a_release_lacks_on_a_device_is_refused(tiny_llama, tmp_path, monkeypatch, kind, version, words, message):
    pretend_accelerators(monkeypatch, kind.removeprefix("old "), has_bf16="old" not in kind)
    with pytest.raises(truestep.UserError, match=message):
        commands_for(tiny_llama, f"sampler.install={install(tmp_path, version)}", "sampler.devices=[0]", *words)


@pytest.mark.parametrize(
    ("kind", "version", "words", "present", "absent"),
    [
        ("npu", "0.23.0", [TOP_K, "rollout.replay=false", HEAD], "--enable-lora ", "mask|embedding"),
        ("npu", "0.35.0", [TOP_K, "rollout.temperature=0.7", HEAD], "mask.*embedding", "float32"),
        ("npu", "0.1.dev1+g0", [TOP_K, HEAD], "mask", "embedding"),
        ("npu", None, [COLOCATE], "^(?=.*NPU_ALLOC_CONF=max_split_size_mb:64 ).*utilization=0.5", "expandable"),
        ("npu", None, [], "PYTHONPATH.*NPU_SOCKET_PORT_RANGE=auto HCCL_CONNECT_TIMEOUT=99 .*Mended", "ALLOC|utiliz"),
        ("cuda", None, [COLOCATE, HEAD, "model.dtype=fp32"], "bfloat16.*embedding.*utilization=0.5", "HCCL|ALLOC"),
        ("cuda", "0.34.0", [TOP_K, HEAD], "mask", "embedding"),
        ("cuda", "0.36.0", ["model.lora.targets=.*(q_proj|embed_tokens)"], "embedding", "mask"),
        ("cuda", "0.36.0", ["model.lora.targets=.*_proj"], "--enable-lora ", "embedding"),
        ("cuda", "0.36.0", [HEAD, "model.dtype=fp32", "sampler.args=[--dtype=float16]"], "=float16$", "float32"),
    ],
)
def test_a_command_suits_its_release_and_device(
    tiny_llama, tmp_path, monkeypatch, kind, version, words, present, absent
):
    pretend_accelerators(monkeypatch, kind)
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True,max_split_size_mb:64")
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "99")
    own = [f"sampler.install={install(tmp_path, version)}", "sampler.devices=[0]"]
    (one,) = commands_for(tiny_llama, *words, *(own if version else ["sampler.url=http://node1:8000"]))
    printed = str(one).replace(str(tmp_path), "")
    assert re.search(present, printed) and not re.search(absent, printed)


def test_check_refuses_an_adapter_on_fused_experts_and_names_targets_that_work(serve, tmp_path):
    path = tiny.save_model(tmp_path / "model", "qwen3_moe")
    sampler = at(serve(path))
    with pytest.raises(truestep.UserError, match=r"fused experts.*targets=\[q_proj, k_proj, v_proj, o_proj\]"):
        checked(path, tmp_path, sampler=sampler, model={"lora": {"rank": 4}})
    model = {"lora": {"rank": 4, "targets": ["q_proj", "k_proj", "v_proj", "o_proj"]}}
    assert "--max-lora-rank=8" in checked(path, tmp_path, sampler=sampler, model=model)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sampler.url=node1:8000"], "http://HOST:PORT"),
        (["sampler.url=[http://a:1, 'http://a:1/v1']"], "twice"),
        (["sampler.url=http://a:1", "sampler.devices=[1]"], "devices is for servers that the run starts"),
        (["sampler.devices=[0, 1, 2]", "sampler.tensor_parallel=2"], "multiple"),
        (["sampler.max_staleness=-1"], "at least 0"),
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
