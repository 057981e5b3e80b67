"""Gives each rank's sampler a share of the requests, and every rank all the rollouts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from truestep.launch.ranks import Ranks
from truestep.records import Prompt, Request, Rollout
from truestep.samplers.config import Sampling
from truestep.samplers.interface import Sampler

_NO_PROMPT = Prompt(torch.empty(0))  # every rank has the prompts already, and their pixels are large


class SpreadSampler:
    def __init__(self, sampler: Sampler, ranks: Ranks) -> None:
        self._sampler, self._ranks = sampler, ranks
        self._requests: dict[int, Sequence[Request]] = {}

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> int:
        ticket = self._sampler.submit(self._ranks.share_of(requests), sampling)
        self._requests[ticket] = requests
        return ticket

    def collect(self, ticket: int) -> list[list[Rollout]]:
        groups = self._ranks.joined(lambda: [_with(_NO_PROMPT, group) for group in self._sampler.collect(ticket)])
        return [_with(request.prompt, group) for request, group in zip(self._requests.pop(ticket), groups, strict=True)]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self._sampler.load_weights(weights, version)


def _with(prompt: Prompt, group: list[Rollout]) -> list[Rollout]:
    return [replace(rollout, prompt=prompt) for rollout in group]
