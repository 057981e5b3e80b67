"""Runs passes on a sharded model, and AdamW on this rank's blocks of it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from truestep.engines.fsdp.sharding import block_of, is_repeated, load_sharded
from truestep.engines.interface import EngineSetup, Loss
from truestep.engines.loss_scale import LossScale
from truestep.engines.memory import plan_memory
from truestep.engines.optimizer import MasterOptimizer, gradient_norm
from truestep.engines.parking import parked
from truestep.engines.replicas import deal_passes, filler, gather_results
from truestep.engines.results import Results
from truestep.engines.storage import Shard, load_tensors, save_tensors
from truestep.engines.torch_engine import as_reference
from truestep.launch.devices import repeatable
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.packing import pass_tokens, predicting_states
from truestep.modeling.scoring import score_states
from truestep.modeling.sizes import Sizes
from truestep.modeling.vision import tower_modules
from truestep.records import Example, Needs, Scores


class FsdpEngine:
    def __init__(self, setup: EngineSetup) -> None:
        self._ranks, self._device, self._has_adapter = setup.ranks, setup.device, setup.model.lora is not None
        shape = (setup.ranks.size // setup.engine.tensor_parallel, setup.engine.tensor_parallel)
        mesh = init_device_mesh(setup.device.type, shape, mesh_dim_names=("data", "tensor"))
        for group in mesh.get_all_groups():
            group.set_timeout(setup.ranks.timeout)
        self._tensor_group = mesh["tensor"].get_group()
        self._replicas, self._replica = shape[0], mesh["data"].get_local_rank()
        self._speaks = mesh["tensor"].get_local_rank() == 0

        self._sharded = load_sharded(setup, mesh, trains=True)
        keeps_reference = setup.uses_reference and not self._has_adapter
        self._reference = load_sharded(setup, mesh, trains=False) if keeps_reference else None
        self._model: LanguageModel = self._sharded.model
        sizes = Sizes.of(self._model.module, setup.dtype, self._has_adapter)
        self.tokens_per_pass, self._recompute_above = plan_memory(sizes, setup.engine, setup.device, setup.spare_memory)
        self.score([filler()], Needs())  # FSDP settles what is trained, and where its shards lie, at the first call

        self._trained: dict[str, Any] = {n: p for n, p in self._model.module.named_parameters() if p.requires_grad}
        blocks = {name: parameter.to_local().detach() for name, parameter in self._trained.items()}
        self.loss_scale = LossScale.for_dtype(setup.dtype)
        self._optimizer = MasterOptimizer(blocks, setup.optimizer, self.loss_scale)
        in_tower = {id(p) for tower in tower_modules(self._model.module) for p in tower.parameters()}
        self._tower = {name for name, parameter in self._trained.items() if id(parameter) in in_tower}
        self._has_seen_images = False

    def forward_backward(self, examples: Sequence[Example], loss: Loss) -> tuple[float, list[Scores]]:
        self._has_seen_images |= any(example.prompt.vision for example in examples)
        results = Results()
        for indices in self._own_passes(examples, loss.needs):
            batch = [examples[index] for index in indices]
            with repeatable(self._device), torch.enable_grad():
                value = self._sharded(partial(self._loss_of, batch, loss, partial(results.add, indices)))
                (value * self.loss_scale.value).backward()
            del value
        return gather_results(self._ranks, self._speaks, results)

    @torch.no_grad()
    def score(self, examples: Sequence[Example], needs: Needs, reference: bool = False) -> list[Scores]:
        sharded = self._reference if reference and self._reference else self._sharded
        frozen = self._reference.model if self._reference else None
        results = Results()
        with as_reference(self._model, frozen) if reference else contextlib.nullcontext(self._model) as model:
            for indices in self._own_passes(examples, needs):
                batch = [examples[index] for index in indices]
                results.add(indices, sharded(partial(_scores_of, model, batch, needs)))
            sharded.reshard()  # no backward pass will, and what stayed gathered would miss the next update
        return gather_results(self._ranks, self._speaks, results)[1]

    def step(self, lr: float) -> float:
        gradients = {name: gradient.to_local() for name, gradient in self._gradients().items()}
        self._make_alike([gradient for name, gradient in gradients.items() if is_repeated(self._trained[name])])
        own = gradient_norm([gradient for name, gradient in gradients.items() if self._owns(name)])
        for name, gradient in gradients.items():
            self._optimizer.masters[name].grad = gradient
        norm = self._optimizer.step(lr, math.hypot(*self._ranks.gather(own)))
        self.discard_gradients()
        return norm

    def discard_gradients(self) -> None:
        self._has_seen_images = False
        for parameter in self._trained.values():
            parameter.grad = None

    def use_less_memory(self) -> bool:
        return False  # a pass that broke off has left the collectives out of step

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._trained.items():
            yield name, self._whole(parameter, parameter.dtype if self._has_adapter else self._model.dtype)

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        for name, gradient in self._gradients().items():
            yield name, self._whole(gradient, gradient.dtype) / self.loss_scale.value

    def parked(self) -> contextlib.AbstractContextManager[None]:
        models = [self._sharded, *([self._reference] if self._reference else [])]
        return parked([*(p.to_local() for model in models for p in model.parameters()), *self._optimizer.tensors()])

    def save_weights(self, folder: Path) -> None:
        weights = {name: block for name, block in self._weight_blocks().items() if self._owns(name)}
        save_tensors(weights, folder, self._ranks.rank)

    def save_optimizer(self, folder: Path) -> None:
        state = {
            key: block
            for key, block in self._state_blocks().items()
            if (self._owns(key.rpartition(".")[0]) if isinstance(block, Shard) else self._ranks.leads)
        }
        save_tensors(state, folder, self._ranks.rank)

    def load(self, checkpoint: Path) -> None:
        load_tensors(self._weight_blocks(), checkpoint / "weights")
        load_tensors(self._state_blocks(), checkpoint / "optimizer")

    def _own_passes(self, examples: Sequence[Example], needs: Needs) -> list[list[int]]:
        shared = self._model.features.shared_prompts
        return deal_passes(examples, self._replicas, self.tokens_per_pass, shared, needs.whole_groups)[self._replica]

    def _loss_of(self, batch: list[Example], loss: Loss, keep: Callable[[list[Scores], Tensor], None]) -> Tensor:
        model, computed = self._model, batch or [filler()]
        with model.recomputing(pass_tokens(computed, model.features.shared_prompts) > self._recompute_above):
            hidden = predicting_states(model, computed)
        nothing = hidden[:0].sum().float()  # takes the backward pass through every layer, whatever the loss uses
        if not batch:
            return nothing
        scores = score_states(model, hidden, batch, loss.needs)
        keep(scores, value := loss.total(batch, scores))
        return value + nothing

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
        return self._speaks or not is_repeated(self._trained[name])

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


def _scores_of(model: LanguageModel, batch: list[Example], needs: Needs) -> list[Scores]:
    hidden = predicting_states(model, batch or [filler()])
    return score_states(model, hidden, batch, needs) if batch else []
