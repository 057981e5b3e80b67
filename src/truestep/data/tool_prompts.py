"""What an environment adds to every prompt, and our format of calls for a chat template that has none."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from truestep.data.messages import text_of, with_parsed_calls
from truestep.errors import UserError
from truestep.records import Message, Row

CallFormat = Literal["auto", "json", "python"]
Schema = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "array": "list", "object": "dict"}
_HOW = {
    "python": "Reply with a call, as tool(argument=value), or with the answer.",
    "json": 'Reply with a call, as {"name": "tool", "arguments": {"argument": value}}, or with the answer.',
}

MARK = "\ue000mark\ue001"  # private-use characters, which no template gives a meaning
PROBE_FUNCTION = {"name": "probe_tool", "arguments": {"probe_text": MARK}}
PROBE_TOOL: Schema = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"probe_text": {"type": "string", "description": "A text."}},
            "required": ["probe_text"],
        },
    },
}


@dataclass(frozen=True)
class ToolPrompt:
    """The default adds nothing."""

    format: CallFormat = "auto"
    tools_of: Callable[[Row], list[Schema]] | None = None  # None: there is no environment
    examples: Sequence[Message] = ()
    date: str | None = None


@dataclass(frozen=True)
class Abilities:
    """What a chat template writes, of what it is given."""

    tools: bool
    calls: bool
    several_calls: bool
    lone_replies: bool  # in the role `tool`, after no call
    system: bool

    @classmethod
    def of(cls, render: Callable[..., str]) -> "Abilities":
        def count(text: str, *messages: Message) -> int:
            with suppress(UserError):
                return render(list(messages), tools=[PROBE_TOOL]).count(text)
            return 0

        question, answer = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
        return cls(
            tools=count("probe_tool", question) > 0,
            calls=count(MARK, question, calling([PROBE_FUNCTION])) > 0,
            several_calls=count(MARK, question, calling([PROBE_FUNCTION] * 2)) > 1,
            lone_replies=count(MARK, question, answer, {"role": "tool", "name": "probe_tool", "content": MARK}) > 0,
            system=count(MARK, {"role": "system", "content": MARK}, question) > 0,
        )


def calling(functions: Sequence[Mapping[str, Any]], content: str = "") -> Message:
    """The assistant's message, for a template. Some insist on ids of nine characters."""
    calls = [{"type": "function", "id": call_id(n), "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})


def call_id(number: int) -> str:
    return f"call{number:05}"


def in_own_format(messages: list[Message], tools: Sequence[Schema], style: str, can: Abilities) -> list[Message]:
    """With the tools and the calls as text, and in roles that the template takes."""
    written: list[Message] = []
    before = ""
    for message in messages:
        role, text = message["role"], text_of(message)
        if message.get("tool_calls"):
            calls = [_written(call["function"], style) for call in with_parsed_calls(message)["tool_calls"]]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            written.append(rest | {"content": "\n".join(filter(None, [text, *calls]))})
        elif before == "tool" and role in ("tool", "user") and not can.lone_replies:  # roles may have to alternate
            written[-1] = {"role": "user", "content": f"{written[-1]['content']}\n{text}"}
        else:
            written.append({"role": "user", "content": text} if role == "tool" and not can.lone_replies else message)
        before = role
    return _with_description(written, _description(tools, style), can) if tools else written


def _with_description(messages: list[Message], description: str, can: Abilities) -> list[Message]:
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{text_of(first)}\n\n{description}"}, *rest]
    if can.system:
        return [{"role": "system", "content": description}, *messages]
    return [first | {"content": f"{description}\n\n{text_of(first)}"}, *rest]


def _description(tools: Sequence[Schema], style: str) -> str:
    functions = [tool.get("function", tool) for tool in tools]
    lines = [_signature(one) if style == "python" else json.dumps(one, ensure_ascii=False) for one in functions]
    return "\n".join(["Tools:", *lines, _HOW[style]])


def _signature(function: Mapping[str, Any]) -> str:
    parameters = function.get("parameters") or {}
    typed, notes = [], []
    for name, schema in (parameters.get("properties") or {}).items():
        shape = {key: value for key, value in schema.items() if key != "description"}
        kind = _TYPES.get(str(shape.get("type"))) if len(shape) == 1 else None
        typed.append(f"{name}: {kind or json.dumps(shape)}{'' if name in parameters.get('required', ()) else ' = ...'}")
        notes += [f"\n  {name}: {schema['description']}"] if schema.get("description") else []
    return f"{function.get('name')}({', '.join(typed)}): {function.get('description', '')}{''.join(notes)}"


def _written(function: Mapping[str, Any], style: str) -> str:
    name, arguments = function.get("name"), function["arguments"]
    if style == "json" or not isinstance(arguments, Mapping):
        return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    values = (json.dumps(v, ensure_ascii=False) if isinstance(v, str) else repr(v) for v in arguments.values())
    return f"{name}({', '.join(f'{key}={value}' for key, value in zip(arguments, values, strict=True))})"
