"""Adapters on one base model. Each gets a copy of the model's modules that shares their frozen tensors.

So to the engine and the sampler, an adapter is an ordinary LoRA model that knows of no other.
"""

import contextlib
import copy
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from truestep.data.render import Renderer
from truestep.engines.config import OptimizerConfig
from truestep.engines.memory import spare_memory
from truestep.engines.offloading import offloaded
from truestep.engines.torch.engine import TorchEngine
from truestep.errors import Unsavable, UserError
from truestep.models.config import LoraConfig
from truestep.models.language_model import LanguageModel
from truestep.models.loading import load_frozen, prepare_for_training
from truestep.models.probes.cuda import FOR_DECODING
from truestep.models.sizes import Sizes
from truestep.models.vision import tower_modules
from truestep.models.weight_files import peft_name
from truestep.samplers.builtin import BuiltinSampler
from truestep.samplers.config import SamplerConfig
from truestep.service.settings import Settings
from truestep.service.store import LoraSpec
from truestep.system.devices import keep_fp32_exact

_IN_LAYER = re.compile(r".*?\.\d+\.(.+)")
_ATTENTION = re.compile(r"attn|attention|mixer")
_FUSED_EXPERTS = r"\w+\.experts\.(gate_proj|up_proj|down_proj|w1|w2|w3)"  # the names that peft knows them by


@dataclass(eq=False)
class Trainer:
    """An adapter in training, with its gradients and its optimizer."""

    spec: LoraSpec
    model: LanguageModel
    engine: TorchEngine
    away: contextlib.ExitStack | None = None  # while it is off the device
    lost: bool = False

    def offload(self) -> None:
        optimizer, away = self.engine.optimizer, contextlib.ExitStack()  # the base model stays
        away.enter_context(offloaded([*optimizer.tensors(), *optimizer.gradients().values()]))
        self.away = away

    def restore(self) -> None:
        if away := self.away:
            self.away, self.lost = None, True  # a failure from here on leaves some of its tensors empty
            with contextlib.suppress(Unsavable):
                away.close()
                self.lost = False
        if self.lost:
            raise UserError("This adapter was lost when the device ran out of memory. Resume from a checkpoint.")


@dataclass(eq=False)
class AdapterSlot:
    """Where snapshots with one `LoraSpec` take turns to be sampled from."""

    model: LanguageModel
    sampler: BuiltinSampler
    holds: object = None  # the snapshot whose weights are in it


class SharedBase:
    """The frozen model, and which adapters are on its device."""

    def __init__(self, settings: Settings) -> None:
        self._recipe, self._limits = settings.recipe, settings.service
        tokenizer = Renderer.load(self._recipe.model, self._recipe.data).tokenizer
        # Without compiled layers, for which each new rank or choice of layers would keep all tenants waiting.
        self.model = load_frozen(self._recipe.model, tokenizer, cuda_paths=("flex_attention", *FOR_DECODING))
        keep_fp32_exact(self.model.device, self.model.module.dtype)
        self._base_slot = self._slot_for(self.model)
        self._slots: dict[LoraSpec, AdapterSlot] = {}
        self._last_used: dict[Trainer | LoraSpec, float] = {}  # of all that is on the device, the oldest first

    def new_trainer(self, spec: LoraSpec, seed: int) -> Trainer:
        self._make_room()
        model = self._adapted(spec, seed)
        engine = TorchEngine(model, self._recipe.engine, OptimizerConfig(), self._spare_memory(model))
        return self.use(Trainer(spec, model, engine))

    def use(self, trainer: Trainer) -> Trainer:
        with self._on_device(trainer):
            trainer.restore()
        return trainer

    def drop(self, trainer: Trainer) -> None:
        self._last_used.pop(trainer, None)

    def slot(self, spec: LoraSpec | None) -> AdapterSlot:
        """None: the base model's own."""
        if spec is None:
            return self._base_slot
        with self._on_device(spec):
            if spec not in self._slots:
                self._slots[spec] = self._slot_for(self._adapted(spec, seed=0))
        return self._slots[spec]

    def offload_idle_adapters(self) -> None:
        for resident, used in list(self._last_used.items()):
            if monotonic() - used > self._limits.idle_seconds:
                self._evict(resident)

    @contextlib.contextmanager
    def _on_device(self, resident: Trainer | LoraSpec) -> Iterator[None]:
        self._last_used.pop(resident, None)
        self._make_room()
        yield
        self._last_used[resident] = monotonic()

    def _make_room(self) -> None:
        while len(self._last_used) >= self._limits.adapters_on_device:
            self._evict(next(iter(self._last_used)))

    def _evict(self, resident: Trainer | LoraSpec) -> None:
        del self._last_used[resident]
        if isinstance(resident, Trainer):
            resident.offload()
        else:
            del self._slots[resident]  # its snapshots are on disk

    def _slot_for(self, model: LanguageModel) -> AdapterSlot:
        config = self._recipe.sampler
        assert isinstance(config, SamplerConfig)  # the service has no key that picks another
        return AdapterSlot(model, BuiltinSampler(model, config, self._spare_memory(model)))

    def _spare_memory(self, model: LanguageModel) -> int:
        """As if the device were full of adapters like this one. Who is really there must not change its rounding."""
        sizes = Sizes.of(model.module, model.dtype, lora=True)
        others = (self._limits.adapters_on_device - 1) * (sizes.saved_weights + sizes.training_state)
        return spare_memory(model.device, sizes.weights + sizes.training_state + others)

    def _adapted(self, spec: LoraSpec, seed: int) -> LanguageModel:
        base = self.model.module
        module = copy.deepcopy(base, {id(tensor): tensor for tensor in (*base.parameters(), *base.buffers())})
        lora = LoraConfig(rank=spec.rank, alpha=spec.alpha, targets=_targets(base, spec))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*tie_word_embeddings")  # about merging, which is not done here
            adapter = prepare_for_training(module, self._recipe.model.model_copy(update={"lora": lora}), seed)
        model = LanguageModel(module, self.model.tokenizer, adapter)
        model.use(self.model.features)  # the copy has the base model's attention, so its probe holds
        return model


@torch.no_grad()
def read_weights(model: LanguageModel, file: Path) -> None:
    stored, weights = load_file(file), {peft_name(n): w for n, w in model.module.named_parameters() if w.requires_grad}
    if {name: x.shape for name, x in stored.items()} != {name: x.shape for name, x in weights.items()}:
        raise ValueError("its tensors are not those of this model's adapter")
    for name, weight in weights.items():
        weight.copy_(stored[name])


def _targets(module: Any, spec: LoraSpec) -> str:
    """A regular expression for the layers that Tinker's three switches mean."""
    in_towers = {part for tower in tower_modules(module) for part in tower.modules()}
    names = {part: name for name, part in module.named_modules() if part not in in_towers}
    linear = [_IN_LAYER.fullmatch(name) for part, name in names.items() if isinstance(part, nn.Linear | Conv1D)]
    inner = sorted({match[1] for match in linear if match})
    chosen = [re.escape(name) for name in inner if (spec.attention if _ATTENTION.search(name) else spec.mlp)]
    if spec.mlp and any(name.endswith(".experts") for name in names.values()):
        chosen.append(_FUSED_EXPERTS)
    patterns = [rf".*\.\d+\.({'|'.join(chosen)})"] if chosen else []
    if spec.unembedding:
        patterns.append(re.escape(names[module.get_output_embeddings()]))
    if not patterns:
        raise UserError("This model has none of the layers that were asked for. Set train_attn and train_mlp.")
    return "|".join(patterns)
