"""Tools that bring their own name and schema."""

import jsonschema
import pytest
import toy
from pydantic import BaseModel

from truestep import UserError
from truestep.environments.config import EnvironmentConfig
from truestep.environments.described import DescribedTool, Description, WrongArguments
from truestep.environments.environment import Environment

NUMBERS = {"properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
PLUS = DescribedTool(Description("plus", "Adds.", NUMBERS), lambda given: given["a"] + given["b"])


class Tally:
    def __init__(self):
        self.described_tools = [DescribedTool(Description("reset", "Counts on."), self._count)]

    def reset(self, **row):
        self.count = 0

    async def _count(self, arguments):
        self.count += 1
        return self.count


class Point(BaseModel):
    title: int


class Tree(BaseModel):
    at: Point
    twigs: list["Tree"] = []


class Planting(BaseModel):
    tree: Tree
    size: int | None = None
    label: str = ""


def test_a_plain_tool_and_an_instances_bring_their_own_names_and_schemas(play):
    turns = ['plus("1", b=2)\nreset()\nreset()\nplus(a=1)\nplus("x", 1)', "3"]
    line, _ = toy.samples(play(turns, {"tools": [PLUS], "factory": Tally}))[:2]
    replies = [message["content"] for message in line["messages"] if message["role"] == "tool"]
    assert replies[:3] == ["3", "1", "2"] and "required argument: 'b'" in replies[3] and "valid integer" in replies[4]
    assert "plus(a: int, b: int): Adds.\nreset(): Counts on." in line["prompt"]


def test_two_described_tools_cannot_share_a_name():
    with pytest.raises(UserError, match="two tools are named 'plus'"):
        Environment(EnvironmentConfig(tools=[PLUS, PLUS], in_process=True))


def test_references_are_written_out_until_they_repeat():
    parameters = Description("plant", "", Planting.model_json_schema()).schema["function"]["parameters"]
    assert "$" not in str(parameters) and "Planting" not in str(parameters)
    assert parameters["properties"]["tree"]["properties"]["twigs"]["items"] == {"type": "object"}
    is_valid = jsonschema.Draft202012Validator(parameters).is_valid
    assert is_valid({"tree": {"at": {"title": 1}}}) and not is_valid({"tree": {"at": {"title": "x"}}})


def test_arguments_are_cast_to_the_schemas_types():
    description = Description("plant", "", Planting.model_json_schema() | {"additionalProperties": False})
    assert description.checked({"tree": {}, "size": "7", "label": 7}) == {"tree": {}, "size": 7, "label": "7"}
    for wrong in ({"tree": 1}, {"tree": {}, "size": "x"}, {"tree": {}, "sise": 1}):
        with pytest.raises(WrongArguments):
            description.checked(wrong)
