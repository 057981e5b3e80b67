"""One batch for requests that differ in their settings and their adapters, and that join while it runs."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.config import Sampling
from truestep.models.adapter_bank import AdapterBank
from truestep.models.cpu_kernels import linear_kernels
from truestep.models.decoding.decoders import Decoder, open_decoder
from truestep.models.decoding.distribution import Draws, draw
from truestep.models.decoding.paged_decoder import PAGES_AT_ONCE
from truestep.models.language_model import LanguageModel
from truestep.models.sizes import Sizes
from truestep.models.vocabulary import IMPOSSIBLE
from truestep.records import Group, Request, Routes
from truestep.samplers.batch import Batch
from truestep.samplers.look_ahead import LookAhead
from truestep.system.devices import device_limits, send

_MOST_LOOK_AHEADS = 8  # each keeps its graphs until the batch ends
_SHAPING = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class OwnRequest(Request):
    """It brings its settings."""

    sampling: Sampling
    end_ids: tuple[int, ...]
    slot: int = 0  # of its adapter, where there is a bank


class MixedBatch(Batch):
    """It takes only `OwnRequest`s."""

    def __init__(
        self, model: LanguageModel, decoder: Decoder, max_rows: int, capacity: int, bank: AdapterBank | None = None
    ) -> None:
        super().__init__(model, decoder, Sampling(), max_rows, version=0)
        self._capacity, self._bank = capacity, bank
        self._aheads: dict[tuple[Any, ...], LookAhead] = {}
        self._looks_ahead = self._ahead is not None

    def only(self, slot: int) -> contextlib.AbstractContextManager[None]:
        """Meanwhile the model computes with that adapter."""
        return self._bank.only(slot) if self._bank else contextlib.nullcontext()

    def hand_out(self, group: Group) -> None:
        """Its supports no longer count against the batch's limit."""
        self._support_ids -= sum(len(rollout.support.ids) for rollout in group if rollout.support)

    def _terms(self, request: Any) -> tuple[Sampling, np.ndarray, int]:
        is_stop = np.zeros(self._model.vocabulary.size, dtype=bool)
        is_stop[[*request.end_ids, *request.sampling.stop_ids]] = True
        return request.sampling, is_stop, max(1, min(self._max_rows, self._capacity // _tokens(request)))

    def _has_room(self, requests: list[Request]) -> bool:
        rows = [seq.request for seq in self._seqs] + [one for one in requests for _ in range(one.samples)]
        fits = len(rows) == 1 or (len(rows) <= self._max_rows and sum(map(_tokens, rows)) <= self._capacity)
        return fits and bool(self._paged or self._decoder.has_room(requests))

    def _prefill(self, requests: list[Any]) -> Tensor:
        if self._bank and not self._paged:
            with self._bank.by_sequence([request.slot for request in requests]):
                return self._decoder.admit(requests)
        states = []  # adapter by adapter, since prompts that begin alike share those tokens' keys and values
        for slot, some in groupby(requests, key=lambda request: request.slot):
            with self.only(slot):
                states.append(self._decoder.admit(list(some)))
        return torch.cat(states)

    def _draw(self, states: Tensor, uniforms: Tensor) -> list[Draws]:
        self._assign_adapters()
        logits, drawn = self._logits(states), dict[int, Draws]()
        banned = self._model.vocabulary.on(logits.device).banned
        for rows in self._by_shaping().values():
            sampling = self._seqs[rows[0]].sampling
            own = logits if len(rows) == len(logits) else logits[send(torch.tensor(rows), logits.device)]
            if sampling.temperature not in (0, 1):
                own = (own / sampling.temperature).index_fill_(1, banned, IMPOSSIBLE)
            drawn.update(zip(rows, draw(own, uniforms[rows], sampling), strict=True))
        return [drawn[row] for row in range(len(drawn))]

    def _extend(self, drawn: list[Draws]) -> None:
        super()._extend(drawn)
        self._assign_adapters()
        self._ahead = self._look_ahead() if self._looks_ahead else None

    def _assign_adapters(self) -> None:
        if self._bank:
            self._bank.assign([seq.request.slot for seq in self._seqs if isinstance(seq.request, OwnRequest)])

    def _by_shaping(self) -> dict[tuple[Any, ...], list[int]]:
        """The rows whose logits become distributions in the same way."""
        rows = defaultdict(list)
        for row, seq in enumerate(self._seqs):
            rows[tuple(getattr(seq.sampling, name) for name in _SHAPING)].append(row)
        return rows

    def _look_ahead(self) -> LookAhead | None:
        """Only while all rows are shaped alike."""
        if len(shapings := list(self._by_shaping())) != 1 or not self._paged:
            return None
        if shapings[0] not in self._aheads and len(self._aheads) < _MOST_LOOK_AHEADS:
            most = device_limits(self._model.device).tokens_ahead
            self._aheads[shapings[0]] = LookAhead(self._model, self._paged, self._seqs[0].sampling, most)
        return self._aheads.get(shapings[0])


@contextlib.contextmanager
def mixed_batch(
    model: LanguageModel, bank: AdapterBank | None, max_rows: int, context: int, spare_memory: int
) -> Iterator[tuple[MixedBatch, LanguageModel]]:
    """Also yields the model as the batch computes it. `context` is the most tokens that a sequence may have."""
    capacity = max(1, spare_memory // Sizes.of(model.module, model.dtype, lora=False).cache_per_token)
    with linear_kernels(model.module), bank.applied(max_rows) if bank else contextlib.nullcontext(model) as model:
        with torch.inference_mode():
            batch = MixedBatch(model, open_decoder(model, (), max_rows, context, capacity), max_rows, capacity, bank)
        yield batch, model


def first_tokens(model: LanguageModel, request: OwnRequest, state: Tensor) -> Group:
    """For a request of one new token, from the state [H] at the end of its prompt."""
    batch = MixedBatch(model, _Computed(state), device_limits(model.device).decoding_rows, capacity=2**62)
    group = batch.queue(request)
    while batch.work():
        pass
    return [rollout.result() for rollout in group]


@dataclass(frozen=True)
class _Computed:
    """A decoder whose one prompt has been computed."""

    state: Tensor

    def has_room(self, requests: Sequence[Request]) -> bool:
        return True

    def admit(self, requests: Sequence[Request]) -> Tensor:
        return self.state.expand(sum(request.samples for request in requests), -1)

    def routes(self, seqs: Sequence[int], tokens: Sequence[int]) -> list[Routes | None]:
        return [None] * len(seqs)

    def keep(self, seqs: Sequence[int]) -> None: ...

    def advance(self, ids: Tensor) -> Tensor:
        raise ValueError("only a prompt's first token can be drawn from its state")


def _tokens(request: Any) -> int:
    """The most that one of its rows takes in the cache."""
    return len(request.prompt.ids) + -(-request.sampling.max_new_tokens // PAGES_AT_ONCE) * PAGES_AT_ONCE
