"""Reads JSON one row at a time: one row a line, or a list of rows, in any layout."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any

from truestep.data.columns import Columns
from truestep.data.config import MAX_ROW_BYTES
from truestep.data.corrections import listed
from truestep.data.escapes import Swallowed, find_swallowed, warn_of_swallowed
from truestep.data.messages import DOUBLE_BACKSLASHES, holds_messages
from truestep.data.rowset import ROW_TOO_LARGE
from truestep.errors import UserError
from truestep.records import RawRow

_CHUNK = 2**20
_MAY_BE_LATEX = re.compile(r"\\(?:[abfnrtv][a-z]|u000|x0)")
_GAP = re.compile(r"[\s,\ufeff\x1a]*")  # also the marks that joining files leaves between rows


def read_json(text: IO[str], name: str, columns: Columns) -> Iterator[RawRow]:
    scanner = _Scanner(text, name)
    damaged: dict[str, Swallowed] = {}
    for record in _rows(scanner, name, columns):
        if scanner.escaped and (found := find_swallowed(record[1])):
            if found.is_certain and found.spelled_out not in _numbered_escapes(scanner.escaped):
                damaged[record[0]] = found
            else:
                warn_of_swallowed(record[0], found, columns.corrections)
        yield record
    if found := next(iter(damaged.values()), None):
        columns.corrections.refuse(
            listed(list(damaged)),
            f"JSON reads the {found.command[:2]} of {found.command} as a control character. {DOUBLE_BACKSLASHES} "
            f"If the control character is meant, write it as {found.spelled_out}.",
        )


@lru_cache(maxsize=1)  # all rows of a file that is one object have the same text
def _numbered_escapes(text: str) -> set[str]:
    return set(re.findall(r"\\u000[0-9a-f]", text.lower()))


def _rows(scanner: "_Scanner", name: str, columns: Columns) -> Iterator[RawRow]:
    first = True
    while opening := scanner.peek():
        if opening == "[":
            yield from _list_of_rows(scanner, name)
        else:
            origin, value = f"{name}, line {scanner.line}", scanner.value()
            if first and not scanner.peek() and (rows := _rows_inside(value, origin, columns)):
                yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
            else:
                yield origin, value
        first = False


def _list_of_rows(scanner: "_Scanner", name: str) -> Iterator[RawRow]:
    scanner.skip()
    number = 0
    while (following := scanner.peek()) != "]":
        if not following:
            raise UserError(f"{name}, line {scanner.line}: the list of rows is never closed. Is the file cut short?")
        number += 1
        yield f"{name}, row {number} (line {scanner.line})", scanner.value()
    scanner.skip()


def _rows_inside(value: Any, origin: str, columns: Columns) -> list[Any] | None:
    """The rows of a file that is one object: `{"data": [rows]}`, or a table by columns as pandas writes it."""
    if not isinstance(value, dict):
        return None
    entries = list(value.values())
    if not columns.names_a_prompt(value):
        lists = [entry for entry in entries if isinstance(entry, list) and entry and isinstance(entry[0], dict)]
        return lists[0] if len(lists) == 1 else None
    if all(isinstance(entry, dict) and entry.keys() == entries[0].keys() and "role" not in entry for entry in entries):
        return [{column: cells[index] for column, cells in value.items()} for index in entries[0]]
    if all(
        isinstance(entry, list) and len(entry) == len(entries[0]) and not holds_messages(entry) for entry in entries
    ):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*entries, strict=True)]
    return _rows_beside_a_prompt(value, origin, columns)


def _rows_beside_a_prompt(value: dict[str, Any], origin: str, columns: Columns) -> list[Any] | None:
    """`{"prompt": "Solve these.", "examples": [rows]}`. With an answer of its own, the object is a row."""
    keys = [key for key, entry in value.items() if _holds_rows(entry, columns)]
    if len(keys) != 1 or columns.count_known(value.keys() - keys) > 1:
        return None
    correction = (
        f"the rows are those under '{keys[0]}', and the prompt beside them is not read. To add it to each row, set "
        "data.instruction. If the file is meant as one row, put it in [ ]"
    )
    return value[keys[0]] if columns.corrections.makes(origin, correction, is_certain=False) else None


def _holds_rows(entry: Any, columns: Columns) -> bool:
    if not isinstance(entry, list) or not entry or holds_messages(entry):
        return False
    # `text` alone is as likely a passage that belongs to the prompt.
    return all(isinstance(row, dict) and columns.names_a_prompt(row.keys() - {"text"}) for row in entry)


def _as_typed(text: str) -> str:
    """`repr` would show a single backslash as the two that are asked for."""
    return repr(text).replace("\\\\", "\\")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key '{key}' occurs twice")
            seen.add(key)
    return mapping


class _Scanner:
    """Decodes consecutive JSON values from a window that slides over the text."""

    def __init__(self, text: IO[str], name: str) -> None:
        self.line = 1
        self.escaped = ""  # the text of the last value, if an escape in it may be LaTeX
        self._text, self._name = text, name
        self._window, self._at = "", 0
        self._decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode

    def peek(self) -> str:
        """Moves to the next value or bracket and returns its first character, or nothing at the end."""
        while True:
            gap = _GAP.match(self._window, self._at)
            assert gap is not None
            self.line += gap[0].count("\n")
            self._at = gap.end()
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._window, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so only an error on the window's last line can be due to the window's end.
                if self._window.find("\n", error.pos) < 0 and self._read_more():
                    continue
                line = self.line + error.doc.count("\n", self._at, error.pos)
                nearby = error.doc[max(self._at, error.pos - 30) : error.pos + 20]
                where = f"line {line}" if line == self.line else f"lines {self.line} to {line}"
                remedy = DOUBLE_BACKSLASHES if "escape" in error.msg else "Correct it."
                raise UserError(
                    f"{self._name}, {where}: this is not valid JSON ({error.msg}, near {_as_typed(nearby)}). {remedy}"
                ) from error
            except (ValueError, RecursionError) as error:
                raise UserError(f"{self._name}, line {self.line}: {error}. Correct the row.") from error
            source = self._window[self._at : end]
            self.escaped = source if "\\" in source and _MAY_BE_LATEX.search(source) else ""
            self.line += source.count("\n")
            self._at = end
            return value

    def _read_more(self) -> bool:
        pending = len(self._window) - self._at
        if pending > MAX_ROW_BYTES:
            raise UserError(
                f"{self._name}, line {self.line}: {ROW_TOO_LARGE} If it holds many rows, save them one to a line."
            )
        more = self._text.read(max(_CHUNK, pending))
        if more:
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)
