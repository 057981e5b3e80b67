"""What the loop asks of an algorithm."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from truestep.engines.interface import Engine, Loss
from truestep.records import Example, Needs

Group = list[Example]


class Tally:
    """Means of the values that a loss notes down, over all its tokens."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._counts: Counter[str] = Counter()

    def add(self, name: str, values: Tensor) -> None:
        self._sums[name] = self._sums.get(name, 0.0) + values.detach().double().sum().item()
        self._counts[name] += values.numel()

    def merge(self, other: "Tally") -> None:
        self._sums |= {name: self._sums.get(name, 0.0) + total for name, total in other._sums.items()}
        self._counts += other._counts

    def means(self) -> dict[str, float]:
        return {name: total / self._counts[name] for name, total in self._sums.items() if self._counts[name]}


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
