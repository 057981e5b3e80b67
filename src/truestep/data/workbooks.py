"""Reads .xlsx files."""

import logging
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any, NamedTuple

from truestep.data.cells import read_cell, report_lost, shown
from truestep.data.columns import Columns
from truestep.data.corrections import listed
from truestep.data.tables import HEADER_WITHIN, IF_A_TITLE, Table, find_header
from truestep.errors import UserError
from truestep.plugins import import_for
from truestep.records import RawRow

logger = logging.getLogger(__name__)

_MERGE = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_HIDDEN_ROW = re.compile(rb'row r="(\d+)"[^<>]* hidden="(?:1|true)"')
_FORMULA = re.compile(
    rb'c r="(?P<cell>[A-Z]+\d+)"(?P<attributes>[^<>]*)>\s*<(?:\w+:)?f\b[^<>]*(?:/>|>[^<]*</[^<>]*>)'
    rb"\s*(?:<(?:\w+:)?v\b[^<>]*>(?P<value>[^<\s]*))?"
)
_NOT_CALCULATED = re.compile(rb'fullCalcOnLoad="(?:1|true)"')


class _Merge(NamedTuple):
    """Rows count from 1, and columns from 0."""

    rows: range
    places: range


@dataclass
class _Layout:
    """What openpyxl does not tell while it streams a sheet."""

    merges: dict[int, list[_Merge]] = field(default_factory=dict)  # by first row
    uncalculated: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # rows, by column
    hidden: set[int] = field(default_factory=set)


