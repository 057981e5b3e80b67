r"""Finds LaTeX whose backslash was taken for an escape: in JSON and in Python, "\frac" is a form feed and "rac"."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.data.corrections import Corrections
from truestep.data.messages import DOUBLE_BACKSLASHES, parse_written_out
from truestep.errors import UserError
from truestep.records import RawRow

_CONTROLS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
# What is left of these, less the first letter, starts no line of prose or code.
_CERTAIN = r"""
    alpha angle approx arc(?:sin|cos|tan) ast aleph a[a-z]+(?=\{) beta begin binom boxed bar bmod bullet because bot
    backslash big(?:g?[lr]?|cup|cap) b[a-z]+(?=\{) frac forall frown f[a-z]+(?=\{) nabla notin newline noindent
    right(?:arrow)? rho rangle rfloor rceil times theta triangle tilde therefore text(?:bf|it|rm|tt|style)
    text(?=\{.*\}) vec vdots var(?:epsilon|phi|theta) v[a-z]+(?=\{)
""".split()  # noqa: SIM905
# What is left of these may well: `eq = ...`, `u = x^2`, `an apple`. What stands around them decides.
_IN_A_SENTENCE = ("neq", "nu", "tan", "tau", "to")
_IN_A_FORMULA = (
    *_IN_A_SENTENCE,
    "ne",
    "neg",
    "ni",
    "nmid",
    "not",
    "nleq",
    "ngeq",
    "rm",
    "tanh",
    "text",
    "tfrac",
    "top",
)


def _remainders(letter: str) -> re.Pattern[str]:
    certain, doubtful = (
        "|".join(command[1:] for command in commands if command[0] == letter) or "(?!)"
        for commands in (_CERTAIN, _IN_A_FORMULA)
    )
    # A run of backspaces is a terminal's.
    return re.compile(f"{_CONTROLS[letter]}(?=[a-z])(?<!\b\b)(?:(?P<certain>{certain})|{doubtful})(?![A-Za-z])")


_PATTERNS = [(control, letter, _remainders(letter)) for letter, control in _CONTROLS.items()]
_LINE_BREAKS = [entry for entry in _PATTERNS if entry[0] == "\n"]
_WRITTEN_OUT = re.compile(r"""\s*(?:\[\s*)?[\[{]\s*["']""")
_ESCAPED = re.compile(rf"\\(?<!\\\\)(?:x0[78bc]|(?:{'|'.join([*_CERTAIN, *_IN_A_FORMULA])})(?![A-Za-z]))")
_CLOSES_A_FORMULA = re.compile(r"[^$\n]*(?<!\s)\$(?![\w${(])")  # the `$` of a price or of a shell's variable does not
_WITHIN = 200  # characters on each side of a doubtful command


@dataclass(frozen=True)
class Swallowed:
    command: str
    is_certain: bool

    @property
    def spelled_out(self) -> str:
        """How JSON says that the control character is meant."""
        return f"\\u{ord(_CONTROLS[self.command[1]]):04x}"


def find_swallowed(row: Any) -> Swallowed | None:
    try:
        return _in_values(row.values() if isinstance(row, dict) else ())
    except RecursionError:  # such a row is refused later
        return None


def warn_of_swallowed(origin: str, found: Swallowed, corrections: Corrections) -> None:
    corrections.warn(
        f"{origin}, at {found.command}",
        "a tab, a line break or another control character stands where a LaTeX command seems meant, as when its "
        f"backslash is read as an escape. {DOUBLE_BACKSLASHES} In Python, use a raw string: r'\\frac'.",
    )


def with_escapes_checked(records: Iterable[RawRow]) -> Iterator[RawRow]:
    """Only warns: the harm was done before these rows were stored, often by someone else."""
    corrections = Corrections(reading_version=2)
    for record in records:
        if found := find_swallowed(record[1]):
            warn_of_swallowed(record[0], found, corrections)
        yield record
    corrections.report()


def _in_values(values: Iterable[Any]) -> Swallowed | None:
    """The first that is certain, or else a doubtful one."""
    doubt = None
    for value in values:
        if isinstance(value, str):
            found = _in_text(value)
        elif isinstance(value, dict):
            found = _in_values(value.values())
        elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
            found = _in_values(value) if len(value) and not isinstance(value[0], int | float | np.number) else None
        else:
            continue
        if found and found.is_certain:
            return found
        doubt = doubt or found
    return doubt


def _in_text(text: str) -> Swallowed | None:
    doubt = None
    # Spelled out, as this runs on every text of every row, and a loop or a pattern takes several times as long.
    has_others = "\t" in text or "\f" in text or "\b" in text or "\r" in text or "\a" in text or "\v" in text
    for control, letter, pattern in _PATTERNS if has_others else _LINE_BREAKS:
        if control in text and pattern.search(text):
            for match in pattern.finditer(text):
                command = letter + match[0][1:]
                if match["certain"]:
                    return Swallowed(f"\\{command}", is_certain=True)
                if not doubt and _reads_as_latex(command, text, *match.span()):
                    doubt = Swallowed(f"\\{command}", is_certain=False)
    if "\\" in text and _WRITTEN_OUT.match(text) and _ESCAPED.search(text):
        with suppress(UserError):
            return _in_values([parse_written_out(text, "")]) or doubt
    return doubt


def _reads_as_latex(command: str, text: str, start: int, end: int) -> bool:
    before, after = text[max(0, start - _WITHIN) : start].rpartition("\n")[2], text[end : end + _WITHIN]
    if before.count("$") % 2 and _CLOSES_A_FORMULA.match(after):
        return True
    if before.rfind("\\(") > before.rfind("\\)") and "\\)" in after.partition("\n")[0]:
        return True
    if command not in _IN_A_SENTENCE:
        return False
    is_between_words = re.search(r"[\w)}] $", before) and re.match(r" [\w\\(-](?!=)|[(^]", after)
    return bool(is_between_words) or len(text) == end - start
