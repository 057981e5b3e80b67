"""verl's tool configs, with the real package."""

import os
import subprocess
import sys
from pathlib import Path

import agents
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toy
import transformers
from verl_scripts import translated, words

from truestep import UserError
from truestep.cli import verl
from truestep.compat.verl.translate import translate
from truestep.data.images import open_image
from truestep.environments.config import EnvironmentConfig
from truestep.environments.environment import Environment
from truestep.environments.host import Host
from truestep.environments.jobs import Job
from truestep.environments.verl.session import Call, use_tool

PACKAGE = Path(sys.prefix) / "verl"
needs_verl = pytest.mark.skipif(not PACKAGE.is_dir(), reason="the Makefile installs verl there")

TURN = "@rollout.multi_turn"
WITH_TOOLS = f"{TURN}.tool_config_path=tools.yaml @rollout.agent.default_agent_loop=tool_agent"
FILES = {
    "tools.yaml": """\ufefftools:\r
  - class_name: "shop.checker.Checker"\r
    config: {type: native, praise: "${oc.env:PRAISE,Right}"}\r
    tool_schema:\r
      type: function\r
      function:\r
        name: check\r
        description: Checks.\r
        parameters: {type: object, properties: {answer: {type: string, description: Yours.}}, required: [answer]}\r
""",
    "shop/checker.py": """
import threading
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse
from verl.utils.reward_score import gsm8k
from verl.utils.rollout_trace import rollout_trace_op

class Checker(BaseTool):
    truths = {}

    async def create(self, instance_id=None, create_kwargs=None):
        instance_id, response = await super().create(instance_id)
        self.truths[instance_id] = create_kwargs["truth"]
        return instance_id, response

    @rollout_trace_op
    async def execute(self, instance_id, parameters, agent_data):
        if parameters["answer"] == "raise":
            raise RuntimeError("no such answer")
        agent_data.extra_fields.setdefault("seen", []).append((agent_data.assistant_turns, len(agent_data.messages)))
        agent_data.extra_fields |= {"lock": threading.Lock(), "own": self, "instance": instance_id}
        agent_data.extra_fields.setdefault("instances", []).append(instance_id)
        agent_data.extra_fields["unreleased"] = sum(map(self.truths.__contains__, agent_data.extra_fields["instances"]))
        score = gsm8k.compute_score("#### " + parameters["answer"], self.truths[instance_id])
        return ToolResponse(text=self.config["praise"] if score else "Wrong"), score - 0.25, {}

    async def release(self, instance_id):
        del self.truths[instance_id]
""",
    "functions.py": '''
from verl.tools.function_tool import function_tool

@function_tool("count")
def count_to(end: int):
    """Counts.

    Args:
        end: The last.
    """
    return {"numbers": list(range(end))}, 0.5
''',
    "pictures.py": """
import PIL.Image
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse

@function_tool(schema={"type": "function", "function": {"name": "draw", "description": "Draws."}})
async def draw():
    return ToolResponse(text="Red.", image=[PIL.Image.new("RGB", (8, 4), "red"), None])
""",
    "reward.py": """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    told = {name: repr(value) for name, value in extra_info.items()}
    return {"score": len(solution_str), "response": solution_str, **told}
""",
}


def call(name, argument, value):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"{argument}": {value}}}}}\n</tool_call>'


def write_rows(*rows):
    shared = {"data_source": "mine", "reward_model": {"ground_truth": "3"}, "agent_name": "tool_agent"}
    extra = {"tools_kwargs": {"check": {"create_kwargs": {"truth": "3"}}}, "tool_selection": None}
    table = [
        shared
        | {"prompt": [{"role": "user", "content": "Q"}]}
        | row
        | {"extra_info": extra | row.get("extra_info", {})}
        for row in rows
    ]
    pq.write_table(pa.Table.from_pylist(table), "train.parquet")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", [*sys.path, str(PACKAGE)])
    Path("shop").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text, newline="")


@pytest.mark.parametrize(
    ("limits", "turns"),
    [("", 100), (f"{TURN}.max_assistant_turns=4", 4), (f"{TURN}.max_assistant_turns=4 {TURN}.max_user_turns=2", 3)],
)
def test_the_limits_are_verls(limits, turns):
    environment = translated(f"{WITH_TOOLS} data.max_response_length=100 {limits}").recipe.environment
    assert (environment.max_turns, environment.max_tokens, environment.max_reply_characters) == (turns, 100, 256)
    assert environment.verl.tool_config_path == os.path.abspath("tools.yaml")


def test_it_is_the_agent_of_a_row_that_gives_it_tools():
    script = words(f"data.train_files=train.parquet {TURN}.enable=True {TURN}.tool_config_path=tools.yaml")
    write_rows({"agent_name": None})
    without = translate(script, has_vllm=True)
    assert not without.recipe.environment.plays and "no row gets these tools" in str(without.notices)
    write_rows({"agent_name": None}, {})
    assert translate(script, has_vllm=True).recipe.environment.verl.default_agent_loop == "single_turn_agent"


def test_what_differs_is_said():
    notices = str(translated(f"{WITH_TOOLS} {TURN}.max_parallel_calls=2 {TURN}.format=hermes").notices)
    assert all(part in notices for part in ("run in order", "whichever format", "60 seconds", "last turn"))


