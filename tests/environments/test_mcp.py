"""Tools of real MCP servers."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import toy
import yaml
from playground import add

from truestep import UserError
from truestep.data.images import open_image
from truestep.environments import parsing
from truestep.environments.config import EnvironmentConfig
from truestep.environments.environment import Environment
from truestep.environments.host import Host
from truestep.environments.jobs import Job
from truestep.recipes.load import dump_recipe, load_recipe
from truestep.records import Row
from truestep.system.network import free_port

SERVER = str(Path(__file__).parents[1] / "mcp_server.py")
SECRET = "sk-0123456789"


def call(environment, name, /, **arguments):
    return environment.submit(Job(Host.use_tool, (0, name, arguments), 0), None).result()


def text(environment, name, /, **arguments):
    return call(environment, name, **arguments).messages[0]["content"]


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def listening(transport, port):
    def accepts():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    with subprocess.Popen([sys.executable, SERVER, transport, str(port)]) as process:
        try:
            wait_until(accepts)
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shutil.copy(SERVER, (folder := tmp_path_factory.mktemp("my recipes")) / "a server.py")
    return folder


@pytest.fixture(scope="module")
def served(folder):
    (folder / "r.yaml").write_text(
        """
model: {path: m}
environment:
  timeout: 3
  mcp:
    - command: python 'a server.py' $(id);*
      env: {SHOP_TOKEN: "${MY_TOKEN}"}
    - {command: [a server.py, paged], prefix: p_}
