"""Reads CSV, TSV and .xlsx files. Every cell stays text, as it was typed."""

import csv
import datetime
import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any

from truestep.data.columns import Columns, fold
from truestep.data.config import MAX_ROW_BYTES
from truestep.data.rowset import ROW_TOO_LARGE
from truestep.errors import UserError
from truestep.plugins import import_for
from truestep.records import RawRow

logger = logging.getLogger(__name__)

_HEADER_WITHIN = 50  # lines
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_NUMBER_FORMAT = re.compile(r"(?P<currency>[$€£]?)(?P<whole>[#,]*0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")
_IF_A_TITLE = "If that line is a title, remove it."
_TOTALS = ("total", "totals", "grand_total", "sum")


def without_total(records: Iterator[RawRow], columns: Columns) -> Iterator[RawRow]:
    """A spreadsheet's closing line of totals would otherwise be trained on as a question."""
    last = next(records, None)
    if last is None:
        return
    for record in records:
        yield last
        last = record
    origin, cells = last
    prompts = [cell for column, cell in cells.items() if columns.names_a_prompt([column])]
    label = next(filter(None, [*prompts, *cells.values()]), "")
    if fold(label).removesuffix(":") in _TOTALS:
        logger.warning(f"{origin}: '{label}' is taken for a line of totals, and left out.")
    else:
        yield last


