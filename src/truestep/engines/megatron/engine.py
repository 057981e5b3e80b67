"""An update's micro-batches go through Megatron's schedule, and its distributed optimizer takes the step."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from truestep.engines.cpu_shim import cuda_calls_redirected
from truestep.engines.megatron import saving
from truestep.engines.megatron.gpt import Blueprint
from truestep.engines.megatron.head import VocabParallelHead
from truestep.engines.megatron.optimizer import ShardedOptimizer
from truestep.engines.megatron.placement import assemble, fill
from truestep.engines.megatron.stage import Stage
from truestep.engines.memory import plan_memory
from truestep.engines.micro_batches import Results, balance_micro_batches
from truestep.engines.offloading import offloaded
from truestep.engines.setup import EngineSetup
from truestep.interfaces import Loss
from truestep.models.loading import load_mapped
from truestep.models.packing import micro_batch_tokens
from truestep.models.sizes import Sizes
from truestep.records import ForwardOptions, ForwardOutput, Rollout
from truestep.system.devices import repeatable
from truestep.system.loss_scale import LossScale


class MegatronEngine:
    def __init__(self, setup: EngineSetup, blueprint: Blueprint) -> None:
        self._setup = setup
        self._saw_images, self.loss_scale = False, LossScale.for_dtype(setup.dtype)
        module = load_mapped(setup.model)
        start = {name: parameter.detach() for name, parameter in module.named_parameters()}
        reference = load_mapped(setup.model) if setup.uses_reference else None
        with self._computing():
            self._stage = stage = Stage(setup, blueprint, module, trained=True)
            self._reference = Stage(setup, blueprint, reference, trained=False) if reference else None
            self._optimizer = ShardedOptimizer(stage.gpt, stage.placements, setup.optimizer, setup.ranks)
        fill(self._optimizer.shards(lambda part: part.master, copies=True), start)  # may be wider than the weights
        frozen = {one.name for its in stage.placements if not its.parameter.requires_grad for one in its.slices}
        self._shapes = {name: tuple(tensor.shape) for name, tensor in start.items() if name not in frozen}
        self.tokens_per_pass, self._recompute_above = _plan_memory(setup, blueprint)

    def forward_backward(self, examples: Sequence[Rollout], loss: Loss) -> tuple[float, list[ForwardOutput]]:
        self._saw_images |= any(rollout.has_images for rollout in examples)
        with torch.enable_grad():
            return self._run(self._stage, examples, loss.options, loss)

    @torch.no_grad()
    def forward(
        self, rollouts: Sequence[Rollout], options: ForwardOptions, reference: bool = False
    ) -> list[ForwardOutput]:
        stage = self._reference if reference else self._stage
        if stage is None:
            raise ValueError("no reference model is kept; the recipe needs algorithm.kl_coef above 0")
        return self._run(stage, rollouts, options, None)[1]

    def step(self, lr: float) -> float:
        saw_images, self._saw_images = self._saw_images, False
        with self._computing():
            return self._optimizer.step(lr, saw_images, self.loss_scale)

    def discard_gradients(self) -> None:
        self._saw_images = False
        self._optimizer.discard_gradients()

    def use_less_memory(self) -> bool:
        return False  # the other ranks are still inside the micro-batch that failed

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        shards = (s for one in self._stage.placements if not one.is_copy for s in one.shards(one.parameter))
        replica = parallel_state.get_model_parallel_group()
        return assemble(shards, self._shapes, replica, self._setup.dtype, self._setup.device)

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        with self._computing():
            shards = self._optimizer.reduced_gradients()
        whole = assemble(shards, self._shapes, None, torch.float32, self._setup.device)
        return ((name, gradient / self.loss_scale.value) for name, gradient in whole)

    def offloaded(self) -> contextlib.AbstractContextManager[None]:
        stages = [self._stage, *([self._reference] if self._reference else [])]
        return offloaded([*(p for stage in stages for p in stage.gpt.parameters()), *self._optimizer.tensors()])

    def save_weights(self, folder: Path) -> None:
        saving.save_masters(self._optimizer, folder, self._setup.ranks)

    def save_optimizer(self, folder: Path) -> None:
        saving.save_state(self._optimizer, folder, self._setup.ranks)

    def load(self, checkpoint: Path) -> None:
        try:
            saving.load_masters_and_state(self._optimizer, self._shapes, checkpoint)
        finally:  # ranks that could read their blocks are waiting in this collective
            with self._computing():
                self._optimizer.copy_master_to_model()

    def _run(
        self, stage: Stage, rollouts: Sequence[Rollout], options: ForwardOptions, loss: Loss | None
    ) -> tuple[float, list[ForwardOutput]]:
        ranks = self._setup.ranks
        replicas = ranks.size // self._setup.engine.ranks_per_replica
        planned = balance_micro_batches(rollouts, replicas, self.tokens_per_pass, True, options.whole_groups)
        # Replicas only meet at the step, so they need not keep in time with empty micro-batches.
        batches = [indices for indices in planned[parallel_state.get_data_parallel_rank()] if indices]
        results = Results()

        def forward(queue: Iterator[list[int]], _gpt: Any) -> tuple[Tensor, Any]:
            indices = next(queue)
            batch = [rollouts[index] for index in indices]
            recompute = loss is not None and micro_batch_tokens(batch, True) > self._recompute_above
            return stage.run(batch, recompute), partial(finish, indices, batch)

        def finish(indices: list[int], batch: list[Rollout], hidden: Tensor) -> tuple[Tensor, int, None]:
            outputs = VocabParallelHead(stage.head_weight, self._setup.like.vocabulary).forward(hidden, batch, options)
            value = loss.total(batch, outputs) if loss else torch.zeros(())
            results.add(indices, outputs, value)
            # Earlier stages wait for a gradient, even if the loss has none.
            return value * self.loss_scale.value if value.requires_grad else hidden[:0].sum(), 0, None

        if batches:
            with self._computing():
                get_forward_backward_func()(
                    forward_step_func=forward,
                    data_iterator=iter(batches),
                    model=[stage.gpt],
                    num_microbatches=len(batches),
                    seq_length=self.tokens_per_pass,  # unused: stages tell each other every micro-batch's length
                    micro_batch_size=1,
                    forward_only=loss is None,
                )
        is_replica_leader = stage.gpt.post_process and parallel_state.get_tensor_model_parallel_rank() == 0
        return results.gather(ranks, is_replica_leader)

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        with cuda_calls_redirected(self._setup.device), repeatable(self._setup.device), warnings.catch_warnings():
            # Both are about Megatron's use of PyTorch, which a user cannot change.
            warnings.filterwarnings("ignore", module="megatron")
            warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
            # A user's loss is on the CPU. With a backward thread per device, ranks could differ in their collectives.
            with torch.autograd.set_multithreading_enabled(False):
                yield


def _plan_memory(setup: EngineSetup, blueprint: Blueprint) -> tuple[int, float]:
    """Stages save nothing here: with a part of the layers, the first has as many more micro-batches in flight."""
    sizes = Sizes.of(setup.like.module, setup.dtype, lora=False)
    shares = setup.engine.tensor_parallel if blueprint.config.sequence_parallel else 1
    sizes = replace(
        sizes,
        activations_per_token=sizes.activations_per_token // shares,
        recomputed_activations_per_token=sizes.recomputed_activations_per_token // shares,
    )
    return plan_memory(sizes, setup.engine, setup.device, setup.spare_memory)
