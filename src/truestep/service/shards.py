"""A sharded engine that all tenants share. The first rank serves, and the others repeat its calls.

The engine has one adapter, the widest. For each call it is given a tenant's weights, and it gives back their
gradient. So it keeps nothing of a tenant's, whose optimizer stays on the first rank.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.data.config import DataConfig
from truestep.data.render import Renderer
from truestep.engines.config import OptimizerConfig
from truestep.engines.setup import check_supported
from truestep.engines.torch.engine import TorchEngine
from truestep.errors import RunFailed
from truestep.interfaces import Loss
from truestep.launch.layout import Layout
from truestep.messages import summary
from truestep.models.language_model import LanguageModel
from truestep.models.loading import build_without_weights, load_description, read_architecture
from truestep.models.probes.cuda import FOR_TRAINING
from truestep.recipes.recipe import Recipe
from truestep.records import ForwardOptions, ForwardOutput, Rollout
from truestep.service import targets
from truestep.service.settings import Settings
from truestep.service.store import LoraSpec
from truestep.system.devices import keep_fp32_exact, pick_device, pick_dtype
from truestep.system.loss_scale import LossScale
from truestep.system.ranks import Ranks
from truestep.training.assembly import build_engine
from truestep.training.checks.footprint import plan_footprint

T = TypeVar("T")
Weights = Mapping[str, Tensor]

_IDLE_FOR = timedelta(days=3650)  # the other ranks wait for as long as no request comes


def with_widest_adapter(settings: Settings) -> Recipe:
    model = settings.recipe.model
    lora = targets.lora_config(build_without_weights(model), targets.widest(settings.service.max_rank))
    return settings.recipe.model_copy(update={"model": model.model_copy(update={"lora": lora})})


class Shards:
    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        """Collective."""
        self.recipe = recipe = with_widest_adapter(settings)
        check_supported(recipe.model, recipe.engine, read_architecture(recipe.model))
        self.layout, self.device = Layout(ranks.size, ranks.local_size), pick_device(recipe.model.device)
        self.dtype, self._limits = pick_dtype(recipe.model.dtype, self.device), settings.service
        keep_fp32_exact(self.device, self.dtype)
        tokenizer = Renderer.load(recipe.model, DataConfig()).tokenizer
        self.like = ranks.locally(lambda: load_description(recipe.model, tokenizer, FOR_TRAINING))
        spare = min(ranks.gather(plan_footprint(recipe, self.layout, True, True, False).spare))
        self._engine: Any = build_engine(recipe, recipe.model, self.like, ranks, spare, trains=True)
        self._shapes = targets.weight_shapes(self.like.module, targets.widest(self._limits.max_rank))
        self._calls = dist.new_group(backend="gloo", timeout=_IDLE_FOR)
        self.failure: RunFailed | None = None
        self.on_failure: Callable[[], None] = lambda: None

    def follow(self) -> None:
        """The work of every rank but the first, until `release`."""
        while call := self._shared(None):
            call(self)

    def release(self) -> None:
        if not self.failure:
            self._shared(None)

    def check_fits(self, spec: LoraSpec) -> None:
        self._limits.check_rank(spec.rank)

    def forward(
        self, weights: Weights, spec: LoraSpec | None, rollouts: Sequence[Rollout], options: ForwardOptions
    ) -> list[ForwardOutput]:
        """Without a spec, of the base model."""
        return self._call(weights, spec, partial(_forward, rollouts, options)) if rollouts else []

    def backward(
        self, weights: Weights, spec: LoraSpec, examples: Sequence[Rollout], loss: Loss, scale: float
    ) -> tuple[float, list[ForwardOutput], dict[str, Tensor]]:
        """The loss, the outputs, and the loss's gradient, which is computed at that scale."""
        return self._call(weights, spec, partial(_backward, examples, loss, scale))

    def _call(self, weights: Weights, spec: LoraSpec | None, work: Callable[[Any, Weights, Any], T]) -> T:
        if self.failure:
            raise self.failure
        if spec:
            self.check_fits(spec)
        call = partial(Shards._run, weights={k: v.cpu() for k, v in weights.items()}, spec=spec, work=work)
        try:
            self._shared(call)
            return call(self)
        except Exception as error:  # the ranks' collectives are out of step from here on
            self.failure = RunFailed(
                f"The sharded engine failed with {summary(error)}. If it ran out of memory, lower "
                "service.max_sequence_tokens or engine.tokens_per_pass. Clients resume from their checkpoints."
            )
            self.on_failure()
            raise self.failure from error

    def _run(self, weights: Weights, spec: LoraSpec | None, work: Callable[[Any, Weights, Any], T]) -> T:
        self._engine.set_masters(lambda name: targets.widened(weights, spec, name, self._shapes[name]))
        return work(self._engine, weights, spec)

    def _shared(self, call: Any) -> Any:
        """The first rank's."""
        parcel = [call]
        dist.broadcast_object_list(parcel, src=0, group=self._calls, device=torch.device("cpu"))
        return parcel[0]


def _forward(rollouts: Sequence[Rollout], options: ForwardOptions, engine: Any, *_: Any) -> list[ForwardOutput]:
    return engine.forward(rollouts, options)


def _backward(
    examples: Sequence[Rollout], loss: Loss, scale: float, engine: Any, weights: Weights, spec: LoraSpec
) -> tuple[float, list[ForwardOutput], dict[str, Tensor]]:
    engine.loss_scale = replace(engine.loss_scale, value=scale)
    value, outputs = engine.forward_backward(examples, loss)
    gradients = targets.narrowed(engine.gradients(), weights, spec)
    engine.discard_gradients()
    return value, outputs, gradients


class EngineOnShards(TorchEngine):
    """One adapter's. It has the weights and the optimizer, and never runs its own model."""

    def __init__(self, model: LanguageModel, spec: LoraSpec, shards: Shards) -> None:
        shards.check_fits(spec)
        super().__init__(model, shards.recipe.engine, OptimizerConfig(), spare_memory=0)
        self._spec, self._shards, self.loss_scale = spec, shards, LossScale.for_dtype(shards.dtype)

    def forward_backward(self, examples: Sequence[Rollout], loss: Loss) -> tuple[float, list[ForwardOutput]]:
        if not examples:
            return 0.0, []
        scale = self.loss_scale.value
        value, outputs, gradients = self._shards.backward(dict(self.weights()), self._spec, examples, loss, scale)
        for name, gradient in gradients.items():
            master = self.optimizer.masters[name]
            scaled = gradient.to(master) * scale
            master.grad = scaled if master.grad is None else master.grad.add_(scaled)
        return value, outputs

    def forward(
        self, rollouts: Sequence[Rollout], options: ForwardOptions, reference: bool = False
    ) -> list[ForwardOutput]:
        return self._shards.forward(dict(self.weights()), None if reference else self._spec, rollouts, options)
