"""Draws tokens, and records the support that each was drawn from. The vocabulary is never sorted without need."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truestep.errors import Diverged
from truestep.launch.devices import widest_float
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


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> list[Draw]:
    """logits: [R, V], already tempered. uniforms: [R] in [0, 1), which alone decide each row's choice."""
    if not logits.amax(1).isfinite().all():
        raise Diverged(
            "The model's logits are not finite. If training diverged, start again with a lower optimizer.lr."
        )
    if sampling.temperature == 0:
        return [Draw(id, 0.0, np.array([id], dtype=np.int32)) for id in logits.argmax(1).tolist()]
    uniforms = uniforms.to(widest_float(logits.device)).to(logits.device)
    if not sampling.truncates:
        ids, logprobs = _choose(logits, uniforms)
        return [Draw(id, logprob, None) for id, logprob in zip(ids.tolist(), logprobs.tolist(), strict=True)]
    if sampling.min_p:
        logits = logits.masked_fill(logits < logits.amax(1, keepdim=True) + math.log(sampling.min_p), IMPOSSIBLE)
    return _draw_from_top(
        logits, uniforms, sampling, sampling.top_k + _ROOM_FOR_TIES if sampling.top_k else _FIRST_WIDTH
    )


def _draw_from_top(logits: Tensor, uniforms: Tensor, sampling: Sampling, width: int) -> list[Draw]:
    """Looks at each row's `width` largest logits, and again with more in rows whose support may reach past them."""
    top, candidates = logits.topk(min(width, logits.shape[1]))
    top = top.to(uniforms.dtype)
    kept = top > IMPOSSIBLE / 2
    if 0 < sampling.top_k < top.shape[1]:
        kept &= top >= top[:, sampling.top_k - 1, None]
    unfinished = kept[:, -1].clone()
    if sampling.top_p < 1:
        survivors = top.masked_fill(~kept, IMPOSSIBLE) if sampling.top_k else logits
        probabilities = (top - survivors.logsumexp(1, keepdim=True)).exp()
        kept &= probabilities.cumsum(1) - probabilities < sampling.top_p
        if not sampling.top_k:  # with top-k, the nucleus is only known once all ties have been seen
            unfinished = kept[:, -1]

    choices, logprobs = _choose(top.masked_fill(~kept, IMPOSSIBLE), uniforms)
    ids = candidates.int().cpu().numpy()
    rows = zip(ids, choices.tolist(), logprobs.tolist(), kept.sum(1).tolist(), strict=True)
    draws = [Draw(int(row[choice]), logprob, row[:size].copy()) for row, choice, logprob, size in rows]

    again = unfinished.nonzero()[:, 0]
    if len(again) and width < logits.shape[1]:
        wider = _draw_from_top(logits[again], uniforms[again], sampling, width * _GROWTH)
        for row, redrawn in zip(again.tolist(), wider, strict=True):
            draws[row] = redrawn
    return draws


def _choose(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Inverts each row's distribution function, so that a column of probability 0 is never chosen."""
    logprobs = logits.log_softmax(1)
    cumulative = logprobs.exp().cumsum(1, dtype=uniforms.dtype)
    total = cumulative[:, -1:]
    targets = torch.minimum(uniforms[:, None] * total, total * (1 - torch.finfo(total.dtype).eps))
    choices = torch.searchsorted(cumulative, targets, right=True)
    return choices[:, 0], logprobs.gather(1, choices)[:, 0]
