"""Draws tokens, and records the support that each was drawn from. The vocabulary is never sorted without need."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truestep.errors import Diverged
from truestep.launch.devices import send, widest_float
from truestep.modeling.vocabulary import IMPOSSIBLE
from truestep.samplers.config import Sampling

_FIRST_WIDTH = 64
_ROOM_FOR_TIES = 4
_GROWTH = 8


@dataclass(frozen=True)
class Draw:
    id: int
    logprob: float
    support: np.ndarray | None  # int32; None: the whole vocabulary


@dataclass(frozen=True)
class Attempt:
    """A token for each row, still on the device."""

    ids: Tensor  # [R]
    logprobs: Tensor  # [R]
    settled: Tensor  # [R] bool; not where the support may reach past the candidates, or the logits are not finite
    candidates: Tensor | None = None  # [R, K] int32, the likeliest first
    sizes: Tensor | None = None  # [R] of the supports, which begin the candidates

    def read(self) -> list[Draw | None]:
        supports: list[np.ndarray | None] = [None] * len(self.ids)
        if self.candidates is not None and self.sizes is not None:
            candidates = self.candidates.cpu().numpy()
            supports = [row[:size].copy() for row, size in zip(candidates, self.sizes.tolist(), strict=True)]
        rows = zip(self.ids.tolist(), self.logprobs.tolist(), supports, self.settled.tolist(), strict=True)
        return [Draw(id, logprob, support) if settled else None for id, logprob, support, settled in rows]


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> list[Draw]:
    """logits: [R, V], already tempered. uniforms: [R] in [0, 1), on the CPU, which alone decide each row's choice."""
    return _draw_widening(logits, uniforms, sampling, _first_width(sampling))


def attempt_widely(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Attempt:
    """As `draw`, in one try and without waiting for the device."""
    return _attempt(logits, uniforms, sampling, _first_width(sampling) * _GROWTH)


def _first_width(sampling: Sampling) -> int:
    return sampling.top_k + _ROOM_FOR_TIES if sampling.top_k else _FIRST_WIDTH


def _draw_widening(logits: Tensor, uniforms: Tensor, sampling: Sampling, width: int) -> list[Draw]:
    draws = _attempt(logits, uniforms, sampling, width).read()
    again = [row for row, token in enumerate(draws) if token is None]
    if again and not logits[again].amax(1).isfinite().all():
        raise Diverged(
            "The model's logits are not finite. If training diverged, start again with a lower optimizer.lr."
        )
    redrawn = iter(_draw_widening(logits[again], uniforms[again], sampling, width * _GROWTH) if again else [])
    return [token or next(redrawn) for token in draws]


def _attempt(logits: Tensor, uniforms: Tensor, sampling: Sampling, width: int) -> Attempt:
    """Where sampling truncates, it looks at each row's `width` largest logits."""
    largest = logits.amax(1)
    finite = largest.isfinite()
    if sampling.temperature == 0:
        ids = logits.argmax(1)
        return Attempt(ids, torch.zeros_like(largest), finite, ids[:, None].int(), torch.ones_like(ids))
    uniforms = send(uniforms.to(widest_float(logits.device)), logits.device)
    if not sampling.truncates:
        return Attempt(*_choose(logits, uniforms), finite)
    if sampling.min_p:
        logits = logits.masked_fill(logits < largest[:, None] + math.log(sampling.min_p), IMPOSSIBLE)

    top, candidates = logits.topk(min(width, logits.shape[1]))
    top = top.to(uniforms.dtype)
    kept = top > IMPOSSIBLE / 2
    if 0 < sampling.top_k < top.shape[1]:
        kept &= top >= top[:, sampling.top_k - 1, None]
    reaches_on = kept[:, -1].clone()
    if sampling.top_p < 1:
        survivors = top.masked_fill(~kept, IMPOSSIBLE) if sampling.top_k else logits
        probabilities = (top - survivors.logsumexp(1, keepdim=True)).exp()
        kept &= probabilities.cumsum(1) - probabilities < sampling.top_p
        if not sampling.top_k:  # with top-k, the nucleus is only known once all ties have been seen
            reaches_on = kept[:, -1]

    choices, logprobs = _choose(top.masked_fill(~kept, IMPOSSIBLE), uniforms)
    settled = finite & ~reaches_on if width < logits.shape[1] else finite
    return Attempt(candidates.gather(1, choices[:, None])[:, 0], logprobs, settled, candidates.int(), kept.sum(1))


def _choose(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Inverts each row's distribution function, so that a column of probability 0 is never chosen."""
    logprobs = logits.log_softmax(1)
    cumulative = logprobs.exp().cumsum(1, dtype=uniforms.dtype)
    total = cumulative[:, -1:]
    targets = torch.minimum(uniforms[:, None] * total, total * (1 - torch.finfo(total.dtype).eps))
    choices = torch.searchsorted(cumulative, targets, right=True).clamp_(max=logits.shape[1] - 1)  # even after a NaN
    return choices[:, 0], logprobs.gather(1, choices)[:, 0]
