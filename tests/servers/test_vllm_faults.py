"""Servers that are not what they should be, at the start or later."""

import asyncio
import contextlib
import os
import signal
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import naive
import pytest
import tiny
import tiny_vision
import toy
from fake_vllm import GENERATE, Answer
from vllm_helpers import UNTRUNCATED, at, broadcast_to, worst_gap

import truestep
from truestep.runs.checkpoints import list_checkpoints
from truestep.samplers.vllm import broadcast, sampler, start, weights
from truestep.servers import pool

TRUNCATED = {"top_k": 20, "max_new_tokens": 4}
LORA = {"lora": {"rank": 4, "targets": ["q_proj", "lm_head"]}}
ASCEND = {"masks": False, "raw": True, "is_old": True}


def from_step(server, step, fault, route=GENERATE, times=10**6):
    """Has `fault` strike calls of `route`, once `step - 1` steps have been scored. Returns the reward to train with."""
    scored, struck = [], []

    def strike(called, body):
        if called.startswith(route) and len(scored) >= step - 1 and len(struck) < times:
            struck.append(body)
            fault()

    def reward(completion_ids, trainer_state, **_):
        if server.samples_asked():  # else it is being tried before the run
            scored[:] = range(trainer_state.global_step + 1)
        return toy.low_ids(completion_ids)

    server.before, server.struck = strike, struck
    return [reward]


def answer(*how):
    def fault():
        raise Answer(*how)

    return fault


@pytest.mark.parametrize(
    ("behaviour", "sections", "message"),
    [
        ({"masks": False}, {"rollout": TRUNCATED}, "no sampling masks.*--return-sampling-mask"),
        (ASCEND, {"rollout": TRUNCATED | {"temperature": 0.7}}, "without truncation.*top_k=0.*temperature=1"),
        (ASCEND, {"rollout": {"temperature": 0.9}}, "raw log-probs.*processed_logprobs"),
        ({"drops": ["lm_head"]}, {"model": LORA}, "weights for the head.*--enable-lora-embedding-modules"),
        ({"drops": ["q_proj"]}, {"model": LORA}, "drops the adapter's weights for the layers"),
    ],
)
def test_the_probe_names_what_is_wrong(serve, build, tiny_llama, behaviour, sections, message):
    server = serve(tiny_llama, **behaviour)
    with pytest.raises(truestep.UserError, match=message):
        build(tiny_llama, sampler=at(server), **sections)
    assert not server.adapters


def test_an_adapter_that_the_vision_tower_drops_is_found(serve, build, tmp_path):
    path = tiny_vision.save_vision_model(tmp_path, "qwen3_vl")
    server, lora = serve(path, drops=["visual"]), {"lora": {"rank": 4}}
    with pytest.raises(truestep.UserError, match=r"vision tower.*freeze_vision"):
        build(path, model=lora, sampler=at(server))
    build(path, model=lora | {"freeze_vision": True}, sampler=at(server))


def test_an_adapter_that_the_routers_drop_is_found(serve, build, tmp_path):
    path = tiny.save_model(tmp_path, "qwen3_moe")
    server, model = serve(path, drops=["mlp.gate"]), {"lora": {"rank": 4, "targets": ["q_proj", "gate"]}}
    with pytest.raises(truestep.UserError, match="weights for the routers"):
        build(path, model=model, sampler=at(server))


def test_another_model_is_refused_before_it_is_sent_weights(serve, build, tiny_llama, tmp_path):
    other = tiny.save_model(tmp_path, "qwen2")
    server = serve(other)
    with pytest.raises(truestep.UserError, match=f"{server.url}.*another model.*started with {other}"):
        build(tiny_llama, sampler=at(serve(tiny_llama), server))
    assert "/collective_rpc" not in server.routes()


def test_what_an_earlier_run_left_behind_is_replaced_or_named(serve, build, tiny_llama, tmp_path):
    server = serve(tiny_llama, named="/models/the-same-elsewhere")
    toy.train(tiny_llama, tmp_path / "first", sampler=at(server), optimizer={"lr": 1e-6})
    with pytest.raises(truestep.UserError, match="an earlier run's weights"):
        build(tiny_llama, model=LORA, sampler=at(server))
    server.paused, server.asleep = True, {"weights"}
    assert worst_gap(toy.train(tiny_llama, tmp_path / "second", sampler=at(server), steps=1)) < 1e-4


def test_a_server_without_masks_or_labels_trains_without_truncation(serve, tiny_llama, tmp_path):
    server, rollout = serve(tiny_llama, **ASCEND), UNTRUNCATED | {"stop_ids": toy.STOP_IDS}
    result = toy.train(tiny_llama, tmp_path, sampler=at(server), rollout=rollout, eval_rows=toy.ROWS[:2])
    assert worst_gap(result) < 1e-4
    assert len({len(line["completion_ids"]) for line in toy.samples(result)[:4]}) > 1


