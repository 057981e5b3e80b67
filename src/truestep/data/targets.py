"""What a row teaches without sampling: a reply to imitate (SFT), or a better and a worse one (DPO)."""

from dataclasses import dataclass
from typing import Any

from truestep.data.messages import holds_messages
from truestep.errors import UserError
from truestep.records import Message, Row


@dataclass(frozen=True)
class Exchange:
    prompt: str | list[Message]
    reply: str | list[Message] | None = None
    verbatim: bool = False  # the row is a document, to which no template, system message or instruction applies


def question_of(row: Row) -> Exchange:
    if row.prompt == [] or (row.prompt == "" and not row.images):
        raise UserError("the prompt is missing or empty. Give one, or set data.columns: {question: YOUR_COLUMN}.")
    return Exchange(row.bare_prompt)


def demonstration_of(row: Row) -> Exchange:
    columns = row.columns
    if row.prompt != [] and columns.get("completion") is not None:
        return Exchange(row.bare_prompt, _reply(columns["completion"], "completion"))
    if holds_messages(messages := columns.get("messages", [])) and "assistant" in _roles(messages):
        first = _roles(messages).index("assistant")
        if first == 0:
            raise UserError("the messages begin with the assistant, so the prompt is empty. Put a user turn first.")
        return Exchange(messages[:first], _reply(messages[first:], "messages"))
    if row.prompt != [] and columns.get("answer") is not None:
        return Exchange(row.bare_prompt, _reply(columns["answer"], "answer"))
    if isinstance(columns.get("text"), str):
        return Exchange("", columns["text"], verbatim=True)
    raise UserError(
        "there is nothing to imitate. Give messages with an assistant turn, prompt and completion, question and "
        "answer, or text; data.columns renames a column, as in {completion: YOUR_COLUMN}."
    )


def preference_of(row: Row) -> tuple[Exchange, Exchange]:
    for name in ("chosen", "rejected"):
        if row.columns.get(name) is None:
            raise UserError(f"column '{name}' is missing. Add it, or set data.columns: {{{name}: YOUR_COLUMN}}.")
    chosen, rejected = (_reply(row.columns[name], name) for name in ("chosen", "rejected"))
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] != "assistant":
        turns = shared_turns(chosen, rejected)
        if turns == 0:
            raise UserError("'chosen' and 'rejected' begin differently. Give both the same prompt.")
        return Exchange(chosen[:turns], chosen[turns:]), Exchange(chosen[:turns], rejected[turns:])
    if row.prompt == [] and isinstance(chosen, str) and isinstance(rejected, str):
        prompt = _shared_words(chosen, rejected)
        if not prompt:
            raise UserError("there is no prompt, and 'chosen' and 'rejected' begin differently. Add a prompt column.")
        return Exchange(prompt, chosen[len(prompt) :], True), Exchange(prompt, rejected[len(prompt) :], True)
    return Exchange(row.bare_prompt, chosen), Exchange(row.bare_prompt, rejected)


def shared_turns(chosen: list[Message], rejected: list[Message]) -> int:
    """How many messages come before the assistant turn in which the two part."""
    shared = 0
    for index, (better, worse) in enumerate(zip(chosen, rejected, strict=False)):
        if better["role"] == worse["role"] == "assistant":
            shared = index
        elif better != worse:
            return 0
        if better != worse:
            break
    return shared


def _shared_words(chosen: str, rejected: str) -> str:
    """Ends before a space, which tokenizers attach to the word that follows it."""
    differing = (index for index, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other)
    common = chosen[: next(differing, len(rejected))]
    space = max(common.rfind(" "), common.rfind("\n"))
    return common[:space].rstrip(" ") if space > 0 else common


def _reply(value: Any, column: str) -> str | list[Message]:
    if type(value) in (str, int, float):
        return str(value)
    if not holds_messages(value) or "assistant" not in _roles(value):
        raise UserError(f"column '{column}' is {value!r:.60}. Give text, or messages with an assistant turn.")
    return value[: len(value) - _roles(value)[::-1].index("assistant")]


def _roles(messages: list[Message]) -> list[str]:
    return [message["role"] for message in messages]
