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

from truestep.config import Sampling
from truestep.errors import UserError
from truestep.models.decoding.cpu_kernels import linear_kernels
from truestep.models.decoding.decoders import Decoder, open_decoder
from truestep.models.decoding.distribution import Draws, draw
from truestep.models.decoding.paged_decoder import PagedDecoder
from truestep.models.language_model import LanguageModel
from truestep.models.sizes import Sizes
from truestep.records import FinishReason, Prompt, Request, Rollout, Support
from truestep.samplers.config import SamplerConfig
from truestep.samplers.look_ahead import LookAhead
from truestep.system.devices import device_limits

MAX_SUPPORT_IDS = 2**29  # 2 GiB


@dataclass
class _Sequence:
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
        groups = [[_Sequence(r.prompt, _generator(r.seed, sample)) for sample in range(r.samples)] for r in requests]
        if requests:
            with torch.inference_mode(), linear_kernels(self._model.module):
                self._generate(requests, groups, sampling, self._max_rows(requests, sampling))
        return [[seq.rollout for seq in group if seq.rollout] for group in groups]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        parameters = dict(self._model.module.named_parameters())
        for name, weight in weights:
            if parameters[name].data_ptr() != weight.data_ptr():  # else the engine has updated this very tensor
                parameters[name].detach().copy_(weight)
        self._version = version

    def _generate(
        self, requests: Sequence[Request], groups: list[list[_Sequence]], sampling: Sampling, max_rows: int
    ) -> None:
        waiting = deque(
            (replace(request, samples=len(group[start : start + max_rows])), group[start : start + max_rows])
            for request, group in zip(requests, groups, strict=True)
            for start in range(0, len(group), max_rows)
        )
        decoder = open_decoder(self._model, requests, max_rows, sampling.max_new_tokens)
        logits = self._model.logits(sampling.temperature or 1.0)
        most = device_limits(self._model.device).tokens_ahead
        ahead = LookAhead(self._model, decoder, sampling, most) if most and isinstance(decoder, PagedDecoder) else None
        is_stop = np.isin(np.arange(self._model.vocabulary.size), [*self._model.vocabulary.end_ids, *sampling.stop_ids])
        extend = partial(self._extend, decoder, sampling, is_stop)
        self._support_ids = 0
        seqs: list[_Sequence] = []
        while seqs or waiting:
            states = [decoder.advance(_last_ids(seqs))] if seqs else []
            # A prefill reads all weights however few prompts it has, so wait until it is worth that.
            if len(seqs) <= max_rows * 3 // 4 and (admitted := _admit(decoder, waiting)):
                states.append(decoder.admit([request for request, _ in admitted]))
                seqs += [seq for _, group in admitted for seq in group]

            seqs = extend(seqs, draw(logits(torch.cat(states)), _uniforms(seqs, 1)[0], sampling))
            if ahead and seqs:
                tokens = min(ahead.tokens, sampling.max_new_tokens - max(len(seq.ids) for seq in seqs))
                seqs = extend(seqs, ahead.draw(_last_ids(seqs), _uniforms(seqs, tokens)))

    def _extend(
        self, decoder: Decoder, sampling: Sampling, is_stop: np.ndarray, seqs: list[_Sequence], drawn: list[Draws]
    ) -> list[_Sequence]:
        """Gives each sequence its tokens, up to its end. Returns those that go on, which the decoder then holds."""
        for seq, draws in zip(seqs, drawn, strict=True):
            before, stops = len(seq.ids), is_stop[draws.ids].nonzero()[0]
            seq.ids += draws.ids[: stops[0] + 1 if len(stops) else None].tolist()
            end = self._end_of_stop_string(seq.ids, before, sampling.stop) or (len(seq.ids) if len(stops) else None)
            seq.draws.append(draws.first(end - before) if end else draws)
            self._support_ids += len(seq.draws[-1].supports)
            if end or len(seq.ids) == sampling.max_new_tokens:
                self._finish(seq, "stop" if end else "length", sampling)
        _check_support_limit(self._support_ids)
        if len(going_on := [index for index, seq in enumerate(seqs) if seq.rollout is None]) < len(seqs):
            decoder.keep(going_on)
        return [seqs[index] for index in going_on]

    def _max_rows(self, requests: Sequence[Request], sampling: Sampling) -> int:
        if self._config.max_rows != "auto":
            return self._config.max_rows
        tokens = sampling.max_new_tokens + max(len(request.prompt.ids) for request in requests)
        fit = self._spare_memory // (tokens * self._cache_per_token)
        return max(1, min(fit, device_limits(self._model.device).decoding_rows))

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
    def _finish(self, seq: _Sequence, reason: FinishReason, sampling: Sampling) -> None:
        fields = zip(*((draws.ids, draws.logprobs, draws.sizes, draws.supports) for draws in seq.draws), strict=True)
        ids, logprobs, sizes, supports = (torch.from_numpy(np.concatenate(parts)) for parts in fields)
        support = Support(supports, F.pad(sizes.cumsum(0), (1, 0))) if sampling.truncates else None
        seq.rollout = Rollout(seq.prompt, ids, logprobs.double(), support, reason, self._version)
        seq.ids, seq.draws, seq.uniforms = [], [], np.empty(0)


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


def _admit(decoder: Decoder, waiting: deque[tuple[Request, list[_Sequence]]]) -> list[tuple[Request, list[_Sequence]]]:
    admitted: list[tuple[Request, list[_Sequence]]] = []
    while waiting and decoder.has_room([request for request, _ in (*admitted, waiting[0])]):
        admitted.append(waiting.popleft())
    return admitted


def _check_support_limit(ids: int) -> None:
    if ids > MAX_SUPPORT_IDS:
        raise UserError(
            f"One step's supports hold more than {MAX_SUPPORT_IDS:,} ids, as the model's distribution is nearly flat. "
            "Set rollout.top_k, sample fewer tokens per step, or turn truncation off (top_p: 1, min_p: 0)."
        )
