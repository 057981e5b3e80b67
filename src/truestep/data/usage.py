"""Finds columns that are mapped, or plainly meant, and that the run would not use."""

import re
from collections.abc import Collection, Iterable, Sequence

from truestep.data import chat_columns
from truestep.data.config import DataConfig
from truestep.data.corrections import Corrections
from truestep.data.messages import text_of
from truestep.data.names import CONVERSATIONS, INPUTS, OUTPUTS, fold
from truestep.data.targets import Kind, has_filled_nulls, reply_columns
from truestep.records import Row

_QUESTIONS = ("question", "problem", "instruction")
_REPLIES = ("completion", "answer", "label", "target", "solution", *OUTPUTS)
_REASONING = ("reasoning", "reasoning_content", "thinking")
_ALWAYS_USED = ("image", "images", *chat_columns.NAMES)
_CLOSING = re.compile(r"(?:[\s.]|<[^<>\s]*>)*")  # what may follow a reply at a document's end


def check_replies(rows: Iterable[Row], config: DataConfig, kind: Kind, corrections: Corrections) -> None:
    """For `sft` and `dpo`: that what is trained in each row is what the row plainly means."""
    for row in rows:
        names = reply_columns(row, kind)
        if config.prompt and names in (("text",), ("messages",)):
            corrections.refuse(
                row.origin,
                f"column '{names[0]}' would be trained as it is, without data.prompt. Name the reply's column, as in "
                "data.columns: {completion: YOUR_COLUMN}, or unset data.prompt.",
            )
        if names == ("text",) and "text" not in config.columns and (unused := _beside_document(row)):
            theirs = config.columns.get(unused, unused)
            remedy = (
                f"prompt: text, completion: {theirs}"
                if fold(unused) in _REPLIES
                else f"prompt: {theirs}, completion: text"
            )
            corrections.refuse(
                row.origin,
                f"column 'text' would be trained as a document, and '{theirs}' would go unused. Set data.columns: "
                f"{{{remedy}}}, or {{text: text}} if the document is what you mean.",
            )
        for name in filter(lambda name: has_filled_nulls(row, name), names):
            corrections.warn(
                row.origin,
                f"keys that are null in '{name}' are not trained, as parquet and data sets give each row the keys of "
                "all. To train a null, store the JSON as text.",
            )


def check_mapped(
    rows: Iterable[Row], config: DataConfig, kind: Kind, read_elsewhere: Collection[str], corrections: Corrections
) -> None:
    """That some row's prompt or reply uses each column of `data.columns`, unless it is `read_elsewhere`."""
    unused = {ours: theirs for ours, theirs in config.columns.items() if ours not in {*read_elsewhere, *_ALWAYS_USED}}
    used: set[str] = set()
    for row in rows:
        if not unused:
            return
        names = {*reply_columns(row, kind), *(row.prompt_columns if _uses_prompt(row, kind) else ())}
        used |= names
        names |= {*CONVERSATIONS} if "messages" in names else set()
        names |= {config.columns.get(name, name) for name in names}
        unused = {ours: theirs for ours, theirs in unused.items() if names.isdisjoint([ours, theirs])}
    for ours, theirs in unused.items() if used else ():
        corrections.refuse(
            f"data.columns.{ours}",
            f"'{theirs}' would go unused, as the run takes {' and '.join(map(repr, sorted(used)))} from its rows and "
            f"no reward reads '{ours}'. Map it to a name that the run uses, or remove it from data.columns.",
        )


def warn_of_left_out(
    rows: Sequence[Row], config: DataConfig, kind: Kind, read_elsewhere: Collection[str], corrections: Corrections
) -> None:
    """Columns whose names suggest a part of the prompt or of the reply, where the recipe does not say what is meant."""
    for row in rows:
        replies = reply_columns(row, kind)
        if replies == ("text",):
            continue
        prompt = row.prompt if isinstance(row.prompt, str) else "\n".join(map(text_of, row.prompt))
        taken = "\n".join([prompt, row.system, *(str(row.columns[name]) for name in replies)])
        parts = () if config.prompt or not _uses_prompt(row, kind) else (*INPUTS, "instruction", "text")
        fuller = ("solution", *OUTPUTS, *_REASONING) if replies == ("answer",) else _REASONING
        is_open = kind == "demonstration" and "completion" not in config.columns and replies != ("messages",)
        for name, value in row.columns.items():
            if (
                not isinstance(value, str)
                or value.strip() in taken
                or name in {*config.columns.values(), *read_elsewhere}
            ):
                continue
            if fold(name) in parts and not _holds_prompt(value, row):
                corrections.warn(row.origin, f"column '{name}' is not in the prompt. data.prompt says what goes in.")
            elif is_open and fold(name) in fuller:
                corrections.warn(
                    row.origin,
                    f"column '{replies[0]}' is trained, and '{name}' is not. data.columns.completion says which is.",
                )


def _uses_prompt(row: Row, kind: Kind) -> bool:
    """A document and a conversation are trained whole, whatever prompt the row has beside them."""
    replies = reply_columns(row, kind)
    return replies not in (("text",), ("messages",)) or replies[0] in row.prompt_columns


def _holds_prompt(text: str, row: Row) -> bool:
    """Whether it is the row once more, written out."""
    return str(row.columns.get(row.prompt_columns[0], row.prompt)).strip() in text


def _beside_document(row: Row) -> str | None:
    """A question that the document lacks, or a reply that it does not end in."""
    text = row.columns["text"]
    if isinstance(row.prompt, str) and row.prompt.strip() not in text:
        return "prompt"
    for name, value in row.columns.items():
        if value is None or not (cell := str(value).strip()):
            continue
        if fold(name) in _QUESTIONS and cell not in text:
            return name
        if fold(name) in _REPLIES and not (cell in text and _CLOSING.fullmatch(text.rpartition(cell)[2])):
            return name
    return None
