"""Chat messages, from the forms in which files hold them to the one form that templates get."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from truestep.errors import UserError
from truestep.records import Message

IMAGE_MARKER = "<image>"
_ROLES = ("system", "developer", "user", "assistant", "tool")
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{(?=.*["']role["']\s*:)(?=.*["']content["']\s*:)""", re.DOTALL)
_EXAMPLE = '{"role": "user", "content": "..."}'


def holds_messages(value: Any) -> bool:
    """Also true of messages that were written out as a string, as a table's cell holds them."""
    if isinstance(value, str):
        return _WRITTEN_OUT.match(value) is not None
    return isinstance(value, list) and any(isinstance(item, Mapping) and "role" in item for item in value)


def parse_written_out(text: str, column: str) -> Any:
    """Reads JSON, or the Python literal that pandas writes in its place."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(f"column '{column}' starts as JSON but is not valid ({error}). Correct it.") from error


def read_messages(value: Any, column: str) -> tuple[list[Message], list[Any]]:
    """Returns the messages, in which an image is a bare `{"type": "image"}`, and the images taken out of them."""
    items = parse_written_out(value, column) if isinstance(value, str) else value
    if not isinstance(items, list):
        raise UserError(f"column '{column}' is {items!r:.60}. Give a list of messages such as {_EXAMPLE}.")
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
    message = _without_nulls(item)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise UserError(f"{where} has no role. Write it as {_EXAMPLE}.")
    role = message["role"].strip().lower()
    if role not in _ROLES:
        raise UserError(f"{where} has the role {message['role']!r:.40}. Use one of {', '.join(_ROLES)}.")
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list):
        content = [_read_part(part, where, images) for part in content]
    elif type(content) in (int, float):
        content = str(content)
    elif not isinstance(content, str):
        raise UserError(f"{where} has no text as its content. Write it as {_EXAMPLE}.")
    return message | {"role": role, "content": content}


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


def _without_nulls(value: Any) -> Any:
    """Arrow gives every message the keys of all the others, and templates test for a key, not for its value."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
