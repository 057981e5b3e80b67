"""Compares mathematical answers with math-verify, which is imported on first use."""

import re
import threading
from collections.abc import Callable
from itertools import product
from typing import Any

from truestep.plugins import import_for
from truestep.rewards.answers import last_box

_SECONDS = 5
_PROSE = re.compile(r"\$.+\$|\\[(\[]|(?<![\\{\w])[A-Za-z]{2,} [A-Za-z]{2,}\b(?![^{]{0,80}\})")


def warm_up() -> None:
    """Pays for the imports and the parser's tables, which take seconds, ahead of any deadline."""
    _math_verify().parse(r"\boxed{\frac{1}{2}}", parsing_timeout=600)


def states_answer(text: str, reference: str) -> bool | None:
    """Whether the final answer of `text` is the reference's. None if the reference cannot be read."""
    verify = _math_verify().verify
    expected = _parse_reference(reference)
    if not expected:
        return None
    if text.strip() == reference:
        return True
    pairs = product(expected, _parse(text))
    return any(_attempt(verify, gold, given, timeout_seconds=_time_limit()) for gold, given in pairs)


def boxed(expression: str) -> str:
    return f"\\boxed{{{expression}}}"


def _math_verify() -> Any:
    return import_for("Comparing mathematical answers", "math_verify")


def _parse_reference(reference: str) -> list[Any]:
    if box := last_box(reference):
        return _parse(boxed(box))
    answer = reference.rpartition("####")[2].strip()
    # Without delimiters, math-verify would pick one number out of a bare expression such as `5 \sqrt{3}`.
    return _parse(answer if _PROSE.search(answer) else boxed(answer))


def _parse(text: str) -> list[Any]:
    return _attempt(_math_verify().parse, text, parsing_timeout=_time_limit()) or []


def _time_limit() -> int | None:
    """math-verify keeps its limit with an alarm, which only the main thread may set."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None


def _attempt(step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Nonsense is a wrong answer, but a time-out is no verdict, though math-verify by itself would score it 0."""
    from math_verify.errors import TimeoutException

    try:
        return step(*arguments, **options, raise_on_error=True)
    except TimeoutException:
        raise TimeoutError(f"math-verify gave no verdict in {_SECONDS} s") from None
    except Exception:
        return None
