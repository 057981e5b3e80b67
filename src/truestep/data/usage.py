"""Finds columns that are mapped, or plainly meant, and that the run would not use."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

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
_PARTS_OF_A_PROMPT = (*INPUTS, "instruction", "text", "passage", "choices", "options")
_VERDICTS = ("label", "kto_tag")  # KTO's, on whether a reply is a good one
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
        if names in (("completion",), ("messages",), ("output",)) and (verdict := _verdict_against(row, config)):
            corrections.refuse(
                row.origin,
                f"column '{verdict}' is false, which marks a reply to avoid, and sft would teach it. Remove such rows, "
                f"or set data.columns: {{{verdict}: {verdict}}} if it means something else.",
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
    exempt = {*read_elsewhere, *_ALWAYS_USED}
    unused = {ours: theirs for ours, theirs in config.columns.items() if ours not in exempt and ours != theirs}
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
        taken = "\n".join([prompt, row.system, *(str(row.columns.get(name)) for name in replies)])
        parts = () if config.prompt or not _uses_prompt(row, kind) else _PARTS_OF_A_PROMPT
        fuller = ("solution", *OUTPUTS, *_REASONING) if replies == ("answer",) else _REASONING
        is_open = kind == "demonstration" and "completion" not in config.columns and replies != ("messages",)
        for name, value in row.columns.items():
            if fold(name) not in (*parts, *fuller) or name in {*config.columns.values(), *read_elsewhere, *replies}:
                continue
            if name in row.prompt_columns or all(text.strip() in taken for text in _texts_in(value)):
                continue
            if fold(name) in parts and not _holds_prompt(str(value), row):
                corrections.warn(row.origin, f"column '{name}' is not in the prompt. data.prompt says what goes in.")
            elif is_open and fold(name) in fuller:
                corrections.warn(
                    row.origin,
                    f"column '{replies[0]}' is trained, and '{name}' is not. data.columns.completion says which is.",
                )


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []


def _verdict_against(row: Row, config: DataConfig) -> str | None:
    for name, value in row.columns.items():
        is_false = fold(name) in _VERDICTS and str(value).lower() == "false"
        if is_false and name not in (*config.columns.values(), *row.prompt_columns):
            return name
    return None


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
