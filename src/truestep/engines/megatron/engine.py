"""An update's micro-batches go through Megatron's schedule, and its distributed optimizer takes the step."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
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
from truestep.engines.memory import per_rank, plan_memory
from truestep.engines.micro_batches import Deal, MicroBatch, Results, dummy_rollout
from truestep.engines.offloading import offloaded
from truestep.engines.setup import EngineSetup
from truestep.interfaces import Loss
from truestep.models.router_losses import RouterWatch
from truestep.models.sizes import Sizes
from truestep.records import ForwardOptions, ForwardOutput, Rollout
from truestep.system.devices import repeatable
from truestep.system.loss_scale import LossScale


class MegatronEngine:
    def __init__(self, setup: EngineSetup, blueprint: Blueprint) -> None:
        self._setup = setup
        self._saw_images, self.loss_scale = False, LossScale.for_dtype(setup.dtype)
        with self._computing():
            self._stage = stage = Stage(setup, blueprint, trained=True)
            keeps_reference = setup.uses_reference and not setup.model.lora
            self._reference = Stage(setup, blueprint, trained=False) if keeps_reference else None
            self._optimizer = ShardedOptimizer(stage.gpt, stage.placements, setup.optimizer, setup.ranks)
        fill(self._optimizer.shards(lambda part: part.master, copies=True), stage.read)  # may be wider than the weights
        self._shapes = {name: tuple(weight.shape) for name, weight in stage.start.items() if weight.requires_grad}
        self._replica_of = setup.ranks.gather(parallel_state.get_data_parallel_rank())
        sizes = per_rank(Sizes.of(setup.like.module, setup.dtype, lora=bool(setup.model.lora)), setup.engine)
        self.tokens_per_pass, self._recompute_above = plan_memory(sizes, setup.engine, setup.device, setup.spare_memory)

    def forward_backward(self, examples: Sequence[Rollout], loss: Loss) -> tuple[float, list[ForwardOutput]]:
        self._saw_images |= any(self._setup.ranks.gather(any(rollout.has_images for rollout in examples)))
        with torch.enable_grad():
            return self._run(self._stage, examples, loss.options, loss)

    @torch.no_grad()
    def forward(
        self, rollouts: Sequence[Rollout], options: ForwardOptions, reference: bool = False
    ) -> list[ForwardOutput]:
        if not reference:
            return self._run(self._stage, rollouts, options, None)[1]
        with contextlib.nullcontext() if self._reference else self._stage.without_adapter():
            freely = [rollout.routing_freely() for rollout in rollouts]
            return self._run(self._reference or self._stage, freely, options, None)[1]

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
        like = self._like_trained(torch.float32 if self._setup.model.lora else self._setup.dtype)
        return assemble(shards, like, _holders_of, self._setup.device)

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        with self._computing():
            shards = self._optimizer.reduced_gradients()
        whole = assemble(shards, self._like_trained(torch.float32), lambda _: None, self._setup.device)
        return ((name, gradient / self.loss_scale.value) for name, gradient in whole)

    def offloaded(self) -> contextlib.AbstractContextManager[None]:
        stages = [self._stage, *([self._reference] if self._reference else [])]
        return offloaded([*(p for stage in stages for p in stage.gpt.parameters()), *self._optimizer.tensors()])

    def set_masters(self, read: Callable[[str], Tensor]) -> None:
        """Collective. Replaces the trained weights. `read` gives each one whole."""
        fill(self._optimizer.shards(lambda part: part.master, copies=True), read)
        with self._computing():
            self._optimizer.copy_master_to_model()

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
        deal, results = Deal(rollouts, self._setup.ranks, self._replica_of, shared=True), Results()
        batches = deal.micro_batches(self.tokens_per_pass * stage.split.size, options.whole_groups)
        if self._setup.engine.expert_parallel == 1:  # replicas then meet only at the step, and need not keep in time
            batches = [batch for batch in batches if batch.rollouts]

        def forward(queue: Iterator[MicroBatch], _gpt: Any) -> tuple[Tensor, Any]:
            batch = next(queue)
            recompute = loss is not None and batch.most_tokens > self._recompute_above * stage.split.size
            watch = RouterWatch.of(options, self.loss_scale.value if loss else 0) if batch.rollouts else RouterWatch()
            return stage.run(batch.rollouts or [dummy_rollout()], recompute, watch), partial(finish, batch)

        def finish(batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, int, None]:
            own, hidden = batch.for_head(hidden, stage.split, options.whole_groups)
            head = VocabParallelHead(stage.head_weight, self._setup.like.vocabulary, stage.head_factors())
            outputs = head.forward(hidden, own.rollouts, options) if own.rollouts else []
            value = loss.total(own.rollouts, outputs) if loss and outputs else torch.zeros(())
            results.add(own.indices, outputs, value)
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
        return deal.collect(results, is_replica_leader)

    def _like_trained(self, dtype: torch.dtype) -> dict[str, Tensor]:
        return {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in self._shapes.items()}

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        with cuda_calls_redirected(self._setup.device), repeatable(self._setup.device), warnings.catch_warnings():
            # Both are about Megatron's use of PyTorch, which a user cannot change.
            warnings.filterwarnings("ignore", module="megatron")
            warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
            # A user's loss is on the CPU. With a backward thread per device, ranks could differ in their collectives.
            with torch.autograd.set_multithreading_enabled(False):
                yield


def _holders_of(name: str) -> Any:
    """Ranks that between them hold a weight once."""
    if ".mlp.experts." in name:
        return parallel_state.get_expert_tensor_model_pipeline_parallel_group()
    return parallel_state.get_model_parallel_group()
