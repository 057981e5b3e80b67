"""What CSV files and workbooks share: finding the header, and telling rows from the other lines below it."""

import logging
import re
from collections.abc import Iterator, Sequence

from truestep.data.columns import Columns
from truestep.data.names import fold
from truestep.errors import UserError
from truestep.records import RawRow

logger = logging.getLogger(__name__)

HEADER_WITHIN = 50  # lines
IF_A_TITLE = "If that line is a title, remove it."
_TOTALS = ("total", "totals", "grand_total", "sum")
_RULE = re.compile(r":?-+:?|={3,}")


class Table:
    """Makes records of the lines below a header. Every cell stays text, as it was typed."""

    def __init__(self, header: list[str], origin: str, columns: Columns) -> None:
        self._columns = columns
        self._take_header(header, origin)
        self._first_header = self.header
        self._spellings = {fold(column): column for column in self.header if column}

    def record(self, cells: list[str], origin: str, notes: Sequence[str] = ()) -> dict[str, str | None] | None:
        """None for a blank row, a rule, or a header met again. `notes` follow `cells`, and count only in a header."""
        missing = len(self.header) - len(cells)
        filled = cells + [""] * missing if missing > 0 else cells
        prompt = filled[self.prompt_place].strip()
        # This test spares most rows the slower ones.
        may_be_no_row = not prompt or prompt[0] in "-:=" or prompt.isidentifier() or prompt.lower() in self._names
        if may_be_no_row and self._is_no_row([cell.strip() for cell in cells], origin):
            return None
        if any(notes) and self._is_new_header([cell.strip() for cell in (*filled, *notes)], origin):
            return None
        if missing < 0 and "".join(cells[missing:]).strip():
            raise UserError(
                f"{origin}: there are {len(cells)} cells, but the header has {len(self.header)}. "
                'Put quotes around a cell that holds the separator, as in "1,000".'
            )
        return {column: cell or None for column, cell in zip(self.header, filled, strict=False) if column}

    def _take_header(self, cells: list[str], origin: str) -> None:
        self.header = _read_header(cells, origin)
        self._names = {column.lower() for column in self.header}
        self.prompt_place = next((i for i, name in enumerate(self.header) if self._columns.names_a_prompt([name])), 0)

    def _is_no_row(self, cells: list[str], origin: str) -> bool:
        filled, corrections = [cell for cell in cells if cell], self._columns.corrections
        if not filled or cells[: len(self.header)] == self.header == self._first_header:
            return True
        if len(filled) >= sum(map(bool, self.header)) and is_rule(filled):
            return corrections.makes(origin, "a line of dashes is no row")
        if self._repeats_names(filled):
            return self._is_new_header(cells, origin)
        if len(filled) > 1 and self._columns.count_known(filled) == len(filled):
            corrections.warn(
                origin,
                "this looks like a header with other names, and is read as a row. "
                "If files were joined here, list them in data.train instead.",
            )
        return False

    def _repeats_names(self, cells: list[str]) -> bool:
        names, known = [fold(cell) for cell in cells if cell], self._spellings.keys()
        return len(set(names)) == len(names) and (set(names) >= known or (set(names) < known and len(names) > 1))

    def _is_new_header(self, cells: list[str], origin: str) -> bool:
        """If so, the rows below are read by it."""
        if not self._repeats_names(cells):
            return False
        header = [self._spellings.get(fold(cell), cell) for cell in cells]
        is_same = header[: len(self.header)] == self.header
        correction = "a header in another case is no row" if is_same else "the rows below a new header take its order"
        if not self._columns.corrections.makes(origin, correction, is_certain=is_same):
            return False
        self._take_header(header, origin)
        return True


def is_rule(cells: list[str]) -> bool:
    """Such as Markdown has under its header."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    return bool(filled) and all(map(_RULE.fullmatch, filled))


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


def find_header(candidates: list[list[str]], columns: Columns, per_line: int = 1) -> int | None:
    """The first candidate that names a prompt column. One with a single cell may be a title, so it comes last.

    Each line gives `per_line` candidates. Below a line that is as wide, one known name is not enough: that line may be
    the header, and this a row with a cell such as `question`.
    """
    widths = [sum(map(bool, cells)) for cells in candidates]

    def may_be_a_row(index: int) -> bool:
        widest_above = max(widths[index % per_line : index : per_line], default=0)
        return 1 < widths[index] <= widest_above and columns.count_known(candidates[index]) < 2

    named = [i for i, cells in enumerate(candidates) if columns.names_a_prompt(cells) and not may_be_a_row(i)]
    if not (named or columns.need_prompts) and any(widths):
        return widths.index(max(widths))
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
