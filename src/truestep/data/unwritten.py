"""Finds a row's system message, tools or calls that are missing from the text that the model gets."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from truestep.data.corrections import Corrections
from truestep.data.messages import text_of
from truestep.data.turns import holds
from truestep.errors import UserError
from truestep.records import Message, Row


def ignored_by_template(
    messages: list[Message], row: Row, text: str, render: Callable[..., str], shaped: Callable[[Message], Message]
) -> Iterator[str]:
    """A template may reword what it is given, so what is not in `text` is tried once more with a stand-in."""
    for index, message in enumerate(messages):
        if message["role"] not in ("user", "assistant") and not holds(text, text_of(message)):
            stand_in = shaped(message | {"content": "StandIn"})
            if "StandIn" not in render([*messages[:index], stand_in, *messages[index + 1 :]]):
                yield f"the {message['role']} message"
    if any(message.get("tool_calls") for message in messages):
        without_calls = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
        with suppress(UserError):  # a template that misses the calls has read them
            if render(without_calls) == render(messages):
                yield "the calls of tools"
    if not _lists_tools(row, text) and render(messages) == render(messages, tools=None):
        yield "the row's tools"


def _lists_tools(row: Row, text: str) -> bool:
    tools: Any = (row.template_kwargs or {}).get("tools", ())
    described: Iterator[Any] = (tool.get("function", tool) if isinstance(tool, dict) else {} for tool in tools)
    return all(
        isinstance(tool, dict) and str(tool.get("description") or tool.get("name")) in text for tool in described
    )


def warn_of_unwritten(row: Row, text: str, corrections: Corrections) -> None:
    """For a row that does not go through the chat template."""
    if (row.system and not holds(text, row.system)) or (row.template_kwargs and not _lists_tools(row, text)):
        corrections.warn(
            row.origin,
            "the row does not go through a chat template, so its system or tools column is left out. Write that into "
            "its text, or give the prompt as messages.",
        )
