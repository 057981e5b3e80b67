"""OpenEnv's own server and classes, played with no wrapper."""

import importlib
import json
import socket
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import agents
import naive
import pytest
import tiny_vision
import toy
import watching
import yaml

import truestep
from truestep import UserError
from truestep.data.config import DataConfig
from truestep.data.images import open_image
from truestep.data.load import load_data, shared_rows
from truestep.environments.openenv.observations import shown, shown_result
from truestep.recipes.load import load_recipe

GAMES = Path(__file__).with_name("openenv_games.py")
FOUR = {"prompts_per_step": 1, "samples_per_prompt": 4}
real = pytest.mark.openenv


@pytest.fixture(autouse=True)
def noted(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    with watching.only_loopback(monkeypatch, tmp_path / "watched") as noted:
        yield noted


@pytest.fixture
def games():
    games = importlib.import_module("openenv_games")
    games.EVENTS.clear()
    return games


@pytest.fixture
def served(games):
    """Gives the URL of a real server, and the server."""
    import uvicorn
    from fastapi import FastAPI
    from openenv.core import HTTPEnvServer

    def served(environment=games.Guessing, action=games.Guess, most=64):
        server, app = HTTPEnvServer(environment, action, games.Hint, max_concurrent_envs=most), FastAPI()
        server.register_routes(app)
        listening = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server.web = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        thread = threading.Thread(target=server.web.run, args=[[listening]])
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server.web, "should_exit", True)
        return f"http://127.0.0.1:{listening.getsockname()[1]}", server

    with ExitStack() as stack:
        yield served


def answers(line):
    return [message["content"] for message in line["messages"][1:] if message["role"] != "assistant"]


def at(server, in_process=True, **keys):
    own = {key: keys.pop(key) for key in ("text_field", "show") if key in keys}
    return {"openenv": {"server": server} | own, "in_process": in_process} | keys


@real
def test_an_episode_is_what_openenvs_own_client_gets(play, served, games, agent, noted, monkeypatch, closing):
    from openenv import GenericEnvClient

    url, server = served()
    monkeypatch.setenv("HTTP_PROXY", watching.dead_url(closing))
    result = play(["step(number=7)", 'step(number="1")', "step(number=3)"], at(url, in_process=False), rewards=[])
    assert server.active_sessions == 0 and "127.0.0.1" in noted("host")
    resets = [event[1:] for event in games.EVENTS if event[0] == "reset"]
    assert len(resets) == 4 and {columns["question"] for _, columns in resets} == {"Add 1 and 2.", "And 2 and 1?"}
    assert len({seed for seed, _ in resets}) == len({(seed, columns["question"]) for seed, columns in resets}) == 2

    with GenericEnvClient(url).sync() as client:
        client.reset()
        steps = [client.step({"number": number}) for number in (7, 1, 3)]
    lines = toy.samples(result)
    for line in lines:
        assert answers(line) == ["hint: {hint}\ntries: {tries}".format(**step.observation) for step in steps]
        assert (line["reward"], line["end_reason"]) == (sum(step.reward for step in steps), "done")
    prompt = agent("smollm2")[1].decode(lines[0]["prompt_ids"])
    assert "loudly" in prompt and "Guesses the number." in prompt and "Guess, in game" in prompt
    assert "metadata" not in prompt and "hidden" not in prompt
    agents.assert_logprobs_are_the_models(naive.load(agent("smollm2")[0]), lines)


@real
def test_mistakes_and_errors_are_told_and_a_lost_step_fails_its_episode(play, served):
    turns = ["step(nmber=1)", "step(number=-1)", "step(number=13)", "step(number=99)"]
    say = lambda step, row, episode, turn: "step(number=3)" if turn else turns[episode]  # noqa: E731
    result = play(say, at(served()[0], in_process=False, timeout=1, show="hint"), rollout=FOUR, rewards=[])
    *told, lost = toy.samples(result)
    for line, part in zip(told, ["required argument: 'number'", "greater than or equal", "unlucky"], strict=True):
        assert part in answers(line)[0] and answers(line)[1:] == ["right"] and line["reward"] == 1
    assert (lost["end_reason"], lost["reward"], result.metrics[0]["tool_mistakes"]) == ("failed", None, 2)


