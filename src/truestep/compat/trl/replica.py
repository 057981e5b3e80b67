"""truestep's model, engine and sampler in one process, on the weights of the script's model."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from truestep.compat.trl.config import GRPOConfig
from truestep.compat.trl.live import base_of, is_peft, trained_weights, twin_of
from truestep.data.render import Renderer
from truestep.data.vision import Vision
from truestep.engines.memory import spare_memory
from truestep.engines.optimizer import gradient_norm
from truestep.engines.retry import within_memory
from truestep.engines.torch.engine import TorchEngine
from truestep.environments.environment import Environment, tool_prompt
from truestep.errors import UserError
from truestep.models.config import PretrainedConfig
from truestep.models.ends import with_end_of_replies
from truestep.models.language_model import LanguageModel
from truestep.models.loading import tuned_to_device
from truestep.models.probes.cuda import FOR_DECODING, FOR_TRAINING
from truestep.models.probes.fast_paths import enable_fast_paths
from truestep.models.probes.routers import enable_route_replay
from truestep.models.sizes import Sizes
from truestep.recipes.recipe import Recipe
from truestep.records import ForwardOptions, ForwardOutput, Rollout
from truestep.samplers.builtin import BuiltinSampler
from truestep.samplers.config import SamplerConfig
from truestep.system.devices import is_cpu, keep_fp32_exact, pick_dtype
from truestep.system.memory import keep_freed_memory
from truestep.system.ranks import Ranks
from truestep.training.checks.routes import check_routers

logger = logging.getLogger(__name__)


def own_processing_class(model: Any, options: Mapping[str, Any], recipe: Recipe) -> Any:
    """The model's tokenizer, or for one that takes images its processor."""
    if not (path := model.config.name_or_path):
        raise UserError("processing_class: the model was not loaded from anywhere. Give its tokenizer.")
    source = PretrainedConfig(path=path, **{k: options[k] for k in ("revision", "trust_remote_code") if k in options})
    renderer = Renderer.load(source, recipe.data.model_copy(update={"template_kwargs": {}}))
    renderer.tokenizer.padding_side = renderer.tokenizer.truncation_side = "left"
    return renderer.processor


def renderer_of(processing_class: Any, recipe: Recipe, environment: Environment) -> Renderer:
    tools = tool_prompt(recipe.environment, environment if recipe.environment.plays else None)
    if isinstance(processing_class, transformers.PreTrainedTokenizerBase):
        return Renderer(processing_class, recipe.data, "processing_class is a tokenizer. Give a processor.", tools)
    if not isinstance(processing_class, transformers.ProcessorMixin):
        raise UserError(f"processing_class is a {type(processing_class).__name__}. Give a tokenizer or a processor.")
    processor: Any = processing_class
    tokenizer = copy.deepcopy(processor.tokenizer)
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    return Renderer(tokenizer, recipe.data, Vision(processor, None), tools)


def dtype_of(config: GRPOConfig, recipe: Recipe, live: Any) -> torch.dtype:
    """Of computation. `bf16` means it only where the device is fast at it."""
    if recipe.model.dtype != "auto":
        return pick_dtype(recipe.model.dtype, config.device)
    return pick_dtype("auto", config.device) if config.bf16 and live.dtype.itemsize <= 4 else live.dtype


class Replica:
    def __init__(
        self,
        live: Any,
        renderer: Renderer,
        recipe: Recipe,
        device: torch.device,
        dtype: torch.dtype,
        reference: Mapping[str, Tensor] | None,
        ranks: Ranks,
    ) -> None:
        """`reference` has that model's values of the trained weights. Without it, it is the model with no adapter."""
        self.renderer, self._live, self._ranks = renderer, trained_weights(live), ranks
        keep_fp32_exact(device, dtype)
        keep_freed_memory(device)
        twin = twin_of(live, device, dtype)
        self.model = _probed(LanguageModel(base_of(twin), renderer.tokenizer, twin if is_peft(twin) else None), recipe)
        ends = with_end_of_replies(self.model.vocabulary, renderer.tokenizer, recipe.data.template_kwargs, False)
        self.model.vocabulary, frozen = ends, None
        if reference is not None:
            module = base_of(twin_of(live, device, dtype, reference))
            frozen = _probed(LanguageModel(module, renderer.tokenizer), recipe, trains=False)
            frozen.vocabulary = ends
        self._reference = dict(frozen.module.named_parameters()) if frozen else {}

        weights = [*live.parameters(), *twin.parameters(), *self._reference.values()]
        held = sum({weight.data_ptr(): weight.nbytes for weight in weights}.values())
        held += 3 * Sizes.of(self.model.module, dtype, is_peft(live)).saved_weights  # gradients and two moments
        spare = spare_memory(device, held * (sharers := ranks.local_size if is_cpu(device) else 1)) // sharers
        self.engine = TorchEngine(self.model, recipe.engine, recipe.optimizer, spare, frozen)
        for name, master in self.engine.optimizer.masters.items():
            if (master.dtype, master.device) == (self._live[name].dtype, self._live[name].device):
                master.data = self._live[name].data
        assert isinstance(recipe.sampler, SamplerConfig)
        self.sampler = BuiltinSampler(self.model, recipe.sampler, spare)
        check_routers(recipe, self.model, self.sampler, dtype)

    def refresh(self, version: int) -> None:
        """Takes up what the optimizer, a checkpoint or a callback has made of the live weights."""
        self.sampler.load_weights(((name, weight.detach()) for name, weight in self._live.items()), version)

    def set_reference(self, weights: Mapping[str, Tensor]) -> None:
        for name, values in weights.items():
            self._reference[name].copy_(values)

    def forward(
        self, rollouts: Sequence[Rollout], options: ForwardOptions, reference: bool = False
    ) -> dict[Rollout, ForwardOutput]:
        outputs = within_memory(self.engine, lambda: self.engine.forward(rollouts, options, reference))
        return dict(zip(rollouts, outputs, strict=True))

    def hand_over_gradients(self) -> float:
        """To the live weights, summed over the processes. Returns their norm. If that is not finite, they get none.

        As in TRL, a step without a signal has a gradient of 0, on which the optimizer's momentum still acts.
        """
        own, scale = self.engine.optimizer.gradients(), self.engine.loss_scale
        used = {name for names in self._ranks.gather(list(own)) for name in names}
        weights = {name: x for name, x in self._live.items() if name in used or not used}
        gradients = [own[name].to(x) if name in own else torch.zeros_like(x) for name, x in weights.items()]
        self.engine.discard_gradients()
        for pending in [dist.all_reduce(x, async_op=True) for x in gradients if self._ranks.size > 1]:
            pending.wait()
        norm, factor = scale.settle(gradient_norm([x.to(self.model.device) for x in gradients]), None)
        for weight, gradient in zip(weights.values(), gradients, strict=True):
            weight.grad = (gradient if factor == 1 else gradient.mul_(factor)) if math.isfinite(norm) else None
        return norm


def _probed(model: LanguageModel, recipe: Recipe, trains: bool = True) -> LanguageModel:
    enable_fast_paths(model)
    if trains:
        enable_route_replay(model)
    return tuned_to_device(model, recipe.model, FOR_TRAINING + FOR_DECODING * trains)
