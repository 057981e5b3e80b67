"""Compares mathematical answers: numbers by themselves, and the rest with math-verify, imported on first use."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import product
from typing import Any

from truestep.messages import shown
from truestep.plugins import import_for
from truestep.rewards.answers import Answer, is_formula
from truestep.rewards.numerals import Quantity, last_number, read_number, with_ascii_signs
from truestep.rewards.references import bare_formula, split_name

logger = logging.getLogger(__name__)

_SECONDS = 5
_DECIMALS, _PRECISION = 6, 15  # math-verify's defaults, both counted from the decimal point
_MOST_ZEROS, _MOST_WARNINGS = 1000, 3
_TWO_MEANINGS = re.compile(r"-?\d+(?:,\d+|e[-+]\d|\\?%)")  # 2,5 may be a list, 2e-1 hold Euler's e, 5% be 5
_E_NOTATION = re.compile(r"(?<![\w.])(\d++\.\d++|\d++(?!e[-+]\d\b))[eE]([-+]?\d{1,3})(?![\d.])")
_SHORT_UNITS = "[cmkn]m|[km]g|m[lL]|ft|in|lbs?|oz|mph|min|sec|hrs?|yd|Hz|eV|mol|°[CF]|USD|EUR|L$|m/s"
_VARIABLES = re.compile(rf"(?!(?:{_SHORT_UNITS})\b)(?:(?!day)[A-Za-z]{{1,3}}\b|[\u0370-\u03ff]|[\W\d])+")
_LETTER = r"(?<![A-Za-z\\])(?:[a-z]|ab|bc|st)(?![A-Za-z])"  # math-verify has these three among its units
_NO_ALGEBRA = re.compile(r"\\(?:text|mbox|mathrm) ?\{[^{}]*+\}|^-?[^+-]*[\d}] ?(?:\\pi |sq )?[mgshl]$")
_SUM_SHOWN = re.compile(r"^[\d\s$.,()*/x\u00d7+-]*[\d)] ?=")
_BASE = re.compile(r"\w+_\{?(\d+)\}?")


def warm_up() -> None:
    """Pays for the imports and the parser's tables, which take seconds, ahead of any deadline."""
    _math_verify().parse(r"\boxed{\frac{1}{2}}", parsing_timeout=600)


def is_equivalent(answer: Answer, expected: str) -> bool:
    given = _formula_in(answer)
    if given is None:
        return _any_match(_readings(expected), _parse(answer.text.replace("\\$", "")))  # it overlooks \$20
    if given == "" or expected in (given, f"\\text{{{given}}}"):
        return given != ""
    numbers = _plain_number(_SUM_SHOWN.sub("", given)), _plain_number(expected)
    if numbers[0] and numbers[1] and numbers[0].equals(numbers[1]):
        return True
    bases = [base[1] for base in map(_BASE.fullmatch, (given, expected)) if base]  # math-verify drops them
    is_algebra = re.search(_LETTER, _NO_ALGEBRA.sub("", split_name(expected)[1])) is not None
    readings = _readings(expected, is_algebra)
    if all(isinstance(reading, str) for reading in readings):
        _warn_of_unparsed(expected)
    return len(set(bases)) < 2 and _any_match(readings, _readings(given, is_algebra))


@cache
def _warn_of_unparsed(reference: str) -> None:
    """Not before the run, as parsing every reference could take minutes."""
    if _warn_of_unparsed.cache_info().currsize < _MOST_WARNINGS:
        remedy = "Rewrite it, or list other spellings beside it"
        logger.warning(
            "math cannot parse the reference %s, so only that spelling scores. %s.", shown(reference), remedy
        )


def _formula_in(answer: Answer) -> str | None:
    """None for prose, which math-verify searches. There it would take the 4.5 out of 4.5e33."""
    if answer.marked or ("\n" not in answer.text and is_formula(answer.text)):
        return bare_formula(with_ascii_signs(answer.text))
    last = last_number(answer.text)
    return last.spelling if last and re.search(r"\d[eE]|\d.+10 ?\^", last.spelling) else None


