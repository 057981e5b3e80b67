"""A run's metrics over its steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

Point = tuple[int, float]
"""A step and a metric's value at it."""

FEWEST_STEPS = 5  # In a window whose mean is compared with another's.
_LARGEST_NUMBER = 1e150  # Its square is still finite.


@dataclass(frozen=True)
class History:
    lines: Mapping[int, Mapping[str, Any]]
    """`metrics.jsonl`, by step and in order."""

    @cached_property
    def series(self) -> Mapping[str, Sequence[Point]]:
        """Each metric's finite values."""
        series = defaultdict(list)
        for step, line in self.lines.items():
            for metric, value in line.items():
                if metric != "step" and number(value) is not None:
                    series[metric].append((step, value))
        return dict(series)

    @cached_property
    def means(self) -> Mapping[str, float]:
        """Each metric's, over the recent steps."""
        return {metric: fmean(first_and_last(self.values(metric))[1]) for metric in self.series}

    @property
    def last_step(self) -> int:
        return max(self.lines, default=0)

    def points(self, metric: str) -> Sequence[Point]:
        return self.series.get(metric, [])

    def values(self, metric: str) -> list[float]:
        return [value for _, value in self.points(metric)]

    def value_at(self, step: int, metric: str) -> float | None:
        return number(self.lines[step].get(metric))


def number(value: Any) -> float | None:
    """The value, if it is a finite number."""
    return value if type(value) in (int, float) and abs(value) < _LARGEST_NUMBER else None


def first_and_last(values: Sequence[float]) -> tuple[Sequence[float], Sequence[float]]:
    """A window of steps at each end."""
    window = min(max(len(values) // 10, FEWEST_STEPS), 100)
    return values[:window], values[-window:]
