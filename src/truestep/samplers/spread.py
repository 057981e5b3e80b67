"""Gives each rank's sampler a share of the requests, and every rank all the rollouts."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from truestep.config import Sampling
from truestep.interfaces import Sampler
from truestep.records import Group, Prompt, Request
from truestep.system.ranks import Ranks

NO_PROMPT = Prompt(torch.empty(0))


class SpreadSampler:
    def __init__(self, sampler: Sampler, ranks: Ranks, around: Callable[[], Any] = nullcontext) -> None:
        self._sampler, self._ranks, self._around = sampler, ranks, around
        self._requests: dict[int, Sequence[Request]] = {}

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> int:
        ticket = self._sampler.submit(self._ranks.share_of(requests), sampling)
        self._requests[ticket] = requests
        return ticket

    def collect(self, ticket: int) -> list[Group]:
        def own_share() -> list[Group]:
            with self._around():
                return [[replace(r, prompt=NO_PROMPT) for r in group] for group in self._sampler.collect(ticket)]

        return answering(self._requests.pop(ticket), self._ranks.joined(own_share))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self._sampler.load_weights(weights, version)


def answering(requests: Sequence[Request], groups: Iterable[Group]) -> list[Group]:
    """Rollouts travel without their prompts, which every rank has already, and whose pixels are large."""
    pairs = enumerate(zip(requests, groups, strict=True))
    return [[replace(r, prompt=request.prompt, group=number) for r in group] for number, (request, group) in pairs]
