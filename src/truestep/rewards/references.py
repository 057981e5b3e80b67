"""Reads a reference whole or not at all. It needs no math-verify, so that every row of a data set can be tested."""

import re
from functools import lru_cache
from typing import NamedTuple

from truestep.rewards.answers import MATH_SPAN, final_answer, is_formula
from truestep.rewards.numerals import Quantity, read_number

_LONGEST_SOLUTION, _LONGEST_FORMULA = 500_000, 2000  # characters
_NAME = re.compile(r"\$?\\?[A-Za-z]{1,20}(?:_\w|_\{\w{1,20}\})? ?= ?")
_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])")
_PLACEHOLDER = re.compile(r"n/a|n\.a|na|nan|null|none|nil|tb[acd]|todo|unknown|missing|notfound|proof|#.*|[\W_]*", re.I)
_IN_WORDS = re.compile(r"(?:no|infinitely many)(?: real)?(?: solutions?)?|all real numbers|does not exist", re.I)
_STATEMENT = re.compile(r"[A-Z][^\d\n=]{0,200}? (?:is|are|was|were|equals|has|have|costs?) (\$?-?\d.*)\.")
_DAMAGE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffd]|\?$")


class Reference(NamedTuple):
    formula: str
    number: Quantity | None
    """If the formula is one, or gives one a name."""


@lru_cache(maxsize=4096)
def read_reference(text: str) -> Reference | None:
    """A number, a formula, or a worked solution that marks its final answer."""
    if len(text) > _LONGEST_SOLUTION:
        return None
    if number := read_number(text):
        return Reference(bare_formula(text), number)
    answer = final_answer(text)
    stated = f"{answer.text} {answer.remark}".strip()
    if " " in stated and _IN_WORDS.fullmatch(bare_formula(stated)):
        return Reference(f"\\text{{{bare_formula(stated)}}}", None)
    is_delimited = answer.marked and not answer.remark
    if not is_delimited and not is_formula(stated) and not read_number(stated):
        stated = _only_value(stated)
    formula = bare_formula(stated)
    if number := read_number(split_name(formula)[1]) or read_number(stated):
        return Reference(formula, number)
    return Reference(formula, None) if _is_intact(formula) else None


def bare_formula(text: str) -> str:
    """Without the delimiters, the emphasis and the full stop around it."""
    text = _DELIMITER.sub("", text).strip(" \n*`")
    return text if text.endswith("\\right.") else text.removesuffix(".").strip(" \n*`")


def split_name(formula: str) -> tuple[str, str]:
    """`x = 5` into `x = ` and `5`."""
    name = _NAME.match(formula)
    return (name[0], formula[name.end() :]) if name else ("", formula)


def _only_value(sentence: str) -> str:
    """Empty unless one formula, or the number that it states, is all the mathematics in it."""
    if (statement := _STATEMENT.fullmatch(sentence)) and read_number(statement[1]):
        return statement[1]
    formulas = MATH_SPAN.findall(sentence)
    return formulas[0] if len(formulas) == 1 and not re.search(r"\d", MATH_SPAN.sub("", sentence)) else ""


def _is_intact(formula: str) -> bool:
    if len(formula) > _LONGEST_FORMULA or _DAMAGE.search(formula):
        return False
    if formula not in ("<", ">", "=", "∞", "∅", "\\{\\}") and _PLACEHOLDER.fullmatch(formula):
        return False
    signs = re.sub(r"\\[{}]|\\(?:left|right)[()\[\]]", "", formula)
    brackets = sum(map(signs.count, "()[]"))  # an interval may open with one kind and close with another
    return signs.count("{") == signs.count("}") and brackets % 2 == 0
