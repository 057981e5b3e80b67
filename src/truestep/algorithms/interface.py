"""What the loop asks of an algorithm."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from truestep.engines.interface import Engine, Loss
from truestep.records import Example, Needs

Group = list[Example]


class Tally:
    """Means of the values that a loss notes down, over all its tokens."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def add(self, name: str, values: Tensor) -> None:
        self._sums[name][0] += values.detach().double().sum().item()
        self._sums[name][1] += values.numel()

    def merge(self, other: "Tally") -> None:
        for name, (total, count) in other._sums.items():
            self._sums[name][0] += total
            self._sums[name][1] += count

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self._sums.items() if count}


class Algorithm(Protocol):
    needs: Needs
    uses_reference: bool
    uses_old_logprobs: bool

    def has_signal(self, group: Group) -> bool:
        """False if the group's gradient is known to be 0."""

    def loss(self, examples: Sequence[Example], tally: Tally | None = None) -> Loss:
        """The loss of one update, with its denominator counted over `examples`."""

    def held_out(self, engine: Engine, groups: Sequence[Group]) -> dict[str, list[float]]:
        """What an evaluation reports beside rewards: by name, one value per group."""
