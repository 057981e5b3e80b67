"""Several stages of LoRA as one adapter: B1 A1 + B2 A2 is [B1 B2] times [A1; A2], so nothing is approximated."""

import copy
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from truestep.models.lora import lora_layers
from truestep.models.weight_files import ADAPTER_WEIGHTS, write_adapter_weights, write_tensors
from truestep.plugins import import_peft

EARLIER_STAGES = "earlier-stages"


@dataclass(frozen=True)
class Stack:
    """What turns `base` into another model. E is the number of experts in a fused weight, and else 1."""

    base: str
    fingerprint: str | None
    revision: str | None = None
    quantize: str | None = None  # of the base, if any stage was trained on it so
    down: dict[str, Tensor] = field(default_factory=dict)  # [E, rank, inputs], by `place` or `place:weight`
    up: dict[str, Tensor] = field(default_factory=dict)  # [E, rank, outputs], scaled

    @classmethod
    def read(cls, model: Path) -> Self | None:
        """What `keep` has put beside a merged model."""
        folder = model / EARLIER_STAGES
        if not (folder / "base.json").is_file():
            return None
        base = json.loads((folder / "base.json").read_text(encoding="utf-8"))
        return cls(**base, down=load_file(folder / "down.safetensors"), up=load_file(folder / "up.safetensors"))

    def keep(self, model: Path) -> None:
        (folder := model / EARLIER_STAGES).mkdir()
        write_tensors(self.down, folder / "down.safetensors")
        write_tensors(self.up, folder / "up.safetensors")
        base = {
            "base": self.base,
            "fingerprint": self.fingerprint,
            "revision": self.revision,
            "quantize": self.quantize,
        }
        (folder / "base.json").write_text(json.dumps(base), encoding="utf-8")

    def with_stage(self, module: Any) -> Self:
        """Adds the adapter that is on `module`."""
        downs, ups = dict(self.down), dict(self.up)
        for key, layer in _layers(module).items():
            (down, up), rank, experts = _factors(layer), layer.r["default"], getattr(layer, "num_experts", 1)
            down = down.detach().reshape(experts, rank, -1)
            up = up.detach().reshape(-1, rank, experts).permute(2, 1, 0) * layer.scaling["default"]
            for earlier, factor in ((downs, down), (ups, up)):
                earlier[key] = torch.cat([earlier[key], factor], dim=1) if key in earlier else factor
        return replace(self, down=downs, up=ups)

    def export(self, skeleton: Any, folder: Path, dtype: torch.dtype) -> None:
        """`skeleton` is the model without weights. Zeros fill every layer up to one rank, as servers expect."""
        peft = import_peft()
        rank = max(factor.shape[1] for factor in self.down.values())
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=rank,
            target_modules=[key for key in self.down if ":" not in key],
            target_parameters=[key.replace(":", ".") for key in self.down if ":" in key] or None,
        )
        # On a copy, as peft shortens the names, and a short one may stand for fused experts as well.
        peft.get_peft_model(skeleton, copy.deepcopy(settings))
        names, weights = {weight: name for name, weight in skeleton.named_parameters()}, {}
        for key, layer in _layers(skeleton).items():
            down, up = (F.pad(x, (0, 0, 0, rank - x.shape[1])).to(dtype) for x in (self.down[key], self.up[key]))
            for place, factor in zip(_factors(layer), (down, up.permute(2, 1, 0)), strict=True):
                weights[names[place]] = factor.reshape(place.shape)
        settings.base_model_name_or_path, settings.revision, settings.inference_mode = self.base, self.revision, True
        settings.save_pretrained(folder)
        write_adapter_weights(weights.items(), folder / ADAPTER_WEIGHTS)


def _layers(module: Any) -> dict[str, Any]:
    return {f"{place}:{weight}" if weight else place: layer for place, weight, layer in lora_layers(module)}


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    if "default" in layer.lora_embedding_A:
        return layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight
