"""Draws tokens on the device, and records the support of each. The vocabulary is never sorted without need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.config import Sampling
from truestep.errors import Diverged
from truestep.models.vocabulary import IMPOSSIBLE
from truestep.system.devices import fetch, send, widest_float

_FIRST_WIDTH = 64
_ROOM_FOR_TIES = 4
_GROWTH = 8
_BLOCK = 512  # of a whole vocabulary


@dataclass(frozen=True)
class Draws:
    """Consecutive tokens of one row."""

    ids: np.ndarray  # [T]
    logprobs: np.ndarray  # [T]
    sizes: np.ndarray  # [T] of the supports; 0 where sampling does not truncate
    supports: np.ndarray  # [S] int32, end to end

    def __len__(self) -> int:
        return len(self.ids)

    def first(self, count: int) -> "Draws":
        sizes = self.sizes[:count]
        return Draws(self.ids[:count], self.logprobs[:count], sizes, self.supports[: sizes.sum()])


class Attempt(NamedTuple):
    """A token for each row, still on the device."""

    ids: Tensor  # [R]
    logprobs: Tensor  # [R]
    settled: Tensor  # [R] bool; not where the support may reach past the candidates, or the logits are not finite
    sizes: Tensor  # [R] of the supports, which begin the candidates
    candidates: Tensor  # [R, K] int32, the likeliest first


def read(attempts: Sequence[Attempt]) -> list[Draws]:
    """Each row's tokens up to its first unsettled one, after one wait for the device."""
    stacked = fetch([torch.stack(field, dim=1) for field in zip(*attempts, strict=True)])
    ids, logprobs, settled, sizes, candidates = (tensor.numpy() for tensor in stacked)
    kept = np.logical_and.accumulate(settled, axis=1)
    sizes = sizes * kept
    supports = np.split(candidates[np.arange(candidates.shape[2]) < sizes[..., None]], sizes.sum(1).cumsum()[:-1])
    return [Draws(ids[r, :n], logprobs[r, :n], sizes[r, :n], supports[r]) for r, n in enumerate(kept.sum(1).tolist())]


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> list[Draws]:
    """logits: [R, V], already tempered. uniforms: [R] in [0, 1), on the CPU, which alone decide each row's choice."""
    return _draw_widening(logits, send_uniforms(uniforms, logits.device), sampling, _first_width(sampling))


def attempt_once(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Attempt:
    """As `draw`, with `uniforms` on the device, in one try that nearly always settles, and without waiting."""
    return _attempt(logits, uniforms, sampling, _first_width(sampling) * (1 if sampling.top_k else _GROWTH))


def send_uniforms(uniforms: Tensor, device: torch.device) -> Tensor:
    return send(uniforms.to(widest_float(device)), device)


def _first_width(sampling: Sampling) -> int:
    return sampling.top_k + _ROOM_FOR_TIES if sampling.top_k else _FIRST_WIDTH


def _draw_widening(logits: Tensor, uniforms: Tensor, sampling: Sampling, width: int) -> list[Draws]:
    draws = read([_attempt(logits, uniforms, sampling, width)])
    if not (unsettled := [row for row, token in enumerate(draws) if not token]):
        return draws
    again = send(torch.tensor(unsettled), logits.device)
    if not logits[again].amax(1).isfinite().all():
        raise Diverged(
            "The model's logits are not finite. If training diverged, start again with a lower optimizer.lr. "
            "With model.dtype=fp16, the model may overflow: use bf16 or fp32."
        )
    redrawn = iter(_draw_widening(logits[again], uniforms[again], sampling, width * _GROWTH))
    return [token or next(redrawn) for token in draws]


def _attempt(logits: Tensor, uniforms: Tensor, sampling: Sampling, width: int) -> Attempt:
    """Where sampling truncates, it looks at each row's `width` largest logits."""
    if sampling.temperature == 0:
        largest, ids = logits.max(1)
        return Attempt(ids, torch.zeros_like(largest), largest.isfinite(), torch.ones_like(ids), ids[:, None].int())
    if not sampling.truncates:
        ids, logprobs = _choose_of_all(logits, uniforms)
        return Attempt(ids, logprobs, logprobs.isfinite(), torch.zeros_like(ids), ids[:, None].int())

    top, candidates = logits.topk(min(width, logits.shape[1]))
    finite = logits.amax(1).isfinite()  # a GPU's topk may leave out a NaN
    floor = top[:, :1] + math.log(sampling.min_p) if sampling.min_p else None
    kept = top > IMPOSSIBLE / 2 if floor is None else top >= floor
    top = top.to(uniforms.dtype)
    if 0 < sampling.top_k < top.shape[1]:
        kept &= top >= top[:, sampling.top_k - 1, None]
    reaches_on = kept[:, -1].clone()
    if sampling.top_p < 1:
        if sampling.top_k:
            survivors = top.masked_fill(~kept, IMPOSSIBLE)
        else:
            survivors = logits if floor is None else logits.masked_fill(logits < floor, IMPOSSIBLE)
        probabilities = (top - survivors.logsumexp(1, keepdim=True)).exp()
        kept &= probabilities.cumsum(1) - probabilities < sampling.top_p
        if not sampling.top_k:  # with top-k, the nucleus is only known once all ties have been seen
            reaches_on = kept[:, -1]

    logprobs = top.masked_fill(~kept, IMPOSSIBLE).log_softmax(1)
    choices, _ = _invert(logprobs.exp(), uniforms[:, None])
    settled = finite & ~reaches_on if width < logits.shape[1] else finite
    ids, logprobs = candidates.gather(1, choices)[:, 0], logprobs.gather(1, choices)[:, 0]
    return Attempt(ids, logprobs, settled, kept.sum(1), candidates.int())


def _choose_of_all(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A block first, and then an id in it: a running sum along a whole vocabulary is slow, and loses digits."""
    blocks = F.pad(logits, (0, -logits.shape[1] % _BLOCK), value=IMPOSSIBLE).softmax(1).unflatten(1, (-1, _BLOCK))
    block, rest = _invert(blocks.sum(2), uniforms[:, None])
    within = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0]
    place, _ = _invert(within, rest)
    ids = (block * _BLOCK + place).clamp(max=logits.shape[1] - 1)
    return ids[:, 0], within.gather(1, place)[:, 0].log()


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """[R, K], [R, 1] -> the column that each uniform falls in, never one of weight 0, and how far into it: [R, 1]."""
    cumulative = weights.cumsum(1, dtype=uniforms.dtype)
    total = cumulative[:, -1:]
    targets = torch.minimum(uniforms * total, total * (1 - torch.finfo(total.dtype).eps))
    choices = torch.searchsorted(cumulative, targets, right=True).clamp_(max=weights.shape[1] - 1)  # even after a NaN
    return choices, (1 - (cumulative.gather(1, choices) - targets) / weights.gather(1, choices)).clamp(min=0)
