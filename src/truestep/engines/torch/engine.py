"""The PyTorch engine, on one device."""

import contextlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from truestep.engines.config import EngineConfig, OptimizerConfig
from truestep.engines.memory import plan_memory
from truestep.engines.micro_batches import MicroBatch, Results, dummy_rollout
from truestep.engines.offloading import offloaded
from truestep.engines.optimizer import MasterOptimizer
from truestep.engines.storage import load_tensors, save_tensors
from truestep.interfaces import Loss
from truestep.models.language_model import LanguageModel
from truestep.models.logprobs import LogprobHead, cut_for_head
from truestep.models.packing import hidden_states, micro_batch_tokens, plan_micro_batches
from truestep.models.router_losses import RouterWatch
from truestep.models.sizes import Sizes
from truestep.models.trunk import Trunk, trunk_ids
from truestep.records import ForwardOptions, ForwardOutput, Rollout
from truestep.system.devices import is_cpu, repeatable
from truestep.system.loss_scale import LossScale

Compute = Callable[[MicroBatch, Results], None]

_SHARE_BESIDE_TRUNK = (
    0.6  # of the token budget, that a micro-batch gets at least. Attending to the trunk takes the rest
)


class MicroBatchLoop(ABC):
    """The micro-batches of the PyTorch engine, on one device or sharded. An empty one computes a dummy rollout."""

    def __init__(self, model: LanguageModel, reference: LanguageModel | None, config: EngineConfig, spare: int) -> None:
        """With LoRA no `reference` is needed: it is the model with its adapter off."""
        self._model, self._reference, self.loss_scale = model, reference, LossScale.for_dtype(model.dtype)
        sizes = Sizes.of(model.module, model.dtype, lora=model.adapter is not None)
        self.tokens_per_pass, self._recompute_above = plan_memory(sizes, config, model.device, spare)

    def forward_backward(self, examples: Sequence[Rollout], loss: Loss) -> tuple[float, list[ForwardOutput]]:
        def backward(batch: MicroBatch, results: Results) -> None:
            with repeatable(self._model.device), torch.enable_grad():
                self._backward(batch, loss, results)

        return self._run(self._model, examples, loss.options, backward)

    @torch.no_grad()
    def forward(
        self, rollouts: Sequence[Rollout], options: ForwardOptions, reference: bool = False
    ) -> list[ForwardOutput]:
        def forward_batch(batch: MicroBatch, results: Results) -> None:
            hidden = hidden_states(model, batch.rollouts or [dummy_rollout()], _watch(batch, options))
            own, hidden = batch.for_head(hidden, model.split, options.whole_groups)
            results.add(own.indices, LogprobHead(model).forward(hidden, own.rollouts, options) if own.rollouts else [])

        if reference and not self._reference and not self._model.adapter:
            raise ValueError("no reference model is kept; the recipe needs algorithm.kl_coef above 0, or LoRA")
        rollouts = [rollout.routing_freely() for rollout in rollouts] if reference else rollouts
        model = self._reference if reference and self._reference else self._model
        adapter_off = model.adapter.disable_adapter() if reference and model.adapter else contextlib.nullcontext()
        with adapter_off, self._without_gradients(model) as run:
            return self._run(model, rollouts, options, lambda *given: run(partial(forward_batch, *given)))[1]

    def _forward(self, batch: MicroBatch, options: ForwardOptions) -> Tensor:
        model, watch = self._model, _watch(batch, options, self.loss_scale.value)
        with model.recomputing(batch.most_tokens > self._recompute_above * model.split.size):
            return hidden_states(model, batch.rollouts or [dummy_rollout()], watch)

    def _without_gradients(self, model: LanguageModel) -> contextlib.AbstractContextManager[Callable[..., Any]]:
        """Yields the function that runs each micro-batch."""
        return contextlib.nullcontext(operator.call)

    @abstractmethod
    def _run(
        self, model: LanguageModel, rollouts: Sequence[Rollout], options: ForwardOptions, compute: Compute
    ) -> tuple[float, list[ForwardOutput]]:
        """Computes each of this rank's micro-batches."""

    @abstractmethod
    def _backward(self, batch: MicroBatch, loss: Loss, results: Results) -> None: ...


def _watch(batch: MicroBatch, options: ForwardOptions, loss_scale: float = 0) -> RouterWatch | None:
    return RouterWatch.of(options, loss_scale) if batch.rollouts else None


