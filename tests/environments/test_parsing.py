import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truestep.data.tool_prompts import Abilities, calling, in_own_format
from truestep.environments import parsing
from truestep.environments.parsing import Said, bare_json, harmony, python, python_or_json, tagged

TOOLS = {"f": {"x": {"type": "string"}, "n": {"type": "integer"}}}
F = {"name": "f", "arguments": {"x": "7", "n": 7}}
JSON = json.dumps(F)


@pytest.mark.parametrize(
    ("reader", "text", "said"),
    [
        (tagged, f"Well.\n<tool_call>{JSON}</tool_call>\n<tool_call>{JSON}</tool_call>", Said("Well.", None, [F, F])),
        (tagged, f"<think><tool_call>{JSON}</tool_call></think>No.", Said("No.", f"<tool_call>{JSON}</tool_call>")),
        (tagged, "<think>Unfinished <tool_call>", Said("", "Unfinished <tool_call>")),
        (
            tagged,
            "<tool_call>f<arg_key>x</arg_key><arg_value>7</arg_value>"
            "<arg_key>n</arg_key><arg_value>7</arg_value></tool_call>",
            Said("", None, [F]),
        ),
        (tagged, '<|tool_call>call:f{x:<|"|>7<|"|>,n:7}<tool_call|>', Said("", None, [F])),
        (
            harmony,
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x":"7","n":7}',
            Said("", None, [F]),
        ),
        (bare_json, f"<|python_tag|>{JSON.replace('arguments', 'parameters')}", Said("", None, [F])),
        (bare_json, f"So:\n```json\n[{JSON}]\n```", Said("So:", None, [F])),
        (bare_json, '{"name": "Emma", "age": 3}', Said('{"name": "Emma", "age": 3}')),
        (python, "Let me see.\nf('7', n=7)\nThat's it.", Said("Let me see.", None, [F])),
        (python, '```python\nf(\n  x="7",\n  n=7,\n)\n```', Said("", None, [F])),
        (python, "Use\nprint(3)\nto print.", Said("Use\nprint(3)\nto print.")),
        (python, "sqrt(2) is 1.41 (about)", Said("sqrt(2) is 1.41 (about)")),
        (python, "So.<|tool_call_start|>[f('7', 7)]<|tool_call_end|>Wait.", Said("So.", None, [F])),
        (python, 'f("""\n```\n""")', Said("", None, [{"name": "f", "arguments": {"x": "\n```\n"}}])),
        (python_or_json, JSON, Said("", None, [F])),
    ],
)
def test_what_a_turn_says(reader, text, said):
    assert parsing.read(text, reader, TOOLS) == said


@pytest.mark.parametrize(
    ("reader", "text"),
    [
        (tagged, '<tool_call>{"arguments": {}}</tool_call>'),
        (tagged, "<tool_call>[1]</tool_call>"),
        (tagged, '<tool_call>{"name": "f", "arguments": 3}</tool_call>'),
        (tagged, f"<tool_call>{'[' * 100_000}</tool_call>"),
        (tagged, "<tool_call><function=f><parameter=n>{(0, 1): 2}</parameter></function></tool_call>"),
        (bare_json, '{"name": "f", "arguments": {'),
        (bare_json, JSON.replace('"7"', "[" * 600 + "]" * 600)),
        (python, "f(x=open('secret'))"),
        (python, "f(1, x=2)"),
        (python, "f(x='a') + 1"),
        (python, "f(x='a')\nf(x="),
    ],
    ids=lambda value: getattr(value, "__name__", value)[:30],
)
def test_a_malformed_call_is_no_call(reader, text):
    said = parsing.read(text, reader, TOOLS)
    assert said.problem and not said.calls


def test_the_thought_before_a_malformed_call_stays_a_thought():
    text = "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant to=functions.f<|message|>{a"
    said = parsing.read(text, harmony, TOOLS)
    assert (said.content, said.thought, said.calls) == ("{a", "hmm", []) and said.problem


_PIECES = [
    "f(",
    ")",
    "x=",
    '"',
    "{",
    "}",
    "[",
    "]",
    '"name"',
    ":",
    ",",
    "\n",
    "\0",
    "1",
    "**",
    "<tool_call>",
    "</tool_call>",
]


@given(st.lists(st.sampled_from([*_PIECES, "<|message|>", "to=", "call:", "<function=", ">", "\ud800"])).map("".join))
def test_no_text_makes_a_reader_raise(text):
    for reader in parsing.NATIVE_READERS:
        assert isinstance(parsing.read(text, reader, TOOLS).content, str)


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(["```", "<tool_call>", "a\n```\nb"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


@given(_VALUES, st.sampled_from(["python", "json"]))
def test_our_formats_read_back_what_they_write(value, style):
    call = {"name": "f", "arguments": {"x": value}}
    (written,) = in_own_format([calling([call])], [], style, Abilities(False, False, False, True, True))
    assert parsing.read(written["content"], python_or_json, TOOLS).calls == [call]
