"""Adapters on one base model, and which of them are on its device.

One in training gets a copy of the model's modules that shares their frozen tensors. So to the engine, it is an ordinary
LoRA model that knows of no other. Those that are sampled from share a bank.
"""

import contextlib
import copy
import warnings
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from truestep.engines.config import OptimizerConfig
from truestep.engines.memory import spare_memory
from truestep.engines.offloading import offloaded
from truestep.engines.torch.engine import TorchEngine
from truestep.errors import Unsavable, UserError
from truestep.models.adapter_bank import AdapterBank, can_have_bank
from truestep.models.language_model import LanguageModel
from truestep.models.loading import prepare_for_training
from truestep.models.sizes import Sizes
from truestep.service import targets
from truestep.service.catalog import Catalog
from truestep.service.settings import Settings
from truestep.service.shards import EngineOnShards, Shards
from truestep.service.store import LoraSpec

_BANK = "bank"
_COPIES_IN_TRAINING = 4  # of each weight: itself, its gradient and two moments


@dataclass(eq=False)
class Trainer:
    """An adapter in training, with its gradients and its optimizer."""

    spec: LoraSpec
    model: LanguageModel
    engine: TorchEngine
    away: contextlib.ExitStack | None = None  # while it is off the device
    lost: bool = False
    gaps: list[dict[str, float]] = field(default_factory=list)  # the metrics of the RL requests since its last step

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
class Slot:
    """Where snapshots take turns to be sampled from."""

    owner: object = None
    holds: weakref.ref[Any] | None = None  # the snapshot whose weights are in it


@dataclass(eq=False)
class Slots:
    """Those of the bank. Or for a `LoraSpec` that the bank cannot take, the one of a model with such an adapter."""

    model: LanguageModel
    bank: AdapterBank | None
    most: int = 1
    slots: list[Slot] = field(default_factory=list)

    def find(self, snapshot: object, owner: object, busy: Collection[int]) -> int | None:
        """The slot that holds it, or else one that may. An owner's new snapshot takes the place of its last."""
        places, wanted = range(len(self.slots)), weakref.ref(snapshot)
        free = [at for at in places if at not in busy]
        new = [len(places)] if len(places) < self.most else []
        found = [at for at in places if self.slots[at].holds == wanted]
        found += [at for at in free if self.slots[at].owner is owner] + new + free
        if found[:1] == [len(places)]:
            self.slots.append(Slot())
        return found[0] if found else None


class SharedBase:
    def __init__(self, settings: Settings, catalog: Catalog, shards: Shards | None) -> None:
        self._recipe, self._limits = settings.recipe, settings.service
        self.model, self._held, self._shards = catalog.base.model, catalog.held, shards
        self._has_experts = targets.has_experts(self.model.module)
        layers = targets.adapted_layers(self.model.module, targets.widest(1))
        self._bank_layers = {place: layer for place, layer in layers.items() if ".experts." not in place}
        self._has_bank = catalog.base.is_whole and can_have_bank(self.model, self._bank_layers.values())
        self._images = self.model.images.beside(self.model.module)
        self._slots: dict[LoraSpec | str, Slots] = {}
        self._last_used: dict[Trainer | LoraSpec | str, float] = {}  # of all that is on the device, the oldest first

    def new_trainer(self, spec: LoraSpec, seed: int) -> Trainer:
        self._make_room()
        model = self._adapted(spec, seed)
        if self._shards:
            return self.use(Trainer(spec, model, EngineOnShards(model, spec, self._shards)))
        spare = self._spare_beside(model, Sizes.of(model.module, model.dtype, lora=True).saved_weights)
        return self.use(Trainer(spec, model, TorchEngine(model, self._recipe.engine, OptimizerConfig(), spare)))

    def use(self, trainer: Trainer) -> Trainer:
        with self._on_device(trainer):
            trainer.restore()
        return trainer

    def drop(self, trainer: Trainer) -> None:
        self._last_used.pop(trainer, None)

    def is_for_bank(self, spec: LoraSpec | None) -> bool:
        """An expert gets only some of the rows, and so cannot tell whose they are."""
        return self._has_bank and not (spec and spec.mlp and self._has_experts)

    def slots(self, spec: LoraSpec | None) -> Slots | None:
        """None: the base model is sampled from as it is."""
        if (key := _BANK if self.is_for_bank(spec) else spec) is None:
            return None
        with self._on_device(key):
            if key not in self._slots and isinstance(key, LoraSpec):
                self._slots[key] = Slots(self._adapted(key, seed=0), None)
            elif key not in self._slots:
                bank = AdapterBank(self.model, self._bank_layers)
                self._slots[key] = Slots(self.model, bank, self._limits.adapters_on_device)
        return self._slots[key]

    def spare_for_sampling(self, model: LanguageModel, spec: LoraSpec | None) -> int:
        shapes = targets.weight_shapes(self.model.module, spec).values() if spec else ()
        own = Sizes.of(model.module, model.dtype, lora=True).saved_weights if model.adapter else 0
        return self._spare_beside(model, own or 4 * sum(rows * columns for rows, columns in shapes))

    def offload_idle_adapters(self) -> None:
        for resident, used in list(self._last_used.items()):
            if monotonic() - used > self._limits.idle_seconds:
                self._evict(resident)

    @contextlib.contextmanager
    def _on_device(self, resident: Trainer | LoraSpec | str) -> Iterator[None]:
        self._last_used.pop(resident, None)
        self._make_room()
        yield
        self._last_used[resident] = monotonic()

    def _make_room(self) -> None:
        while len(self._last_used) >= self._limits.adapters_on_device:
            self._evict(next(iter(self._last_used)))

    def _evict(self, resident: Trainer | LoraSpec | str) -> None:
        del self._last_used[resident]
        if isinstance(resident, Trainer):
            resident.offload()
        else:
            del self._slots[resident]  # its snapshots are on disk

    def _spare_beside(self, model: LanguageModel, adapter_bytes: int) -> int:
        """As if the device were full of adapters like this one. Who is really there must not change its rounding."""
        adapters = self._limits.adapters_on_device * _COPIES_IN_TRAINING * adapter_bytes
        return spare_memory(model.device, self._held[model.device] + adapters)

    def _adapted(self, spec: LoraSpec, seed: int) -> LanguageModel:
        base = self.model.module
        module = copy.deepcopy(base, {id(tensor): tensor for tensor in (*base.parameters(), *base.buffers())})
        lora = targets.lora_config(base, spec, fused_experts=not (self._shards or self._recipe.vllm_sampler))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*tie_word_embeddings")  # about merging, which is not done here
            adapter = prepare_for_training(module, self._recipe.model.model_copy(update={"lora": lora}), seed)
        model = LanguageModel(module, self.model.tokenizer, adapter)
        model.use(self.model.features)  # the copy has the base model's attention, so its probe holds
        model.images = self._images.beside(module)
        return model


@torch.no_grad()
def load_weights(model: LanguageModel, file: Path) -> None:
    weights = {name: weight for name, weight in model.module.named_parameters() if weight.requires_grad}
    for name, stored in targets.read_weights(file, {name: x.shape for name, x in weights.items()}).items():
        weights[name].copy_(stored)