class TorchEngine(MicroBatchLoop):
    def __init__(
        self,
        model: LanguageModel,
        config: EngineConfig,
        optimizer: OptimizerConfig,
        spare_memory: int,
        reference: LanguageModel | None = None,
    ) -> None:
        super().__init__(model, reference, config, spare_memory)
        self._trained = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
        if is_cpu(model.device) and model.dtype.itemsize >= 4:  # in bf16, each row that is added would be rounded
            _add_gradients_by_row(model)
            if not model.adapter:  # whose gradients are small, and which the service sets aside
                _give_gradients_a_place(self._trained.values())
        self.optimizer = MasterOptimizer(self._trained, optimizer)
        self._may_recompute = config.gradient_checkpointing is not False
        self._last_micro_batch = (0, False)  # its tokens, and whether it could be cut
        self._trunk: Trunk | None = None

    def forward_backward(self, examples: Sequence[Rollout], loss: Loss) -> tuple[float, list[ForwardOutput]]:
        if (ids := self._trunk_ids(examples)) is None:
            return super().forward_backward(examples, loss)
        with repeatable(self._model.device), torch.enable_grad():
            try:
                self._trunk = trunk = Trunk(self._model, ids)
                result = super().forward_backward(examples, loss)
            finally:
                self._trunk = None
            trunk.backward()
        return result

    def step(self, lr: float) -> float:
        return self.optimizer.step(lr, self.loss_scale)

    def discard_gradients(self) -> None:
        self.optimizer.discard_gradients()

    def use_less_memory(self) -> bool:
        tokens, can_be_cut = self._last_micro_batch
        if can_be_cut:
            self.tokens_per_pass = max(1, tokens // 2)
        elif self._may_recompute and 0 < tokens <= self._recompute_above:
            self._recompute_above = tokens // 2
        else:
            return False
        return True

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, parameter.detach()) for name, parameter in self._trained.items())

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, gradient / self.loss_scale.value) for name, gradient in self.optimizer.gradients().items())

    def offloaded(self) -> contextlib.AbstractContextManager[None]:
        models = [self._model, *([self._reference] if self._reference else [])]
        return offloaded([*(p for model in models for p in model.module.parameters()), *self.optimizer.tensors()])

    @torch.no_grad()
    def set_masters(self, read: Callable[[str], Tensor]) -> None:
        """For a checkpoint that is more precise than the dtype of computation."""
        for name, master in self.optimizer.masters.items():
            master.copy_(read(name))

    def save_weights(self, folder: Path) -> None:
        save_tensors(self.optimizer.masters, folder)

    def save_optimizer(self, folder: Path) -> None:
        save_tensors(self.optimizer.state(), folder)

    def load(self, checkpoint: Path) -> None:
        load_tensors(self.optimizer.masters, checkpoint / "weights")
        load_tensors(self.optimizer.state(), checkpoint / "optimizer")
        self.optimizer.copy_master_to_model()

    def _trunk_ids(self, examples: Sequence[Rollout]) -> Tensor | None:
        """Flex attention and routes take whole trees, and a trunk's activations cannot be recomputed."""
        features = self._model.features
        if not (examples and examples[0].episode and features.shared_prompts) or features.flex_attention:
            return None
        if self._model.routers:
            return None
        longest = max(self.tokens_per_pass, *(micro_batch_tokens([example], True) for example in examples))
        self._last_micro_batch = (longest, longest == self.tokens_per_pass)
        is_cut = micro_batch_tokens(examples, True) > self.tokens_per_pass
        return trunk_ids(examples) if is_cut and longest <= self._recompute_above else None

    def _forward(self, batch: MicroBatch, options: ForwardOptions) -> Tensor:
        return self._trunk.hidden_states(batch.rollouts) if self._trunk else super()._forward(batch, options)

    def _run(
        self, model: LanguageModel, rollouts: Sequence[Rollout], options: ForwardOptions, compute: Compute
    ) -> tuple[float, list[ForwardOutput]]:
        shared, results = model.features.shared_prompts, Results()
        budget = max(self.tokens_per_pass, len(self._trunk or ()) + int(self.tokens_per_pass * _SHARE_BESIDE_TRUNK))
        for indices in plan_micro_batches(rollouts, budget, shared, options.whole_groups):
            batch = [rollouts[index] for index in indices]
            tokens = micro_batch_tokens(batch, shared)
            separable = {rollout.group for rollout in batch} if options.whole_groups else batch
            self._last_micro_batch = (tokens - len(self._trunk or ()), len(separable) > 1)
            compute(MicroBatch(indices, batch, tokens), results)
        loss, outputs = results.read()
        return loss, [outputs[index] for index in range(len(rollouts))]

    def _backward(self, batch: MicroBatch, loss: Loss, results: Results) -> None:
        """Rollouts that fit in a chunk go back through the head at once, so that their logits are computed once."""
        hidden, places = self._forward(batch, loss.options), iter(batch.indices)
        runs = cut_for_head(self._model, batch.rollouts, loss.options)
        parts = [x.requires_grad_() for x in hidden.detach().split([sum(len(e.ids) for e in run) for run in runs])]
        for rollouts, states in zip(runs, parts, strict=True):
            outputs = LogprobHead(self._model).forward(states, rollouts, loss.options)
            value = loss.total(rollouts, outputs)
            results.add([next(places) for _ in rollouts], outputs, value)
            del outputs  # one that the loss left unused would keep the logits of every chunk, once those are recomputed
            if value.requires_grad:
                (value * self.loss_scale.value).backward()
        if hidden.requires_grad and (any(loss.options.router_weights) or any(part.grad is not None for part in parts)):
            gradient = torch.cat([torch.zeros_like(part) if part.grad is None else part.grad for part in parts])
            del parts, states, value
            hidden.backward(gradient)


def _give_gradients_a_place(weights: Iterable[Tensor]) -> None:
    """Made in a backward pass, they would lie scattered where the next micro-batch's activations need whole blocks."""

    def move(place: Tensor, weight: Tensor) -> None:
        if weight.grad is not place and weight.grad is not None:
            weight.grad = place.copy_(weight.grad)

    for weight in weights:
        weight.register_post_accumulate_grad_hook(partial(move, torch.empty_like(weight)))


def _add_gradients_by_row(model: LanguageModel) -> None:
    """A micro-batch uses few rows of the embedding and the head. Else it would fill and add a whole gradient."""

    def make_dense(weight: Tensor) -> None:
        assert weight.grad is not None
        weight.grad = weight.grad.to_dense()  # later micro-batches add their rows to this

    embedding, head = model.module.get_input_embeddings(), model.head
    if isinstance(embedding, nn.Embedding) and embedding.weight.requires_grad:
        embedding.sparse = True
        embedding.weight.register_post_accumulate_grad_hook(make_dense)
    if head and head.layer.weight.requires_grad:
        model.head = replace(head, sparse=True)
        head.layer.weight.register_post_accumulate_grad_hook(make_dense)
