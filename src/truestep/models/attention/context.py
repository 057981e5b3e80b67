"""Context parallelism, as in Ulysses: each rank holds a slice of the row, and attends with some heads to all of it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.models.attention import Layout, Style
from truestep.models.vision import ImageFeatures, Level, parts_of
from truestep.system.devices import send


@dataclass(frozen=True)
class ContextSplit:
    """The ranks that share a micro-batch. With no group there is one, and every method changes nothing."""

    group: Any = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, group: Any) -> "ContextSplit":
        return cls(group, group.rank(), group.size()) if group.size() > 1 else cls()

    def held(self, length: int) -> slice:
        return slice(self.rank * length // self.size, (self.rank + 1) * length // self.size)

    def attending(self, layout: Layout) -> Layout:
        return _ByHeads(layout, self) if self.group else layout

    def summed(self, tensor: Tensor) -> Tensor:
        return _Summed.apply(tensor, self.group) if self.group else tensor

    def picked(self, hidden: Tensor, index: Tensor) -> Tensor:
        """This rank's tokens [n, H], and places in the whole row -> their states, on every rank."""
        if not self.group:
            return hidden.index_select(0, send(index, hidden.device))
        index = send(index - self.rank * len(hidden), hidden.device)
        within = index.clamp(0, len(hidden) - 1)
        return self.summed(torch.where((index == within)[:, None], hidden.index_select(0, within), 0))

    def images(self, features: ImageFeatures | None, ids: Tensor, config: Any) -> ImageFeatures | None:
        """Those of this rank's tokens among `ids`, [N]."""
        if not (features and self.group):
            return features
        held = self.held(len(ids))
        first, last = (int((ids[:end] == config.image_token_id).sum()) for end in (held.start, held.stop))

        def cut(level: Level) -> Level:
            rows = torch.cat([part.flatten(0, -2) for part in parts_of(level)])[first:last]
            return (rows[None] if level.ndim == 3 else rows) if isinstance(level, Tensor) else [rows]

        assert features.pooler_output is not None
        deeper = [cut(level) for level in features.deepstack_features or ()]
        return ImageFeatures(cut(features.pooler_output), deeper) if first < last else None


@dataclass
class _ByHeads:
    layout: Layout
    split: ContextSplit
    compiles: bool = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        group, ranks = self.split.group, self.split.size
        if (copies := math.lcm(key.shape[1], ranks) // key.shape[1]) > 1:  # so that every rank gets whole key heads
            key, value = (x.repeat_interleave(copies, dim=1) for x in (key, value))

        def of_own_heads(x: Tensor) -> Tensor:
            """[1, heads, n, D] -> [1, heads / ranks, N, D]"""
            by_rank = x[0].unflatten(0, (ranks, -1)).transpose(1, 2)
            return _AllToAll.apply(by_rank, group).flatten(0, 1).transpose(0, 1)[None]

        output = self.layout.attend(of_own_heads(query), of_own_heads(key), of_own_heads(value), style)
        return _AllToAll.apply(output[0].unflatten(0, (ranks, -1)), group).transpose(0, 1).flatten(1, 2)[None]


class _AllToAll(torch.autograd.Function):
    """[ranks, ...]: part i goes to rank i, and the result's part i comes from it."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group, parts = group, parts.contiguous()
        dist.all_to_all_single(received := torch.empty_like(parts), parts, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradients[0], ctx.group), None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(gradients[0], ctx.group), None
