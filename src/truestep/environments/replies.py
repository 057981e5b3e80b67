"""Turns whatever an environment returns into plain data of a bounded size, before it leaves its process."""

import math
import numbers
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from truestep.data.images import to_image_ref
from truestep.data.messages import holds_messages, parts_of, read_messages
from truestep.errors import UserError
from truestep.records import ImageRef, Message, Observation
from truestep.rewards.results import WrongResult
from truestep.system.safe_json import native


@dataclass(frozen=True)
class Reply:
    messages: list[Message] = field(default_factory=list)
    images: list[ImageRef] = field(default_factory=list)  # one for each image part
    reward: float | None = None
    done: bool = False


def tool_reply(name: str, limit: int, result: Any) -> Reply:
    given = _as_observation(result)
    content = "" if given is result and given.content is None else _as_content(given.content)
    return _reply([{"role": "tool", "name": name, "content": content}], given, limit)


def error_reply(name: str | None, limit: int, problem: str) -> Reply:
    """In the form that TRL gives an exception."""
    message = {"role": "tool", "name": name} if name else {"role": "tool"}
    return Reply([message | {"content": str({"error": _cut(problem, limit)})}])


def user_reply(limit: int | None, result: Any) -> Reply:
    """Of `respond` or `reset`. It has no message for None."""
    given = _as_observation(result)
    content = [given.content] if isinstance(given.content, Mapping) and "role" in given.content else given.content
    if content is None or (isinstance(content, list) and (not content or holds_messages(content))):
        return _reply(content or [], given, limit)
    if not isinstance(content, str | int | float) and isinstance(_as_content(content), str):
        raise WrongResult(f"returned {reprlib.repr(content)}. Return text, messages, None or a truestep.Observation")
    return _reply([{"role": "user", "content": _as_content(content)}], given, limit)


def _as_observation(result: Any) -> Observation:
    return result if isinstance(result, Observation) else Observation(result)


def _as_content(value: Any) -> str | list[Any]:
    if isinstance(value, Image.Image):
        return [{"type": "image", "image": value}]
    return value if isinstance(value, list) and value and all(map(_is_part, value)) else str(value)


def _is_part(item: Any) -> bool:
    """A record of the tool's own may have a `type` too."""
    if not isinstance(item, Mapping) or (kind := item.get("type")) not in ("text", "image", "image_url"):
        return False
    return set(item) == {"type", kind} and (kind != "text" or isinstance(item["text"], str))


def _reply(messages: list[Any], given: Observation, limit: int | None) -> Reply:
    if not ((reward := native(given.reward)) is None or (isinstance(reward, numbers.Real) and math.isfinite(reward))):
        raise WrongResult(f"gave {reprlib.repr(reward)} as a reward. Give a finite number, or None")
    try:
        messages, images = read_messages(messages, "reply")
    except UserError as error:
        raise WrongResult(f"returned what cannot be used: {str(error).rstrip('.')}") from error
    parts = [part for message in messages for part in parts_of(message)]
    if sum(part["type"] == "image" for part in parts) != len(images):
        raise WrongResult('returned an image part without an image. Write it as {"type": "image", "image": ...}')
    if limit and (size := sum(len(part.get("text", "")) for part in parts)) > limit:
        messages = [_shrunk(message, limit / size) for message in messages]
    reward = None if reward is None else float(reward)
    return Reply(messages, [to_image_ref(image, Path()) for image in images], reward, bool(given.done))


def _shrunk(message: Message, share: float) -> Message:
    parts = [
        part | {"text": _cut(part["text"], round(share * len(part["text"])))} if "text" in part else part
        for part in parts_of(message)
    ]
    return message | {"content": parts[0]["text"] if isinstance(message["content"], str) else parts}


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    head, tail = text[: limit - limit // 2], text[len(text) - limit // 2 :]
    return f"{head}\n[{len(text) - limit:,} characters left out]\n{tail}"
