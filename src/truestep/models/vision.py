"""What images add to a forward call: their features, and multi-axis positions."""

import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from truestep.records import Prompt
from truestep.system.devices import send

# Their decoders attend causally over image tokens, and take no other per-token input.
IMAGE_MODEL_TYPES = (
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "idefics3",
    "smolvlm",
)

_TOWER_NAMES = ("visual", "vision_model", "vision_tower", "connector", "multi_modal_projector")
_CACHE_BYTES = 2**28

Level = Tensor | Sequence[Tensor]  # image tokens' features, [..., H]: in one tensor or per image, as the model has it


@dataclass
class ImageFeatures(ModelOutput):
    """What models read of `get_image_features`' output."""

    pooler_output: Level | None = None
    deepstack_features: Sequence[Level] | None = None


def tower_modules(module: Any) -> list[nn.Module]:
    """The vision tower, with its projection into the decoder."""
    return [getattr(module.base_model, name) for name in _TOWER_NAMES if hasattr(module.base_model, name)]


def has_multi_axis_positions(module: Any) -> bool:
    return hasattr(module.base_model, "get_rope_index")


def position_axes(module: Any) -> int:
    return 3 if has_multi_axis_positions(module) else 1


def continued_positions(positions: Tensor, count: int) -> Tensor:
    """[A, P] -> [A, P + count]. Text goes on from the largest position so far, on every axis."""
    return torch.cat([positions, (positions.max() + 1 + torch.arange(count)).expand(len(positions), -1)], dim=1)


def prompt_positions(module: Any, prompt: Prompt) -> Tensor:
    """[A, P]"""
    if not (prompt.vision and has_multi_axis_positions(module)):
        return torch.arange(len(prompt.ids)).expand(position_axes(module), -1)
    ids = prompt.ids[None]
    is_image = (ids == module.config.image_token_id).int()
    grid = prompt.vision["image_grid_thw"]
    return module.base_model.get_rope_index(ids, mm_token_type_ids=is_image, image_grid_thw=grid)[0][:, 0]


class ImageEncoder:
    """Encodes each prompt's images on their own. A frozen tower's results are remembered, and not computed again."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._frozen = not any(p.requires_grad for part in tower_modules(module) for p in part.parameters())
        self._cache: OrderedDict[bytes, list[Level]] = OrderedDict()

    def beside(self, module: Any) -> "ImageEncoder":
        """For a module with the same frozen tower. They remember together."""
        other = ImageEncoder(module)
        other._cache = self._cache
        return other

    def encode(self, prompts: Sequence[Prompt]) -> ImageFeatures | None:
        """These prompts' images, in order."""
        levels = {prompt: self._levels(prompt) for prompt in dict.fromkeys(prompts) if prompt.vision}
        if not levels:
            return None
        top, *deeper = map(_joined, zip(*(levels[prompt] for prompt in prompts if prompt.vision), strict=True))
        return ImageFeatures(pooler_output=top, deepstack_features=deeper)

    @contextlib.contextmanager
    def given(self, features: ImageFeatures | None) -> Iterator[dict[str, Tensor]]:
        """Forward keywords that make the model use these features. Older releases of it take none as an argument."""
        if features is None:
            yield {}
            return
        base = self._module.base_model
        base.get_image_features = lambda *_, **__: features
        try:
            yield {"pixel_values": torch.empty(0, device=self._module.device)}
        finally:
            del base.get_image_features

    def _levels(self, prompt: Prompt) -> list[Level]:
        if not self._frozen:
            return self._run_tower(prompt)
        key = _digest(prompt)
        with torch.inference_mode(False):  # what the sampler encodes, the trainer uses too
            levels = self._cache[key] = self._cache.pop(key, []) or self._run_tower(prompt)
        while sum(x.nbytes for kept in self._cache.values() for level in kept for x in parts_of(level)) > _CACHE_BYTES:
            self._cache.popitem(last=False)
        return levels

    def _run_tower(self, prompt: Prompt) -> list[Level]:
        """The tower's output, then DeepStack's."""
        inputs = {name: send(tensor, self._module.device) for name, tensor in prompt.vision.items()}
        output = self._module.base_model.get_image_features(**inputs, return_dict=True)
        return [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]


def parts_of(level: Level) -> list[Tensor]:
    return [level] if isinstance(level, Tensor) else list(level)


def _joined(levels: Sequence[Level]) -> Level:
    parts = [part for level in levels for part in parts_of(level)]
    return torch.cat(parts) if isinstance(levels[0], Tensor) else parts


def _digest(prompt: Prompt) -> bytes:
    digest = hashlib.sha256()
    for tensor in prompt.vision.values():
        digest.update(repr(tensor.shape).encode())
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
