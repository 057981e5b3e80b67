"""DoRA's forward, as peft defines it, without the whole matrix that peft builds in each call for its rows' lengths."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from truestep.models.attention import at_least_fp32
from truestep.models.lora import lora_layers


def start_dora(module: Any) -> None:
    """Once the frozen weights of `module` are those that it computes with. The adapter then changes nothing yet."""
    for _, _, layer in lora_layers(module):
        if "default" in layer.lora_magnitude_vector and layer.get_base_layer().weight.ndim == 2:
            dora, weight = layer.lora_magnitude_vector["default"], at_least_fp32(layer.get_base_layer().weight.detach())
            dora.register_buffer("squares", weight.square().sum(0 if layer.fan_in_fan_out else 1), persistent=False)
            dora.weight.data = dora.squares.sqrt()
            dora.forward = partial(_change, dora, layer.get_base_layer().weight.dtype)


def _change(
    dora: Any,
    dtype: torch.dtype,
    inputs: Tensor,
    *,
    lora_A: Any,
    lora_B: Any,
    scaling: float,
    base_layer: Any,
    base_result: Tensor,
    **_: Any,
) -> Tensor:
    """What is added to the base's result. A row of W + BA has the squared length |W|² + 2 B·(W Aᵀ) + B·(B A Aᵀ)."""
    bias = 0 if base_layer.bias is None else base_layer.bias
    with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
        down, up = lora_A.weight, lora_B.weight * scaling
        crossed = (base_layer(down.to(dtype)).to(up.dtype) - bias).T
        lengths = (dora.squares + (up * (2 * crossed + up @ (down @ down.T))).sum(1)).sqrt()
    scale = dora.weight / lengths
    return (scale - 1) * (base_result - bias) + scale * lora_B(lora_A(inputs)) * scaling
