"""Environments as people write them, in worker processes, and what becomes of their faults."""

import inspect
import io
import os
from functools import partial

import agents
import psutil
import pytest
import toy
from playground import (
    Counter,
    Database,
    Forgetful,
    Fragile,
    Interrupting,
    Remote,
    act,
    add,
    compares,
    echo,
    meet,
    meet_without_awaiting,
    misbehave,
    nap,
    picky,
    referee,
)

import truestep
from truestep import Observation, RunFailed, UserError
from truestep.environments import workers
from truestep.environments.config import EnvironmentConfig
from truestep.environments.environment import Environment

ONE_EACH = {"prompts_per_step": 1, "samples_per_prompt": 6}


def replies(line):
    return [message["content"] for message in line["messages"] if message["role"] == "tool"]


def first_turns(*turns):
    """Each episode of a group opens with its own, and then answers."""
    return lambda step, row, episode, turn: "3" if turn else turns[episode]


@pytest.fixture(autouse=True)
def _leaves_no_worker():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert not [child for child in psutil.Process().children(recursive=True) if child not in before]


def test_mistakes_and_errors_go_back_to_the_model_and_are_counted(play, caplog):
    turns = ["add(a=1,", "sub(a=1)", "add(a=1)", 'add(a="x", b=1)', 'act("raise")', 'add("1", 2)\nnap(0)\necho(7)']
    result = play(first_turns(*turns), {"tools": [add, act, nap, echo]}, rollout=ONE_EACH)
    lines = toy.samples(result)
    expected = ["malformed", "no tool", "missing a required argument", "valid integer", "{'error': 'bad API key'}"]
    assert all(part in replies(line)[0] for part, line in zip(expected, lines[:5], strict=True))
    assert replies(lines[5]) == ["3", "rested", "7"]
    assert all(line["end_reason"] == "answered" and line["reward"] is not None for line in lines)
    metrics = result.metrics[0]
    assert (metrics["tool_calls_mean"], metrics["tool_error_share"], metrics["tool_mistakes"]) == (8 / 6, 5 / 8, 4)
    assert caplog.text.count("RuntimeError: bad API key. The model is told") == 1


def test_a_timeout_is_an_observation_however_the_tool_hangs(play, monkeypatch):
    monkeypatch.setattr(workers, "_GRACE_SECONDS", 1)
    turns = ['act("wait", 600)', 'act("spin")', "nap(600)", 'act("jam")', 'act("fine")', 'act("flood")']
    environment = {"tools": [act, nap], "timeout": 1, "max_reply_characters": 50, "workers": 3}
    result = play(first_turns(*turns), environment, rollout=ONE_EACH)
    found = [replies(line)[0] for line in toy.samples(result)]
    assert found[:5] == ["{'error': 'The tool timed out after 1 s.'}"] * 4 + ["fine"]
    assert found[5] == f"A{'x' * 24}\n[999,952 characters left out]\n{'x' * 24}Z"
    assert (result.metrics[0]["tool_timeouts"], result.metrics[0]["failed_episode_share"]) == (4, 0)


def test_a_tool_that_kills_its_process_costs_its_own_episode_and_the_run_goes_on(play):
    result = play(first_turns('act("exit")', *['act("fine")'] * 5), {"tools": [act]}, rollout=ONE_EACH, steps=2)
    lost, *others = toy.samples(result, 2)
    assert (lost["end_reason"], lost["reward"], lost["advantage"]) == ("failed", None, 0)
    assert lost["extras"] == {"environment/error": "The tool 'act' ended its process with exit status 3"}
    assert all(replies(line) == ["fine"] and line["reward"] is not None for line in others)
    assert [line["failed_episode_share"] for line in result.metrics] == [1 / 6] * 2


def test_a_crash_costs_the_environments_in_that_worker_and_no_others(play):
    def say(step, row, episode, turn):
        return "3" if turn else 'act("exit")' if (step, row, episode) == (1, 0, 0) else "step(by=1)"

    result = play(say, {"factory": Counter, "tools": [act]}, rewards=[], steps=2)
    assert [line["reward"] for line in toy.samples(result)] == [None, None, 0.1, 0.1]
    assert [line["failed_episode_share"] for line in result.metrics] == [0.5, 0]


