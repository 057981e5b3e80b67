"""Turns whatever a reward returns or logs into plain data, so that none of its objects leaves its process."""

import math
import reprlib
import warnings
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Literal

from truestep.system.safe_json import json_safe, native


@dataclass(frozen=True)
class Answer:
    scores: list[float | None]
    extras: list[dict[str, Any]]
    metrics: list[tuple[str, float]]


@dataclass(frozen=True)
class Failure:
    kind: Literal["error", "timeout", "crash", "not finite", "misuse", "too long", "no answer", "unreadable"]
    """A misuse is a mistake in the function or the recipe, which no other sample would escape."""
    summary: str
    """Completes the sentence "The reward ..."."""
    traceback: str = ""


Outcome = Answer | Failure


def timed_out(seconds: float) -> Failure:
    return Failure("timeout", f"timed out after {seconds:g} s")


class WrongResult(Exception):
    """The message completes the sentence "The reward ..."."""


@dataclass
class Logbook:
    """Stands behind TRL's `log_extra` and `log_metric` for one call."""

    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns.setdefault(str(column), []).extend(json_safe(value) for value in values)

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self.metrics.append((str(name), float(value)))


def read_batch(result: Any, count: int, logbook: Logbook) -> Answer:
    """TRL's form: one number or None for each of `count` completions."""
    _refuse_function(result)
    result = native(result)
    remedy = "Return a list with one number, or None, for each completion"
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | Set):
        raise WrongResult(f"returned {_describe(result)}. {remedy}")
    scores = [_score(value) for value in result]
    if len(scores) != count:
        hint = "; for a whole step in one call, set the reward's whole_batch" if len(scores) > count else ""
        raise WrongResult(f"returned {len(scores)} values for {count} completions. {remedy}{hint}")
    columns = {name: values for name, values in logbook.columns.items() if len(values) == count}
    for name in logbook.columns.keys() - columns.keys():
        warnings.warn(f"log_extra('{name}') is left out: give it one value for each completion.", stacklevel=1)
    extras = [{name: values[index] for name, values in columns.items()} for index in range(count)]
    return Answer(scores, extras, logbook.metrics)


def read_single(result: Any) -> Answer:
    """verl's form: a number, or a dict with `score` whose other entries are logged."""
    _refuse_function(result)
    if not isinstance(result, Mapping):
        return Answer([_score(result)], [{}], [])
    if "score" not in result:
        raise WrongResult(f"returned a dict without 'score', only {reprlib.repr(list(result))}. Add that entry")
    extra = {str(key): json_safe(value) for key, value in result.items() if key != "score"}
    numbers = [(key, _float(value)) for key, value in extra.items() if isinstance(value, int | float)]
    return Answer([_score(result["score"])], [extra], [pair for pair in numbers if math.isfinite(pair[1])])


def _refuse_function(result: Any) -> None:
    if callable(result):
        raise WrongResult(
            "returned a function. If it makes the reward, annotate it `-> Callable` and give its settings as kwargs"
        )


def _score(value: Any) -> float | None:
    number = native(value)
    if isinstance(number, list) and len(number) == 1:  # a row of a column vector
        number = number[0]
    if number is None:
        return None
    if not hasattr(number, "__float__"):
        raise WrongResult(f"gave {_describe(value)} as a score. Give a number, or None where it does not apply")
    return _float(number)


def _float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf


def _describe(value: Any) -> str:
    return "None" if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"
