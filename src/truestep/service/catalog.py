"""The models that are served, and the names that clients may call them by."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from truestep.data.config import DataConfig
from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.launch.layout import Layout
from truestep.messages import shown
from truestep.models.config import PretrainedConfig
from truestep.models.language_model import LanguageModel
from truestep.models.loading import load_frozen
from truestep.models.probes.cuda import FOR_DECODING
from truestep.models.sizes import Sizes
from truestep.service.inputs import Bounds
from truestep.service.settings import Settings, names_of
from truestep.service.shards import Shards
from truestep.system.devices import keep_fp32_exact
from truestep.training.checks.footprint import plan_footprint


@dataclass(eq=False)
class ServedModel:
    names: Sequence[str]  # that are listed: its aliases, and then its own
    config: PretrainedConfig
    renderer: Renderer
    model: LanguageModel
    bounds: Bounds
    is_whole: bool = True  # else only the ranks and vLLM can run it

    @property
    def source(self) -> str:
        """Where a sampling client finds the tokenizer."""
        return names_of(self.config.path)[0]


class Catalog:
    def __init__(self, settings: Settings, shards: Shards | None) -> None:
        recipe = settings.recipe
        described = shards.like if shards and recipe.vllm_sampler else None
        self.base = _load(settings, "model", described)
        self.teachers = [_load(settings, key) for key in recipe.language_models if key != "model"]
        self.held = self._held(settings, shards)

    @property
    def models(self) -> list[ServedModel]:
        return [self.base, *self.teachers]

    def find(self, name: str | None) -> ServedModel:
        """Without a name, the base."""
        exactly = (one for one in self.models if name is None or name in (*one.names, one.config.path))
        loosely = (one for one in self.models if _may_mean(name or "", one.config.path))
        if found := next(exactly, None) or next(loosely, None):
            return found
        raise UserError(
            f"The base model {shown(name)} is not served here. Use {' or '.join(one.names[0] for one in self.models)}"
            ", or start the service with that as a teacher (teacher.path) or as a name (--alias)."
        )

    def check_is_base(self, name: str | None) -> None:
        if self.find(name) is not self.base:
            raise UserError(
                f"{shown(name)} is served as a teacher, which has no adapters: it only samples and scores. Adapters "
                f"and their checkpoints are on {self.base.names[0]}."
            )

    def _held(self, settings: Settings, shards: Shards | None) -> Counter[torch.device]:
        """Bytes by device, beside the tenants' adapters."""
        base = self.base.model
        if not (self.teachers or shards):
            return Counter({base.device: Sizes.of(base.module, base.dtype, lora=True).weights})
        recipe, layout = (shards.recipe, shards.layout) if shards else (settings.recipe, Layout())
        planned, held = plan_footprint(recipe, layout, bool(shards), bool(shards), False).held, Counter[torch.device]()
        for device, size in planned.items():
            held[torch.empty(0, device=device).device] += size  # with its index, as a model gives it
        return held


def _load(settings: Settings, key: str, described: LanguageModel | None = None) -> ServedModel:
    config = settings.recipe.language_models[key]
    renderer = Renderer.load(config, DataConfig())
    # Without compiled layers, for which each new rank or choice of layers would keep all tenants waiting.
    model = described or load_frozen(config, renderer.tokenizer, key, ("flex_attention", *FOR_DECODING))
    keep_fp32_exact(model.device, model.module.dtype)
    aliases = [alias for alias, its_key in settings.aliases.items() if its_key == key]
    names = [*aliases, settings.name if key == "model" else config.path]
    return ServedModel(names, config, renderer, model, Bounds.of(model, config, settings.service), not described)


def _may_mean(name: str, path: str) -> bool:
    return name in names_of(path) or (Path(path).is_absolute() and os.path.abspath(name) == path)
