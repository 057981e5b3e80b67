"""The ways to decode a batch, and the two that serve models which cannot share prompts."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.models.decoding.paged_decoder import PagedDecoder
from truestep.models.language_model import LanguageModel
from truestep.models.packing import hidden_states
from truestep.models.vision import prompt_positions
from truestep.records import Prompt, Request, Rollout, Routes

_PREFILL_TOKENS = 16384
_OLDER_CACHE_NAMES = ("past_key_values", "cache_params")  # as in transformers 5.17


class Decoder(Protocol):
    """Holds the state of sequences being decoded, and gives the hidden states that predict their next tokens."""

    def has_room(self, requests: Sequence[Request]) -> bool: ...

    def admit(self, requests: Sequence[Request]) -> Tensor:
        """Appends a sequence per sample, and returns the new sequences' states, [R, H]."""

    def routes(self, seqs: Sequence[int], tokens: Sequence[int]) -> list[Routes | None]:
        """Of each of these sequences' prompt, and of that many tokens after it."""

    def keep(self, seqs: Sequence[int]) -> None:
        """Only these sequences go on, in this order."""

    def advance(self, ids: Tensor) -> Tensor:
        """[R] -> [R, H]"""


def open_decoder(
    model: LanguageModel, requests: Sequence[Request], max_rows: int, max_new_tokens: int, capacity: int | None = None
) -> Decoder:
    if model.features.shared_prompts:
        return PagedDecoder(model, requests, max_rows, max_new_tokens, capacity)
    return (OwnCacheDecoder if model.features.cached_decoding else UncachedDecoder)(model, max_rows)


class OwnCacheDecoder:
    """Uses the model's own cache, on left-padded sequences. It takes no new ones, so requests go in waves."""

    def __init__(self, model: LanguageModel, max_rows: int) -> None:
        self._model, self._max_rows = model, max_rows
        self._cache: Any = None
        takes = inspect.signature(model.module.forward).parameters
        self._cache_name = next((name for name in _OLDER_CACHE_NAMES if name in takes), "cache")
        self._mask = torch.zeros(0, 0)  # [R, tokens so far]
        self._positions = torch.zeros(1, 0, 1)  # [A, R, 1] of the next token
        self._routes: list[tuple[Routes, list[Tensor]]] = []  # of each sequence's prompt, and of each later token

    def has_room(self, requests: Sequence[Request]) -> bool:
        padded = len(requests) * max(len(request.prompt.ids) for request in requests)
        fits = len(requests) == 1 or padded <= _PREFILL_TOKENS
        return not len(self._mask) and fits and sum(request.samples for request in requests) <= self._max_rows

    def admit(self, requests: Sequence[Request]) -> Tensor:
        prompts = [request.prompt for request in requests]
        width = max(len(prompt.ids) for prompt in prompts)

        def padded(seqs: list[Tensor]) -> Tensor:
            return torch.stack([F.pad(seq, (width - seq.shape[-1], 0)) for seq in seqs], dim=-2)

        positions = padded([prompt_positions(self._model.module, prompt) for prompt in prompts])
        self._mask = padded([torch.ones_like(prompt.ids) for prompt in prompts]).to(self._model.device)
        self._cache = None
        ids, images = padded([prompt.ids for prompt in prompts]), self._model.images.encode(prompts)
        states, routes = self._run(ids, positions, images=images)
        self._routes = [(Routes(its[-len(p.ids) :].clone()), []) for its, p in zip(routes, prompts, strict=False)]
        seqs = [index for index, request in enumerate(requests) for _ in range(request.samples)]
        self.keep(seqs)
        return states[seqs]

    def routes(self, seqs: Sequence[int], tokens: Sequence[int]) -> list[Routes | None]:
        if not self._routes:
            return [None] * len(seqs)
        pairs = [self._routes[seq] for seq in seqs]
        return [Routes(torch.cat([prompt.experts[:0], *later]), prompt) for prompt, later in pairs]

    def keep(self, seqs: Sequence[int]) -> None:
        self._routes = [(self._routes[seq][0], [*self._routes[seq][1]]) for seq in seqs if self._routes]
        self._mask, self._positions = self._mask[list(seqs)], self._positions[:, list(seqs)]
        if seqs:
            self._cache.reorder_cache(torch.tensor(seqs, device=self._model.device))

    def advance(self, ids: Tensor) -> Tensor:
        # A model without any attention multiplies the mask into its inputs, so it must not cover the past.
        attends = any(hasattr(layer, "keys") for layer in self._cache.layers)
        self._mask = F.pad(self._mask if attends else self._mask[:, :0], (0, 1), value=1)
        states, routes = self._run(ids[:, None], self._positions)
        for (_, later), its in zip(self._routes, routes, strict=True):
            later.append(its)
        return states

    def _run(self, ids: Tensor, positions: Tensor, **inputs: Any) -> tuple[Tensor, Sequence[Tensor]]:
        """Also each row's routes, if the model has any."""
        inputs |= {self._cache_name: self._cache, "routing": (routing := self._model.routing())}
        hidden, output = self._model.forward(ids, positions, attention_mask=self._mask, use_cache=True, **inputs)
        self._cache = output[self._cache_name]
        self._positions = (positions.amax((0, 2), keepdim=True) + 1).expand(len(positions), -1, -1)
        return hidden[:, -1], routing.recorded().cpu().unflatten(0, ids.shape).unbind() if routing else ()


class UncachedDecoder:
    """Computes every sequence anew for each token: slow, and right for any causal model."""

    def __init__(self, model: LanguageModel, max_rows: int) -> None:
        self._model, self._max_rows = model, max_rows
        self._seqs: list[tuple[Prompt, list[int]]] = []

    def has_room(self, requests: Sequence[Request]) -> bool:
        return len(self._seqs) + sum(request.samples for request in requests) <= self._max_rows

    def admit(self, requests: Sequence[Request]) -> Tensor:
        first = len(self._seqs)
        self._seqs += [(request.prompt, []) for request in requests for _ in range(request.samples)]
        return self._states(self._seqs[first:])

    def routes(self, seqs: Sequence[int], tokens: Sequence[int]) -> list[Routes | None]:
        return [None] * len(seqs)  # each token was drawn after a choice of its own for all earlier ones

    def keep(self, seqs: Sequence[int]) -> None:
        self._seqs = [self._seqs[seq] for seq in seqs]

    def advance(self, ids: Tensor) -> Tensor:
        for (_, completion), token in zip(self._seqs, ids.tolist(), strict=True):
            completion.append(token)
        return self._states(self._seqs)

    def _states(self, seqs: list[tuple[Prompt, list[int]]]) -> Tensor:
        # The last id only asks for the state that predicts it, and is never read.
        rollouts = [Rollout(prompt, torch.tensor([*completion, 0])) for prompt, completion in seqs]
        ends = torch.tensor([len(rollout.ids) for rollout in rollouts]).cumsum(0) - 1
        return hidden_states(self._model, rollouts)[ends]
