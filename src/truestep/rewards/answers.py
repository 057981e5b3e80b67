"""Finds the reference in a row and the final answer in a text. Models write anything, so this takes linear time."""

import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

Number = Decimal | Fraction

REFERENCE_COLUMNS = ("answer", "solution", "reward_model")

_LONGEST_FRACTION = 200  # characters; reducing a fraction takes quadratic time
_UNSIGNED = r"(?:(?:\d{1,3}(?:,\d{3}(?!\d))++|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![\w)}}%-])-)?  # after an operand it is a subtraction or a hyphen
    (?:
        (?P<whole>\d++)?\\[dt]?frac\{{(?P<above>-?{_UNSIGNED})\}}\{{(?P<below>{_UNSIGNED})\}}
      | (?P<left>{_UNSIGNED})(?:/(?P<right>{_UNSIGNED})|(?P<exponent>[eE][-+]?\d{{1,3}}(?!\d)))?
    )
    """,
    re.VERBOSE,
)
_HASHES = re.compile(r"####(?!#)(?:[\s*:]|\\[(\[]|\\boxed\{)*+")
_NUMBERED_HEADING = re.compile(r"\d+[.)] +\S")
_BOX = re.compile(r"\\(?:boxed|fbox) *\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNIT_POWER = re.compile(r"(?<=[A-Za-z}])\^\{?\d\}?")


def ground_truth_in(reward_model: Any) -> Any:
    return reward_model.get("ground_truth") if isinstance(reward_model, Mapping) else None


def reference_in(columns: Mapping[str, Any]) -> Any:
    candidates = columns.get("answer"), columns.get("solution"), ground_truth_in(columns.get("reward_model"))
    return next((candidate for candidate in candidates if spellings(candidate)), None)


def spellings(reference: Any) -> list[str]:
    """The accepted answers as text: none for an empty cell, and several for a list."""
    if hasattr(reference, "tolist"):
        reference = reference.tolist()
    if isinstance(reference, list | tuple):
        return [text for item in reference for text in spellings(item)]
    if isinstance(reference, float):
        number = Decimal(repr(reference))
        return [f"{number.normalize():f}"] if number.is_finite() else []
    text = "" if reference is None else str(reference).strip()
    return [text] if text else []


def last_box(text: str) -> str | None:
    """The content of the last `\\boxed{...}` that is closed and not empty."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                if content := text[box.end() : brace.start()].strip():
                    return content
                break
        end = box.start()
    return None


def marked_number(text: str) -> Number | None:
    """The number after the last `####` that has one."""
    text = _plain(text)
    last_box_start = text.rfind("\\boxed")
    for hashes in reversed(list(_HASHES.finditer(text))):
        is_heading = last_box_start > hashes.end() and _NUMBERED_HEADING.match(text, hashes.end())
        if not is_heading and (number := _NUMBER.match(text, hashes.end())):
            return _value(number)
    return None


def final_number(text: str) -> Number | None:
    """The number marked by `####`, else the one in the last box, else the last one in the text."""
    if (marked := marked_number(text)) is not None:
        return marked
    text = _plain(text)
    box = last_box(text)
    if box is not None and _NUMBER.search(box):
        return _only_number(box.rpartition("=")[2])
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def _plain(text: str) -> str:
    """Without currency signs, and with LaTeX's digit separators as commas."""
    text = re.sub(r"\\?\$|[€£¥]|\\!", "", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))
    text = re.sub(r"(?<=\d)\\,(?=\d{3})", ",", text)
    return re.sub(r"(\\[dt]?frac) ?(\d)(\d)", r"\1{\2}{\3}", text)


def _only_number(box: str) -> Number | None:
    """None for a list of guesses, and for an expression whose value is not the number in it."""
    numbers = list(_NUMBER.finditer(_UNIT_POWER.sub("", box)))
    return _value(numbers[0]) if len(numbers) == 1 and not re.search(r"\\sqrt|\\pi", box) else None


def _value(number: re.Match[str]) -> Number | None:
    minus = number["minus"] or ""
    above = (number["above"] or number["left"]).replace(",", "")
    below = (number["below"] or number["right"] or "").replace(",", "")
    if not below:
        return Decimal(minus + above + (number["exponent"] or ""))
    if len(number[0]) > _LONGEST_FRACTION or not Decimal(below):
        return None
    size = int(number["whole"] or 0) + Fraction(above) / Fraction(below)
    return -size if minus else size