def test_a_short_context_is_refused_since_the_server_would_cut_quietly(serve, build, tiny_llama):
    parts = build(tiny_llama, sampler=at(serve(tiny_llama, context=64)), rollout={"top_k": 5, "max_new_tokens": 50})
    with pytest.raises(truestep.UserError, match=r"takes 64.*--max-model-len"):
        naive.sample(parts, ["hi"])


def test_a_passing_500_is_retried_without_a_word(serve, tiny_llama, tmp_path, caplog):
    server = serve(tiny_llama)
    rewards = from_step(server, 2, answer(500, "busy"), times=2)
    assert worst_gap(toy.train(tiny_llama, tmp_path, rewards, sampler=at(server))) < 1e-4
    assert len(server.struck) == 2 and "busy" not in caplog.text


@pytest.mark.parametrize(("model", "behaviour"), [({}, {}), (LORA, {}), ({}, ASCEND)])
def test_a_restarted_server_gets_the_current_weights_and_no_sample_changes(
    serve, tiny_llama, tmp_path, model, behaviour
):
    server = serve(tiny_llama, **behaviour)
    sections = {"model": model, "sampler": at(server), "rollout": UNTRUNCATED if server.is_old else {}}
    unbroken = toy.train(tiny_llama, tmp_path / "unbroken", **sections)
    server.calls.clear()

    def restart():
        server.restart()
        if server.is_old:  # without labels, only a broken connection gives it away
            raise Answer

    rewards = from_step(server, 2, restart, times=2)
    result = toy.train(tiny_llama, tmp_path / "run", rewards, **sections)
    assert server.struck and worst_gap(result) < 1e-4
    assert [s["completion_ids"] for s in toy.samples(result, 2)] == [
        s["completion_ids"] for s in toy.samples(unbroken, 2)
    ]


@pytest.mark.parametrize(
    ("route", "fault", "message"),
    [
        (GENERATE, answer(500, "engine dead"), r"500 \(engine dead\), on the last of 3 attempts"),
        ("/collective_rpc", answer(500, "no such folder"), "does it see sampler.folder"),
        ("/", answer(), "No vLLM server at .* came back"),
    ],
)
def test_a_lasting_fault_ends_the_run_with_its_last_step_saved(
    serve, tiny_llama, tmp_path, monkeypatch, route, fault, message
):
    server, clock = serve(tiny_llama), SimpleNamespace(monotonic=count(0, 1000).__next__, sleep=lambda _: None)

    def strike():
        """Time then races, so that waiting for a server costs none, and a slow machine fails nothing."""
        monkeypatch.setattr(pool, "time", clock)
        fault()

    rewards = from_step(server, 2, strike, route)
    with pytest.raises(truestep.RunFailed, match=message):
        toy.train(tiny_llama, tmp_path, rewards, sampler=at(server))
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path, "step")] == [1]
    monkeypatch.undo()
    result = toy.train(tiny_llama, tmp_path, rewards, sampler=at(serve(tiny_llama)))
    assert [line["step"] for line in result.metrics] == [1, 2] and worst_gap(result) < 1e-4


@pytest.mark.parametrize("end", ["stopped", "killed", "goes on"])
def test_a_broken_off_broadcast_is_closed(serve, build, tiny_llama, monkeypatch, end):
    server = serve(tiny_llama)
    sections = {"rollout": TRUNCATED, "sampler": at(server, transfer="broadcast")}
    broadcast_to(monkeypatch, [server])
    parts = build(tiny_llama, **sections)

    def first_chunk_only(trained):
        yield next(weights.checkpoint_chunks(trained, parts.model.module, parts.dtype))
        raise broadcast._Failed(pool.Fault(0, server.url, "hiccups")) if end == "goes on" else KeyboardInterrupt

    with monkeypatch.context() as breaking:
        breaking.setattr(weights, "_BYTES_AT_ONCE", 1)
        breaking.setattr(server, "takes_parts", True)
        chunks = iter([first_chunk_only, parts.sampler.transfer._chunks])
        breaking.setattr(parts.sampler.transfer, "_chunks", lambda trained: next(chunks)(trained))
        with contextlib.suppress(KeyboardInterrupt):
            parts.sampler.load_weights(parts.engine.weights(), 1)
        if end == "killed":
            with monkeypatch.context() as killing:
                killing.setattr(start, "_resume", lambda *_: asyncio.sleep(0))
                parts.close()
        elif end == "stopped":
            parts.close()
        assert (server.received is not None) == (end == "killed")
        parts = parts if end == "goes on" else build(tiny_llama, **sections)
    assert naive.sample(parts, ["hi"], 1)
    routes = server.routes()
    assert routes.count("/finish_weight_update") == routes.count("/start_weight_update") == 3


