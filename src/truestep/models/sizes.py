"""Estimates of the memory that a model needs, from its `transformers` config alone."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from truestep.models.layers import decoder_layers


@dataclass(frozen=True)
class Sizes:
    """In bytes."""

    weights: int
    training_state: int  # fp32 masters where the weights are narrower, gradients and AdamW's two moments
    saved_weights: int
    activations_per_token: int
    recomputed_activations_per_token: int
    cache_per_token: int
    expert_share: float = 0.0  # of the weights
    layers: int = 1
    outside_layers: float = 0.0  # the share of the embedding, the head and any vision tower
    parameters: int = 0  # their number
    packed: int = 0  # the part of `weights` that is in 4 bits, which no engine shards

    @classmethod
    def of(cls, module: Any, dtype: torch.dtype, lora: bool) -> "Sizes":
        config = module.config.get_text_config()
        layers, hidden = config.num_hidden_layers, _largest(config, "hidden_size")
        experts = _largest(config, "moe_intermediate_size") * _largest(config, "num_experts_per_tok")
        inner = experts or _largest(config, "intermediate_size") or 4 * hidden
        heads = _largest(config, "num_attention_heads") or 1
        key_size = (_largest(config, "num_key_value_heads") or heads) * (
            _largest(config, "head_dim") or hidden // heads
        )
        wide = max(dtype.itemsize, 4)
        # Norms keep fp32 copies of their inputs, and so does each adapter.
        layer = (8 * hidden + 4 * inner) * dtype.itemsize + 4 * hidden * wide
        layer += (
            3 * hidden * _largest(config, "num_experts_per_tok") * dtype.itemsize
        )  # a token's copies for its experts
        layer += (6 * hidden + inner) * wide if lora and dtype.itemsize < wide else 0

        trained = sum(p.numel() for p in module.parameters() if p.requires_grad)
        frozen = sum(p.numel() for p in module.parameters()) - trained
        of_experts = sum(p.numel() for name, p in module.named_parameters() if ".experts." in name)
        in_layers = sum(p.numel() for one in decoder_layers(module) for p in one.parameters())
        has_masters = dtype.itemsize < wide and not lora
        return cls(
            weights=frozen * dtype.itemsize + trained * (wide if lora else dtype.itemsize),
            training_state=trained * wide * (4 if has_masters else 3),
            saved_weights=trained * wide,
            activations_per_token=layers * layer,
            recomputed_activations_per_token=layers * hidden * wide + 2 * layer,
            cache_per_token=layers * 2 * key_size * dtype.itemsize,
            expert_share=of_experts / (trained + frozen),
            layers=layers,
            outside_layers=1 - in_layers / (trained + frozen),
            parameters=trained + frozen,
        )


def context_length(architecture: Any) -> int | None:
    config = architecture.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    stated = getattr(config, "max_position_embeddings", None)
    # Past their original length, `longrope` and `dynamic` choose frequencies by the longest sequence of a call, so a
    # sequence would change its neighbours. The other scaled kinds may state their length before scaling.
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings", stated)
    return stated if rope.get("rope_type", "default") in ("default", "llama3", "dynamic") else None


def expert_count(architecture: Any) -> int:
    """In each layer that routes. 0 for a dense model."""
    names = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    count = next(filter(None, (_largest(architecture.get_text_config(), name) for name in names)), 0)
    return count if count > 1 else 0


def recurrent_layers(architecture: Any) -> list[str]:
    """The kinds of its layers that carry a state from token to token."""
    config = architecture.get_text_config()
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    return sorted({kind for kind in kinds if re.search("linear|mamba|conv|recurrent|hybrid", kind)})


def _largest(config: Any, name: str) -> int:
    """Of a size that may differ between layers. 0 where the model has no such size."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = [getattr(layer, name, None) or 0 for layer in layers]
    return max(max(value) if isinstance(value, list | tuple) else value for value in values)
