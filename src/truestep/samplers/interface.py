"""What the loop asks of a sampler."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from truestep.records import Group, Prompt, Request
from truestep.samplers.config import Sampling

NO_PROMPT = Prompt(torch.empty(0))


class Sampler(Protocol):
    """Across ranks, every rank makes the same calls with the same arguments, and gets the same results."""

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> int:
        """Returns a ticket for `collect`."""

    def collect(self, ticket: int) -> list[Group]:
        """One group per request, numbered in order."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Takes an engine's `weights()`. Rollouts that are drawn with them carry `version`."""


def answering(requests: Sequence[Request], groups: Iterable[Group]) -> list[Group]:
    """Rollouts travel without their prompts, which every rank has already, and whose pixels are large."""
    pairs = enumerate(zip(requests, groups, strict=True))
    return [[replace(r, prompt=request.prompt, group=number) for r in group] for number, (request, group) in pairs]