@needs_verl
@pytest.mark.slow
def test_a_script_with_both_kinds_of_tools_trains_by_verls_rules_and_notices_an_edit(run, tmp_path, monkeypatch):
    path = agents.save_agent(tmp_path / "model", "qwen2_5")
    turns = [
        [call("check", "answer", 2) + call("count", "end", 1), call("check", "answer", 3), "It is 3."],
        [call("count", "end", 99), call("check", "answer", 3), call("count", "end", 1)],
        [call("check", "answer", 3)],
        [call("check", "answer", '"raise"'), "<tool_call>\n{oops\n</tool_call>"],
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    agents.dictate(monkeypatch, tokenizer, lambda step, row, episode, turn: turns[row][turn] + "<|im_end|>")
    monkeypatch.setattr(verl, "has_vllm", lambda: False)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    write_rows({}, {"extra_info": {"tool_selection": ["count"]}}, {"agent_name": None}, {})
    script = words(f"""
        algorithm.adv_estimator=grpo data.train_files=train.parquet data.val_files=null data.shuffle=False
        data.train_batch_size=4 @actor.ppo_mini_batch_size=4 data.max_prompt_length=2000 data.max_response_length=900
        @model.path={path} @rollout.n=2 trainer.n_gpus_per_node=1 trainer.default_local_dir=run
        reward.custom_reward_function.path=reward.py {TURN}.enable=True {TURN}.tool_config_path=tools.yaml
        {TURN}.function_tool_path=functions.py {TURN}.max_assistant_turns=3 {TURN}.max_tool_response_length=20
    """)
    Path("printed.yaml").write_text(run("verl", "--print", *script, "trainer.total_epochs=1"))
    run("train", "printed.yaml", "environment.workers=1", "scoring.in_process=true")

    lines = toy.lines(tmp_path / "run/samples/step-000001.jsonl")[::2]
    told = [{key.partition("/")[2]: value for key, value in line["extras"].items()} for line in lines]
    replies = [[message["content"] for message in line["messages"] if message["role"] == "tool"] for line in lines]
    assert replies[0] == ["Wrong", "Right"] and replies[1][0] == '{"numbers"...(truncated)..., 97, 98]}'
    assert (replies[2], replies[3]) == ([], ["{'error': 'no such answer'}"])
    assert [one["tool_rewards"] for one in told] == ["[-0.25, 0.75]", "[0.5, 0.0]", "[]", "[0.0]"]
    assert [one["num_turns"] for one in told] == ["6", "6", "2", "4"]
    assert [line["end_reason"] for line in lines] == ["answered", "max_turns", "answered", "answered"]
    assert (told[0]["seen"], told[0]["unreleased"]) == ("[(1, 2), (2, 4)]", "1") and "lock" not in told[0]
    assert [('"check"' in line["prompt"], '"count"' in line["prompt"]) for line in lines[:3]] == [
        (1, 1),
        (0, 1),
        (0, 0),
    ]
    for line, one in zip(lines, told, strict=True):
        assert one["response"] == tokenizer.decode(line["completion_ids"], skip_special_tokens=True)
        assert line["reward"] == len(one["response"])  # a call's own is only handed on
    assert toy.lines(tmp_path / "run/metrics.jsonl")[0]["logp_diff_abs_max"] < 1e-4

    Path("shop/checker.py").write_text(FILES["shop/checker.py"].replace("Wrong", "No"))
    refusal = run("verl", *script, "trainer.total_epochs=2", status=2)
    assert "depends on checker.py" in refusal and refusal.count("--allow-change") == 1


@needs_verl
@pytest.mark.slow
def test_a_tools_image_stands_before_its_text():
    config = EnvironmentConfig(verl={"function_tool_path": os.path.abspath("pictures.py")}, workers=1)
    with Environment(config) as environment:
        environment.submit(Job(Host.reset, (0, None, {"verl": config.verl}), 60), None).result()
        reply = environment.submit(Job(use_tool, (0, Call("draw", {}, [], 1, [], 256)), 60), None).result()
    assert [part.get("text") for part in reply.messages[0]["content"]] == [None, "Red."]
    assert open_image(reply.images[0]).size == (8, 4)


@needs_verl
@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shop.checker", "no.such", "cannot import no.such.Checker"),
        ("native", "mcp", "goes in environment.mcp"),
        ("    config", "\tconfig", r"cannot read .*tools.yaml .*line 3.* Save it as YAML in UTF-8.$"),
        (",Right", "", r"cannot fill in a value .*'PRAISE' not found.* Set it.$"),
        ("description: Checks.", "", r"tool_schema.function.description: Field required\). Correct it.$"),
    ],
)
def test_a_tool_config_that_cannot_be_used_is_named(old, new, message):
    Path("tools.yaml").write_text(FILES["tools.yaml"].replace(old, new))
    with pytest.raises(UserError, match=message):
        Environment(EnvironmentConfig(verl={"tool_config_path": os.path.abspath("tools.yaml")}))


def test_without_the_package_the_way_to_it_is_told():
    program = """
import sys
from truestep.environments.verl import loading
loading.find_spec = lambda name: None
loading.load_tools("tools.yaml", None)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install --no-deps verl" in done.stderr
