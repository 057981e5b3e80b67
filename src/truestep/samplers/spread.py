"""Gives each rank's sampler a share of the requests, and every rank all the rollouts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from truestep.launch.ranks import Ranks
from truestep.records import Group, Request
from truestep.samplers.config import Sampling
from truestep.samplers.interface import NO_PROMPT, Sampler, answering


class SpreadSampler:
    def __init__(self, sampler: Sampler, ranks: Ranks) -> None:
        self._sampler, self._ranks = sampler, ranks
        self._requests: dict[int, Sequence[Request]] = {}

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> int:
        ticket = self._sampler.submit(self._ranks.share_of(requests), sampling)
        self._requests[ticket] = requests
        return ticket

    def collect(self, ticket: int) -> list[Group]:
        def own_share() -> list[Group]:
            return [[replace(r, prompt=NO_PROMPT) for r in group] for group in self._sampler.collect(ticket)]

        return answering(self._requests.pop(ticket), self._ranks.joined(own_share))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self._sampler.load_weights(weights, version)
