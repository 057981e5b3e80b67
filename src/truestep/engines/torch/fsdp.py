"""Runs micro-batches on a sharded model, and AdamW on this rank's blocks of it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from truestep.engines.micro_batches import Results, balance_micro_batches, dummy_rollout
from truestep.engines.offloading import offloaded
from truestep.engines.optimizer import MasterOptimizer, gradient_norm
from truestep.engines.setup import EngineSetup
from truestep.engines.storage import Shard, load_tensors, save_tensors
from truestep.engines.torch.engine import MicroBatchLoop
from truestep.engines.torch.sharding import block_of, is_repeated, load_sharded
from truestep.interfaces import Loss
from truestep.models.language_model import LanguageModel
from truestep.models.logprobs import LogprobHead
from truestep.models.vision import tower_modules
from truestep.records import ForwardOptions, ForwardOutput, Rollout


class FsdpEngine(MicroBatchLoop):
    def __init__(self, setup: EngineSetup) -> None:
        self._ranks, self._device, self._has_adapter = setup.ranks, setup.device, setup.model.lora is not None
        shape = (setup.ranks.size // setup.engine.tensor_parallel, setup.engine.tensor_parallel)
        mesh = init_device_mesh(setup.device.type, shape, mesh_dim_names=("data", "tensor"))
        for group in mesh.get_all_groups():
            group.set_timeout(setup.ranks.timeout)
        self._tensor_group = mesh["tensor"].get_group()
        self._replicas, self._replica = shape[0], mesh["data"].get_local_rank()
        self._is_replica_leader = mesh["tensor"].get_local_rank() == 0

        self._sharded = load_sharded(setup, mesh, trains=True)
        keeps_reference = setup.uses_reference and not self._has_adapter
        self._frozen: Any = load_sharded(setup, mesh, trains=False) if keeps_reference else None
        super().__init__(self._sharded.model, self._frozen and self._frozen.model, setup.engine, setup.spare_memory)
        self.forward([dummy_rollout()], ForwardOptions())  # FSDP settles what is trained, and its shards, at first

        self._trained: dict[str, Any] = {n: p for n, p in self._model.module.named_parameters() if p.requires_grad}
        blocks = {name: parameter.to_local().detach() for name, parameter in self._trained.items()}
        self._optimizer = MasterOptimizer(blocks, setup.optimizer)
        in_tower = {id(p) for tower in tower_modules(self._model.module) for p in tower.parameters()}
        self._tower = {name for name, parameter in self._trained.items() if id(parameter) in in_tower}
        self._has_seen_images = False

    def forward_backward(self, examples: Sequence[Rollout], loss: Loss) -> tuple[float, list[ForwardOutput]]:
        self._has_seen_images |= any(rollout.has_images for rollout in examples)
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
            yield name, self._whole(parameter, parameter.dtype if self._has_adapter else self._model.dtype)

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        for name, gradient in self._gradients().items():
            yield name, self._whole(gradient, gradient.dtype) / self.loss_scale.value

    def offloaded(self) -> contextlib.AbstractContextManager[None]:
        models = [self._sharded, *([self._frozen] if self._frozen else [])]
        return offloaded([*(p.to_local() for model in models for p in model.parameters()), *self._optimizer.tensors()])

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

    def _plan(self, model: LanguageModel, rollouts: Sequence[Rollout], options: ForwardOptions) -> list[list[int]]:
        budget, shared = self.tokens_per_pass, model.features.shared_prompts
        return balance_micro_batches(rollouts, self._replicas, budget, shared, options.whole_groups)[self._replica]

    def _backward(self, indices: list[int], batch: list[Rollout], loss: Loss, results: Results) -> None:
        """In one go, as FSDP reduces the gradients at the end of each backward pass."""

        def total() -> Tensor:
            hidden = self._forward(batch, loss.options)
            nothing = hidden[:0].sum().float()  # takes the backward pass through every layer, whatever the loss uses
            if not batch:
                return nothing
            outputs = LogprobHead(self._model).forward(hidden, batch, loss.options)
            results.add(indices, outputs, value := loss.total(batch, outputs))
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

    def _whole(self, tensor: DTensor, dtype: torch.dtype) -> Tensor:
        moved: Any = tensor.detach().to(self._device, dtype)
        return moved.full_tensor()

    def _weight_blocks(self) -> Mapping[str, Shard]:
        return {name: block_of(self._trained[name], master) for name, master in self._optimizer.masters.items()}

    def _state_blocks(self) -> Mapping[str, Shard | Tensor]:
        return {
            key: tensor if key.endswith(".step") else block_of(self._trained[key.rpartition(".")[0]], tensor)
            for key, tensor in self._optimizer.state().items()
        }
