"""What the loop asks of a source of examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from truestep.algorithms.interface import Group
from truestep.data.order import row_indices
from truestep.data.row import Row

SampleLine = dict[str, Any]


@dataclass
class Cursor:
    """A place in the endless stream of epochs over the training rows."""

    rows: Sequence[Row]
    seed: int
    shuffle: bool
    position: int = 0

    def take(self, count: int) -> list[Row]:
        indices = row_indices(len(self.rows), self.position, count, self.seed, self.shuffle)
        self.position += count
        return [self.rows[index] for index in indices]


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    metrics: dict[str, float]
    samples: list[SampleLine] = field(default_factory=list)
    fresh_gap: dict[str, float] | None = None  # where the groups may be stale: the log-prob gap of samples that are not


@dataclass(frozen=True)
class HeldOut:
    """Some evaluation rows' results."""

    means: dict[str, list[float]]  # by metric, one value per row that has one
    counts: dict[str, int] = field(default_factory=dict)
    samples: list[SampleLine] = field(default_factory=list)


class Source(Protocol):
    def collect(self, step: int, cursor: Cursor, phase: Callable[[str], None]) -> Batch:
        """One step's examples. `phase` is told what is being done."""

    def evaluate(self, step: int, rows: Sequence[Row], first: int) -> HeldOut:
        """`first` is the index of `rows[0]` in its set."""
