"""What images add to a forward call: their features, and multi-axis positions."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from truestep.records import Prompt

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

Features = list[list[Tensor]]  # per level (the tower's output, then DeepStack's), per image: [its tokens, H]


def tower_modules(module: Any) -> list[nn.Module]:
    """The vision tower, with its projection into the decoder."""
    return [getattr(module.base_model, name) for name in _TOWER_NAMES if hasattr(module.base_model, name)]


def has_multi_axis_positions(module: Any) -> bool:
    return hasattr(module.base_model, "get_rope_index")


def prompt_positions(module: Any, prompt: Prompt) -> Tensor:
    """[A, P]. Completion tokens go on from the largest of these, on every axis."""
    if not has_multi_axis_positions(module):
        return torch.arange(len(prompt.ids))[None]
    if not prompt.vision:
        return torch.arange(len(prompt.ids)).expand(3, -1)
    ids = prompt.ids[None]
    is_image = (ids == module.config.image_token_id).int()
    grid = prompt.vision["image_grid_thw"]
    return module.base_model.get_rope_index(ids, mm_token_type_ids=is_image, image_grid_thw=grid)[0][:, 0]


class ImageEncoder:
    """Encodes each prompt's images on their own. A frozen tower's results are remembered, and not computed again."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._frozen = not any(p.requires_grad for part in tower_modules(module) for p in part.parameters())
        self._cache: OrderedDict[bytes, Features] = OrderedDict()

    def inputs(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        """The forward keywords for these prompts' images, in order."""
        features = {prompt: self._features(prompt) for prompt in dict.fromkeys(prompts) if prompt.vision}
        encoded = [features[prompt] for prompt in prompts if prompt.vision]
        if not encoded:
            return {}
        top, *deeper = ([image for part in level for image in part] for level in zip(*encoded, strict=True))
        return {"mm_encoder_outputs": {"image": _Encoded(pooler_output=top, deepstack_features=deeper)}}

    def _features(self, prompt: Prompt) -> Features:
        if not self._frozen:
            return self._encode(prompt)
        key = _digest(prompt)
        with torch.inference_mode(False):  # what the sampler encodes, the trainer uses too
            features = self._cache[key] = self._cache.pop(key, []) or self._encode(prompt)
        while sum(x.nbytes for kept in self._cache.values() for level in kept for x in level) > _CACHE_BYTES:
            self._cache.popitem(last=False)
        return features

    def _encode(self, prompt: Prompt) -> Features:
        inputs = {name: tensor.to(self._module.device) for name, tensor in prompt.vision.items()}
        output = self._module.base_model.get_image_features(**inputs, return_dict=True)
        return [list(level) for level in (output.pooler_output, *(getattr(output, "deepstack_features", None) or ()))]


@dataclass
class _Encoded(ModelOutput):
    """What models read of `get_image_features`' output."""

    pooler_output: list[Tensor] | None = None
    deepstack_features: Features | None = None


def _digest(prompt: Prompt) -> bytes:
    digest = hashlib.sha256()
    for tensor in prompt.vision.values():
        digest.update(repr(tensor.shape).encode())
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
