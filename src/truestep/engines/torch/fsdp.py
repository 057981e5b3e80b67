"""Runs micro-batches on a sharded model, and AdamW on this rank's blocks of it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from truestep.engines.micro_batches import Deal, MicroBatch, Results, dummy_rollout
from truestep.engines.offloading import offloaded
from truestep.engines.optimizer import MasterOptimizer, gradient_norm
from truestep.engines.setup import EngineSetup
from truestep.engines.storage import Shard, load_tensors, save_tensors
from truestep.engines.torch.engine import Compute, MicroBatchLoop
from truestep.engines.torch.experts import SplitExperts
from truestep.engines.torch.sharding import Meshes, block_of, is_repeated, load_sharded
from truestep.interfaces import Loss
from truestep.models.language_model import LanguageModel
from truestep.models.logprobs import LogprobHead
from truestep.models.vision import tower_modules
from truestep.records import ForwardOptions, ForwardOutput, Rollout


class FsdpEngine(MicroBatchLoop):
    def __init__(self, setup: EngineSetup) -> None:
        self._ranks, self._device, self._has_adapter = setup.ranks, setup.device, setup.model.lora is not None
        meshes = Meshes.of(setup)
        self._tensor_group, self._is_replica_leader = meshes.tensor.get_group(), meshes.tensor.get_local_rank() == 0
        self._replica_of = [rank // setup.engine.ranks_per_replica for rank in range(setup.ranks.size)]

        self._sharded = load_sharded(setup, meshes, trains=True)
        self._experts: SplitExperts = self._sharded.experts
        keeps_reference = setup.uses_reference and not self._has_adapter
        self._frozen: Any = load_sharded(setup, meshes, trains=False) if keeps_reference else None
        super().__init__(self._sharded.model, self._frozen and self._frozen.model, setup.engine, setup.spare_memory)
        self.forward([dummy_rollout()], ForwardOptions())  # FSDP settles what is trained, and its shards, at first

        self._trained: dict[str, Any] = {n: p for n, p in self._model.module.named_parameters() if p.requires_grad}
        blocks = {name: parameter.to_local().detach() for name, parameter in self._trained.items()}
        self._optimizer = MasterOptimizer(blocks, setup.optimizer)
        in_tower = {id(p) for tower in tower_modules(self._model.module) for p in tower.parameters()}
        self._tower = {name for name, parameter in self._trained.items() if id(parameter) in in_tower}
        self._has_seen_images = False

    def forward_backward(self, examples: Sequence[Rollout], loss: Loss) -> tuple[float, list[ForwardOutput]]:
        self._has_seen_images |= any(self._ranks.gather(any(rollout.has_images for rollout in examples)))
        return super().forward_backward(examples, loss)

    def step(self, lr: float) -> float:
        gradients = {name: gradient.to_local() for name, gradient in self._gradients().items()}
        self._make_alike([gradient for name, gradient in gradients.items() if is_repeated(self._trained[name])])
        own = gradient_norm([gradient for name, gradient in gradients.items() if self._owns(name)])
        for name, gradient in gradients.items():
            self._optimizer.masters[name].grad = gradient
        norm = self._optimizer.step(lr, self.loss_scale, math.hypot(*self._ranks.gather(own)))
        self.discard_gradients()
        return norm

    def discard_gradients(self) -> None:
        self._has_seen_images = False
        for parameter in self._trained.values():
            parameter.grad = None

    def use_less_memory(self) -> bool:
        return False  # a micro-batch that broke off has left the collectives out of step

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._trained.items():
            yield name, self._whole(name, parameter, parameter.dtype if self._has_adapter else self._model.dtype)

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        for name, gradient in self._gradients().items():
            yield name, self._whole(name, gradient, gradient.dtype) / self.loss_scale.value

    def offloaded(self) -> contextlib.AbstractContextManager[None]:
        models = [self._sharded, *([self._frozen] if self._frozen else [])]
        return offloaded([*(p.to_local() for model in models for p in model.parameters()), *self._optimizer.tensors()])

    @torch.no_grad()
    def set_masters(self, read: Callable[[str], Tensor]) -> None:
        """Replaces the trained weights. `read` gives each one whole."""
        for name, shard in self._weight_blocks().items():
            shard.block.copy_(shard.region(read(name)))

    def save_weights(self, folder: Path) -> None:
        weights = {name: block for name, block in self._weight_blocks().items() if self._owns(name)}
        save_tensors(weights, folder, self._ranks.rank)

    def save_optimizer(self, folder: Path) -> None:
        state = {
            key: block
            for key, block in self._state_blocks().items()
            if (self._owns(key.rpartition(".")[0]) if isinstance(block, Shard) else self._ranks.is_main)
        }
        save_tensors(state, folder, self._ranks.rank)

    def load(self, checkpoint: Path) -> None:
        load_tensors(self._weight_blocks(), checkpoint / "weights")
        load_tensors(self._state_blocks(), checkpoint / "optimizer")

    def _run(
        self, model: LanguageModel, rollouts: Sequence[Rollout], options: ForwardOptions, compute: Compute
    ) -> tuple[float, list[ForwardOutput]]:
        deal, results = Deal(rollouts, self._ranks, self._replica_of, model.features.shared_prompts), Results()
        for batch in deal.micro_batches(self.tokens_per_pass * model.split.size, options.whole_groups):
            compute(batch, results)
        return deal.collect(results, self._is_replica_leader)

    def _backward(self, batch: MicroBatch, loss: Loss, results: Results) -> None:
        """In one go, as FSDP reduces the gradients at the end of each backward pass."""

        def total() -> Tensor:
            hidden = self._forward(batch, loss.options)
            own, hidden = batch.for_head(hidden, self._model.split, loss.options.whole_groups)
            nothing = hidden[:0].sum().float()  # takes the backward pass through every layer, whatever the loss uses
            if not own.rollouts:
                return nothing
            outputs = LogprobHead(self._model).forward(hidden, own.rollouts, loss.options)
            results.add(own.indices, outputs, value := loss.total(own.rollouts, outputs))
            return value + nothing

        (self._sharded(total) * self.loss_scale.value).backward()

    @contextlib.contextmanager
    def _without_gradients(self, model: LanguageModel) -> Iterator[Callable[..., Any]]:
        yield (sharded := self._sharded if model is self._model else self._frozen)
        sharded.reshard()  # no backward pass will, and what stayed gathered would miss the next update

    def _gradients(self) -> dict[str, DTensor]:
        """Without images a tower has no gradient, not one of zeros, which AdamW would still step on."""
        unused = () if self._has_seen_images else self._tower
        return {name: p.grad for name, p in self._trained.items() if p.grad is not None and name not in unused}

    def _make_alike(self, repeated: list[Tensor]) -> None:
        """An accelerator's sums come in no fixed order, and copies of a weight would drift apart by that rounding."""
        for gradient in repeated if self._tensor_group.size() > 1 else ():
            shared = gradient.to(self._device).contiguous()
            dist.broadcast(shared, group=self._tensor_group, group_src=0)
            gradient.copy_(shared)

    def _owns(self, name: str) -> bool:
        """Of the ranks that hold the same block, one counts it and writes it."""
        return self._is_replica_leader or not is_repeated(self._trained[name])

    def _whole(self, name: str, tensor: DTensor, dtype: torch.dtype) -> Tensor:
        moved: Any = tensor.detach().to(self._device, dtype)
        return self._experts.whole(name, moved.full_tensor())

    def _block(self, name: str, values: Tensor) -> Shard:
        return self._experts.placed(name, block_of(self._trained[name], values))

    def _weight_blocks(self) -> Mapping[str, Shard]:
        return {name: self._block(name, master) for name, master in self._optimizer.masters.items()}

    def _state_blocks(self) -> Mapping[str, Shard | Tensor]:
        return {
            key: tensor if key.endswith(".step") else self._block(key.rpartition(".")[0], tensor)
            for key, tensor in self._optimizer.state().items()
        }
