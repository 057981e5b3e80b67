"""Lays linear weights out for oneDNN while they stay unchanged, which makes decoding on a CPU faster."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from truestep.launch.devices import can_prepack


@contextlib.contextmanager
def prepacked(module: nn.Module, rows: int, spare_memory: int) -> Iterator[None]:
    """For inference on about `rows` tokens at a time. It takes a second copy of the weights, if that fits."""
    layers = [layer for layer in module.modules() if type(layer) is nn.Linear and can_prepack(layer.weight)]
    if sum(layer.weight.nbytes for layer in layers) > spare_memory:
        layers = []
    try:
        for layer in layers:
            layer.forward = partial(_forward, layer, rows, [])  # type: ignore[method-assign]
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _forward(layer: nn.Linear, rows: int, packed: list[Tensor], inputs: Tensor) -> Tensor:
    # Packing waits for a decoding step: a prefill or a vision tower has many rows, and would gain nothing.
    if not 0 < inputs.numel() <= rows * layer.in_features:
        return nn.Linear.forward(layer, inputs)
    if not packed:
        packed.append(torch.ops.mkldnn._reorder_linear_weight(layer.weight, rows))
    return torch.ops.mkldnn._linear_pointwise(inputs, packed[0], layer.bias, "none", [], "")
