"""How an engine spends its device's memory."""

import math

import torch

from truestep.engines.config import EngineConfig
from truestep.models.sizes import Sizes
from truestep.system.devices import device_limits, total_memory

_SMALLEST_MICRO_BATCH, _SMALLEST_EFFICIENT_MICRO_BATCH = 128, 1024  # tokens


def held_by_a_rank(sizes: Sizes, engine: EngineConfig, ranks: int, reference: int) -> tuple[int, int]:
    """Of weights, training state and a `reference` of that size: on the rank's device, and offloaded."""
    if engine.shards_weights:
        kept, movable = 0, (sizes.weights + sizes.training_state + reference) // ranks
    else:
        kept = (sizes.weights + sizes.saved_weights + reference) // engine.ranks_per_replica
        movable = (sizes.training_state - sizes.saved_weights) // ranks
    return (kept, movable) if engine.offload else (kept + movable, 0)


def spare_memory(device: torch.device, held: int) -> int:
    """For activations or a decoding cache, beside `held` bytes of weights and optimizer state."""
    # The rest covers the runtime, the head's chunks, fragmentation and the estimates' error.
    return max(0, int((total_memory(device) * 0.9 - held) * 0.6))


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
