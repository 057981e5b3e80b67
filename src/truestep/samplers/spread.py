"""Gives each rank's sampler a share of the requests, and each rank the rollouts of those that it holds."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from truestep.config import Sampling
from truestep.interfaces import Sampler, Stream
from truestep.records import Group, Prompt, Request, Rollout, Turn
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

    def stream(self, sampling: Sampling) -> AbstractContextManager[Stream]:
        if hasattr(self._sampler, "stream"):
            return self._sampler.stream(sampling)
        return nullcontext(_Waves(self._sampler, sampling, self._around))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self._sampler.load_weights(weights, version)


class _Waves:
    """A `Stream` for a sampler that has none: the turns that are due go to it as one batch."""

    context = math.inf

    def __init__(self, sampler: Sampler, sampling: Sampling, around: Callable[[], Any]) -> None:
        self._sampler, self._sampling, self._around = sampler, sampling, around
        self._due: dict[int, list[tuple[Turn, Future[Rollout]]]] = {}  # by their limit

    def add(self, turn: Turn) -> Future[Rollout]:
        future: Future[Rollout] = Future()
        self._due.setdefault(turn.max_new_tokens, []).append((turn, future))
        return future

    def forget(self, episode: int) -> None: ...

    def work(self) -> bool:
        if not self._due:
            return False
        limit, due = self._due.popitem()
        sampling = self._sampling.model_copy(update={"max_new_tokens": limit})
        with self._around():
            groups = self._sampler.collect(self._sampler.submit([turn for turn, _ in due], sampling))
        for (_, future), (rollout,) in zip(due, groups, strict=True):
            future.set_result(rollout)
        return True

    def break_off(self) -> None: ...

    def is_stalled(self) -> bool:
        return False

    def recover(self) -> bool:
        return False


def answering(requests: Sequence[Request], groups: Iterable[Group]) -> list[Group]:
    """Rollouts travel without their prompts, which every rank has already, and whose pixels are large."""
    pairs = enumerate(zip(requests, groups, strict=True))
    return [[replace(r, prompt=request.prompt, group=number) for r in group] for number, (request, group) in pairs]
