"""verifiers' own tasks, harness, tool servers and rewards, on nothing but this machine."""

import asyncio
import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import agents
import naive
import psutil
import pytest
import toy
import watching
import yaml

from truestep import RunFailed, UserError
from truestep.environments.verifiers.config import VerifiersConfig
from truestep.environments.verifiers.tasks import load_environment
from truestep.recipes.load import load_recipe

TWO = {"prompts_per_step": 1, "samples_per_prompt": 2}
THREE = TWO | {"samples_per_prompt": 3}
ELSEWHERE = "https://judge.example/v1"  # only ever named
real = pytest.mark.verifiers


@pytest.fixture(scope="module")
def tasksets(tmp_path_factory):
    return shutil.copytree(Path(__file__).with_name("tasksets"), tmp_path_factory.mktemp("own") / "tasksets")


@pytest.fixture(autouse=True)
def noted(monkeypatch, tmp_path, tasksets):
    monkeypatch.syspath_prepend(tasksets)
    monkeypatch.setenv("PYTHONPATH", str(tasksets), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tasksets.parent))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    before = set(psutil.Process().children(recursive=True))
    with watching.only_loopback(monkeypatch, tmp_path / "watched") as noted:
        yield noted
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.fixture
def other_model():
    """An OpenAI-compatible server that always says yes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            choice = {"index": 0, "finish_reason": "stop"}
            choice["delta" if request.get("stream") else "message"] = {"role": "assistant", "content": "yes"}
            kind = "chat.completion.chunk" if request.get("stream") else "chat.completion"
            body = json.dumps({"id": "1", "object": kind, "created": 0, "model": "other", "choices": [choice]})
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream" if request.get("stream") else "application/json")
            self.end_headers()
            self.wfile.write((f"data: {body}\n\ndata: [DONE]\n\n" if request.get("stream") else body).encode())

    asked = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", asked
        server.shutdown()


def of(name="sums", task=None, env=None, in_process=True, **keys):
    env = {"taskset": {"id": name} | ({"task": task} if task else {})} | (env or {})
    return {"verifiers": {"env": env, "select": {"limit": 2}}, "in_process": in_process} | keys


@pytest.fixture
def episodes(play):
    def episodes(say, environment, rollout=TWO, **sections):
        return toy.samples(play(say, environment, rewards=[], rows=None, rollout=rollout, **sections))

    return episodes


def said(line):
    return [(message["role"], message["content"]) for message in line["messages"]]


@real
def test_its_tasks_are_played_and_its_rewards_trained_on(episodes, agent, noted, monkeypatch, closing):
    monkeypatch.setenv("HTTP_PROXY", watching.dead_url(closing))
    turns = ["3", "3000", "13"]
    lines = episodes(lambda *place: turns[place[2]], of(in_process=False, workers=1), THREE)
    assert said(lines[0]) == [("system", "Be brief."), ("user", "Add 1 and 2."), ("assistant", "3")]
    assert [line["reward"] for line in lines] == [2.01, 0.04, None]
    assert "ValueError: unlucky" in lines[2]["extras"]["environment/error"]
    agents.assert_logprobs_are_the_models(naive.load(agent("smollm2")[0]), lines[:2])
    assert set(noted("host")) == {"127.0.0.1"} and sum(".script-" in one for one in noted("program")) == 3


@real
def test_tools_and_a_users_turns_make_one_sequence_that_is_scored_at_a_limit_too(episodes, agent, tmp_path):
    turns = [["add(a=1, b=2)", "4", "3"], ["Well.\nadd(a=5, b=5)"] * 3, ["13\nadd(a=5, b=5)"] * 3]
    say = lambda step, row, episode, turn: turns[episode][turn]  # noqa: E731
    answered, cut, unscored = episodes(say, of("adding", max_turns=3), THREE)
    assert [content for _, content in said(answered)[3:]] == ["3", "4", "Are you sure?", "3"]
    assert (answered["reward"], answered["turns"]) == (2.01, 3)
    assert (cut["reward"], cut["turns"], cut["end_reason"]) == (0.05, 3, "max_turns")
    assert (unscored["reward"], unscored["end_reason"]) == (None, "failed")
    agents.assert_logprobs_are_the_models(naive.load(agent("smollm2")[0]), [answered, cut])
    assert (tmp_path / "stopped").exists()


@real
def test_a_named_judge_and_a_named_user_are_asked_and_not_trained(episodes, other_model):
    url, asked = other_model
    judges = [{"id": "reference", "base_url": url, "weight": 10}]
    user = {"model": "other", "client": {"type": "eval", "base_url": url}, "max_turns": 1}
    environment = of(task={"judges": judges, "does": "script numpy>=2"}, env={"id": "user-sim", "user": user})
    lines = episodes(["3"], environment)
    assert [(said(line)[1:], line["reward"]) for line in lines] == [([("user", "yes"), ("assistant", "3")], 12.25)] * 2
    assert sorted(request["model"] == "other" for request in asked) == [False, False, True, True]


@real
def test_a_tasks_code_cannot_build_a_hosted_client_or_sandbox_or_install_a_package():
    import verifiers.v1 as vf
    from verifiers.v1 import judge, runtimes

    loaded()
    with pytest.raises(PermissionError, match=r"code asks https://.*does not name"):
        judge.build_async_openai(vf.Judge().config)
    with pytest.raises(PermissionError, match="code asks for docker"):
        runtimes.make_runtime(vf.DockerConfig())
    script = '# /// script\n# dependencies = [\n#   "numpy<2",\n#   "httpx",\n# ]\n# ///\n'
    with pytest.raises(ModuleNotFoundError, match=r"a script needs numpy<2\. Install"):
        asyncio.run(runtimes.make_runtime(vf.SubprocessConfig()).prepare_uv_script(script))


@real
def test_an_environment_that_cannot_start_an_episode_stops_the_run(episodes):
    environment = of(env={"agent": {"harness": {"id": "codex"}, "runtime": {"type": "subprocess"}}})
    with pytest.raises(RunFailed, match="needs a container"):
        episodes(["3"], environment)


def loaded(**given):
    return load_environment(VerifiersConfig(**of(**given)["verifiers"])).config


@real
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"task": {"judges": [{"id": "reference"}]}}, r"would reach https.*Set .*judges\.0\.base_url"),
        ({"env": {"id": "user-sim"}}, "2 of assistant, user have no endpoint"),
        ({"env": {"id": "user-sim", "user": {"client": {"type": "eval"}}}}, r"Set .*user\.client\.base_url"),
        ({"env": {"agent": {"harness": {"id": "bash"}}}}, "'bash' runs what the model writes"),
        ({"env": {"agent": {"runtime": {"cpu": 2}}}}, r"agent\.runtime is prime"),
        ({"env": {"agent": {"runtime": {"type": "modal"}}}}, "public tunnel"),
        ({"env": {"retries": {"max_retries": 1}}}, "abandoned attempt"),
        ({"env": {"agnet": {}}}, r"environment\.verifiers\.env\.agnet"),
        ({"name": "someone/not-installed"}, "no package not_installed. Install it"),
    ],
)
def test_a_config_that_would_reach_out_unasked_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        loaded(**given)


@real
def test_what_the_recipe_names_is_kept_and_the_rest_is_local():
    import verifiers.v1 as vf

    assert (vf.AgentConfig().runtime.type, vf.HarnessConfig().id) == ("prime", "bash")
    assert (loaded().agent.runtime.type, loaded().agent.harness.id) == ("subprocess", "null")
    boxed = loaded(env={"agent": {"runtime": {"type": "docker"}}})
    assert (boxed.agent.runtime.type, boxed.agent_harnesses()["agent"].id) == ("docker", "bash")
    judged = loaded(task={"judges": [{"id": "reference", "base_url": ELSEWHERE}]})
    assert judged.taskset.task.judges[0].base_url == ELSEWHERE


@real
def test_a_star_that_turns_all_proxies_off_stays_alone(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    load_environment(VerifiersConfig(**of()["verifiers"]))
    assert os.environ["no_proxy"] == "*"


@real
def test_an_endless_taskset_needs_a_limit(episodes):
    with pytest.raises(UserError, match=r"endless. Set environment\.verifiers\.select\.limit"):
        episodes(["3"], {"verifiers": {"env": {"taskset": {"id": "sums"}}}})


@real
def test_check_eval_and_resume(run, tiny_llama, tmp_path, tasksets):
    rollout = TWO | {"stop_ids": toy.STOP_IDS}
    recipe = toy.recipe(str(tiny_llama), "run", environment=of(), rollout=rollout, steps=1, data={"shuffle": False})
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert "Add 1 and 2." in run("check", "recipe.yaml")
    run("train", "recipe.yaml")
    assert "data.train" in run("train", "recipe.yaml", "environment.verifiers.select.limit=3", "steps=2", status=2)
    source = (tasksets / "sums.py").read_text()
    (tasksets / "sums.py").write_text(source + "# edited\n")
    refusal = run("train", "recipe.yaml", "steps=2", status=2)
    (tasksets / "sums.py").write_text(source)
    assert "environment.verifiers.env.taskset.id" in refusal
    run("train", "recipe.yaml", "steps=2")
    assert {said(line)[1][1] for line in toy.lines(tmp_path / "run/samples/step-000002.jsonl")} == {"Add 2 and 2."}

    run("eval", "run", "environment.verifiers.eval={taskset: {start: 50}, select: {limit: 1}}", "--completions", "own")
    (line,) = toy.lines(tmp_path / "own")
    assert said(line)[1][1] == "Add 50 and 2." and line["reward"] == len(said(line)[2][1].strip()) / 100
    assert "reward" in run("eval", "run", "data.eval=0.5")


@real
def test_other_rows_are_refused(play):
    with pytest.raises(UserError, match="its tasks are the rows"):
        play(["3"], of())


def test_without_the_package_the_extra_is_named(episodes, monkeypatch):
    monkeypatch.setitem(sys.modules, "verifiers.v1", None)
    with pytest.raises(UserError, match=r"pip install .*\[verifiers\]"):
        episodes(["3"], of())


@pytest.mark.parametrize(
    ("environment", "message"),
    [({"verifiers": {"env": {"taskset": "sums"}}}, "name an installed package"), (of(tools=["a:b"]), "its own tools")],
)
def test_a_recipe_that_cannot_be_played_is_refused(environment, message):
    with pytest.raises(UserError, match=message):
        load_recipe({"model": {"path": "some/model"}, "environment": environment})
