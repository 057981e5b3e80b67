"""What the loop asks of a sampler."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor

from truestep.records import Request, Rollout
from truestep.samplers.config import Sampling


class Sampler(Protocol):
    def submit(self, requests: Sequence[Request], sampling: Sampling) -> int:
        """Returns a ticket for `collect`."""

    def collect(self, ticket: int) -> list[list[Rollout]]:
        """One group per request, in order."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Takes an engine's `weights()`. Later rollouts carry `version`."""
