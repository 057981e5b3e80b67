"""Turns what a reader found into a `Row`: our column names, plain values, and a checked shape."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from truestep.data import chat_columns
from truestep.data.config import DataConfig
from truestep.data.corrections import Corrections
from truestep.data.images import to_image_ref
from truestep.data.messages import (
    EXAMPLE,
    holds_messages,
    holds_sharegpt,
    holds_turns,
    parse_written_out,
    read_messages,
)
from truestep.data.names import ANSWERS, CONVERSATIONS, INPUTS, OUTPUTS, PROMPTS, by_folded, fold
from truestep.data.prompt_template import PromptTemplate
from truestep.data.prompts import Cells, from_template, other_source, prompt_in, with_input_and_history
from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.records import ImageRef, Message, Row

_MESSAGE_COLUMNS = ("prompt", "question", "problem", "messages", "chosen", "rejected", "completion")
_IMAGE_COLUMNS = ("images", "image")
_MAPPING_COLUMNS = ("reward_model", "extra_info")
_OUR_COLUMNS = {*PROMPTS, *ANSWERS, *_MESSAGE_COLUMNS, *_IMAGE_COLUMNS, *_MAPPING_COLUMNS, "data_source"}
_ALPACA = ("instruction", *INPUTS, *OUTPUTS, "history", "system")
_MEANINGFUL = {*_OUR_COLUMNS, *_ALPACA, *chat_columns.NAMES}
_UNSAID = [{"role": "user", "content": ""}]  # which an environment's `reset` fills


@dataclass(frozen=True)
class _Header:
    """What follows from the names of a row's columns, which most rows share with the one before."""

    names: tuple[str, ...]
    aliases: dict[str, str]  # our name, then the row's, for each column that goes by another
    folded: dict[str, str]
    unclaimed: dict[str, str]  # of `folded`, those that data.columns gives no other meaning
    instructions: tuple[str, ...]  # our names for Alpaca's `instruction`
    has_chat_columns: bool


