"""Reads CSV, TSV and Markdown tables."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO

from truestep.data.columns import Columns
from truestep.data.config import MAX_ROW_BYTES
from truestep.data.corrections import Corrections
from truestep.data.rowset import ROW_TOO_LARGE
from truestep.data.tables import HEADER_WITHIN, IF_A_TITLE, Table, find_header, is_rule
from truestep.errors import UserError
from truestep.records import RawRow

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_NEEDS_NO_QUOTES = re.compile(r'"[^",;]+"')
_BAR = re.compile(r"(?<!\\)\|")
_WITHIN_TEXT = re.compile(r"\d,\d{3}(?![\d,\n]|$)|, ")

_Line = tuple[int, list[str]]  # its number, and its cells


def read_delimited(text: IO[str], name: str, columns: Columns) -> Iterator[RawRow]:
    csv.field_size_limit(MAX_ROW_BYTES)
    top = list(islice(_lines(text, name), HEADER_WITHIN))
    if not "".join(top).strip():
        return
    index, delimiter, cells = _header_line(top, name, columns)
    table = Table(cells, f"{name}, line {index + 1}", columns)
    padded = any(f"{delimiter} " + cell in top[index] or cell != cell.rstrip() for cell in cells if cell)
    body = _Body(text, name, index + 1, delimiter if len(cells) > 1 else _NO_DELIMITER, columns.corrections)
    widths: dict[int, str] = {}  # where each number of cells is first met
    header = table.header
    for number, row in body.rows(top[index], padded):
        origin = f"{name}, line {number}"
        if len(row) == 1 < len(table.header) and row[0].strip():
            raise UserError(
                f"{origin}: {row[0]!r:.60} is one cell, but the header has {len(table.header)}. "
                "Add the others, or remove the line."
            )
        if record := table.record([cell.strip() for cell in row] if padded else row, origin):
            widths.setdefault(len(row) + len(header) - len(table.header), origin)
            yield origin, record
    if len(widths) > 1:
        odd = next(origin for width, origin in widths.items() if width != len(cells))
        columns.corrections.warn(
            odd,
            "the rows differ in their number of cells, so a missing cell or a separator within one may have moved "
            f"others to the wrong column.{body.likely_shift(padded)} Give every row all its cells, and quote those "
            "that hold the separator.",
        )


def _header_line(top: list[str], name: str, columns: Columns) -> tuple[int, str, list[str]]:
    """Its place, its delimiter and its cells."""
    readings = [(index, mark, _split(line, mark)) for index, line in enumerate(top) for mark in _DELIMITERS]
    found = find_header([cells for _, _, cells in readings], columns, per_line=len(_DELIMITERS))
    if found is None:
        first = next(line for line in top if line.strip())
        likely_header = max((_split(first, mark) for mark in _DELIMITERS), key=len)
        raise UserError(f"{name}: {columns.no_prompt(likely_header)} {IF_A_TITLE}")
    return readings[found]


class _Body:
    """The lines below the header, which may be gone through more than once."""

    def __init__(self, text: IO[str], name: str, above: int, delimiter: str, corrections: Corrections) -> None:
        self._text, self._name, self._above = text, name, above
        self._delimiter, self._corrections = delimiter, corrections

    def rows(self, header_line: str, padded: bool) -> Iterator[_Line]:
        width = header_line.count(self._delimiter) + 1
        if self._delimiter == "|" and self._is_markdown():
            return (
                (number, [cell.strip().replace("\\|", "|") for cell in _BAR.split(line)])
                for number, line in self._numbered()
            )
        if self._delimiter == "\t" and '"' not in header_line and self._quotes_are_text(width):
            return ((number, line.removesuffix("\n").split("\t")) for number, line in self._numbered())
        return self._quoted_rows(width, padded)

    def likely_shift(self, padded: bool) -> str:
        """A sentence on the first line whose comma looks like part of a number or of a sentence."""
        for number, line in self._numbered() if self._delimiter == "," and not padded else ():
            if '"' not in line and (comma := _WITHIN_TEXT.search(line)):
                return (
                    f" Line {number} is split within {line[max(0, comma.start() - 20) : comma.end() + 20].strip()!r}."
                )
        return ""

    def _lines(self) -> Iterator[str]:
        self._text.seek(0)
        return islice(_lines(self._text, self._name), self._above, None)

    def _numbered(self) -> Iterable[tuple[int, str]]:
        return enumerate(self._lines(), self._above + 1)

    def _origin(self, number: int) -> str:
        return f"{self._name}, line {number}"

    def _is_markdown(self) -> bool:
        return is_rule(next(self._lines(), "").split("|")) and self._corrections.makes(
            self._origin(self._above + 1), "a Markdown table's line of dashes is no row, and its quotes are text"
        )

    def _quotes_are_text(self, width: int) -> bool:
        """Some programs quote a TSV file's cells, and some do not. These leave a row a line, and a quote unpaired."""
        opening = needless = 0  # the first line with a cell that starts with a quote; with one quoted for no reason
        is_unquoted = is_certain = False
        for number, line in self._numbered() if self._has_quotes() else ():
            if line.count("\t") + 1 != width and line.strip():
                return False
            cells = line.removesuffix("\n").split("\t") if '"' in line else []
            for cell in cells:
                if cell.startswith('"'):
                    opening = opening or number
                if not _QUOTED.fullmatch(cell):
                    if '"' in cell and line.startswith("\t"):  # the end of a cell of indented code
                        return False
                    is_unquoted |= '"' in cell
                    is_certain |= cell.startswith('"') and cell.count('"') % 2 == 0
                elif '""' in cell[1:-1]:
                    return False
                elif _NEEDS_NO_QUOTES.fullmatch(cell):
                    needless = needless or number
        if opening and is_unquoted:
            correction = "each line is a row, and its quotes are text. If they enclose cells, save the file as CSV"
            return self._corrections.makes(self._origin(opening), correction, is_certain=is_certain)
        if needless:
            problem = 'the quotes around a cell are not read as text. If they are part of it, write """so""".'
            self._corrections.warn(self._origin(needless), problem)
        return False

    def _has_quotes(self) -> bool:
        self._text.seek(0)
        return any('"' in block for block in iter(lambda: self._text.read(2**20), ""))

    def _quoted_rows(self, width: int, padded: bool) -> Iterator[_Line]:
        reader = csv.reader(self._lines(), delimiter=self._delimiter, skipinitialspace=padded, strict=True)
        number, merged = self._above + 1, []
        spans_lines = False  # a file with one true cell of several lines was written with care for quotes
        try:
            for cells in reader:
                yield number, cells
                following = self._above + reader.line_num + 1
                if following > number + 1 and not spans_lines:
                    spans_lines = not self._looks_like_rows(cells, width, padded)
                    merged.append(number)
                number = following
        except csv.Error as error:
            raise UserError(
                f"{self._origin(number)}: the quotes do not pair up ({error}). "
                "Quote the cell, and double the quotes in it."
            ) from error
        for number in [] if spans_lines else merged:
            self._corrections.warn(
                self._origin(number),
                "a quote opens a cell that takes in the next lines, though each looks like a row. "
                "If the quote is part of the text, quote the cell, and double the quotes in it.",
            )

    def _looks_like_rows(self, cells: list[str], width: int, padded: bool) -> bool:
        joined = self._delimiter.join(cells)
        if width == 1 or '"' in joined or (not padded and f"{self._delimiter} " in joined):
            return False
        lines = [line.split(self._delimiter) for line in joined.split("\n") if line]
        return len(lines) > 1 and all(line[0] and 1 < len(line) in (width, len(cells), width - 1) for line in lines)


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise UserError(f"{name}, line {number}: {ROW_TOO_LARGE}")
        yield line.removeprefix("\ufeff").removesuffix("\x1a")  # left by joining files, and by old Windows programs


def _split(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return []