def read_delimited(text: IO[str], name: str, columns: Columns) -> Iterator[RawRow]:
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = _lines(text, name)
    top = list(islice(lines, _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    readings = [(index, mark, _split(line, mark)) for index, line in enumerate(top) for mark in _DELIMITERS]
    found = _find_header([cells for _, _, cells in readings], columns, per_line=len(_DELIMITERS))
    if found is None:
        first = next(line for line in top if line.strip())
        likely_header = max((_split(first, mark) for mark in _DELIMITERS), key=len)
        raise UserError(f"{name}: {columns.no_prompt(likely_header)} {_IF_A_TITLE}")
    index, delimiter, cells = readings[found]
    header = _read_header(cells, f"{name}, line {index + 1}")
    padded = any(f"{delimiter} " + cell in top[index] or cell != cell.rstrip() for cell in cells if cell)
    reader = csv.reader(
        chain(top[index + 1 :], lines),
        delimiter=delimiter if len(cells) > 1 else _NO_DELIMITER,
        skipinitialspace=padded,
        strict=True,
    )
    while True:
        origin = f"{name}, line {index + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise UserError(
                f"{origin}: the quotes do not pair up ({error}). Quote the cell, and double the quotes in it."
            ) from error
        if len(cells) == 1 < len(header) and cells[0].strip():
            raise UserError(
                f"{origin}: {cells[0]!r:.60} is one cell, but the header has {len(header)}. "
                "Add the others, or remove the line."
            )
        yield from _record(header, [cell.strip() for cell in cells] if padded else cells, origin)


def read_workbook(file: IO[bytes], name: str, columns: Columns) -> Iterator[RawRow]:
    openpyxl = import_for(f"Reading {name}", "openpyxl")
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheet, index = _find_sheet(
            [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"], name, columns
        )
        rows = islice(sheet.iter_rows(), index, None)
        header = _read_header([_shown(cell) for cell in next(rows)], f"{name}, row {index + 1}")
        for number, cells in enumerate(rows, index + 2):
            origin = f"{name}, row {number}"
            for column, cell in zip(header, cells, strict=False):
                _check_not_converted(cell, column, origin)
            yield from _record(header, [_shown(cell) for cell in cells[: len(header)]], origin)
    except UserError:
        raise
    except Exception as error:  # the archive, its XML and its styles each fail in their own way
        raise UserError(f"{name} is not a readable .xlsx file ({error}). Unpack it, or save it again.") from error


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise UserError(f"{name}, line {number}: {ROW_TOO_LARGE}")
        yield line.removeprefix("\ufeff").removesuffix("\x1a")  # left by joining files, and by old Windows programs


def _split(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return []


def _find_header(candidates: list[list[str]], columns: Columns, per_line: int = 1) -> int | None:
    """The first candidate that names a prompt column. One with a single cell may be a title, so it comes last.

    Each line gives `per_line` candidates. Below a line that is as wide, one known name is not enough: that line may be
    the header, and this a row with a cell such as `question`.
    """
    widths = [sum(map(bool, cells)) for cells in candidates]

    def may_be_a_row(index: int) -> bool:
        widest_above = max(widths[index % per_line : index : per_line], default=0)
        return 1 < widths[index] <= widest_above and columns.count_known(candidates[index]) < 2

    named = [i for i, cells in enumerate(candidates) if columns.names_a_prompt(cells) and not may_be_a_row(i)]
    return min(named, key=lambda index: widths[index] == 1, default=None)


def _read_header(cells: list[str], origin: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    while not header[-1]:
        header.pop()
    seen = set()
    for column in filter(None, header):
        if column in seen:
            raise UserError(f"{origin}: two columns are called '{column}'. Rename or remove one.")
        seen.add(column)
    return header


def _record(header: list[str], cells: list[str], origin: str) -> Iterable[RawRow]:
    """Nothing for a blank row, or for the header met again."""
    trimmed = [cell.strip() for cell in cells]
    if not any(trimmed) or trimmed[: len(header)] == header:
        return []
    if any(trimmed[len(header) :]):
        raise UserError(
            f"{origin}: there are {len(cells)} cells, but the header has {len(header)}. "
            'Put quotes around a cell that holds the separator, as in "1,000".'
        )
    filled = cells + [""] * (len(header) - len(cells))
    return [(origin, {column: cell or None for column, cell in zip(header, filled, strict=False) if column})]


def _find_sheet(sheets: list[Any], name: str, columns: Columns) -> tuple[Any, int]:
    """The first sheet that has a header, and the header's place in it."""
    found, first_row = [], None
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs store wrong ones
        top = [[_shown(cell) for cell in cells] for cells in islice(sheet.iter_rows(), _HEADER_WITHIN)]
        first_row = first_row or next(filter(any, top), None)
        if (index := _find_header(top, columns)) is not None:
            found.append((sheet, index))
    if not found:
        raise UserError(f"{name}: {columns.no_prompt(first_row or [])} {_IF_A_TITLE}")
    if len(found) > 1:
        logger.warning(f"{name}: only the sheet '{found[0][0].title}' is read. Save the others as files of their own.")
    return found[0]


def _check_not_converted(cell: Any, column: str, origin: str) -> None:
    if fold(column) not in ("answer", "solution", "ground_truth"):
        return
    is_date = isinstance(cell.value, datetime.date | datetime.time | datetime.timedelta)
    if cell.data_type == "e" or (is_date and cell.number_format.lower().replace("\\", "") != "yyyy-mm-dd"):
        raise UserError(
            f"{origin}: the spreadsheet turned column '{column}' into {cell.value}, as it does with 3/4 or 1:30. "
            "Format the column as text, and type the value again."
        )


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _shown_number(Decimal(f"{value:.15g}" if isinstance(value, float) else value), cell.number_format)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value).replace("_x000D_", "").replace("\r\n", "\n")


def _shown_number(number: Decimal, number_format: str) -> str:
    """A spreadsheet stores a typed `1,000` or `50%` as a number and a format. No digit is ever rounded away."""
    style = _NUMBER_FORMAT.fullmatch(re.sub(r'_.|["\\]', "", number_format.partition(";")[0]))
    if not style:
        return f"{number:f}"
    whole, _, decimals = f"{abs(number.scaleb(2) if style['percent'] else number):f}".partition(".")
    whole = f"{int(whole):,}" if "," in style["whole"] else whole.zfill(style["whole"].count("0"))
    decimals = decimals.ljust(len(style["decimals"] or ""), "0")
    sign = "-" if number < 0 else ""
    return f"{sign}{style['currency']}{whole}{'.' if decimals else ''}{decimals}{style['percent']}"