@pytest.mark.parametrize("in_process", [False, True])
def test_a_broken_environment_stops_the_run_with_its_traceback_before_anything_is_trained(play, tmp_path, in_process):
    with pytest.raises(
        RunFailed, match=r"(?s)seems broken.* 8 of 8 .*'act', on the training rows.*in act.*bad API key"
    ):
        play(['act("raise")'] * 2 + ["3"], {"tools": [act], "in_process": in_process})
    assert not list(tmp_path.glob("run/samples/*"))


def test_too_few_calls_to_tell_are_not_trained_and_add_up(play, tmp_path):
    with pytest.raises(RunFailed, match="seems broken"):
        play(['act("raise")', "3"], {"tools": [act], "in_process": True}, steps=5)
    (first,) = toy.lines(tmp_path / "run/metrics.jsonl")
    assert (first["failed_episode_share"], first["updates"]) == (1, 0) and "reward_mean" not in first
    allowed = play(['act("raise")', "3"], {"tools": [act], "in_process": True, "max_error_share": 1}, output="game")
    assert allowed.metrics[0]["failed_episode_share"] == 0


def test_a_tool_that_never_works_stops_the_run_though_another_does(play, tmp_path):
    turns, environment = ['act("raise")\nadd(1, 2)', "3"], {"tools": [act, add], "in_process": True}
    with pytest.raises(RunFailed, match=r"(?s)16 of 16 .*'act'.*bad API key"):
        play(turns, environment, rollout={"samples_per_prompt": 8}, steps=3)
    assert [line["tool_error_share"] for line in toy.lines(tmp_path / "run/metrics.jsonl")] == [0.5]


def test_one_crash_among_async_calls_is_one_failure(play):
    turns = first_turns(*["nap(600)"] * 8, 'misbehave(how="exit")')
    environment = {"tools": [nap, misbehave], "workers": 1, "schedule": "fixed"}
    result = play(turns, environment, rollout={"prompts_per_step": 1, "samples_per_prompt": 9})
    assert result.metrics[0]["failed_episode_share"] == 1


def test_a_tools_records_are_text_and_its_interrupt_is_an_error(play):
    turns = first_turns('misbehave("records")', 'misbehave("interrupt")')
    lines = toy.samples(play(turns, {"tools": [misbehave], "in_process": True}))
    assert list(map(replies, lines[:2])) == [[str(act("records"))], ["{'error': 'KeyboardInterrupt'}"]]


@pytest.mark.parametrize(
    ("rows", "sections"),
    [
        (agents.ROWS, {"rollout": {"prompts_per_step": 1}}),
        (
            agents.ROWS[::-1],
            {"rollout": {"prompts_per_step": 1, "samples_per_prompt": 8}, "algorithm": {"name": "dapo"}},
        ),
    ],
)
def test_a_row_whose_reset_fails_does_not_end_the_run_by_being_alone_in_a_batch(play, rows, sections):
    result = play(["3"], {"factory": Fragile, "in_process": True}, rows=rows, **sections)
    assert 0 < result.metrics[0]["failed_episode_share"] < 1 and "And 2" in toy.samples(result)[0]["prompt"]


def test_a_reset_that_fails_costs_its_episode_and_one_that_always_does_stops_the_run(play):
    environment = {"factory": Fragile, "in_process": True}
    result = play(["3"], environment)
    assert result.metrics[0]["failed_episode_share"] == 0.5 and len(toy.samples(result)) == 2
    with pytest.raises(RunFailed, match=r"(?s)`reset`.*ConnectionError: no sandbox"):
        play(["3"], environment, rows=agents.ROWS[:1], output="other")


def test_trls_factory_with_its_own_reward_and_live_environments(play, tmp_path):
    rows = [{"question": "Count.", "start": start, "log": str(tmp_path)} for start in (10, 20)]
    say = first_turns("step(by=1)", "step(by=2)")
    result = play(say, {"factory": Counter}, rewards=[compares], rows=rows, steps=2)
    found = [line["rewards"] for line in toy.samples(result, 2)]
    assert found == [{"compares": i % 2, "Counter": count / 10} for i, count in enumerate((11, 12, 21, 22))]
    assert result.metrics[0]["compares/pid"] != os.getpid()
    prompt = toy.samples(result)[0]["prompt"]
    assert "Count. Start at 10.<|im_end|>" in prompt and "step(by: int)" in prompt and "close" not in prompt
    assert [log.read_text() for log in tmp_path.glob("*-*")] == ["reset\nreset\nclosed\n"] * 4  # built once


