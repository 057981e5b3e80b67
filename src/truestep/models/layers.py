"""Finds a model's layers, and wraps their forward calls for a while."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from truestep.models.vision import tower_modules


def tower_layers(module: Any) -> list[nn.Module]:
    return [layer for tower in tower_modules(module) for layer in _layers_in(tower)]


def decoder_layers(module: Any) -> list[nn.Module]:
    in_tower = set(tower_layers(module))
    return [layer for layer in _layers_in(module) if layer not in in_tower]


def _layers_in(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, GradientCheckpointingLayer)]


@contextlib.contextmanager
def wrapped_forwards(layers: Sequence[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, calling a layer calls `wrapper(forward, ...)`. Its hooks, which FSDP uses, stay outside."""
    before = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(wrapper, layer.forward)
    try:
        yield
    finally:
        for layer, forward in zip(layers, before, strict=True):
            del layer.forward
            if forward:
                layer.forward = forward


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A wrapper for gradient checkpointing. With dropout off, there is no random state to keep."""
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
