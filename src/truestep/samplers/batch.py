"""Continuous batching: the sequences that are being decoded, and those that wait for a row."""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.config import Sampling
from truestep.errors import UserError
from truestep.models.decoding.decoders import Decoder
from truestep.models.decoding.distribution import Draws, draw
from truestep.models.decoding.paged_decoder import PagedDecoder
from truestep.models.language_model import LanguageModel
from truestep.records import FinishReason, Request, Rollout, Routes, Support, Turn
from truestep.samplers.look_ahead import LookAhead
from truestep.system.devices import device_limits

MAX_SUPPORT_IDS = 2**29  # 2 GiB


@dataclass
class _Sequence:
    """A completion being drawn."""

    request: Request
    sampling: Sampling
    is_stop: np.ndarray  # [V] bool
    max_new_tokens: int
    random: np.random.Generator  # gives one number per position
    uniforms: np.ndarray = field(default_factory=lambda: np.empty(0))  # those given so far
    ids: list[int] = field(default_factory=list)
    draws: list[Draws] = field(default_factory=list)
    rollout: Future[Rollout] = field(default_factory=Future)


class Batch:
    """A `Stream` that also takes whole requests."""

    context = math.inf

    def __init__(self, model: LanguageModel, decoder: Decoder, sampling: Sampling, max_rows: int, version: int) -> None:
        self._model, self._decoder, self._sampling = model, decoder, sampling
        self._max_rows, self._version = max_rows, version
        self._logits = model.logits(sampling.temperature or 1.0)
        self._paged = decoder if isinstance(decoder, PagedDecoder) else None
        most = device_limits(model.device).tokens_ahead
        self._ahead = LookAhead(model, self._paged, sampling, most) if most and self._paged else None
        self._is_stop = np.isin(np.arange(model.vocabulary.size), [*model.vocabulary.end_ids, *sampling.stop_ids])
        self._waiting: deque[tuple[Request, list[_Sequence]]] = deque()
        self._seqs: list[_Sequence] = []
        self._support_ids = 0

    def queue(self, request: Request) -> list[Future[Rollout]]:
        sampling, is_stop, at_once = self._terms(request)
        limit = request.max_new_tokens if isinstance(request, Turn) else sampling.max_new_tokens
        randoms = (_generator(request.seed, sample) for sample in range(request.samples))
        seqs = [_Sequence(request, sampling, is_stop, limit, random) for random in randoms]
        for start in range(0, len(seqs), at_once):
            some = seqs[start : start + at_once]
            self._waiting.append((replace(request, samples=len(some)), some))
        return [seq.rollout for seq in seqs]

    def add(self, turn: Turn) -> Future[Rollout]:
        return self.queue(turn)[0]

    def forget(self, episode: int) -> None:
        if self._paged:
            self._paged.prefixes.forget(episode)

    @torch.inference_mode()
    def work(self) -> bool:
        if not (self._seqs or self._waiting):
            return False
        states = [self._decoder.advance(_last_ids(self._seqs))] if self._seqs else []
        # A prefill reads all weights however few prompts it has, so wait until it is worth that.
        if len(self._seqs) <= self._max_rows * 3 // 4 and (admitted := _admit(self._has_room, self._waiting)):
            states.append(self._prefill([request for request, _ in admitted]))
            self._seqs += [seq for _, group in admitted for seq in group]

        self._extend(self._draw(torch.cat(states), _uniforms(self._seqs, 1)[0]))
        if self._ahead and self._seqs:
            tokens = min(self._ahead.tokens, *(seq.max_new_tokens - len(seq.ids) for seq in self._seqs))
            self._extend(self._ahead.draw(_last_ids(self._seqs), _uniforms(self._seqs, tokens)))
        return True

    @torch.inference_mode()
    def break_off(self) -> None:
        self._waiting.clear()
        while self._sampling.stop and self.work():
            pass
        self._finish(dict.fromkeys(range(len(self._seqs)), "length"))
        self._decoder.keep([])
        self._seqs = []

    def is_stalled(self) -> bool:
        return False

    def recover(self) -> bool:
        return False

    def _terms(self, request: Request) -> tuple[Sampling, np.ndarray, int]:
        """How it is drawn, which ids end it, and how many of its samples begin together."""
        return self._sampling, self._is_stop, self._max_rows

    def _has_room(self, requests: list[Request]) -> bool:
        return self._decoder.has_room(requests)

    def _prefill(self, requests: list[Request]) -> Tensor:
        return self._decoder.admit(requests)

    def _draw(self, states: Tensor, uniforms: Tensor) -> list[Draws]:
        return draw(self._logits(states), uniforms, self._sampling)

    def _extend(self, drawn: list[Draws]) -> None:
        """Gives each sequence its tokens, up to its end. The decoder then holds those that go on."""
        ended: dict[int, FinishReason] = {}
        for row, (seq, draws) in enumerate(zip(self._seqs, drawn, strict=True)):
            before, stops = len(seq.ids), seq.is_stop[draws.ids].nonzero()[0]
            seq.ids += draws.ids[: stops[0] + 1 if len(stops) else None].tolist()
            end = self._end_of_stop_string(seq, before) or (len(seq.ids) if len(stops) else None)
            seq.draws.append(draws.first(end - before) if end else draws)
            self._support_ids += len(seq.draws[-1].supports)
            if end or len(seq.ids) == seq.max_new_tokens:
                if self._paged and isinstance(seq.request, Turn):
                    self._paged.park(row, seq.request, seq.ids[:end][:-1])
                ended[row] = "stop" if end else "length"
        self._finish(ended)
        _check_support_limit(self._support_ids)
        if len(going_on := [row for row, seq in enumerate(self._seqs) if not seq.rollout.done()]) < len(self._seqs):
            self._decoder.keep(going_on)
        self._seqs = [self._seqs[row] for row in going_on]

    def _end_of_stop_string(self, seq: _Sequence, before: int) -> int | None:
        """The length at which a token from `before` on first completes one of the strings."""
        ids, strings = seq.ids, seq.sampling.stop
        if not strings:
            return None
        # Every token has at least one byte; one more keeps a leading space that decoding would strip.
        reach = max(len(string.encode()) for string in strings) + 1

        def holds_one(first_end: int, last_end: int) -> bool:
            text = self._model.tokenizer.decode(ids[max(0, first_end - reach) : last_end])
            return any(string in text for string in strings)

        ends = range(before + 1, len(ids) + 1) if holds_one(before + 1, len(ids)) else ()
        return next((end for end in ends if holds_one(end, end)), None)

    @torch.inference_mode(False)  # training cannot use tensors that were made in that mode
    def _finish(self, reasons: dict[int, FinishReason]) -> None:
        """By row."""
        seqs, routes = [self._seqs[row] for row in reasons], list[Routes | None]([None] * len(reasons))
        if seqs and self._sampling.records_routes:
            routes = self._decoder.routes(list(reasons), [sum(map(len, seq.draws)) - 1 for seq in seqs])
        for seq, reason, its_routes in zip(seqs, reasons.values(), routes, strict=True):
            fields = zip(*((one.ids, one.logprobs, one.sizes, one.supports) for one in seq.draws), strict=True)
            ids, logprobs, sizes, supports = (torch.from_numpy(np.concatenate(parts)) for parts in fields)
            support = Support(supports, F.pad(sizes.cumsum(0), (1, 0))) if seq.sampling.truncates else None
            seq.rollout.set_result(
                Rollout(seq.request.prompt, ids, logprobs.double(), support, reason, self._version, routes=its_routes)
            )


