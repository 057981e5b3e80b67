"""Finds a row's prompt: in one column, in Alpaca's or ShareGPT's columns, or through `data.prompt`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from truestep.data.corrections import Corrections
from truestep.data.messages import EXAMPLE, holds_messages, holds_turns, parse_written_out, text_of
from truestep.data.names import CONVERSATIONS, INPUTS, OUTPUTS
from truestep.data.prompt_template import PromptTemplate, as_json
from truestep.data.targets import shared_turns
from truestep.errors import UserError
from truestep.records import Message


@dataclass(slots=True)
class Cells:
    """A row while it is being read."""

    columns: dict[str, Any]
    folded: Mapping[str, str]
    """By its folded name, each column that `data.columns` gives no other meaning."""
    origin: str
    corrections: Corrections

    def first(self, *names: str) -> str | None:
        """The first of these columns that has something in it, as the row spells it."""
        for name in names:
            if name in self.folded and self.columns.get(self.folded[name]) not in (None, "", [], {}):
                return self.folded[name]
        return None

    def makes(self, correction: str) -> bool:
        return self.corrections.makes(self.origin, correction)


def other_source(cells: Cells, instead_of: str | None) -> str | None:
    """ShareGPT's or Alpaca's column, for a row that has no prompt column, or only `chosen` or `text`."""
    conversation = cells.first(*CONVERSATIONS)
    if conversation and not holds_turns(cells.columns[conversation]):
        conversation = None
    has_output = cells.first(*OUTPUTS, "completion", "answer")
    source = conversation or cells.first("instruction") or (cells.first("input") if has_output or instead_of else None)
    if source is None or instead_of is None:
        return source
    stands_alone = not (conversation or has_output) if instead_of == "text" else _holds_its_prompt(cells, source)
    return source if not stands_alone and cells.makes(f"the prompt is in '{source}', not in '{instead_of}'") else None


def _holds_its_prompt(cells: Cells, source: str) -> bool:
    chosen = cells.columns["chosen"]
    if holds_messages(chosen):
        return isinstance(chosen, str) or len(chosen) > 1
    return isinstance(chosen, str) and str(cells.columns[source]) in chosen


def from_template(cells: Cells, template: PromptTemplate, folded: Mapping[str, str]) -> tuple[str, tuple[str, ...]]:
    """The prompt, and the columns that it is made of."""
    names = template.columns_in(cells.columns, folded)
    for name in names:
        if isinstance(cells.columns[name], list) and holds_messages(cells.columns[name]):
            raise UserError(f"data.prompt has {{{name}}}, which holds messages. Name columns of text, or unset it.")
    empty = [name for name in names if cells.columns[name] in (None, "")]
    if len(empty) == len(names):
        raise UserError(f"column '{empty[0]}', which data.prompt names, is empty. Fill it in, or remove the row.")
    for name in empty:
        cells.corrections.warn(cells.origin, f"column '{name}' is empty, so data.prompt has nothing in its place.")
    return template.fill([cells.columns[name] for name in names]), names


def with_input_and_history(
    cells: Cells, instruction: str, source: str, is_mapped: bool
) -> tuple[str | list[Message], tuple[str, ...]]:
    """Alpaca's prompt, and the columns that it is made of."""
    about, history = cells.first(*INPUTS), cells.first("history")
    value = cells.columns[about] if about else ""
    text = value if isinstance(value, str) else as_json(value)
    is_new = about != source and text.strip() and not (is_mapped and len(text) > 20 and text in instruction)
    names = (source, *filter(None, [about if is_new else None, history]))
    if is_mapped and names[1:] and not cells.makes(f"the prompt includes {' and '.join(map(repr, names[1:]))}"):
        return instruction, (source,)
    question = f"{instruction}\n\n{text}" if is_new else instruction
    earlier = _earlier_turns(cells.columns[history], history) if history else []
    return [*earlier, {"role": "user", "content": question}] if earlier else question, names


def _earlier_turns(history: Any, column: str) -> list[Message]:
    pairs = parse_written_out(history, column) if isinstance(history, str) and history.startswith("[") else history
    if not isinstance(pairs, list) or any(
        not isinstance(pair, list | tuple) or list(map(type, pair)) != [str, str] for pair in pairs
    ):
        raise UserError(f'column \'{column}\' is {history!r:.60}. Give pairs, as in [["question", "reply"]].')
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def prompt_in(columns: Mapping[str, Any], source: str, has_images: bool) -> str | list[Message]:
    value = columns[source]
    if type(value) in (int, float):
        value = str(value)
    if source == "text" and not isinstance(value, str):
        raise UserError(f"column 'text' is {value!r:.60}. Give text, or set data.columns: {{messages: text}}.")
    if not (holds_messages(value) or (isinstance(value, str) and source != "messages") or value == []):
        raise UserError(
            f"column '{source}' is {value!r:.60}. Give {'' if source == 'messages' else 'text, or '}"
            f"a list of messages such as {EXAMPLE}."
        )
    if source == "chosen":
        rejected = columns.get("rejected")
        if type(rejected) is not type(value) or (isinstance(value, list) and not holds_messages(rejected)):
            raise UserError("column 'rejected' is missing, or not of the same kind as 'chosen'. Give both alike.")
        if isinstance(value, list):
            value = value[: shared_turns(value, columns["rejected"])]
    if source == "messages" and value and value[-1]["role"] == "assistant":
        value = value[:-1]
    text = value if isinstance(value, str) else "".join(map(text_of, value))
    if not text.strip() and not (has_images and value != []):
        raise UserError(f"the prompt in column '{source}' is empty. Fill it in, or remove the row.")
    return [] if source in ("chosen", "text") and isinstance(value, str) else value
