"""Goes through a micro-batch's tokens in chunks, so that no tokens-by-vocabulary tensor outlives its chunk.

The host plans the chunks with arrays, and sends what they need without waiting for the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from truestep.models.layers import recomputed
from truestep.models.vocabulary import IMPOSSIBLE
from truestep.records import ForwardOptions, ForwardOutput, Rollout, TeacherOutput
from truestep.system.devices import send


@dataclass(frozen=True)
class Supports:
    """Of a chunk's tokens."""

    pool: Tensor  # [S] of the whole micro-batch
    spans: Tensor  # [N, 3]: where each one starts in the pool, its size, and the sampled id's place in it
    width: int  # the largest size

    def ids(self) -> Tensor:
        """[N, width]. A shorter one repeats its last id."""
        places = torch.arange(self.width, device=self.pool.device)
        return self.pool[self.spans[:, :1] + places.minimum(self.spans[:, 1:2] - 1)].long()

    def replay(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of `ids()` -> log-probs over each support [N, width], and the sampled ids' [N]."""
        is_padding = torch.arange(self.width, device=logits.device) >= self.spans[:, 1:2]
        logprobs = logits.masked_fill(is_padding, IMPOSSIBLE).log_softmax(1)
        return logprobs, logprobs.gather(1, self.spans[:, 2:])[:, 0]


@dataclass(frozen=True)
class Chunk:
    ids: Tensor  # [N, 1] that were sampled, or [N, K] targets
    supports: Supports | None  # with replay
    picks: bool  # whether only the supports' logits are to be computed
    among: Tensor | None  # for `picked_product`
    top_ids: Tensor | None  # [N, K] the teacher's
    teacher_logprobs: Callable[[], Tensor]  # [N, V]


@dataclass(frozen=True)
class HeadSizes:
    """Memory is counted in fp32 logits."""

    budget: int
    columns: int  # of a token's logits, unless it picks its own rows
    picked_row: int | None  # what picking one row of the head takes. None: it cannot be done

    def picks_own_rows(self, width: int) -> bool:
        return self.picked_row is not None and width * self.picked_row < self.columns

    def per_token(self, width: int) -> int:
        return width * (self.picked_row or 1) if self.picks_own_rows(width) else max(width, self.columns)


def picked_row_size(hidden_size: int) -> int:
    """A row and its gradient, against a logit and the copies that a softmax and its gradient make."""
    return max(1, hidden_size // 4)


def logprobs_in_chunks(
    forward: Callable[[Chunk, Tensor], dict[str, Tensor]],
    hidden: Tensor,
    rollouts: Sequence[Rollout],
    options: ForwardOptions,
    sizes: HeadSizes,
    vocabulary_size: int,
) -> list[ForwardOutput]:
    """hidden: [N, H]. `forward` gives a chunk's fields of `ForwardOutput`, and may run again in the backward pass."""
    device, ids = hidden.device, torch.cat([rollout.ids for rollout in rollouts])
    pool, spans = (
        _checked_supports(rollouts, vocabulary_size) if options.replay else (None, np.ones((len(ids), 3), int))
    )
    picks = options.replay and not options.teacher and sizes.picked_row is not None
    # Tokens with supports of a like size go together, so that few ids are padding.
    tiers = np.ceil(np.log2(spans[:, 1]) / 2) if picks else np.zeros(len(ids))
    order, among = np.argsort(tiers, kind="stable"), None
    if picks and pool is not None:
        among = send(_distinct(pool, vocabulary_size), device)
        hidden = hidden.index_select(0, send(torch.from_numpy(order), device))
    sizes = replace(sizes, picked_row=None) if among is None else replace(sizes, columns=len(among))
    parts = _cut(tiers[order], spans[order, 1], sizes)

    ids, on_device = send(ids[order].view(len(ids), -1), device), send(torch.from_numpy(spans[order]), device)
    pool = None if pool is None else send(pool, device)
    teachers = list(map(_teacher, rollouts)) if options.teacher else []
    top_ids = [teacher.top_ids for teacher in teachers if teacher.top_ids is not None]
    top = send(torch.cat(top_ids), device) if top_ids else None
    recomputes = torch.is_grad_enabled() and sum(part.memory for part in parts) > sizes.budget

    results = []
    for part, states in zip(parts, hidden.split([part.stop - part.start for part in parts]), strict=True):
        own = slice(part.start, part.stop)
        chunk = Chunk(
            ids=ids[own],
            supports=None if pool is None else Supports(pool, on_device[own], part.width),
            picks=picks,
            among=None if sizes.picks_own_rows(part.width) else among,
            top_ids=None if top is None else top[own],
            teacher_logprobs=partial(_teacher_logprobs, teachers, own, device),
        )
        results.append(recomputed(forward, chunk, states) if recomputes else forward(chunk, states))

    fields = {name: torch.cat([result[name] for result in results]) for name in results[0]}
    if picks:
        back = send(torch.from_numpy(np.argsort(order)), device)
        fields = {name: values.index_select(0, back) for name, values in fields.items()}
    return ForwardOutput.split(fields, [len(rollout.ids) for rollout in rollouts])


@dataclass(frozen=True)
class _Part:
    start: int
    stop: int
    width: int
    memory: int


def _cut(tiers: np.ndarray, widths: np.ndarray, sizes: HeadSizes) -> list[_Part]:
    """Both [N], sorted by tier."""
    parts, first = [], 0
    for end in [*(np.flatnonzero(np.diff(tiers)) + 1).tolist(), len(tiers)]:
        room = max(1, sizes.budget // sizes.per_token(int(widths[first:end].max())))
        for start in range(first, end, room):
            stop = min(start + room, end)
            width = int(widths[start:stop].max())
            parts.append(_Part(start, stop, width, (stop - start) * sizes.per_token(width)))
        first = end
    return parts


def _checked_supports(rollouts: Sequence[Rollout], vocabulary_size: int) -> tuple[Tensor, np.ndarray]:
    """`Supports.pool` and `spans`, on the host. Replaying a wrong support would train on another distribution."""
    pools, spans, first = [], [], 0
    for rollout in rollouts:
        support = rollout.support
        if support is None or len(support.offsets) != len(rollout.ids) + 1 or support.offsets[-1] != len(support.ids):
            raise ValueError("replay needs a support for every token, and a completion lacks some")
        ids, pool, offsets = rollout.ids.numpy(), support.ids.numpy(), support.offsets.numpy()
        found = np.append(np.flatnonzero(pool == ids.astype(pool.dtype).repeat(np.diff(offsets))), len(pool))
        places = found[np.searchsorted(found, offsets[:-1])]
        if len(outside := np.flatnonzero(places >= offsets[1:])):
            at = outside[0]
            raise ValueError(f"token {ids[at]}, at position {at} of a completion, is outside its support")
        if pool.min() < 0 or pool.max() >= vocabulary_size:
            raise ValueError(f"a support holds an id outside the vocabulary of {vocabulary_size}")
        pools.append(support.ids)
        spans.append(np.stack([first + offsets[:-1], np.diff(offsets), places - offsets[:-1]], axis=1))
        first += len(pool)
    return torch.cat(pools), np.concatenate(spans)


def _distinct(pool: Tensor, vocabulary_size: int) -> Tensor:
    is_present = np.zeros(vocabulary_size, dtype=bool)
    is_present[pool.numpy()] = True  # `bincount` would first copy the whole pool to int64
    return torch.from_numpy(np.flatnonzero(is_present))


def _teacher(rollout: Rollout) -> TeacherOutput:
    if rollout.teacher is None:
        raise ValueError("this loss needs a teacher's log-probs, and a rollout has none")
    return rollout.teacher


def _teacher_logprobs(teachers: Sequence[TeacherOutput], tokens: slice, device: torch.device) -> Tensor:
    """Of these `tokens` of the micro-batch."""
    parts, first = [], 0
    for teacher in teachers:
        start, stop = max(tokens.start - first, 0), min(tokens.stop - first, len(teacher.logprobs))
        if start < stop:
            assert teacher.all_logprobs is not None
            parts.append(send(teacher.all_logprobs(slice(start, stop)), device))
        first += len(teacher.logprobs)
    return torch.cat(parts)
