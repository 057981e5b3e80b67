"""Megatron's distributed optimizer: each replica keeps the fp32 masters and the moments of a part of the weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from truestep.engines.config import OptimizerConfig
from truestep.engines.megatron.placement import Placement
from truestep.engines.optimizer import adamw_state, gradient_norm, new_adamw
from truestep.engines.storage import Shard
from truestep.system.loss_scale import LossScale
from truestep.system.ranks import Ranks


@dataclass(frozen=True)
class Part:
    """The elements of one parameter that this rank updates."""

    placement: Placement
    start: int
    master: Tensor  # flat, fp32
    in_tower: bool

    @property
    def gradient(self) -> Tensor:
        accumulated = self.placement.parameter.main_grad  # type: ignore[attr-defined]
        return accumulated.view(-1)[self.start : self.start + len(self.master)]


class ShardedOptimizer:
    def __init__(self, gpt: Any, placements: Sequence[Placement], config: OptimizerConfig, ranks: Ranks) -> None:
        self._limit, self._ranks = config.max_grad_norm, ranks
        sharing = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self._replicated = DistributedDataParallel(gpt.config, sharing, gpt)
        # To Megatron, `bf16` only means fp32 masters and no loss scaling of its own, which fp16 needs here too.
        settings = megatron_optimizer.OptimizerConfig(
            lr=config.lr,
            bf16=gpt.config.bf16 or gpt.config.fp16,
            params_dtype=gpt.config.params_dtype,
            use_distributed_optimizer=True,
        )
        built = megatron_optimizer.get_megatron_optimizer(settings, [self._replicated], use_gloo_process_groups=False)
        # One for the weights that all replicas hold, and one for those of this rank's experts.
        self._distributed = [one for one in getattr(built, "chained_optimizers", [built]) if not one.is_stub_optimizer]
        self._buffers = [*self._replicated.buffers, *self._replicated.expert_parallel_buffers]
        self.parts = [
            part for one in self._distributed for part in _parts(one, placements, set(gpt.tower.parameters()))
        ]
        # Megatron takes its AdamW from whichever library is installed. They count steps and keep state differently.
        self._adamw = new_adamw([part.master for part in self.parts], config)
        for one in self._distributed:
            one.optimizer = SimpleNamespace(step=lambda: None)

    @torch.no_grad()
    def step(self, lr: float, saw_images: bool, scale: LossScale) -> float:
        """As on one device, a tower that saw no image is left alone, and so are its moments."""
        finalize_model_grads([self._replicated])
        norm, factor = scale.settle(self._norm(), self._limit)
        if norm and math.isfinite(norm):
            if factor != 1:
                self._replicated.scale_gradients(factor)
            for part in self.parts:
                part.master.grad = part.gradient if saw_images or not part.in_tower else None
            self._adamw.param_groups[0]["lr"] = lr
            self._adamw.step()
            self._adamw.zero_grad()
            self.copy_master_to_model()
        self.discard_gradients()
        return norm

    def discard_gradients(self) -> None:
        self._replicated.zero_grad_buffer()

    def copy_master_to_model(self) -> None:
        """Rounds the masters into every replica's weights. That is all that is left of Megatron's step."""
        for one in self._distributed:
            one.step_with_ready_grads()

    def reduced_gradients(self) -> list[tuple[str, Shard]]:
        """Copies. The reduction happens in place, and is undone."""
        buffers = [buffer.grad_data for buffer in self._buffers]
        before = [buffer.to("cpu", copy=True) for buffer in buffers]
        finalize_model_grads([self._replicated])
        shards = list(self.shards(lambda part: part.gradient.clone()))
        for buffer, values in zip(buffers, before, strict=True):
            buffer.copy_(values)
        return shards

    def shards(self, read: Callable[[Part], Tensor], copies: bool = False) -> Iterator[tuple[str, Shard]]:
        """Without `copies`, all ranks together give each block once."""
        for part in self.parts:
            if copies or not part.placement.is_copy:
                yield from part.placement.shards(read(part), part.start)

    def state(self, part: Part) -> dict[str, Tensor]:
        return adamw_state(self._adamw, part.master)

    def tensors(self) -> list[Tensor]:
        """All that it holds between updates."""
        moments = [tensor for state in self._adamw.state.values() for tensor in state.values()]
        return [*(part.master for part in self.parts), *moments, *(b.grad_data for b in self._buffers)]

    def _norm(self) -> float:
        own = gradient_norm([shard.block for _, shard in self.shards(lambda part: part.gradient)])
        return math.hypot(*self._ranks.gather(own))


def _parts(distributed: Any, placements: Sequence[Placement], tower: set[Any]) -> list[Part]:
    parameters = chain(*distributed.model_fp32_groups, *distributed.model_float16_groups)
    masters = chain(*distributed.shard_fp32_groups, *distributed.shard_fp32_from_float16_groups)
    placed = {placement.parameter: placement for placement in placements}
    return [
        Part(placed[p], distributed._get_model_param_range_map(p)["param"].start, master.detach(), p in tower)
        for p, master in zip(parameters, masters, strict=True)
    ]
