"""The text of a spreadsheet's cell. A typed `1,000`, `50%` or `1/3` is stored as a number and a format."""

import datetime
import math
import re
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any

from truestep.data.columns import Columns
from truestep.data.names import ANSWERS, fold
from truestep.errors import UserError

_NUMBER_FORMAT = re.compile(r"(?P<currency>[$€£]?)(?P<whole>[#,]*0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]')
_FRACTION_FORMAT = re.compile(r"[?#0]/[?#\d]")
_KEPT_DIGITS = 15


def read_cell(cell: Any, column: str, origin: str, columns: Columns) -> str:
    """Its text, once it is checked for what spreadsheets do to typed values."""
    value, text = cell.value, shown(cell)
    if cell.data_type == "e":
        problem = f"column '{column}' holds the error {value}. Correct its formula, or format the cell as text."
        if fold(column) in ANSWERS:
            raise UserError(f"{origin}: {problem}")
        report_lost(problem, column, origin, columns)
    elif cell.data_type == "d" and cell.number_format.lower().replace("\\", "") != "yyyy-mm-dd":
        problem = (
            f"the spreadsheet turned column '{column}' into a date, as it does with 3/4 or 1:30. "
            "Format the column as text, and type the value again."
        )
        if fold(column) in ANSWERS:
            raise UserError(f"{origin}: {problem}")
        if columns.maps_to_an_answer(column):
            columns.corrections.refuse(origin, problem)
        elif columns.count_known([column]):
            columns.corrections.warn(origin, problem)
    elif type(value) in (int, float):
        if abs(value) >= 10**_KEPT_DIGITS and _seems_cut(value) and columns.count_known([column]):
            columns.corrections.warn(
                origin,
                f"the number in column '{column}' may have lost its last digits, as a spreadsheet keeps "
                f"{_KEPT_DIGITS}. Format the column as text, and type the value again.",
            )
        typed = _fraction_or_percent(value, cell.number_format) or text
        if typed != text and columns.corrections.makes(origin, "a fraction or a percentage is read as it is shown"):
            return typed
    return text


def report_lost(problem: str, column: str, origin: str, columns: Columns) -> None:
    """A column that we do not know may be a note, which nothing reads."""
    report = columns.corrections.refuse if columns.count_known([column]) else columns.corrections.warn
    report(origin, problem)


def shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _shown_number(_decimal(value), cell.number_format)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value).replace("_x000D_", "").replace("\r\n", "\n")


def _decimal(value: float) -> Decimal:
    return Decimal(f"{value:.{_KEPT_DIGITS}g}" if isinstance(value, float) else value)


def _seems_cut(value: float) -> bool:
    """Neither a round number, nor one that has all its digits."""
    return _KEPT_DIGITS - 3 < len(f"{abs(_decimal(value)):f}".rstrip("0")) <= _KEPT_DIGITS


def _shown_number(number: Decimal, number_format: str) -> str:
    """No digit is ever rounded away."""
    style = _NUMBER_FORMAT.fullmatch(re.sub(r'_.|["\\]', "", number_format.partition(";")[0]))
    if not style:
        return f"{number:f}"
    whole, _, decimals = f"{abs(number.scaleb(2) if style['percent'] else number):f}".partition(".")
    whole = f"{int(whole):,}" if "," in style["whole"] else whole.zfill(style["whole"].count("0"))
    decimals = decimals.ljust(len(style["decimals"] or ""), "0")
    sign = "-" if number < 0 else ""
    return f"{sign}{style['currency']}{whole}{'.' if decimals else ''}{decimals}{style['percent']}"


def _fraction_or_percent(value: float, number_format: str) -> str | None:
    """For the formats that `_shown_number` does not know, or mistakes."""
    first, codes = _codes(number_format)
    if "/" in codes and _FRACTION_FORMAT.search(codes):
        fraction = Fraction(value).limit_denominator(99_999)
        return str(fraction) if math.isclose(fraction, value, rel_tol=1e-14) else None
    if "%" in first and "%" not in codes:  # as text, the sign does not multiply by 100
        return _shown_number(_decimal(value), first.replace("%", "")) + "%"
    if "%" in codes and not _shown_number(_decimal(value), first).endswith("%"):
        return _shown_number(_decimal(value), "0%")
    return None


@cache
def _codes(number_format: str) -> tuple[str, str]:
    """The format of positive numbers, and the same without its text, colours and padding."""
    first = number_format.partition(";")[0]
    return first, _LITERAL.sub("", first)
