"""The built-in sampler: continuous batching on the model that the engine trains."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.errors import UserError
from truestep.launch.devices import appetite
from truestep.modeling.cpu_kernels import linear_kernels
from truestep.modeling.decoders import Decoder, open_decoder
from truestep.modeling.distribution import Draws, draw
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.paged_decoder import PagedDecoder
from truestep.modeling.sizes import Sizes
from truestep.records import FinishReason, Prompt, Request, Rollout, Support
from truestep.samplers.config import SamplerConfig, Sampling
from truestep.samplers.look_ahead import LookAhead

MAX_SUPPORT_IDS = 2**29  # 2 GiB


@dataclass
class _Row:
    """A completion being drawn."""

    prompt: Prompt
    random: np.random.Generator  # gives one number per position
    uniforms: np.ndarray = field(default_factory=lambda: np.empty(0))  # those given so far
    ids: list[int] = field(default_factory=list)
    draws: list[Draws] = field(default_factory=list)
    rollout: Rollout | None = None


class BuiltinSampler:
    def __init__(self, model: LanguageModel, config: SamplerConfig, spare_memory: int) -> None:
        self._model, self._config, self._spare_memory = model, config, spare_memory
        self._cache_per_token = Sizes.of(model.module, model.dtype, lora=False).cache_per_token
        self._version = 0
        self._support_ids = 0  # in what is being collected
        self._tickets = count()
        self._submitted: dict[int, tuple[Sequence[Request], Sampling]] = {}

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> int:
        ticket = next(self._tickets)
        self._submitted[ticket] = (requests, sampling)
        return ticket

    def collect(self, ticket: int) -> list[list[Rollout]]:
        requests, sampling = self._submitted.pop(ticket)
        groups = [[_Row(r.prompt, _generator(r.seed, sample)) for sample in range(r.samples)] for r in requests]
        if requests:
            with torch.inference_mode(), linear_kernels(self._model.module):
                self._generate(requests, groups, sampling, self._max_rows(requests, sampling))
        return [[row.rollout for row in group if row.rollout] for group in groups]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        parameters = dict(self._model.module.named_parameters())
        for name, weight in weights:
            if parameters[name].data_ptr() != weight.data_ptr():  # else the engine has updated this very tensor
                parameters[name].detach().copy_(weight)
        self._version = version

    def _generate(
        self, requests: Sequence[Request], groups: list[list[_Row]], sampling: Sampling, max_rows: int
    ) -> None:
        waiting = deque(
            (replace(request, samples=len(group[start : start + max_rows])), group[start : start + max_rows])
            for request, group in zip(requests, groups, strict=True)
            for start in range(0, len(group), max_rows)
        )
        decoder = open_decoder(self._model, requests, max_rows, sampling.max_new_tokens)
        logits = self._model.logits(sampling.temperature or 1.0)
        most = appetite(self._model.device).tokens_ahead
        ahead = LookAhead(self._model, decoder, sampling, most) if most and isinstance(decoder, PagedDecoder) else None
        is_stop = np.isin(np.arange(self._model.vocabulary.size), [*self._model.vocabulary.end_ids, *sampling.stop_ids])
        extend = partial(self._extend, decoder, sampling, is_stop)
        self._support_ids = 0
        rows: list[_Row] = []
        while rows or waiting:
            states = [decoder.advance(_last_ids(rows))] if rows else []
            # A prefill reads all weights however few prompts it has, so wait until it is worth that.
            if len(rows) <= max_rows * 3 // 4 and (admitted := _admit(decoder, waiting)):
                states.append(decoder.admit([request for request, _ in admitted]))
                rows += [row for _, group in admitted for row in group]

            rows = extend(rows, draw(logits(torch.cat(states)), _uniforms(rows, 1)[0], sampling))
            if ahead and rows:
                tokens = min(ahead.tokens, sampling.max_new_tokens - max(len(row.ids) for row in rows))
                rows = extend(rows, ahead.draw(_last_ids(rows), _uniforms(rows, tokens)))

    def _extend(
        self, decoder: Decoder, sampling: Sampling, is_stop: np.ndarray, rows: list[_Row], drawn: list[Draws]
    ) -> list[_Row]:
        """Gives each row its tokens, up to its end. Returns the rows that go on, which the decoder then holds."""
        for row, draws in zip(rows, drawn, strict=True):
            before, stops = len(row.ids), is_stop[draws.ids].nonzero()[0]
            row.ids += draws.ids[: stops[0] + 1 if len(stops) else None].tolist()
            end = self._end_of_stop_string(row.ids, before, sampling.stop) or (len(row.ids) if len(stops) else None)
            row.draws.append(draws.first(end - before) if end else draws)
            self._support_ids += len(row.draws[-1].supports)
            if end or len(row.ids) == sampling.max_new_tokens:
                self._finish(row, "stop" if end else "length", sampling)
        _check_support_limit(self._support_ids)
        if len(going_on := [index for index, row in enumerate(rows) if row.rollout is None]) < len(rows):
            decoder.keep(going_on)
        return [rows[index] for index in going_on]

    def _max_rows(self, requests: Sequence[Request], sampling: Sampling) -> int:
        if self._config.max_rows != "auto":
            return self._config.max_rows
        tokens = sampling.max_new_tokens + max(len(request.prompt.ids) for request in requests)
        fit = self._spare_memory // (tokens * self._cache_per_token)
        return max(1, min(fit, appetite(self._model.device).decoding_rows))

    def _end_of_stop_string(self, ids: list[int], before: int, strings: list[str]) -> int | None:
        """The length at which a token from `before` on first completes one of the strings."""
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
    def _finish(self, row: _Row, reason: FinishReason, sampling: Sampling) -> None:
        fields = zip(*((draws.ids, draws.logprobs, draws.sizes, draws.supports) for draws in row.draws), strict=True)
        ids, logprobs, sizes, supports = (torch.from_numpy(np.concatenate(parts)) for parts in fields)
        support = Support(supports, F.pad(sizes.cumsum(0), (1, 0))) if sampling.truncates else None
        row.rollout = Rollout(row.prompt, ids, logprobs.double(), support, reason, self._version)
        row.ids, row.draws, row.uniforms = [], [], np.empty(0)


def _generator(seed: tuple[int, ...], sample: int) -> np.random.Generator:
    # numpy pads entropy with zeros, so without the length (1,) and (1, 0) would be one seed.
    return np.random.default_rng([len(seed), *seed, sample])


def _last_ids(rows: list[_Row]) -> Tensor:
    return torch.tensor([row.ids[-1] for row in rows])


def _uniforms(rows: list[_Row], tokens: int) -> Tensor:
    """[tokens, R], for each row's next positions. A position that is drawn again gets the same number."""
    for row in rows:
        if len(row.uniforms) < len(row.ids) + tokens:
            row.uniforms = np.append(row.uniforms, row.random.random(len(row.uniforms) + tokens + 256))
    return torch.from_numpy(np.stack([row.uniforms[len(row.ids) : len(row.ids) + tokens] for row in rows], axis=1))


def _admit(decoder: Decoder, waiting: deque[tuple[Request, list[_Row]]]) -> list[tuple[Request, list[_Row]]]:
    admitted: list[tuple[Request, list[_Row]]] = []
    while waiting and decoder.has_room([request for request, _ in (*admitted, waiting[0])]):
        admitted.append(waiting.popleft())
    return admitted


def _check_support_limit(ids: int) -> None:
    if ids > MAX_SUPPORT_IDS:
        raise UserError(
            f"One step's supports hold more than {MAX_SUPPORT_IDS:,} ids, as the model's distribution is nearly flat. "
            "Set rollout.top_k, sample fewer tokens per step, or turn truncation off (top_p: 1, min_p: 0)."
        )