def read_workbook(file: IO[bytes], name: str, columns: Columns) -> Iterator[RawRow]:
    openpyxl = import_for(f"Reading {name}", "openpyxl")
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheet, index = _find_sheet(
            [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"], name, columns
        )
        layout = _read_layout(sheet, zipfile.ZipFile(file), openpyxl.utils.cell)
        yield from _read_sheet(islice(sheet.iter_rows(), index, None), index + 1, layout, name, columns)
    except UserError:
        raise
    except Exception as error:  # the archive, its XML and its styles each fail in their own way
        raise UserError(f"{name} is not a readable .xlsx file ({error}). Unpack it, or save it again.") from error


def _read_sheet(rows: Iterator[Any], header_row: int, layout: _Layout, name: str, columns: Columns) -> Iterator[RawRow]:
    table = Table([shown(cell) for cell in next(rows)], f"{name}, row {header_row}", columns)
    for place, column in enumerate(table.header):
        origins = [f"{name}, row {number}" for number in sorted(layout.uncalculated[place]) if number > header_row]
        if column and origins:
            problem = (
                f"column '{column}' holds a formula with no stored value. Open the file in a spreadsheet, "
                "recalculate it and save it. If the cell is text that starts with =, format it as text."
            )
            report_lost(problem, column, listed(origins), columns)
    merged = _MergedCells(table, layout.merges.get(header_row, []), columns)
    for number, cells in enumerate(rows, header_row + 1):
        origin, header = f"{name}, row {number}", table.header
        texts = [
            read_cell(cell, column, origin, columns) if column else shown(cell)
            for column, cell in zip(header, cells, strict=False)
        ]
        if layout.merges:
            texts = merged.apply(texts, cells, layout.merges.get(number, []), number, origin)
        if record := table.record(texts, origin, notes=list(map(shown, cells[len(header) :]))):
            if number in layout.hidden:
                columns.corrections.warn(origin, "a hidden row is read like the others. To leave it out, delete it.")
            yield origin, record


class _MergedCells:
    """A merged cell's value is stored once, at its top left."""

    def __init__(self, table: Table, in_header: list[_Merge], columns: Columns) -> None:
        self._table, self._corrections = table, columns.corrections
        self._unnamed = [place for merge in in_header for place in merge.places[1:]]
        self._open: list[tuple[_Merge, str]] = []

    def apply(self, texts: list[str], cells: Any, starting: list[_Merge], number: int, origin: str) -> list[str]:
        header = self._table.header
        texts = texts + [""] * (len(header) - len(texts))
        self._open = [(merge, text) for merge, text in self._open if number in merge.rows]
        if any(texts):  # else this is the lower part of a tall row
            self._fill(texts, origin)
        if any(place < len(cells) and cells[place].value is not None for place in self._unnamed):
            problem = "of the columns under a merged header, only the first is read. Give each a name of its own."
            self._corrections.warn(origin, problem)
        for merge in starting:
            named = [place for place in merge.places if place < len(header) and header[place]]
            if not named or not (text := texts[merge.places[0]]):
                continue
            if len(named) > 1 and self._is_heading(texts, named, origin):
                return []
            self._open.append((merge, text))
        return texts

    def _fill(self, texts: list[str], origin: str) -> None:
        for merge, text in self._open:
            place = merge.places[0]
            is_lost = place < len(texts) and self._table.header[place] and texts[place] != text
            if is_lost and self._corrections.makes(origin, "a merged cell's value counts for each of its rows"):
                texts[place] = text

    def _is_heading(self, texts: list[str], places: list[int], origin: str) -> bool:
        """Of a row with a cell that is merged across the columns at `places`."""
        if self._table.prompt_place in places and sum(map(bool, texts)) == 1:
            correction = "a row that is one cell, merged across columns, is taken for a heading and left out"
            return self._corrections.makes(origin, correction, is_certain=False)
        self._corrections.warn(origin, "a cell that is merged across columns fills only the first. Unmerge it.")
        return False


def _read_layout(sheet: Any, archive: zipfile.ZipFile, addresses: Any) -> _Layout:
    """Searches the sheet's XML, as loading it whole, once for formulas and once for values, costs many times more."""
    layout, zeros, has_values = _Layout(), [], False
    for xml in _whole_rows(sheet):
        for area in _MERGE.findall(xml):
            left, top, right, bottom = addresses.range_boundaries(area.decode())
            layout.merges.setdefault(top, []).append(_Merge(range(top, bottom + 1), range(left - 1, right)))
        layout.hidden.update(map(int, _HIDDEN_ROW.findall(xml) if b"hidden=" in xml else ()))
        for formula in _FORMULA.finditer(xml) if b"<f" in xml or b":f" in xml else ():
            row, column = addresses.coordinate_to_tuple(formula["cell"].decode())
            is_text = b't="str"' in formula["attributes"] and formula["value"] is not None  # which may be empty
            if formula["value"] == b"0":
                zeros.append((row, column))
            elif formula["value"] or is_text:
                has_values = True
            else:
                layout.uncalculated[column - 1].append(row)
    # XlsxWriter stores 0 for every formula, and asks the spreadsheet to calculate them when it opens the file.
    books = (archive.read(part) for part in archive.namelist() if part.endswith("workbook.xml"))
    if not has_values and any(map(_NOT_CALCULATED.search, books)):
        for row, column in zeros:
            layout.uncalculated[column - 1].append(row)
    return layout


def _whole_rows(sheet: Any) -> Iterator[bytes]:
    with sheet._get_source() as source:
        rest = b""
        while block := source.read(max(2**20, len(rest))):
            rows, end, rest = (rest + block).rpartition(b"row>")
            yield rows + end
        yield rest


def _find_sheet(sheets: list[Any], name: str, columns: Columns) -> tuple[Any, int]:
    """The first sheet that has a header, and the header's place in it."""
    found, first_row = [], None
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs store wrong ones
        top = [[shown(cell) for cell in cells] for cells in islice(sheet.iter_rows(), HEADER_WITHIN)]
        first_row = first_row or next(filter(any, top), None)
        if (index := find_header(top, columns)) is not None:
            found.append((sheet, index))
    if not found:
        raise UserError(f"{name}: {columns.no_prompt(first_row or [])} {IF_A_TITLE}")
    if len(found) > 1:
        logger.warning(f"{name}: only the sheet '{found[0][0].title}' is read. Save the others as files of their own.")
    return found[0]