class Columns:
    """Applies `data.columns` and `data.prompt`, and remembers which columns it has met."""

    def __init__(self, config: DataConfig, need_prompts: bool = True) -> None:
        self.need_prompts = need_prompts
        renamed = self._renamed = config.columns
        self.corrections = Corrections(config.reading_version)
        self._template = PromptTemplate(config.prompt) if config.prompt else None
        if self._template:
            self._template.warn_of_typed_line_breaks()
        self._prompt_columns = sorted(PROMPTS, key=lambda name: name not in renamed)
        self._prompt_names = {*PROMPTS, *(fold(renamed[ours]) for ours in PROMPTS if ours in renamed)}
        self._known = {*_OUR_COLUMNS, *map(fold, renamed.values())}
        self._fields = {
            name: fold(renamed.get(name, name)) for name in (self._template.names if self._template else ())
        }
        self._finds_other_shapes = config.reading_version > 1
        self._met: set[str] = set()
        self._last_header = _Header((), {}, {}, {}, (), False)

    def names_a_prompt(self, names: Iterable[str]) -> bool:
        """Of a table's line, or of a JSON object with its values."""
        wraps_rows = isinstance(names, Mapping) and any(
            isinstance(value := names.get(name), list) and not holds_turns(value) for name in CONVERSATIONS
        )
        found = set(map(fold, names))
        if self._template:
            return found.issuperset(self._fields.values())
        return bool(found & self._prompt_names) or (not wraps_rows and self._names_another_shape(found))

    def count_known(self, names: Iterable[str]) -> int:
        others = (*_ALPACA, *CONVERSATIONS) if self._finds_other_shapes else ()
        return len(set(map(fold, names)) & {*self._known, *self._fields.values(), *others})

    def maps_to_an_answer(self, name: str) -> bool:
        return any(fold(self._renamed[ours]) == fold(name) for ours in ANSWERS if ours in self._renamed)

    def _names_another_shape(self, found: set[str]) -> bool:
        """A title may well say `Instruction`, so Alpaca's header takes two of its names."""
        found = found | {ours for ours, theirs in self._renamed.items() if fold(theirs) in found}
        is_alpaca = bool(found & {"instruction", "input"}) and len(found & {*_ALPACA, *self._known}) > 1
        return self._finds_other_shapes and (is_alpaca or not found.isdisjoint(CONVERSATIONS))

    def no_prompt(self, names: Iterable[Any]) -> str:
        found = [str(name)[:40] for name in names][:20]
        for name, folded in self._fields.items():
            if folded not in map(fold, found):
                return PromptTemplate.missing(name, found)
        wanted = next((self._renamed[ours] for ours in PROMPTS if ours in self._renamed), None)
        if wanted:
            return (
                f"data.columns takes the prompt from '{wanted}', but the columns are {found}."
                f"{did_you_mean(wanted, found)} Correct data.columns."
            )
        return (
            f"none of the columns {found} is a prompt. Call it prompt, question, problem or messages, "
            "set data.columns: {question: YOUR_COLUMN}, or join several with data.prompt."
        )

    def check_renames_were_used(self, *, every_set_was_read: bool) -> None:
        met = {fold(name) for name in self._met}
        for ours, theirs in self._renamed.items():
            if fold(theirs) not in met and (every_set_was_read or fold(ours) not in met):
                raise UserError(
                    f"data.columns.{ours}: no row has a column '{theirs}'.{did_you_mean(theirs, sorted(self._met))} "
                    "Write our name first and yours second, as in {question: my_column}."
                )

    def to_row(self, record: Any, origin: str, folder: Path, null_filled: bool = False) -> Row:
        """Image paths are relative to `folder`. The caller adds the origin to an error's message."""
        if type(record) is not dict and not isinstance(record, Mapping):  # the first is far quicker
            raise UserError(f'a row must have named columns, as in {{"question": "..."}}, but this is {record!r:.60}.')
        columns = {str(name): _plain(value) for name, value in record.items()}
        header = self._header(tuple(columns))
        columns |= {ours: columns[theirs] for ours, theirs in header.aliases.items()}
        cells = Cells(columns, header.unclaimed, origin, self.corrections)
        images = _take_images(columns, header.aliases)
        source = self._source(cells)
        inline_images = _parse_structured_columns(cells, source)
        if images and inline_images:
            raise UserError("there are images both in a column and inside the messages. Keep one of the two.")
        image_refs = tuple(to_image_ref(image, folder) for image in images or inline_images)
        prompt, names = self._prompt(cells, header, source, has_images=bool(image_refs))
        columns.pop("prompt", None)
        system, variables = "", None
        if header.has_chat_columns:
            system, variables = chat_columns.read_system(cells), chat_columns.read_template_kwargs(cells, null_filled)
        if is_question := isinstance(prompt, str) and source != "prompt":
            prompt = [{"role": "user", "content": prompt}]
        return Row(prompt, columns, origin, image_refs, is_question, names, system, variables, null_filled)

    def _source(self, cells: Cells) -> str | None:
        """The prompt's column. Messages under another name become the row's `messages`."""
        if self._template:
            return None
        source = next((name for name in self._prompt_columns if cells.columns.get(name) is not None), None)
        if source in (None, "chosen", "text") and source not in self._renamed:
            other = other_source(cells, instead_of=source)
            if other and holds_turns(cells.columns[other]):
                cells.columns["messages"] = cells.columns[other]
                return "messages"
            return other or source
        return source

    def _prompt(
        self, cells: Cells, header: _Header, source: str | None, has_images: bool
    ) -> tuple[str | list[Message], tuple[str, ...]]:
        if self._template:
            return from_template(cells, self._template, header.folded)
        if not self.need_prompts and (source is None or cells.columns[source] in ("", [], _UNSAID)):
            return list(_UNSAID), ()
        if source is None:
            raise UserError(self._why_no_prompt(cells))
        prompt = prompt_in(cells.columns, source, has_images)
        if isinstance(prompt, str) and (source not in PROMPTS or source in header.instructions):
            return with_input_and_history(cells, prompt, source, is_mapped=source in PROMPTS)
        return prompt, (source,)

    def _why_no_prompt(self, cells: Cells) -> str:
        if name := cells.first(*CONVERSATIONS):
            return f"column '{name}' is {cells.columns[name]!r:.60}. Give a list of messages such as {EXAMPLE}."
        others = (cells.folded.get(name) for name in (*CONVERSATIONS, "instruction", "input"))
        for name in (*self._prompt_columns, *others):
            if name in cells.columns and cells.columns[name] in (None, "", []):
                return f"column '{name}' is empty. Fill it in, or remove the row."
        return self.no_prompt(cells.columns)

    def _header(self, names: tuple[str, ...]) -> _Header:
        if names != self._last_header.names:
            self._met.update(names)
            folded = {fold(name): name for name in names}
            aliases = {ours: name for ours, name in folded.items() if ours in _OUR_COLUMNS and ours not in names}
            for ours, theirs in self._renamed.items():
                if fold(theirs) in folded:
                    aliases[ours] = theirs if theirs in names else folded[fold(theirs)]
            everything = by_folded([*names, *aliases])
            claimed = {theirs for ours, theirs in aliases.items() if fold(theirs) != ours and ours in _MEANINGFUL}
            unclaimed = {key: name for key, name in everything.items() if name not in claimed or name in aliases}
            instructions = tuple(ours for ours, theirs in aliases.items() if fold(theirs) == "instruction")
            has_chat_columns = not chat_columns.NAMES.isdisjoint(unclaimed)
            self._last_header = _Header(names, aliases, everything, unclaimed, instructions, has_chat_columns)
        return self._last_header


def _plain(value: Any) -> Any:
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)  # NaN is how pandas writes an empty cell
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        converted = value.tolist()
        return converted if isinstance(converted, np.generic) else _plain(converted)
    return to_image_ref(value, Path()) if isinstance(value, Image.Image) else value


def _take_images(columns: dict[str, Any], aliases: Mapping[str, str]) -> list[Any]:
    images: list[Any] = []
    for name in _IMAGE_COLUMNS:
        value = columns.pop(name, None)
        if name in aliases:
            columns.pop(aliases[name], None)
        if images or value is None:
            continue
        if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[]", "[{", "[ ")):
            value = parse_written_out(value, name)
        images = [image for image in (value if isinstance(value, list) else [value]) if not _is_blank(image)]
    return images


def _is_blank(image: Any) -> bool:
    if isinstance(image, dict):
        return all(item is None for item in image.values())
    return not isinstance(image, ImageRef) and image in (None, "")


def _parse_structured_columns(cells: Cells, source: str | None) -> list[Any]:
    """Parses the columns that hold messages or mappings, in place. Returns the images inside the messages."""
    columns = cells.columns
    inline_images: list[Any] = []
    for name in _MESSAGE_COLUMNS:
        if (value := columns.get(name)) is None:
            continue
        if holds_messages(value) or (
            holds_sharegpt(value)
            and (name == source == "messages" or cells.makes(f"column '{name}' is read as ShareGPT's messages"))
        ):
            columns[name], images = read_messages(value, name)
            inline_images = inline_images or images  # `chosen` and `rejected` may repeat the prompt
    for name in _MAPPING_COLUMNS:
        if isinstance(columns.get(name), str) and columns[name].lstrip().startswith("{"):
            columns[name] = parse_written_out(columns[name], name)
    return inline_images