"""
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_TOKEN", SECRET)
        patch.setenv("NOT_GIVEN", "mine")
        with Environment(load_recipe(folder / "r.yaml").environment) as environment:
            yield environment
            pid = int(text(environment, "whoami").split("|")[0])
            environment.submit(Job(Host.use_tool, (0, "act", {"how": "wait"}), 0), None)
        assert is_gone(pid)  # though a call was under way


def test_a_command_runs_beside_its_recipe_without_a_shell_and_with_only_the_variables_named(served, folder):
    _, *told = text(served, "whoami").split("|")
    assert told == [str(folder), "${MY_TOKEN}", str(len(SECRET)), "None", "$(id);*"]


def test_every_page_of_tools_is_offered_under_its_prefix(served):
    assert served.tool_names == ["act", "add", "path-length", "whoami", "p_copy", "p_z.last"]
    assert text(served, "p_copy", **{"from": 1}) == "copy {'from': 1}"


def test_each_kind_of_content_becomes_a_reply(served):
    assert text(served, "add", a="1", b=2) == "3"
    assert text(served, "act", how="structured") == '{"é": [1]}'
    assert text(served, "act", how="resources") == "Held.\n[more](a://c)\n[audio/wav content left out]"
    reply = call(served, "act", how="draw")
    assert [part.get("text") for part in reply.messages[0]["content"]] == ["Look:", None]
    assert open_image(reply.images[0]).size == (32, 48)


def test_a_servers_error_is_told_from_the_models_mistake(served):
    refused, wrong = (
        call(served, "act", how="refuse"),
        call(served, "path-length", points=[{"x": "a", "y": 1}], unit=None),
    )
    assert (refused.kind, refused.message) == ("error", "Out of stock.")
    assert wrong.kind == "misuse" and "'points.0.x'" in wrong.message


def test_a_slow_call_times_out_and_a_server_that_dies_is_started_again(served):
    before = text(served, "whoami").split("|")[0]
    assert call(served, "act", how="wait").kind == "timeout" and text(served, "whoami").startswith(f"{before}|")
    lost = call(served, "act", how="exit")
    assert lost.kind == "crash" and "environment.mcp.0 went away" in lost.summary
    assert "acting: exit ${MY_TOKEN}" in lost.traceback and SECRET not in str(lost)
    assert not text(served, "whoami").startswith(f"{before}|")


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3_coder", "llama3_1", "gptoss", "gemma4", "glm4moe"])
def test_every_template_takes_a_servers_schemas(served, agent, name):
    schemas = served.tools_of(Row("Q"))
    written = agent(name)[1].apply_chat_template([{"role": "user", "content": "Q"}], tools=schemas, tokenize=False)
    assert name == "smollm2" or ("path-length" in written and "dry-run" in written and "$ref" not in written)


def test_names_that_are_none_in_python_can_be_called_in_its_format():
    tools = {"get-time": {"from": {}, "dry-run": {}}, "a/b": {}}
    said = parsing.read('get-time(from="get-time(", dry-run=-1)\na/b()\nget-time(2)', parsing.python, tools)
    assert [(call["name"], call["arguments"]) for call in said.calls] == [
        ("get-time", {"from": "get-time(", "dry-run": -1}),
        ("a/b", {}),
        ("get-time", {"from": 2}),
    ]
    assert parsing.read("a/b()\nget-time(from=", parsing.python, tools).problem


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ("{url: 'http://localhost/mcp', headers: {Authorization: Bearer abc}}", "Authorization holds a secret"),
        ("'http://localhost/mcp?api_key=abc'", "api_key holds a secret"),
        ("{command: s.py, env: {GITHUB_TOKEN: abc}}", "GITHUB_TOKEN holds a secret"),
        ("s.py --api-key abc", "api-key holds a secret"),
        ("s.py postgres://me:abc@localhost/db", "a URL in it holds a secret"),
        ("{command: s.py, env: {GITHUB_PAT: abc}}", "GITHUB_PAT holds a secret"),
        ("{url: 'http://localhost/mcp', headers: {X-Mine: Bearer abc}}", "it holds a secret"),
        ("[bridge, --header, 'X-Api-Key: abc']", "X-Api-Key holds a secret"),
        ("'http://abc@localhost/mcp'", "a URL in it holds a secret"),
        ("'localhost:8000/mcp'", "begins with http://"),
        ("python, s.py", "python alone is no server"),
        ("A=1 python s.py", "without a shell"),
        ("ws://localhost", "give a URL such as"),
        ("{command: npx, args: [x]}", "give command as a list"),
        ("{tools: [a]}", "either a command or a url"),
    ],
)
def test_a_server_that_is_written_wrongly_is_refused_without_its_secret(server, message, tmp_path):
    (tmp_path / "r.yaml").write_text(f"model: {{path: m}}\nenvironment: {{mcp: [{server}]}}")
    with pytest.raises(UserError, match=message) as raised:
        load_recipe(tmp_path / "r.yaml")
    assert "abc" not in str(raised.value)


def test_a_written_recipe_names_the_same_servers(tmp_path):
    servers = ["http://localhost:1/mcp", ["s.py", "--sort-key", "name"], {"command": "s.py", "cwd": "below"}]
    servers[1] += ["--header", "Authorization: Bearer ${KEY}", "postgres://me@localhost/db"]
    (tmp_path / "r.yaml").write_text(yaml.dump({"model": {"path": "m"}, "environment": {"mcp": servers}}))
    recipe = load_recipe(tmp_path / "r.yaml", ["environment.mcp.0.prefix=a_"])
    assert [server.cwd for server in recipe.environment.mcp] == [None, str(tmp_path), str(tmp_path / "below")]
    (tmp_path / "again.yaml").write_text(dump_recipe(recipe))
    assert load_recipe(tmp_path / "again.yaml").environment == recipe.environment


def test_a_variable_that_is_not_set_is_named():
    with pytest.raises(UserError, match=r"environment\.mcp\.0: the variable NO_SUCH is not set"):
        Environment(EnvironmentConfig(mcp=["s.py ${NO_SUCH}"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"mcp": [["python", "-c", "import no_such"]]}, r"(?s)mcp\.0 ended before.*No module named 'no_such'"),
        ({"mcp": ["no-such-program"]}, "cannot be started.*no-such-program"),
        ({"mcp": [{"command": "sleep 600", "start_timeout": 0.2}]}, "did not list its tools in 0.2 s"),
        ({"mcp": [f"http://127.0.0.1:{free_port('127.0.0.1')}/mcp"]}, "cannot be reached at"),
        ({"mcp": [{"command": [SERVER], "tools": ["ad"]}]}, "has no 'ad'. Did you mean 'add'"),
        ({"mcp": [[SERVER]], "tools": [add]}, "two tools are named 'add'"),
    ],
)
def test_a_server_that_cannot_be_used_stops_the_start_and_leaves_no_process(environment, message):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(UserError, match=message):
        Environment(EnvironmentConfig(**environment))
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
def test_a_url_gets_its_headers_and_may_come_back_but_not_stay_away(monkeypatch):
    monkeypatch.setenv("MY_KEY", SECRET)
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port('127.0.0.1')}")
    port, old_port = free_port("127.0.0.1"), free_port("127.0.0.1")
    headers = {"Authorization": "Bearer ${MY_KEY}"}
    servers = [
        {"url": f"http://127.0.0.1:{port}/mcp", "headers": headers, "start_timeout": 5},
        {"url": f"http://127.0.0.1:{old_port}/sse", "tools": ["add"], "prefix": "old_"},
    ]
    with listening("sse", old_port):
        with listening("streamable-http", port):
            environment = Environment(EnvironmentConfig(mcp=servers))
            told, total = text(environment, "whoami").split("|"), text(environment, "old_add", a=1, b=2)
        with environment:
            assert (told[2:4], total) == (["Bearer ${MY_KEY}", "20"], "3")
            assert call(environment, "add", a=1, b=2).kind == "crash"
            with listening("streamable-http", port):
                assert text(environment, "add", a=1, b=2) == "3"
                assert call(environment, "act", how="exit").kind == "crash"
            assert "lost its server for good" in call(environment, "add", a=1, b=2).summary


@pytest.mark.slow
def test_a_server_that_hangs_is_replaced():
    with Environment(EnvironmentConfig(mcp=[[SERVER]], timeout=2)) as environment:
        pid = int(text(environment, "whoami").split("|")[0])
        assert "stopped answering" in call(environment, "act", how="jam").summary
        assert is_gone(pid) and text(environment, "add", a=1, b=2) == "3"


@pytest.mark.slow
def test_a_kill_of_the_run_ends_its_servers_and_their_children():
    program = f"""
