"""Training while later steps are sampled: each token is exactly one version's, and each row is trained once."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import forked
import playground
import pytest
import tiny
import tiny_vision
import torch
import toy
import versions
from fake_vllm import GENERATE, Answer
from versions import prompts_by_step
from vllm_helpers import at, worst_gap

import truestep
from truestep.engines.torch.engine import TorchEngine
from truestep.environments.schedule import Schedule
from truestep.records import Prompt, Rollout, Support, Turn
from truestep.rollouts.completions import Completions
from truestep.samplers.relay import Relay

LOGGED = {"log": {"supports": True}}
GIVEN = {"rewards": [toy.low_ids], "train_rows": toy.ROWS}
LONG_TURNS = {"max_new_tokens": 48, "stop_ids": toy.STOP_IDS[:6]}  # some outlast a probe
CHAT = {"respond": playground.chat, "max_turns": 3}
LORA = {"lora": {"rank": 4, "alpha": 4, "targets": ["q_proj", "down_proj"]}}


@pytest.fixture
def kept(monkeypatch):
    return versions.keep_weights(monkeypatch)


def assert_each_token_is_its_versions(result, path, kept, staleness):
    assert versions.gaps(result, path, kept).max() < 1e-4 and worst_gap(result) < 1e-4
    assert versions.gaps(result, path, kept, shift=1).mean() > 0.01
    for metrics in result.metrics:
        lines = toy.samples(result, step := metrics["step"])
        ages = [step - 1 - version for line in lines for version in versions.of_tokens(line, "versions")]
        assert 0 <= min(ages) <= max(ages) == metrics["staleness_max"] <= staleness
        assert metrics["staleness_mean"] == pytest.approx(sum(ages) / len(ages))


def lingering(server, tokenizer, questions):
    """The first turns of these questions are under way when the first new weights come."""
    has_begun, is_over = threading.Event(), threading.Event()

    def lingers(body):
        if is_over.is_set() or not any(one in tokenizer.decode(body["token_ids"]) for one in questions):
            return 0
        has_begun.set()
        return 2

    def before(route, _):
        if route == "/pause?mode=abort&clear_cache=false":
            assert has_begun.wait(60)
            is_over.set()

    server.before, server.lingers = before, lingers
    return server


@pytest.mark.parametrize(("environment", "model"), [({}, {}), (CHAT | {"in_process": True}, {}), ({}, LORA)])
def test_the_built_in_sampler_takes_up_new_weights_within_a_turn(tiny_llama, tmp_path, kept, environment, model):
    sections = {"sampler": {"max_staleness": 3, "max_rows": 12}, "environment": environment, "model": model}
    result = toy.train(tiny_llama, tmp_path, rollout=LONG_TURNS, steps=4, **sections, **LOGGED)
    assert_each_token_is_its_versions(result, tiny_llama, kept, 3)
    assert versions.switches_in_a_turn(result)


@pytest.mark.parametrize(
    ("environment", "model", "keys"),
    [({}, {}, {}), (CHAT, {}, {}), ({}, LORA, {}), ({}, {}, {"colocate": True})],
    ids=["turns", "episodes", "adapter", "colocated"],
)
def test_vllm_takes_up_new_weights_within_a_turn(serve, tiny_llama, tmp_path, kept, environment, model, keys):
    server = lingering(serve(tiny_llama), tiny.make_tokenizer(), ["sea", "eagle"])
    sections = {"sampler": at(server, max_staleness=2, **keys), "environment": environment, "model": model}
    result = toy.train(tiny_llama, tmp_path, data={"shuffle": False}, steps=4, **sections, **LOGGED)
    assert_each_token_is_its_versions(result, tiny_llama, kept, 2)
    assert versions.switches_in_a_turn(result)


def test_each_token_is_weighed_against_its_own_version(tiny_llama, tmp_path, kept):
    sampler = {"max_staleness": 2, "max_rows": 12}
    result = toy.train(tiny_llama, tmp_path, rollout=LONG_TURNS, sampler=sampler, steps=3, **LOGGED)
    lines, model = toy.samples(result, 3), versions.model_at(tiny_llama, kept[2])
    gaps = [versions.logprobs_under(model, line) - torch.tensor(line["logprobs"]) for line in lines]
    assert len({version for line in lines for version in line["versions"]}) > 1
    weights = torch.cat(gaps).exp().clamp(max=2)
    assert result.metrics[-1]["importance_weight_mean"] == pytest.approx(weights.mean().item(), abs=1e-4)
    assert result.metrics[-1]["stale_logp_diff_abs_mean"] == pytest.approx(
        torch.cat(gaps).abs().mean().item(), abs=1e-4
    )


def test_no_two_requests_draw_with_the_same_random_numbers(tiny_llama, tmp_path, monkeypatch):
    """No log-prob would show that."""
    seeds, extend = [], Relay._extend
    monkeypatch.setattr(
        Relay, "_extend", lambda relay, one, piece: seeds.append(one.rest.seed) or extend(relay, one, piece)
    )
    result = toy.train(tiny_llama, tmp_path, rollout=LONG_TURNS, sampler={"max_staleness": 2, "max_rows": 12}, steps=4)
    assert versions.switches_in_a_turn(result) and len(set(seeds)) == len(seeds) > 4 * 8


def test_nothing_goes_on_in_an_evaluation_or_after_the_last_step(serve, tiny_llama, tmp_path, monkeypatch):
    def goes_on():
        for thread in (threads := [one for one in threading.enumerate() if one.name == "truestep-ahead"]):
            thread.join(0.3)
        return any(thread.is_alive() for thread in threads)

    def reward(completion_ids, **_):
        seen.append(goes_on())
        return toy.low_ids(completion_ids)

    seen, begun, group = [], [], Completions.group
    monkeypatch.setattr(Completions, "group", lambda *given: begun.append(given[2]) or group(*given))
    sampler = at(serve(tiny_llama), max_staleness=3)
    toy.train(tiny_llama, tmp_path, [reward], sampler=sampler, steps=2, eval_rows=toy.ROWS[:1])
    assert seen[-2:] == [True, False] and len(begun) == 2 * 2
    with built(tiny_llama, tmp_path / "own", sampler=sampler) as parts:
        parts.rollouts.generate(parts.data.take(2), 1)
    assert not goes_on()


def test_a_cache_that_outlives_its_weights_raises_the_alarm(serve, tiny_llama, tmp_path, caplog, monkeypatch):
    server = serve(tiny_llama)
    monkeypatch.setattr(server, "_pause", lambda **_: None)
    result = toy.train(tiny_llama, tmp_path, sampler=at(server, max_staleness=1), steps=2)
    assert worst_gap(result) > 0.01 and "log-prob" in caplog.text
    assert result.metrics[1]["logp_diff_tokens"] <= 4 * 6  # the probes', and not the stale samples'


def test_probes_go_on_from_contexts_in_which_there_was_a_choice():
    asked = []

    def answer(turn):
        asked.append(turn.episode)
        support = Support(torch.arange(size := 2 if turn.episode in (2, 3) else 1), torch.tensor([0, size]))
        (future := Future()).set_result(Rollout(turn.prompt, torch.tensor([0]), torch.zeros(1), support))
        return future

    relay = Relay(probes=2)
    with relay.on(SimpleNamespace(context=9, add=answer, work=bool)):
        for episode in range(6):
            relay.add(Turn(Prompt(torch.tensor([1])), 1, (), episode, 4))
        relay.work()
        relay.probe(step=2)
        relay.work()
    assert asked[6:] == [2, 3]


def test_episodes_take_further_turns_while_the_trainer_updates(serve, tiny_llama, tmp_path, monkeypatch):
    server, step, marker = serve(tiny_llama), TorchEngine.step, tmp_path / "updating"

    def waits_for_the_update(messages, question):
        while question == "Say sea." and not Path(marker).exists():
            time.sleep(0.01)
        return "Again?" if question == "Say sea." and len(messages) == 2 else None

    second_turn, words = threading.Event(), tiny.make_tokenizer()
    server.before = lambda route, body: (
        route == GENERATE and "Again?" in words.decode(body["token_ids"]) and second_turn.set()
    )

    def step_after_it(engine, lr):
        marker.touch()
        assert second_turn.wait(60)
        return step(engine, lr)

    monkeypatch.setattr(TorchEngine, "step", step_after_it)
    sections = {"environment": {"respond": waits_for_the_update, "workers": 5}, "data": {"shuffle": False}}
    result = toy.train(tiny_llama, tmp_path / "run", sampler=at(server, max_staleness=1), **sections)
    assert [line["turns_mean"] for line in result.metrics] == [1, 1.5]


@pytest.mark.parametrize("algorithm", [{}, {"resample_attempts": 2}])
@pytest.mark.parametrize("is_served", [False, True])
def test_a_stop_loses_no_prompt_and_trains_none_twice(serve, tiny_llama, tmp_path, algorithm, is_served):
    stops = [1]

    def reward(completion_ids, question, trainer_state, **_):
        if trainer_state.global_step in stops:
            raise truestep.Interrupted(stops.pop())
        return equal_for_be(question)

    settings = {
        "rewards": [reward],
        "algorithm": algorithm,
        "steps": 5,
        "eval_rows": toy.ROWS[:1],
        "eval": {"every": 3},
    }
    sampler = (at(serve(tiny_llama)) if is_served else {}) | {"max_staleness": 2}
    with pytest.raises(truestep.Interrupted):
        toy.train(tiny_llama, tmp_path / "run", sampler=sampler, **settings)
    resumed = toy.train(tiny_llama, tmp_path / "run", sampler=sampler, **settings)
    assert [line["staleness_max"] for line in resumed.metrics[1:3]] == [0, 0] and resumed.metrics[3]["staleness_max"]
    assert max(line["staleness_max"] for line in resumed.metrics[1:]) <= 2 and worst_gap(resumed) < 1e-4
    assert prompts_by_step(resumed) == prompts_by_step(toy.train(tiny_llama, tmp_path / "plain", **settings))


def test_a_server_that_restarts_during_an_update_costs_no_row(serve, tiny_llama, tmp_path, kept, monkeypatch):
    server, step, has_failed = serve(tiny_llama), TorchEngine.step, threading.Event()
    words, is_updating = tiny.make_tokenizer(), threading.Event()

    def crash_once(route, body):
        if route == GENERATE and "eagle" in words.decode(body["token_ids"]) and not has_failed.is_set():
            assert is_updating.wait(60)
            server.restart()
            has_failed.set()
            raise Answer

    def step_after_it(engine, lr):
        if kept:
            is_updating.set()
            assert has_failed.wait(60)
        return step(engine, lr)

    server.before = crash_once
    monkeypatch.setattr(TorchEngine, "step", step_after_it)
    sections = {"sampler": at(server, max_staleness=1), "data": {"shuffle": False}, "steps": 4}
    result = toy.train(tiny_llama, tmp_path, **sections, **LOGGED)
    assert_each_token_is_its_versions(result, tiny_llama, kept, 1)
    assert len(versions.all_lines(result)) == 4 * len(toy.ROWS)


def test_a_stop_string_is_never_broken_in_two(tiny_llama, tmp_path):
    sampler, rollout = {"max_staleness": 3, "max_rows": 12}, LONG_TURNS | {"stop": ["zq"]}
    result = toy.train(tiny_llama, tmp_path, rollout=rollout, sampler=sampler, steps=4)
    assert not versions.switches_in_a_turn(result) and result.metrics[-1]["staleness_max"]


@pytest.mark.parametrize("is_served", [False, True])
def test_a_turn_with_an_image_goes_on_after_it_was_broken_off(serve, tmp_path, is_served):
    path = tiny_vision.save_vision_model(tmp_path / "model", "qwen2_5_vl")
    rows = [row | {"image": tiny_vision.picture(40, 24, seed=n)} for n, row in enumerate(toy.ROWS)]
    sections = {"sampler": {"max_staleness": 2, "max_rows": 12}, "rollout": LONG_TURNS}
    if is_served:
        server = lingering(serve(path), truestep.build({"model": {"path": path}}).tokenizer, ["sea"])
        sections = {"sampler": at(server, max_staleness=1)}
    sections |= {"data": {"shuffle": False}, "optimizer": {"lr": 1e-9}, "steps": 3}
    result = toy.train(path, tmp_path / "run", rows=rows, **sections)
    assert versions.switches_in_a_turn(result)
    assert max(line["stale_logp_diff_abs_max"] for line in result.metrics) < 1e-4


@pytest.mark.parametrize("is_served", [False, True])
def test_routes_are_those_of_the_newest_weights(serve, tmp_path, is_served):
    path = tiny.save_model(tmp_path / "model", "qwen3_moe")
    sections = {"sampler": {"max_staleness": 2, "max_rows": 12}, "rollout": LONG_TURNS}
    if is_served:
        server = lingering(serve(path, routed_experts=True), tiny.make_tokenizer(), ["sea"])
        sections = {"sampler": at(server, max_staleness=1)}
    sections |= {"environment": CHAT | {"in_process": True}, "data": {"shuffle": False}, "steps": 3}
    with closing(truestep.build(toy.recipe(path, tmp_path / "run", **sections), **GIVEN)) as parts:
        gaps = []
        for step in (1, 2, 3):
            groups = parts.rollouts.score(parts.rollouts.generate(parts.data.take(2), step), step)
            mixed = [one for group in groups for one in group if one.versions is not None]
            for rollout, output in zip(mixed, parts.engine.forward(mixed, parts.algorithm.options), strict=True):
                assert rollout.has_routes
                gaps += (output.logprobs - rollout.logprobs)[rollout.versions == step - 1].abs().tolist()
            parts.update(parts.algorithm.advantages(groups), step)
            parts.sampler.load_weights(parts.engine.weights(), step)
    assert gaps and max(gaps) < 1e-4


def test_nothing_is_kept_of_rows_that_were_trained(tiny_llama, tmp_path):
    alive = []

    def counts(completion_ids, **_):
        alive.append(sum(type(thing) is Rollout for thing in gc.get_objects()))
        return toy.low_ids(completion_ids)

    gc.freeze()  # so that few objects are left to count
    try:
        toy.train(tiny_llama, tmp_path, [counts], sampler={"max_staleness": 2}, steps=12)
    finally:
        gc.unfreeze()
    assert 8 <= max(alive) <= 8 * 4


def built(path, output, **sections):
    return closing(truestep.build(toy.recipe(path, output, **{"sampler": {"max_staleness": 1}} | sections), **GIVEN))


def test_a_loop_that_changes_its_rows_gets_groups_for_those(tiny_llama, tmp_path):
    def reworded(rows):
        return [replace(row, prompt="Say more.", from_question=False) for row in rows]

    with built(tiny_llama, tmp_path, steps=6) as parts:
        for step, change in enumerate([list, lambda rows: rows[:1], list, reworded, list, lambda rows: rows[::-1]], 1):
            rows = change(parts.data.take(2))
            assert [group[0].prompt.row for group in parts.rollouts.generate(rows, step)] == rows
            parts.sampler.load_weights(parts.engine.weights(), step)


def test_a_loop_that_takes_fewer_rows_keeps_to_the_staleness(tiny_llama, tmp_path):
    with built(tiny_llama, tmp_path, rollout={"prompts_per_step": 3}, steps=6) as parts:
        ages = []
        for step, count in enumerate([3, 1, 1, 1, 1, 1], 1):
            groups = parts.rollouts.generate(parts.data.take(count), step)
            ages.append(max(step - 1 - one.weight_version for group in groups for one in group))
            parts.sampler.load_weights(parts.engine.weights(), step)
    assert ages == [0, 1, 0, 1, 1, 1]


@pytest.mark.parametrize("is_served", [False, True])
def test_a_loop_can_go_on_after_it_was_interrupted(serve, tiny_llama, tmp_path, monkeypatch, is_served):
    def interrupted(*_):
        raise KeyboardInterrupt

    def briefly(schedule, until, *others):
        deadline = time.monotonic() + 20
        run(schedule, lambda: until() or (time.monotonic() > deadline and pytest.fail("It waits for ever.")), *others)

    run, sampler = Schedule.run, (at(serve(tiny_llama)) if is_served else {}) | {"max_staleness": 1}
    monkeypatch.setattr(Schedule, "run", briefly)
    with built(tiny_llama, tmp_path, sampler=sampler) as parts:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Relay, "_take_answers", interrupted)
            parts.rollouts.generate(parts.data.take(2), 1)
        rows = parts.data.take(2)
        assert [group[0].prompt.row for group in parts.rollouts.generate(rows, 1)] == rows


def killed_once(path, output, marker):
    def reward(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 3 and not os.path.exists(marker):
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return toy.low_ids(completion_ids)

    sections = {"environment": CHAT, "checkpoint": {"every": 2}, "sampler": {"max_staleness": 3}, "steps": 6}
    return toy.train(path, output, [reward], **sections)


@pytest.mark.slow
def test_a_kill_loses_no_prompt_and_trains_none_twice(tiny_llama, tmp_path):
    arguments = tiny_llama, tmp_path / "run", str(tmp_path / "killed")
    child = forked._CONTEXT.Process(target=killed_once, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    resumed = killed_once(*arguments)
    assert prompts_by_step(resumed) == prompts_by_step(toy.train(tiny_llama, tmp_path / "plain", steps=6))


def equal_for_be(question, **_):
    return [0 if text == "Say be." else place for place, text in enumerate(question)]


def train_each(path, runs):
    return [toy.train(path, output, **sections) for output, sections in runs]


def own_loop(path, output):
    recipe = toy.recipe(path, output, sampler={"max_staleness": 2}, rollout={"prompts_per_step": 3}, steps=3)
    with closing(truestep.build(recipe, **GIVEN)) as parts:
        asked, played = [], []
        for step in (1, 2, 3):
            asked += (rows := parts.data.take(3))
            played += [group[0].prompt.row for group in parts.rollouts.generate(rows, step)]
            parts.sampler.load_weights(parts.engine.weights(), step)
    return [[row.origin for row in rows] for rows in (asked, played)]


@pytest.mark.ranks
def test_ranks_sample_ahead_together(serve, tiny_llama, tmp_path):
    server = lingering(serve(tiny_llama), tiny.make_tokenizer(), ["hi."])
    settings = {"rollout": {"prompts_per_step": 3}, "algorithm": {"resample_attempts": 1}, "data": {"shuffle": False}}
    settings |= {"rewards": [equal_for_be], "environment": CHAT, "steps": 3}
    samplers = {"built-in": {"max_staleness": 2}, "served": at(server, max_staleness=2)}
    runs = [(tmp_path / name, settings | {"sampler": sampler}) for name, sampler in samplers.items()]
    results, _ = forked.on_ranks(2, train_each, tiny_llama, runs)
    plain = toy.train(tiny_llama, tmp_path / "plain", **settings)
    assert all(prompts_by_step(one) == prompts_by_step(plain) and worst_gap(one) < 1e-4 for one in results)
    assert versions.switches_in_a_turn(results[1])
    for asked, played in forked.on_ranks(2, own_loop, tiny_llama, tmp_path / "own"):
        assert asked == played