@real
def test_a_dropped_connection_fails_the_episode_and_starts_no_new_game(play, served, games):
    url, server = served()

    def say(step, row, episode, turn):
        if turn == 1:
            for connection in list(server.web.server_state.connections):
                connection.loop.call_soon_threadsafe(connection.transport.abort)
            while server.active_sessions:
                time.sleep(0.01)
        return "step(number=7)" if episode else "step(number=3)"

    lines = toy.samples(play(say, at(url, schedule="fixed"), rollout=FOUR, rewards=[]))
    assert [line["end_reason"] for line in lines] == ["done", "failed", "failed", "failed"]


@real
def test_the_models_text_is_the_action(play, served):
    lines = toy.samples(play(["seven", " 7\n", "3"], at(served()[0], text_field="number", show=["hint"]), rewards=[]))
    first, *rest = answers(lines[0])
    assert "valid integer" in first and rest == ["lower", "right"] and lines[0]["reward"] == 0.75
    assert [message["role"] for message in lines[0]["messages"]] == ["user", "assistant"] * 3 + ["user"]


@real
@pytest.mark.parametrize(("most", "schedule", "ahead"), [(1, "overlap", 0), (3, "fixed", 0), (3, "overlap", 1)])
def test_episodes_take_turns_on_a_small_server_however_they_end(play, served, games, most, schedule, ahead):
    url, server = served(most=most)
    turns = ["step(number=3)", "I give up.", "step(number=7)", "step(number=13)"]
    environment = at(url, max_turns=2, schedule=schedule, timeout=2)
    sections = {"rollout": {"samples_per_prompt": 4}, "sampler": {"max_staleness": ahead}, "steps": 2}
    result = play(lambda *place: turns[place[2]] if len(place) > 2 else "A probe.", environment, rewards=[], **sections)
    for step in (1, 2):
        reasons = [line["end_reason"] for line in toy.samples(result, step)]
        assert reasons == ["done", "answered", "max_turns", "max_turns"] * 2
    assert server.active_sessions == 0 and games.EVENTS.count(("closed",)) == 16


@real
def test_a_server_that_others_fill_stops_the_run(play, served):
    from openenv import GenericEnvClient

    url, _ = served(most=1)
    with GenericEnvClient(url).sync() as client, pytest.raises(UserError, match="all 1 of the server's sessions"):
        client.reset()
        play(["3"], at(url, timeout=0.5))


@real
def test_an_interrupted_run_leaves_no_session(play, served):
    url, server = served()

    def interrupt(*_):
        assert server.active_sessions
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        play(interrupt, at(url))
    assert server.active_sessions == 0


@real
@pytest.mark.parametrize("is_served", [True, False])
def test_mcp_tools_are_the_models(play, served, games, agent, is_served):
    from openenv.core import CallToolAction

    server = served(games.Till, CallToolAction, most=1)[0] if is_served else games.Till
    result = play(["pay(coins=2)", "pay(coins=13)", "pay(coins=1, to=2)", "pay(coins=4)"], at(server), rewards=[])
    for line in toy.samples(result):
        first, unlucky, wrong, last = answers(line)
        assert (first, last, line["reward"], line["end_reason"]) == ("2", "6", 6, "done")
        assert "unlucky" in unlucky and "Wrong arguments" in wrong
        assert "pay(coins: int): Adds to the total." in agent("smollm2")[1].decode(line["prompt_ids"])


@real
@pytest.mark.parametrize(("name", "in_process"), [("Alone", True), ("app", False)])
def test_a_class_or_an_app_runs_with_no_socket(play, noted, name, in_process):
    environment = at(f"{GAMES}:{name}", in_process, workers=1, show="hint")
    lines = toy.samples(play(["step(number=7)", "step(number=3)"], environment, rows=[{"seed": "5"}], rewards=[]))
    assert [(line["messages"][0]["content"], answers(line)) for line in lines] == [
        ("Guess, in game 5.", ["lower", "right"])
    ] * 4
    assert not noted("host")


@real
def test_a_vision_model_sees_the_observations_images(games, closing, tmp_path):
    environment = at(games.Looking, text_field="message", max_turns=2)
    recipe = toy.recipe(tiny_vision.save_vision_model(tmp_path, "qwen3_vl"), "unused", environment=environment)
    parts = closing(truestep.build(recipe))
    rollout = parts.rollouts.generate(parts.data.take(1), 1)[0][0]
    images = map(open_image, rollout.transcripts[-1].prompt.row.images)
    assert [(image.size, image.getpixel((0, 0))) for image in images] == [
        ((32, 24), (255, 0, 0)),
        ((32, 24), (0, 0, 255)),
    ]