def test_an_async_environment_without_any_data_draws_prompts_that_a_rerun_repeats(play):
    environment = {"factory": Remote, "concurrency": 1}
    runs = [play(["guess(1)", "3"], environment, rewards=[], rows=None, output=name) for name in "ab"]
    first, second = ([line["prompt"] for line in toy.samples(run)] for run in runs)
    assert first == second and len(set(first)) == 4
    assert all(replies(line) == ["No."] and line["reward"] == 1 for line in toy.samples(runs[0]))


def test_a_rows_column_picks_its_environment_and_rows_need_no_prompt(play, tmp_path):
    (tmp_path / "rows.csv").write_text("Games\nEnvironment;level\nCount ;1\nremote;2\n")
    environment = {"factory": {"count": Counter, "remote": Remote}, "in_process": True}
    data = {"train": str(tmp_path / "rows.csv"), "shuffle": False}
    counting, _, remote, _ = toy.samples(play(["3"], environment, rewards=[], rows=None, data=data))
    assert "step(" in counting["prompt"] and "guess(" not in counting["prompt"] and "guess(" in remote["prompt"]
    assert (counting["rewards"], remote["rewards"]) == ({"Counter": 0, "Remote": None}, {"Counter": None, "Remote": 1})
    with pytest.raises(UserError, match=r"row 1: column 'environment' is 'cuont'. Did you mean 'count'"):
        play(["3"], environment, rows=[{"environment": "cuont"}], output="other")


def test_a_live_reward_that_fails_leaves_only_the_episodes_at_fault_unscored(play):
    say = first_turns(*(f"step(by={by})" for by in range(6)))
    result = play(say, {"factory": Counter, "in_process": True}, rewards=[picky], rollout=ONE_EACH)
    assert [line["rewards"]["picky"] for line in toy.samples(result)] == [-1, None, 1, 1 / 2, 1 / 3, 1 / 4]
    assert result.metrics[0]["reward_failures"] == 1 and toy.samples(result)[1]["reward"] is None


def test_get_reward_is_asked_once_though_anothers_raises(play):
    say = first_turns(*(f"step(by={by})" for by in range(6)))
    result = play(say, {"factory": Forgetful, "in_process": True}, rewards=[], rollout=ONE_EACH)
    assert [line["reward"] for line in toy.samples(result)] == [-1 / 2, -1, None, 1, 1 / 2, 1 / 3]


def test_tools_and_respond_give_rewards_and_end_episodes(play):
    scripts = [['act("score")', 'act("win")\nact("score")'], ["1", "3"], ["1"] * 3, ['act("score")'] * 3]
    environment = {"tools": [act], "respond": referee, "max_turns": 3, "in_process": True}
    rollout = {"prompts_per_step": 1, "samples_per_prompt": 4}
    lines = toy.samples(play(lambda s, r, e, turn: scripts[e][turn], environment, rewards=[], rollout=rollout))
    assert [line["reward"] for line in lines] == pytest.approx([2.75, 0.9, -0.3, 0.75])
    assert [line["end_reason"] for line in lines] == ["done", "done", "max_turns", "max_turns"]
    assert [line["messages"][-1]["role"] for line in lines] == ["tool", "assistant", "assistant", "assistant"]
    assert all(line["trained"][-1] for line in lines)


def test_built_in_rewards_read_the_last_turn_and_never_a_tools_output(play):
    def say(step, row, episode, turn):
        return ["I give up.", "It is 3."][episode] if turn else 'echo("#### 3")'

    lines = toy.samples(play(say, {"tools": [echo], "in_process": True}, rewards=["gsm8k"]))
    assert [(line["completion"], line["reward"]) for line in lines[:2]] == [("I give up.", 0), ("It is 3.", 1)]


@pytest.mark.parametrize(("limit", "turns", "tokens"), [(20, 1, 9), (48, 2, 48)])
def test_max_tokens_counts_all_that_follows_the_prompt(play, limit, turns, tokens):
    line = toy.samples(play(["add(1,2)", "x" * 99], {"tools": [add], "max_tokens": limit, "in_process": True}))[0]
    assert (line["turns"], len(line["completion_ids"]), line["messages"][-1]["role"]) == (turns, tokens, "assistant")
    assert (line["end_reason"], line["finish_reason"]) == ("max_tokens", "length")


def test_sync_code_runs_on_a_main_thread(play):
    assert replies(toy.samples(play(['query("select 1, 2")', "3"], {"factory": Database}))[0]) == ["[(1, 2)]"]


