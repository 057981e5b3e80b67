"""How an engine spends its device's memory."""

import math
from dataclasses import replace

import torch

from truestep.engines.config import EngineConfig
from truestep.models.sizes import Sizes
from truestep.system.devices import device_limits, total_memory

_SMALLEST_MICRO_BATCH, _SMALLEST_EFFICIENT_MICRO_BATCH = 128, 1024  # tokens
# The rest covers the runtime, the head's chunks, fragmentation and the estimates' error.
_OF_DEVICE, _OF_WHAT_IS_LEFT = 0.9, 0.6


def held_by_a_rank(sizes: Sizes, engine: EngineConfig, ranks: int, reference: int) -> tuple[int, int]:
    """Of weights, training state and a `reference` of that size: on the rank's device, and offloaded."""
    packed, sizes = sizes.packed, replace(sizes, weights=sizes.weights - sizes.packed)
    whole = sizes.weights + sizes.saved_weights  # with their fp32 gradients
    dense = (1 - sizes.expert_share) / engine.tensor_parallel
    share = (dense + sizes.expert_share / engine.expert_parallel) / engine.pipeline_parallel
    if engine.shards_weights:  # it gathers what is outside the layers, one layer, and the next
        gathered = sizes.outside_layers + 2 * (share - sizes.outside_layers / engine.tensor_parallel) / sizes.layers
        kept = int(whole * min(share, gathered)) if ranks > 1 else 0
        movable = (sizes.weights + sizes.training_state + reference) // ranks
    else:
        kept, movable = int((whole + reference) * share), (sizes.training_state - sizes.saved_weights) // ranks
    return (packed + kept, movable) if engine.offload else (packed + kept + movable, 0)


def per_rank(sizes: Sizes, engine: EngineConfig) -> Sizes:
    """Stages save no activations: with a part of the layers, the first has as many more micro-batches in flight."""
    shares = 1 if engine.shards_weights or engine.sequence_parallel is False else engine.tensor_parallel
    return replace(
        sizes,
        activations_per_token=sizes.activations_per_token // shares,
        recomputed_activations_per_token=sizes.recomputed_activations_per_token // shares,
    )


def spare_memory(device: torch.device, held: int) -> int:
    """For activations or a decoding cache, beside `held` bytes of weights and optimizer state."""
    return max(0, int((total_memory(device) * _OF_DEVICE - held) * _OF_WHAT_IS_LEFT))


def memory_for(held: int, spare: int) -> float:
    """Of the smallest device that leaves so much."""
    return (held + spare / _OF_WHAT_IS_LEFT) / _OF_DEVICE


def plan_memory(sizes: Sizes, config: EngineConfig, device: torch.device, spare: int) -> tuple[int, float]:
    """The token budget of a micro-batch, and the size above which a micro-batch recomputes its activations."""
    plain, recomputed = spare // sizes.activations_per_token, spare // sizes.recomputed_activations_per_token
    choice = config.gradient_checkpointing
    recomputes = plain < _SMALLEST_EFFICIENT_MICRO_BATCH if choice == "auto" else choice
    budget = config.tokens_per_pass
    if budget == "auto":
        budget = max(
            _SMALLEST_MICRO_BATCH, min(recomputed if recomputes else plain, device_limits(device).tokens_per_pass)
        )
    return budget, plain if choice == "auto" else 0 if choice else math.inf