@real
def test_check_eval_and_resume(run, tiny_llama, tmp_path):
    source = GAMES.read_text()
    (tmp_path / "game.py").write_text(source)
    environment = at("game.py:Looking", text_field="message", show="text", max_turns=2, schedule="fixed")
    data = {"eval": toy.write_rows(tmp_path / "seeds.jsonl", [{"seed": 1}, {"seed": 2}])}
    recipe = toy.recipe(str(tiny_llama), "whole", environment=environment, data=data)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert "Again." in run("check", "recipe.yaml")
    run("train", "recipe.yaml")
    run("train", "recipe.yaml", "output=parts", "steps=1", "optimizer.schedule_steps=2")
    (tmp_path / "game.py").write_text(source + "# edited\n")
    assert "environment.openenv.server" in run("train", "recipe.yaml", "output=parts", status=2)
    (tmp_path / "game.py").write_text(source)
    run("train", "recipe.yaml", "output=parts")
    whole, parts = (toy.lines(tmp_path / name / "samples" / "step-000002.jsonl") for name in ("whole", "parts"))
    assert whole == parts and len({line["reward"] for line in whole}) > 1
    assert "reward" in run("eval", "parts")


@real
@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("Guessing", {"text_field": "numbr"}, "no field 'numbr'.*'number'"),
        ("Guessing", {"text_field": "loudly"}, "also needs number"),
        ("Guessing", {"show": ["hnt"]}, "no field 'hnt'.*environment.openenv.show"),
        ("Till", {"text_field": "coins"}, "offers MCP tools"),
        ("Untyped", {}, "which action it takes"),
        ("png", {}, "neither a subclass"),
    ],
)
def test_what_does_not_fit_the_environment_is_refused(play, name, keys, message):
    with pytest.raises(UserError, match=message):
        play(["3"], at(f"{GAMES}:{name}", **keys))


@real
def test_a_server_that_is_not_there_is_named(play, closing):
    url = watching.dead_url(closing)
    with pytest.raises(UserError, match=f"{url} raised .*ConnectError.*Start an OpenEnv server"):
        play(["3"], at(url))


def test_without_the_package_the_extra_is_named(play, monkeypatch):
    monkeypatch.setitem(sys.modules, "openenv", None)
    with pytest.raises(UserError, match=r"pip install '\.\[openenv\]'"):
        play(["3"], at(f"{GAMES}:Guessing"))


def read(**environment):
    return load_recipe({"model": {"path": "some/model"}, "environment": environment}).environment.openenv


@pytest.mark.parametrize("url", ["http://localhost:8000/", "WS://localhost:8000/ws", "http://localhost:8000/web/"])
def test_a_url_is_taken_as_a_browser_or_a_client_has_it(url):
    assert read(openenv={"server": url}).url == "http://localhost:8000"


@pytest.mark.parametrize("server", ["openenv/echo_env", "localhost:8000", "ftp://localhost", "http://localhost:x"])
def test_an_id_on_the_hub_or_a_broken_url_is_refused(server):
    with pytest.raises(UserError, match=r"environment\.openenv\.server"):
        read(openenv={"server": server})


def test_rows_without_prompts_count_as_shared_only_if_they_are_the_same():
    data = load_data(DataConfig(), 0, [{"seed": 1}, {"seed": 2}], [{"seed": 2}, {"seed": 3}], need_prompts=False)
    assert shared_rows(data) == 1


def test_a_factory_is_refused_beside_it():
    with pytest.raises(UserError, match="takes the place of factory"):
        read(openenv={"server": "http://localhost"}, factory="mine:Game")


def test_a_board_or_a_path_is_no_image():
    board = [[[0, 1, 0]] * 19] * 19
    assert (
        shown({"board": board, "file": str(GAMES), "note": None}, None) == f"board: {json.dumps(board)}\nfile: {GAMES}"
    )
    blocks = [{"type": "text", "text": "A"}, {"type": "image", "data": "QQ=="}, {"type": "audio", "data": ""}]
    assert shown_result({"content": blocks}) == [
        {"type": "image", "image": b"A"},
        {"type": "text", "text": "A\n[audio left out]"},
    ]
