"""Chat messages, from the forms in which files hold them to the one form that templates get."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from truestep.data.prompt_template import as_json
from truestep.errors import UserError
from truestep.records import Message

IMAGE_MARKER = "<image>"
_ROLES = ("system", "developer", "user", "assistant", "tool")
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{(?=.*["']role["']\s*:)(?=.*["']content["']\s*:)""", re.DOTALL)
_SPEAKERS = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}  # ShareGPT's
_SHAREGPT_WRITTEN_OUT = re.compile(
    r"""\s*\[\s*\{(?=.*["']from["']\s*:\s*["'](?:human|user|gpt)["'])(?=.*["']value["']\s*:)""", re.DOTALL
)
EXAMPLE = '{"role": "user", "content": "..."}'
DOUBLE_BACKSLASHES = r"Write each backslash twice in JSON, as in \\frac."


def holds_messages(value: Any) -> bool:
    """Also true of messages that were written out as a string, as a table's cell holds them."""
    if isinstance(value, str):
        return _WRITTEN_OUT.match(value) is not None
    return isinstance(value, list) and any(map(_is_message, value))


def holds_sharegpt(value: Any) -> bool:
    if isinstance(value, str):
        return _SHAREGPT_WRITTEN_OUT.match(value) is not None
    return isinstance(value, list) and any(
        isinstance(item, Mapping) and "value" in item and _role(item.get("from")) for item in value
    )


def holds_turns(value: Any) -> bool:
    return holds_messages(value) or holds_sharegpt(value)


def _is_message(item: Any) -> bool:
    """Not a reply's JSON that happens to have a `role`."""
    return isinstance(item, Mapping) and "role" in item and ("content" in item or bool(_role(item["role"])))


def _role(speaker: Any) -> str | None:
    name = str(speaker).strip().lower()
    return name if name in _ROLES else _SPEAKERS.get(name)


def parse_written_out(text: str, column: str) -> Any:
    """Reads JSON, or the Python literal that pandas writes in its place."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            remedy = DOUBLE_BACKSLASHES if "escape" in str(error) else "Correct it."
            raise UserError(f"column '{column}' starts as JSON but is not valid ({error}). {remedy}") from error


def read_messages(value: Any, column: str) -> tuple[list[Message], list[Any]]:
    """Returns the messages, in which an image is a bare `{"type": "image"}`, and the images taken out of them."""
    items = parse_written_out(value, column) if isinstance(value, str) else value
    if not isinstance(items, list):
        raise UserError(f"column '{column}' is {items!r:.60}. Give a list of messages such as {EXAMPLE}.")
    images: list[Any] = []
    where = f"column '{column}', message"
    return [_read_message(item, f"{where} {number}", images) for number, item in enumerate(items, 1)], images


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", IMAGE_MARKER) for part in content)


def _read_message(item: Any, where: str, images: list[Any]) -> Message:
    message = without_nulls(item)
    if isinstance(message, dict) and "from" in message and "role" not in message:
        message = _from_sharegpt(message, where)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise UserError(f"{where} has no role. Write it as {EXAMPLE}.")
    if not (role := _role(message["role"])):
        raise UserError(f"{where} has the role {message['role']!r:.40}. Use one of {', '.join(_ROLES)}.")
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list):
        content = [_read_part(part, where, images) for part in content]
    elif type(content) in (int, float):
        content = str(content)
    elif not isinstance(content, str):
        raise UserError(f"{where} has no text as its content. Write it as {EXAMPLE}.")
    return message | {"role": role, "content": content}


def _from_sharegpt(turn: dict[str, Any], where: str) -> Message:
    speaker, value = turn.pop("from"), turn.pop("value", None)
    if speaker != "function_call":
        return turn | {"role": speaker, "content": value}
    calls = json_or_text(value)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise UserError(f'{where} calls {value!r:.60}. Write it as {{"name": "...", "arguments": {{...}}}}.')
    return turn | {"role": speaker, "tool_calls": [{"type": "function", "function": call} for call in calls]}


def with_parsed_calls(message: Message) -> Message:
    """Templates take a call's arguments as a mapping, where OpenAI's format has their JSON."""
    if "tool_calls" not in message:
        return message
    calls = json_or_text(message["tool_calls"]) or []
    if not isinstance(calls, list) or not all(
        isinstance(c, dict) and isinstance(c.get("function", c), dict) for c in calls
    ):
        raise UserError(f'tool_calls is {calls!r:.60}. Give a list such as [{{"function": {{"name": "..."}}}}].')
    parsed = []
    for call in calls:
        function = call.get("function", call)
        function = function | {"arguments": json_or_text(function.get("arguments") or {})}
        parsed.append(call | {"type": "function", "function": function})
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"tool_calls": parsed} if parsed else rest


def with_written_calls(message: Message) -> Message:
    """Undoes `with_parsed_calls`, for the few templates that take the arguments as text, such as DeepSeek-V3's."""
    calls = []
    for call in with_parsed_calls(message).get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        written = arguments if isinstance(arguments, str) else as_json(arguments)
        calls.append(call | {"function": call["function"] | {"arguments": written}})
    return message | {"tool_calls": calls} if calls else message


def weight_of(message: Message) -> Any:
    """OpenAI's format marks a turn that is not to be learnt with `weight: 0`, and others with `loss` or `train`."""
    return next((json_or_text(message[key]) for key in ("weight", "loss", "train") if key in message), 1)


def json_or_text(value: Any) -> Any:
    """What a string spells out, if it does. Anything else stays as it is."""
    try:
        return parse_written_out(value, "") if isinstance(value, str) else value
    except UserError:
        return value


def _read_part(part: Any, where: str, images: list[Any]) -> dict[str, Any]:
    fields = {"text": part} if isinstance(part, str) else part if isinstance(part, dict) else {}
    kind = fields.get("type", "image" if "image" in fields else "text")
    if kind == "text" and isinstance(fields.get("text"), str):
        return {"type": "text", "text": fields["text"]}
    if kind not in ("image", "image_url"):
        raise UserError(f"{where} has the part {part!r:.80}. Only text and images are supported; remove it.")
    if any(fields.get(key) for key in ("image", "image_url", "url", "path", "bytes")):
        images.append(fields)
    return {"type": "image"}


def without_nulls(value: Any) -> Any:
    """Arrow gives every message the keys of all the others, and templates test for a key, not for its value."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