def _generator(seed: tuple[int, ...], sample: int) -> np.random.Generator:
    # numpy pads entropy with zeros, so without the length (1,) and (1, 0) would be one seed.
    return np.random.default_rng([len(seed), *seed, sample])


def _last_ids(seqs: list[_Sequence]) -> Tensor:
    return torch.tensor([seq.ids[-1] for seq in seqs])


def _uniforms(seqs: list[_Sequence], tokens: int) -> Tensor:
    """[tokens, R], for each sequence's next positions. A position that is drawn again gets the same number."""
    for seq in seqs:
        if len(seq.uniforms) < len(seq.ids) + tokens:
            seq.uniforms = np.append(seq.uniforms, seq.random.random(len(seq.uniforms) + tokens + 256))
    return torch.from_numpy(np.stack([seq.uniforms[len(seq.ids) : len(seq.ids) + tokens] for seq in seqs], axis=1))


def _admit(
    has_room: Callable[[list[Request]], bool], waiting: deque[tuple[Request, list[_Sequence]]]
) -> list[tuple[Request, list[_Sequence]]]:
    admitted: list[tuple[Request, list[_Sequence]]] = []
    while waiting and has_room([request for request, _ in (*admitted, waiting[0])]):
        admitted.append(waiting.popleft())
    return admitted


def _check_support_limit(ids: int) -> None:
    if ids > MAX_SUPPORT_IDS:
        raise UserError(
            f"One step's supports hold more than {MAX_SUPPORT_IDS:,} ids, as the model's distribution is nearly flat. "
            "Set rollout.top_k, sample fewer tokens per step, or turn truncation off (top_p: 1, min_p: 0)."
        )
