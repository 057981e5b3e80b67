"""The PyTorch engine, on one device."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from truestep.engines.config import EngineConfig, OptimizerConfig
from truestep.engines.interface import Loss
from truestep.engines.loss_scale import LossScale
from truestep.engines.memory import plan_memory
from truestep.engines.optimizer import MasterOptimizer
from truestep.engines.parking import parked
from truestep.engines.replicas import gather_results
from truestep.engines.results import Results
from truestep.engines.storage import load_tensors, save_tensors
from truestep.launch.devices import is_cpu, repeatable
from truestep.launch.ranks import ONE_RANK
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.packing import pass_tokens, plan_passes, predicting_states
from truestep.modeling.scoring import cut_for_head, score_states
from truestep.modeling.sizes import Sizes
from truestep.records import Example, Needs, Scores


class TorchEngine:
    def __init__(
        self,
        model: LanguageModel,
        config: EngineConfig,
        optimizer: OptimizerConfig,
        spare_memory: int,
        reference: LanguageModel | None = None,
    ) -> None:
        """With LoRA no `reference` is needed: it is the model with its adapter off."""
        self._model, self._reference = model, reference
        self._trained = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
        if is_cpu(model.device) and model.dtype.itemsize >= 4:  # in bf16, each row that is added would be rounded
            _add_gradients_by_row(model)
        self.loss_scale = LossScale.for_dtype(model.dtype)
        self._optimizer = MasterOptimizer(self._trained, optimizer, self.loss_scale)
        sizes = Sizes.of(model.module, model.dtype, lora=model.adapter is not None)
        self.tokens_per_pass, self._recompute_above = plan_memory(sizes, config, model.device, spare_memory)
        self._may_recompute = config.gradient_checkpointing is not False
        self._last_pass = (0, False)  # its tokens, and whether it could be cut

    def forward_backward(self, examples: Sequence[Example], loss: Loss) -> tuple[float, list[Scores]]:
        results = Results()
        for indices, batch in self._passes(self._model, examples, loss.needs):
            with repeatable(self._model.device), torch.enable_grad():
                with self._model.recomputing(self._last_pass[0] > self._recompute_above):
                    hidden = predicting_states(self._model, batch)
                gradient = self._through_head(hidden.detach(), indices, batch, loss, results)
                if gradient is not None and hidden.requires_grad:
                    hidden.backward(gradient)
                del hidden, gradient
        return gather_results(ONE_RANK, True, results)

    @torch.no_grad()
    def score(self, examples: Sequence[Example], needs: Needs, reference: bool = False) -> list[Scores]:
        results = Results()
        with as_reference(self._model, self._reference) if reference else contextlib.nullcontext(self._model) as model:
            for indices, batch in self._passes(model, examples, needs):
                results.add(indices, score_states(model, predicting_states(model, batch), batch, needs))
        return gather_results(ONE_RANK, True, results)[1]

    def step(self, lr: float) -> float:
        return self._optimizer.step(lr)

    def discard_gradients(self) -> None:
        self._optimizer.discard_gradients()

    def use_less_memory(self) -> bool:
        tokens, can_be_cut = self._last_pass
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
        return ((name, gradient / self.loss_scale.value) for name, gradient in self._optimizer.gradients().items())

    def parked(self) -> contextlib.AbstractContextManager[None]:
        models = [self._model, *([self._reference] if self._reference else [])]
        return parked([*(p for model in models for p in model.module.parameters()), *self._optimizer.tensors()])

    @torch.no_grad()
    def set_masters(self, weights: Mapping[str, Tensor]) -> None:
        """For a checkpoint that is more precise than the dtype of computation."""
        for name, master in self._optimizer.masters.items():
            master.copy_(weights[name])

    def save_weights(self, folder: Path) -> None:
        save_tensors(self._optimizer.masters, folder)

    def save_optimizer(self, folder: Path) -> None:
        save_tensors(self._optimizer.state(), folder)

    def load(self, checkpoint: Path) -> None:
        load_tensors(self._optimizer.masters, checkpoint / "weights")
        load_tensors(self._optimizer.state(), checkpoint / "optimizer")
        self._optimizer.publish()

    def _through_head(
        self, hidden: Tensor, indices: list[int], batch: list[Example], loss: Loss, results: Results
    ) -> Tensor | None:
        """Forward and back. Returns the gradient of `hidden` [N, H], if the loss depends on it.

        Examples that fit in a chunk go back at once, so that their logits need not be computed again.
        """
        runs, places = cut_for_head(self._model, batch, loss.needs), iter(indices)
        parts = [part.requires_grad_() for part in hidden.split([sum(len(e.ids) for e in run) for run in runs])]
        for examples, states in zip(runs, parts, strict=True):
            scores = score_states(self._model, states, examples, loss.needs)
            value = loss.total(examples, scores)
            results.add([next(places) for _ in examples], scores, value)
            del scores  # one that the loss left unused would keep the logits of every chunk, once those are recomputed
            if value.requires_grad:
                (value * self.loss_scale.value).backward()
        if all(part.grad is None for part in parts):
            return None
        return torch.cat([torch.zeros_like(part) if part.grad is None else part.grad for part in parts])

    def _passes(
        self, model: LanguageModel, examples: Sequence[Example], needs: Needs
    ) -> Iterator[tuple[list[int], list[Example]]]:
        shared = model.features.shared_prompts
        for indices in plan_passes(examples, self.tokens_per_pass, shared, needs.whole_groups):
            batch = [examples[index] for index in indices]
            pieces = {example.prompt for example in batch} if needs.whole_groups else batch
            self._last_pass = (pass_tokens(batch, shared), len(pieces) > 1)
            yield indices, batch


def _add_gradients_by_row(model: LanguageModel) -> None:
    """A pass uses few rows of the embedding and the head. Else it would fill and add a whole gradient for each."""

    def make_dense(weight: Tensor) -> None:
        assert weight.grad is not None
        weight.grad = weight.grad.to_dense()  # later passes add their rows to this

    embedding, head = model.module.get_input_embeddings(), model.head
    if isinstance(embedding, nn.Embedding) and embedding.weight.requires_grad:
        embedding.sparse = True
        embedding.weight.register_post_accumulate_grad_hook(make_dense)
    if head and head.layer.weight.requires_grad:
        model.head = replace(head, sparse=True)
        head.layer.weight.register_post_accumulate_grad_hook(make_dense)


@contextlib.contextmanager
def as_reference(model: LanguageModel, reference: LanguageModel | None) -> Iterator[LanguageModel]:
    if reference:
        yield reference
    elif model.adapter:
        with model.adapter.disable_adapter():
            yield model
    else:
        raise ValueError("no reference model is kept; the recipe needs algorithm.kl_coef above 0, or LoRA")
