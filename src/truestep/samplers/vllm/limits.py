"""What vLLM cannot do, where a recipe shows that before a server starts."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import torch

from truestep.config import RolloutConfig
from truestep.errors import UserError
from truestep.models.config import LoraConfig
from truestep.models.lora import adapted_names, lora_layers
from truestep.models.sizes import recurrent_layers
from truestep.servers.command import Release
from truestep.system.devices import is_ascend

logger = logging.getLogger(__name__)

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
UNTRUNCATED = "sample without truncation (rollout.top_k=0 rollout.top_p=1 rollout.min_p=0)"
ROUTES_FLAG = "--enable-return-routed-experts"
FIRST_WITH_ROUTES: Release = (0, 22)
FIRST_WITH_MASKS: Release = (0, 28)
FIRST_WITH_EMBEDDING_FLAG: Release = (0, 35)  # earlier ones adapt the head and the embedding unasked


def check_sampling(rollout: RolloutConfig, device: torch.device, release: Release | None) -> None:
    """For training. Where the release is not known, the probe finds the same, unless the server does not start."""
    needs_masks = rollout.truncates and rollout.replay
    is_raw = is_ascend(device) and release == (0, 23) and rollout.temperature != 1
    if release and release < FIRST_WITH_MASKS and needs_masks:
        at_one = ", at rollout.temperature=1" if is_raw else ""
        raise UserError(
            f"rollout: replay needs sampling masks, which vLLM {release[0]}.{release[1]} does not return. "
            f"Install 0.35 or later, or {UNTRUNCATED}{at_one}."
        )
    if is_raw:
        raise UserError("rollout.temperature: vLLM-Ascend 0.23 returns log-probs from before it. Set it to 1.")
    if is_ascend(device) and not release and needs_masks:
        logger.info(f"vLLM-Ascend 0.23 lacks --return-sampling-mask. With that release, {UNTRUNCATED}.")


def can_return_routes(architecture: Any, args: Sequence[str], device: torch.device, release: Release | None) -> bool:
    """A server that is asked for them in vain does not start. It needs prefix caching, which recurrent layers lack."""
    refused = r"--(no-enable-prefix-caching|(pipeline|(decode|prefill)-context)-parallel-size)|-(pp|dcp|pcp)\b"
    if any(re.match(refused, word.replace("_", "-")) for word in args) or recurrent_layers(architecture):
        return False
    return not is_ascend(device) and (release is None or release >= FIRST_WITH_ROUTES)


def check_adapter(module: Any, lora: LoraConfig) -> None:
    """`module` has the adapter, and needs no weights."""
    if lora.extra:
        raise UserError(
            f"model.lora.{lora.extra}: vLLM loads plain adapters only. Remove it, or use sampler.name=builtin."
        )
    if lora.rank > LORA_RANKS[-1]:
        raise UserError(f"model.lora.rank: vLLM takes at most {LORA_RANKS[-1]}. Lower it, or use sampler.name=builtin.")
    if any(weight and layer.get_param().ndim > 2 for _, weight, layer in lora_layers(module)):
        linear = [name for name in adapted_names(module) if "." not in name] or ["q_proj", "v_proj"]
        raise UserError(
            "model.lora.targets reaches fused experts, whose adapters cannot be sent to vLLM. "
            f"Set model.lora.targets=[{', '.join(linear)}], train full weights, or use sampler.name=builtin."
        )