def _plain_number(formula: str) -> Quantity | None:
    """None if the unit may be variables, as in `2 xy`. 50% is both 50 and 0.5."""
    number = read_number(formula)
    if number and number.unit.startswith(("%", "percent")):
        return replace(number, scale=-2)
    if number is None or re.search(r"\\(?:text|mbox|mathrm)", formula) or not re.search(r"[^\W\d]", number.unit):
        return number
    return None if _VARIABLES.fullmatch(number.unit) else number


def _readings(formula: str, is_algebra: bool = False) -> list[Any]:
    formula = with_ascii_signs(formula)
    name, value = split_name(formula)
    spellings = [_E_NOTATION.sub(r"\1\\times10^{\2}", formula)]
    if number := read_number(value):
        number, unit = (plain, "") if (plain := _plain_number(value)) else (number, f" {number.unit}")
        exact = number.scaled
        digits = f"\\frac{{{exact.numerator}}}{{{exact.denominator}}}" if isinstance(exact, Fraction) else str(number)
        spellings = [name + digits + unit, *([formula] if _TWO_MEANINGS.fullmatch(value) else [])]
    if is_algebra:  # or math-verify would drop the t of `x + 2t` as a unit
        spellings = [re.sub(f"{_LETTER}$", r"{\g<0>}", spelling) for spelling in spellings]
    # Without a box, math-verify would pick one number out of a bare expression such as `5 \sqrt{3}`.
    return [parsed for spelling in dict.fromkeys(spellings) for parsed in _parse(f"\\boxed{{{spelling}}}")]


def _any_match(expected: list[Any], given: list[Any]) -> bool:
    return any(_matches(*pair) for pair in product(expected, given))


def _matches(expected: Any, given: Any) -> bool:
    """To math-verify all tiny numbers are 0, so a match must hold again at the scale of the smallest."""
    from math_verify.utils import timeout

    if not _verify(expected, given, 0):
        return False
    zeros = 0 if expected == given else _attempt(timeout(_time_limit())(_leading_zeros), expected, given) or 0
    return zeros < 3 or _verify(expected, given, zeros)


def _verify(expected: Any, given: Any, zeros: int) -> bool:
    places = {"float_rounding": _DECIMALS + zeros, "numeric_precision": _PRECISION + zeros}
    options = {"timeout_seconds": _time_limit(), "raise_on_error": True}
    return bool(_attempt(_math_verify().verify, expected, given, **places, **options))


def _leading_zeros(*expressions: Any) -> int:
    """After the decimal point, of the smallest constant."""
    import mpmath

    sizes = [abs(constant.evalf()) for expression in expressions for constant in _constants(expression)]
    smallest = min((size for size in sizes if size.is_Float and size > 0), default=1)
    return int(min(max(-mpmath.log10(smallest), 0), _MOST_ZEROS))


def _constants(expression: Any) -> Iterator[Any]:
    if getattr(expression, "is_number", False):
        yield expression
    else:
        for part in expression if getattr(expression, "is_Matrix", False) else getattr(expression, "args", ()):
            yield from _constants(part)


def _math_verify() -> Any:
    return import_for("Comparing mathematical answers", "math_verify")


def _parse(text: str) -> list[Any]:
    return _attempt(_math_verify().parse, text, parsing_timeout=_time_limit(), raise_on_error=True) or []


def _time_limit() -> int | None:
    """math-verify keeps its limit with an alarm, which only the main thread may set."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None


def _attempt(step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Nonsense is a wrong answer, but a time-out is no verdict, though math-verify by itself would score it 0."""
    from math_verify.errors import TimeoutException

    try:
        return step(*arguments, **options)
    except TimeoutException:
        raise TimeoutError(f"math-verify gave no verdict in {_SECONDS} s") from None
    except Exception:
        return None
