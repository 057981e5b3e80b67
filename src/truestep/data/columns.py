"""Turns what a reader found into a `Row`: our column names, plain values, and a checked shape."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from truestep.data.corrections import Corrections
from truestep.data.images import to_image_ref
from truestep.data.messages import holds_messages, parse_written_out, read_messages, text_of
from truestep.data.targets import shared_turns
from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.records import ImageRef, Message, Row

_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "chosen", "text")  # the first that a row has is used
_MESSAGE_COLUMNS = ("prompt", "question", "problem", "messages", "chosen", "rejected", "completion")
_IMAGE_COLUMNS = ("images", "image")
_MAPPING_COLUMNS = ("reward_model", "extra_info")
_OUR_COLUMNS = {*_PROMPT_COLUMNS, *_MESSAGE_COLUMNS, *_IMAGE_COLUMNS, *_MAPPING_COLUMNS}
_OUR_COLUMNS |= {"answer", "solution", "ground_truth", "data_source"}


def fold(name: str) -> str:
    """What is left of a column's name once case and spacing are set aside."""
    return "_".join(name.replace("\ufeff", "").replace("-", " ").lower().split())


class Columns:
    """Applies `data.columns`, and remembers which columns it has met."""

    def __init__(self, renamed: Mapping[str, str], corrections: Corrections) -> None:
        self._renamed, self.corrections = renamed, corrections
        self._prompt_columns = sorted(_PROMPT_COLUMNS, key=lambda name: name not in renamed)
        self._prompt_names = {*_PROMPT_COLUMNS, *(fold(renamed[ours]) for ours in _PROMPT_COLUMNS if ours in renamed)}
        self._met: set[str] = set()
        self._last_aliases: tuple[tuple[str, ...], dict[str, str]] = (), {}

    def names_a_prompt(self, names: Iterable[str]) -> bool:
        return any(fold(name) in self._prompt_names for name in names)

    def count_known(self, names: Iterable[str]) -> int:
        return len(set(map(fold, names)) & {*_OUR_COLUMNS, *map(fold, self._renamed.values())})

    def no_prompt(self, names: Iterable[Any]) -> str:
        found = [str(name)[:40] for name in names][:20]
        wanted = next((self._renamed[ours] for ours in _PROMPT_COLUMNS if ours in self._renamed), None)
        if wanted:
            return (
                f"data.columns takes the prompt from '{wanted}', but the columns are {found}."
                f"{did_you_mean(wanted, found)} Correct data.columns."
            )
        return (
            f"none of the columns {found} is a prompt. Call it prompt, question, problem or messages, "
            "or set data.columns: {question: YOUR_COLUMN}."
        )

    def check_renames_were_used(self, *, every_set_was_read: bool) -> None:
        met = {fold(name) for name in self._met}
        for ours, theirs in self._renamed.items():
            if fold(theirs) not in met and (every_set_was_read or fold(ours) not in met):
                raise UserError(
                    f"data.columns.{ours}: no row has a column '{theirs}'.{did_you_mean(theirs, sorted(self._met))} "
                    "Write our name first and yours second, as in {question: my_column}."
                )

    def to_row(self, record: Any, origin: str, folder: Path) -> Row:
        """Image paths are relative to `folder`. The caller adds the origin to an error's message."""
        if not isinstance(record, Mapping):
            raise UserError(f'a row must have named columns, as in {{"question": "..."}}, but this is {record!r:.60}.')
        columns = {str(name): _plain(value) for name, value in record.items()}
        aliases = self._aliases(tuple(columns))
        columns |= {ours: columns[theirs] for ours, theirs in aliases.items()}
        images = _take_images(columns, aliases)
        inline_images = _parse_structured_columns(columns)
        if images and inline_images:
            raise UserError("there are images both in a column and inside the messages. Keep one of the two.")
        image_refs = tuple(to_image_ref(image, folder) for image in images or inline_images)
        source = next((name for name in self._prompt_columns if columns.get(name) is not None), None)
        if source is None and (blank := next((name for name in self._prompt_columns if name in columns), None)):
            raise UserError(f"column '{blank}' is empty. Fill it in, or remove the row.")
        if source is None:
            raise UserError(self.no_prompt(record))
        prompt = _prompt(columns, source, has_images=bool(image_refs))
        columns.pop("prompt", None)
        if isinstance(prompt, str) and source != "prompt":
            return Row([{"role": "user", "content": prompt}], columns, origin, image_refs, from_question=True)
        return Row(prompt, columns, origin, image_refs)

    def _aliases(self, names: tuple[str, ...]) -> dict[str, str]:
        """Our name, then the row's, for each column that goes by another."""
        if names != self._last_aliases[0]:
            self._met.update(names)
            folded = {fold(name): name for name in names}
            aliases = {ours: name for ours, name in folded.items() if ours in _OUR_COLUMNS and ours not in names}
            for ours, theirs in self._renamed.items():
                if fold(theirs) in folded:
                    aliases[ours] = theirs if theirs in names else folded[fold(theirs)]
            self._last_aliases = names, aliases
        return self._last_aliases[1]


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


def _parse_structured_columns(columns: dict[str, Any]) -> list[Any]:
    """Parses the columns that hold messages or mappings, in place. Returns the images inside the messages."""
    inline_images: list[Any] = []
    for name in _MESSAGE_COLUMNS:
        if name in columns and holds_messages(columns[name]):
            columns[name], images = read_messages(columns[name], name)
            inline_images = inline_images or images  # `chosen` and `rejected` may repeat the prompt
    for name in _MAPPING_COLUMNS:
        if isinstance(columns.get(name), str) and columns[name].lstrip().startswith("{"):
            columns[name] = parse_written_out(columns[name], name)
    return inline_images


def _prompt(columns: Mapping[str, Any], source: str, has_images: bool) -> str | list[Message]:
    value = columns[source]
    if type(value) in (int, float):
        value = str(value)
    if source == "text" and not isinstance(value, str):
        raise UserError(f"column 'text' is {value!r:.60}. Give text, or set data.columns: {{messages: text}}.")
    if not (holds_messages(value) or (isinstance(value, str) and source != "messages") or value == []):
        raise UserError(
            f"column '{source}' is {value!r:.60}. Give {'' if source == 'messages' else 'text, or '}"
            'a list of messages such as {"role": "user", "content": "..."}.'
        )
    if source == "chosen":
        if type(columns.get("rejected")) is not type(value):
            raise UserError("column 'rejected' is missing, or not of the same kind as 'chosen'. Give both alike.")
        if isinstance(value, list):
            value = value[: shared_turns(value, columns["rejected"])]
    if source == "messages" and value and value[-1]["role"] == "assistant":
        value = value[:-1]
    text = value if isinstance(value, str) else "".join(map(text_of, value))
    if not text.strip() and not (has_images and value != []):
        raise UserError(f"the prompt in column '{source}' is empty. Fill it in, or remove the row.")
    return [] if source in ("chosen", "text") and isinstance(value, str) else value
