"""What the loop asks of an algorithm."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from truestep.interfaces import Engine, Loss
from truestep.records import ForwardOptions, Group, Rollout
from truestep.system.devices import fetch, widest_float
from truestep.system.ranks import ONE_RANK


class MetricsAccumulator:
    """Means of the values that a loss notes down, over all its tokens. Sums stay on the device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()

    def add(self, name: str, values: Tensor, count: int | None = None) -> None:
        """With `count`, the values are sums of that many in all."""
        total = values.detach().sum(dtype=widest_float(values.device))
        self._sums[name] = self._sums[name] + total if name in self._sums else total
        self._counts[name] += values.numel() if count is None else count

    def on_host(self) -> "MetricsAccumulator":
        self._sums = dict(zip(self._sums, fetch(list(self._sums.values())), strict=True))
        return self

    def merge(self, other: "MetricsAccumulator") -> None:
        for name, total in other._sums.items():
            self.add(name, total, other._counts[name])

    def means(self) -> dict[str, float]:
        sums = self.on_host()._sums
        return {name: total.item() / self._counts[name] for name, total in sums.items() if self._counts[name]}


class Algorithm(ABC):
    options = ForwardOptions()
    ranks = ONE_RANK  # whose rollouts count in a denominator
    resample_attempts = 0
    router_coefs = (0.0, 0.0)  # of the auxiliary loss and the z loss

    @abstractmethod
    def loss(self, examples: Sequence[Rollout], metrics: MetricsAccumulator | None = None) -> Loss:
        """The loss of one update, with its denominator counted over `examples`."""

    def _options_for(self, examples: Sequence[Rollout]) -> ForwardOptions:
        """The routers' losses are means over an update's sequences."""
        aux, z = self.router_coefs
        if not (aux or z):
            return self.options
        sequences = max(1, self.ranks.total(sum(len(rollout.transcripts) for rollout in examples)))
        return replace(self.options, router_weights=(aux / sequences, z / sequences))

    def advantages(self, groups: Sequence[Group]) -> list[Group]:
        """Learning from replies in the data needs none."""
        return list(groups)

    def keeps(self, group: Group) -> bool:
        """Dynamic sampling replaces a group that this refuses."""
        return True

    def has_gradient(self, group: Group) -> bool:
        """False if the group's gradient is known to be 0."""
        return any(rollout.trained.any() for rollout in group)

    def has_signal(self, group: Group) -> bool:
        """Whether it teaches the task. A KL or entropy term gives a gradient without that."""
        return self.has_gradient(group)

    def held_out(self, engine: Engine, groups: Sequence[Group]) -> dict[str, list[float]]:
        """What an evaluation reports beside rewards: by name, one value per group."""
        return {}
