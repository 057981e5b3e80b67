"""What a row teaches without sampling: a reply to imitate (SFT), or a better and a worse one (DPO)."""

from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from truestep.data.corrections import Corrections
from truestep.data.messages import (
    holds_messages,
    holds_sharegpt,
    holds_turns,
    read_messages,
    weight_of,
    with_parsed_calls,
    without_nulls,
)
from truestep.data.names import OUTPUTS, PROMPTS, fold
from truestep.data.prompt_template import as_json
from truestep.errors import UserError
from truestep.records import Message, Row

Kind = Literal["prompt", "demonstration", "preference"]


@dataclass(frozen=True)
class Exchange:
    prompt: str | list[Message]
    reply: str | list[Message] | None = None
    verbatim: bool = False  # the row is a document, to which no template, system message or instruction applies


def question_of(row: Row) -> Exchange:
    if row.prompt == [] or (row.prompt == "" and not row.images):
        raise UserError("the prompt is missing or empty. Give one, or set data.columns: {question: YOUR_COLUMN}.")
    return Exchange(row.bare_prompt)


def reply_columns(row: Row, kind: Kind) -> tuple[str, ...]:
    """Those that are trained. Empty for a row that has nothing to imitate."""
    if kind != "demonstration":
        return ("chosen", "rejected") if kind == "preference" else ()
    columns, has_prompt = row.columns, row.prompt != []
    if has_prompt and columns.get("completion") is not None:
        return ("completion",)
    if (messages := columns.get("messages")) and holds_messages(messages) and "assistant" in _roles(messages):
        return ("messages",)
    outputs = [name for name in columns if fold(name) in OUTPUTS and columns[name] is not None] if has_prompt else []
    answer = ["answer"] if has_prompt and columns.get("answer") is not None else []
    is_document = isinstance(columns.get("text"), str) and not (has_prompt and "text" in row.prompt_columns)
    document = ["text"] if is_document else []
    found = [*answer, *document, *outputs] if row.prompt_columns[0] in PROMPTS else [*outputs, *answer, *document]
    return tuple(found[:1])


def demonstration_of(row: Row) -> Exchange:
    for name in reply_columns(row, "demonstration"):
        value = row.columns[name]
        if name == "text":
            return Exchange("", value, verbatim=True)
        if name == "answer" and isinstance(value, list) and not holds_messages(value):
            raise UserError(
                f"column 'answer' is {value!r:.60}, which may be several right answers. Give one, or set "
                "data.columns: {completion: answer} to train the list as JSON."
            )
        if name != "messages":
            return Exchange(row.bare_prompt, _reply(row, name))
        first = _roles(value).index("assistant")
        if first == 0:
            raise UserError("the messages begin with the assistant, so the prompt is empty. Put a user turn first.")
        return Exchange(value[:first], _reply(row, name)[first:])
    raise UserError(
        "there is nothing to imitate. Give messages with an assistant turn, prompt and completion, question and "
        "answer, or text; data.columns renames a column, as in {completion: YOUR_COLUMN}."
    )


def preference_of(row: Row) -> tuple[Exchange, Exchange]:
    for name in ("chosen", "rejected"):
        if row.columns.get(name) is None:
            raise UserError(f"column '{name}' is missing. Add it, or set data.columns: {{{name}: YOUR_COLUMN}}.")
    chosen, rejected = (_reply(row, name) for name in ("chosen", "rejected"))
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] != "assistant":
        turns = shared_turns(chosen, rejected)
        if turns == 0:
            raise UserError("'chosen' and 'rejected' begin differently. Give both the same prompt.")
        return Exchange(chosen[:turns], chosen[turns:]), Exchange(chosen[:turns], rejected[turns:])
    if row.prompt == [] and isinstance(chosen, str) and isinstance(rejected, str):
        prompt = shared_words(chosen, rejected)
        if not prompt:
            raise UserError("there is no prompt, and 'chosen' and 'rejected' begin differently. Add a prompt column.")
        return Exchange(prompt, chosen[len(prompt) :], True), Exchange(prompt, rejected[len(prompt) :], True)
    return Exchange(row.bare_prompt, chosen), Exchange(row.bare_prompt, rejected)


def messages_of(exchange: Exchange, origin: str, corrections: Corrections) -> tuple[list[Message], list[int]]:
    """For a chat template, up to the last turn that is trained. Also the trained turns, counted back from the end."""
    prompt, reply = _as_messages(exchange.prompt, "user"), _as_messages(exchange.reply, "assistant")
    if len(prompt) > 1:
        with suppress(UserError):  # calls in a form of their own may be what the template takes
            parsed = list(map(with_parsed_calls, prompt))
            if parsed != prompt and corrections.makes(origin, "the arguments of a prompt's tool calls are parsed"):
                prompt = parsed
    if not reply:
        return prompt, []
    turns = _trained_turns(reply, origin, corrections)
    end = turns[-1] + 1
    return [*prompt, *map(with_parsed_calls, reply[:end])], [turn - end for turn in turns]


def _trained_turns(reply: list[Message], origin: str, corrections: Corrections) -> list[int]:
    weights = {turn: weight_of(message) for turn, message in enumerate(reply) if message["role"] == "assistant"}
    if any(weight not in (0, 1) for weight in weights.values()):
        corrections.warn(origin, "a message's weight is neither 0 nor 1, and is taken for 1.")
    kept = [turn for turn, weight in weights.items() if weight != 0]
    if not kept:
        corrections.refuse(origin, "every assistant turn is marked as not to be trained. Remove the row.")
    elif len(kept) < len(weights) and corrections.makes(origin, "a turn with a weight of 0 is not trained"):
        return kept
    return list(weights)


def _as_messages(value: str | list[Message] | None, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value or []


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


def shared_words(chosen: str, rejected: str) -> str:
    """Ends before a space, which tokenizers attach to the word that follows it."""
    differing = (index for index, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other)
    common = chosen[: next(differing, len(rejected))]
    space = max(common.rfind(" "), common.rfind("\n"))
    return common[:space].rstrip(" ") if space > 0 else common


def has_filled_nulls(row: Row, column: str) -> bool:
    """Whether a reply's JSON has null keys that may be Arrow's."""
    value = row.columns[column]
    return row.null_filled and not _is_messages(value) and without_nulls(value) != value


def _reply(row: Row, column: str) -> Any:
    """Text, or messages up to the assistant's last."""
    value = row.columns[column]
    if type(value) in (str, int, float):
        return str(value)
    if _is_messages(value):
        messages = read_messages(value if isinstance(value, list) else [value], column)[0]
        if "assistant" in _roles(messages):
            return messages[: len(messages) - _roles(messages)[::-1].index("assistant")]
    elif isinstance(value, dict | list | bool | Decimal):
        return str(value) if isinstance(value, Decimal) else as_json(without_nulls(value) if row.null_filled else value)
    raise UserError(f"column '{column}' is {value!r:.60}. Give text, JSON, or messages with an assistant turn.")


def _is_messages(value: Any) -> bool:
    """Also true of the assistant's message outside a list."""
    if isinstance(value, dict):
        return ("content" in value and value.get("role") == "assistant") or holds_sharegpt([value])
    return isinstance(value, list) and holds_turns(value)


def _roles(messages: list[Message]) -> list[str]:
    return [message["role"] for message in messages]