def test_a_hung_server_is_given_up_on(serve, build, tiny_llama):
    server = serve(tiny_llama)
    parts = build(tiny_llama, rollout=TRUNCATED, sampler=at(server))
    parts.sampler.pool.client._timeout = 0.2  # only now, so that a slow machine still gets through the probe
    server.before = lambda route, _: route not in ("/health", "/metrics") and server.hang()
    with pytest.raises(truestep.RunFailed, match=r"answered nothing for 0\.2 s"):
        naive.sample(parts, ["hi"])


def test_a_server_that_computes_tokens_may_take_longer_than_the_time_out(serve, build, tiny_llama):
    server = serve(tiny_llama)
    parts = build(tiny_llama, rollout=TRUNCATED, sampler=at(server))
    parts.sampler.pool.client._timeout, server.tokens = 2, count().__next__
    server.before = lambda route, _: route == GENERATE and time.sleep(3)
    assert naive.sample(parts, ["hi"], 1)


def test_a_stop_during_a_reload_leaves_the_users_server_its_files_and_running(serve, tiny_llama, tmp_path):
    server, files = serve(tiny_llama), []

    def stop():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1.5)
        files.extend(Path(server.struck[0]["kwargs"]["weights_path"]).iterdir())

    with pytest.raises(truestep.Interrupted):
        toy.train(tiny_llama, tmp_path, from_step(server, 2, stop, "/collective_rpc"), sampler=at(server))
    assert files and not server.paused and not any(map(Path.exists, files))


def test_a_stop_does_not_wait_for_a_hung_server_to_sleep(serve, tiny_llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sampler, "_SECONDS_TO_SLEEP_AT_A_STOP", 0.1)
    server = serve(tiny_llama)

    def stop_and_hang():
        server.before = lambda *_: server.hang()
        time.sleep(0.3)
        signal.raise_signal(signal.SIGTERM)  # in this thread, so that it does not end the main thread's wait
        server.hang()

    colocated = {"name": "vllm", "colocate": True, "install": server.program(tmp_path / "venv")}
    with pytest.raises(truestep.Interrupted):
        toy.train(tiny_llama, tmp_path / "run", from_step(server, 2, stop_and_hang, times=1), sampler=colocated)
    assert "did not go to sleep" in caplog.text and len(list_checkpoints(tmp_path / "run", "step")) == 1


def test_the_run_goes_on_without_one_server_and_takes_it_back(serve, tiny_llama, tmp_path, caplog):
    sound, failing = serve(tiny_llama), serve(tiny_llama)

    def crash():
        failing.restart()
        raise Answer

    rewards = from_step(failing, 2, crash, times=1)
    result = toy.train(tiny_llama, tmp_path, rewards, sampler=at(sound, failing), steps=3)
    assert worst_gap(result) < 1e-4 and f"Going on without {failing.url}" in caplog.text
    assert failing.samples_asked()[-1] is not failing.struck[0]


@pytest.mark.parametrize("staleness", [0, 1])
def test_an_ignored_update_raises_the_alarm(serve, tiny_llama, tmp_path, caplog, staleness):
    server = serve(tiny_llama)
    rewards = from_step(server, 2, lambda: setattr(server, "ignores_updates", True), "/collective_rpc")
    toy.train(tiny_llama, tmp_path, rewards, sampler=at(server, max_staleness=staleness))
    assert "Step 2: the trainer's log-probs differ" in caplog.text and "has ignored an update" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda choice: choice.update(finish_reason="abort"), "broke off"),
        (lambda choice: choice["sampling_mask"][0].remove(choice["token_ids"][0]), "do not hold the tokens"),
        (lambda choice: choice.update(sampling_mask=None), "no longer sends sampling masks"),
        (lambda choice: choice["logprobs"]["content"].pop(), "log-prob for each token"),
        (lambda choice: choice.update(logprobs=None), "cannot be read"),
    ],
)
def test_a_spoilt_reply_is_never_trained(serve, build, tiny_llama, spoil, message):
    server = serve(tiny_llama)
    parts, choices = build(tiny_llama, rollout=TRUNCATED, sampler=at(server)), server._choices
    server._choices = lambda *given, **named: [(spoil(choice), choice)[1] for choice in choices(*given, **named)]
    with pytest.raises(truestep.RunFailed, match=message):
        naive.sample(parts, ["hi"], 1)
