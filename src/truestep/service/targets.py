"""Which layers a tenant's adapter has, and how it becomes part of a wider one."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truestep.errors import UserError
from truestep.models.adapter_bank import Factors
from truestep.models.config import LoraConfig
from truestep.models.vision import tower_modules
from truestep.models.weight_files import peft_name
from truestep.service.store import LoraSpec

Shapes = Mapping[str, tuple[int, ...]]

_IN_LAYER = re.compile(r".*?\.\d+\.(.+)")
_ATTENTION = re.compile(r"attn|attention|mixer")
_FUSED_EXPERTS = r"\w+\.experts\.(gate_proj|up_proj|down_proj|w1|w2|w3)"  # the names that peft knows them by
_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"


def widest(rank: int) -> LoraSpec:
    """On every layer, at a scale of 1. Any adapter up to that rank is a case of it."""
    return LoraSpec(rank=rank, alpha=rank, attention=True, mlp=True, unembedding=True)


def has_experts(module: Any) -> bool:
    return any(name.endswith(".experts") for name, _ in module.named_modules())


def lora_config(module: Any, spec: LoraSpec, fused_experts: bool = False) -> LoraConfig:
    """With a regular expression for the layers that Tinker's three switches mean."""
    layers = adapted_layers(module, spec)
    inner = sorted({re.escape(match[1]) for place in layers if (match := _IN_LAYER.fullmatch(place))})
    inner += [_FUSED_EXPERTS] if fused_experts and spec.mlp and has_experts(module) else []
    patterns = [rf".*\.\d+\.({'|'.join(inner)})"] if inner else []
    patterns += [re.escape(place) for place in layers if not _IN_LAYER.fullmatch(place)]
    if not patterns:
        raise UserError("This model has none of the layers that were asked for. Set train_attn and train_mlp.")
    return LoraConfig(rank=spec.rank, alpha=spec.alpha, targets="|".join(patterns))


def adapted_layers(module: Any, spec: LoraSpec) -> dict[str, nn.Module]:
    """The linear ones, by their places in a module that has no adapter."""
    in_towers = {part for tower in tower_modules(module) for part in tower.modules()}
    head = module.get_output_embeddings()

    def is_chosen(place: str, part: nn.Module) -> bool:
        if part is head:
            return spec.unembedding
        if not isinstance(part, nn.Linear | Conv1D) or part in in_towers or not (match := _IN_LAYER.fullmatch(place)):
            return False
        return spec.attention if _ATTENTION.search(match[1]) else spec.mlp

    return {place: part for place, part in module.named_modules() if is_chosen(place, part)}


def weight_shapes(module: Any, spec: LoraSpec) -> Shapes:
    """Of the linear layers' factors, under the names that engines give them."""
    shapes: dict[str, tuple[int, ...]] = {}
    for place, layer in adapted_layers(module, spec).items():
        outputs, inputs = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).shape  # type: ignore[misc]
        shapes |= {place + _DOWN: (spec.rank, inputs), place + _UP: (outputs, spec.rank)}
    return shapes


def read_weights(file: Path, shapes: Shapes) -> dict[str, Tensor]:
    stored = load_file(file)
    if {name: x.shape for name, x in stored.items()} != {peft_name(name): shape for name, shape in shapes.items()}:
        raise ValueError("its tensors are not those of this model's adapter")
    return {name: stored[peft_name(name)] for name in shapes}


def as_factors(weights: Mapping[str, Tensor], spec: LoraSpec) -> dict[str, Factors]:
    places = [name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)]
    return {
        place: Factors(weights[place + _DOWN], _scaled(place + _UP, weights[place + _UP], spec).T) for place in places
    }


def widened(weights: Mapping[str, Tensor], spec: LoraSpec | None, name: str, shape: tuple[int, ...]) -> Tensor:
    """One weight of the `widest` adapter that computes the same. Where that is padded, it has no gradient."""
    if spec is None or name not in weights:
        return torch.zeros(shape)
    rows, columns = weights[name].shape
    return nn.functional.pad(_scaled(name, weights[name], spec), (0, shape[1] - columns, 0, shape[0] - rows))


def narrowed(gradients: Iterable[tuple[str, Tensor]], like: Mapping[str, Tensor], spec: LoraSpec) -> dict[str, Tensor]:
    """From those of the `widened` weights."""
    parts = ((name, whole[: len(like[name]), : like[name].shape[1]]) for name, whole in gradients if name in like)
    return {name: _scaled(name, part, spec).contiguous() for name, part in parts}


def _scaled(name: str, weight: Tensor, spec: LoraSpec) -> Tensor:
    return weight * (spec.alpha / spec.rank) if name.endswith(_UP) else weight