@pytest.mark.parametrize("tool", [meet, meet_without_awaiting])
def test_other_episodes_are_decoded_while_a_tool_works(play, tmp_path, tool):
    first, *others = (f"{tool.__name__}{names}" for names in (("a", "c"), ("b", "b"), ("c", "c")))
    scripts = [[first, "3"], [*others, "3"]]
    environment = {"tools": [partial(tool, str(tmp_path))], "timeout": 30}
    lines = toy.samples(play(lambda s, r, e, turn: scripts[e][turn], environment, rollout={"prompts_per_step": 1}))
    assert list(map(replies, lines)) == [["met"], ["met", "met"]]


@pytest.mark.parametrize("in_process", [False, True])
def test_ctrl_c_closes_every_environment_even_in_a_call(play, tmp_path, in_process):
    def say(step, row, episode, turn):
        return f"stop({os.getpid()})" if (row, episode, turn) == (0, 0, 1) else "step(by=1)"

    with pytest.raises(truestep.Interrupted):
        play(say, {"factory": Interrupting, "in_process": in_process}, rows=[{"question": "Q", "log": str(tmp_path)}])
    logs = [log.read_text() for log in tmp_path.glob("*-*")]
    assert len(logs) >= 2 and set(logs) == {"reset\nclosed\n"}


def undocumented(a: int):
    return a


@pytest.mark.parametrize(
    ("environment", "sections", "message"),
    [
        ({"tools": [undocumented]}, {}, r"'undocumented' cannot be described.*docstring"),
        ({"tools": [add, add]}, {}, "two tools are named 'add'"),
        ({"tools": ["search"]}, {}, "name 'search' with its place"),
        ({"factory": dict}, {}, "has no `reset`"),
        ({"factory": add}, {}, "called without arguments"),
        ({"respond": lambda: None}, {}, r"def respond\(messages"),
        ({"respond": lambda messages: {"a": 1}}, {}, r"row 1: The environment's `respond` returned .*Return text"),
        ({"respond": lambda messages: Observation("", float("nan"))}, {}, "Give a finite number"),
        ({"tools": [add], "examples": [{"role": "user", "content": "Q"}]}, {}, "give whole episodes"),
        ({"tools": [add], "date": "31.1.2026"}, {}, "year, month and day"),
        ({"tools": [add]}, {"rewards": [picky]}, "takes 'environments'.*Set environment.factory"),
        ({"tools": [add]}, {"data": {"chat_template": False}}, "needs a chat template"),
    ],
)
def test_mistakes_in_an_environment_are_named(play, environment, sections, message):
    with pytest.raises(UserError, match=message):
        play(["3"], environment | {"in_process": True}, **sections)


def test_check_plays_one_episode_and_a_resume_notices_an_edited_tool(agent, monkeypatch, run, tmp_path):
    path, tokenizer = agent("smollm2")
    agents.dictate(monkeypatch, tokenizer, ["add(1, 2)<|im_end|>", "3<|im_end|>"])
    (tmp_path / "recipes").mkdir()
    tool = tmp_path / "recipes/tools.py"
    tool.write_text(inspect.getsource(add))
    toy.write_rows(tmp_path / "recipes/rows.jsonl", agents.ROWS)
    (tmp_path / "recipes/r.yaml").write_text(
        f"model: {{path: {path}}}\ndata: {{train: rows.jsonl, eval: rows.jsonl}}\nrewards: gsm8k\nsteps: 1\n"
        "scoring: {in_process: true}\nenvironment: {tools: tools.py:add}\nrollout: {prompts_per_step: 1}\n"
    )
    shown = run("check", "recipes/r.yaml")
    assert "⟦add(1, 2)<|im_end|>⟧\n<|im_start|>tool\n3<|im_end|>\n<|im_start|>assistant\n⟦3<|im_end|>⟧" in shown
    assert "2 turn(s) and 1 call(s): answered. Rewards: gsm8k 1.0" in shown and not (tmp_path / "runs").exists()
    run("train", "recipes/r.yaml")
    assert truestep.evaluate("runs/r")["eval_tool_calls_mean"] == 1
    run("train", "recipes/r.yaml", "steps=2", "environment.workers=1", "environment.timeout=5")
    tool.write_text(tool.read_text().replace("a + b", "a - b"))
    assert "environment.tools.0: the content of" in run("train", "recipes/r.yaml", "steps=3", status=2)


def test_an_object_that_responds_is_its_owners_to_close():
    class User(io.StringIO):
        def __call__(self, messages):
            return None

    Environment(EnvironmentConfig(respond=(user := User()), in_process=True)).close()
    assert not user.closed