import time
from truestep.environments.mcp.config import McpConfig
from truestep.environments.mcp.servers import Servers
servers = Servers([McpConfig(command=[{SERVER!r}])], 600, 8000)
for name, arguments in (("whoami", {{}}), ("act", {{"how": "spawn"}})):
    print(servers.call(name, arguments).result().messages[0]["content"].split("|")[0], flush=True)
servers.call("act", {{"how": "jam"}}).result()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as run:
        pids = [int(run.stdout.readline()) for _ in range(2)]
        os.kill(run.pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.slow
def test_a_run_trains_on_a_servers_tools_but_not_on_its_death_and_notices_a_change(play, tmp_path, monkeypatch, caplog):
    def say(step, row, episode, turn):
        return "3" if turn else 'act("exit")' if step == 2 else 'path-length([{"x": 1, "y": 2}], unit="m")\nwhoami()'

    monkeypatch.setenv("MY_TOKEN", SECRET)
    file = Path(shutil.copy(SERVER, tmp_path))
    environment = {"mcp": [{"command": [str(file)], "env": {"SHOP_TOKEN": "${MY_TOKEN}"}}]}
    result = play(say, environment, steps=2)
    lines = toy.samples(result)
    assert {line["messages"][-3]["content"] for line in lines} == {"1 m"}
    assert len({line["messages"][-2]["content"] for line in lines}) == 1  # one process
    assert [line["failed_episode_share"] for line in result.metrics] == [0, 1] and "acting: exit" in caplog.text
    assert not [path for path in result.path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert play(say, environment, steps=3).metrics[-1]["failed_episode_share"] == 0
    file.write_text(file.read_text().replace("Measures.", "Counts."))
    with pytest.raises(UserError, match=r"(?s)depends on mcp_server\.py.*depends on the server's list"):
        play(say, environment, steps=4)
