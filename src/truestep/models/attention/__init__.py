"""The attention function that we register with `transformers`.

A forward call carries a `Layout`, which says who attends to whom and may own a cache. No dense mask exists.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

NAME = "truestep"

# Passed down by many models for other parts of their stack; none changes what attention computes.
_IRRELEVANT = {"position_ids", "cache_position", "use_cache", "return_dict", "output_router_logits", "logits_to_keep"}


class Unsupported(Exception):
    """The model asks for something that a fast path does not implement."""


FallBack = Callable[[str, Exception], None]  # turns that feature off, for that reason


@dataclass(frozen=True)
class Style:
    """How one layer attends."""

    scale: float
    window: int | None  # a token sees itself and the window - 1 before it
    softcap: float | None

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


class Layout(Protocol):
    compiles: bool  # whether a compiled layer can hold it

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        """[B, heads, N, D] each -> [B, N, heads, D]. Called once per layer, in order."""


class PerLayer:
    """For one forward call. A compiled layer is handed only its own layout, so that all layers share one graph."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.compiles, self.layouts = layouts[0].compiles, iter(layouts)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        return next(self.layouts).attend(query, key, value, style)


@dataclass(frozen=True)
class LayerShape:
    style: Style
    heads: int
    key_heads: int
    key_size: int
    value_size: int


class OneToken:
    """A token that sees only itself. It notes what each layer asks for."""

    compiles = False

    def __init__(self) -> None:
        self.layers: list[LayerShape] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        self.layers.append(LayerShape(style, query.shape[1], key.shape[1], key.shape[3], value.shape[3]))
        return value.repeat_interleave(query.shape[1] // key.shape[1], dim=1).transpose(1, 2)


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    truestep_layout: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name, x in others.items() if name not in _IRRELEVANT and x is not None and x is not False]
    if unknown:
        raise Unsupported(f"its attention takes {', '.join(unknown)}")
    if truestep_layout is None:
        raise Unsupported("it does not pass keywords down to its attention")
    if (
        attention_mask is not None
        or dropout
        or not (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    ):
        raise Unsupported("its attention is not plainly causal")
    style = Style(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap)
    if torch.is_autocast_enabled(kind := query.device.type):  # beside an fp32 residual, rotations leave these wide
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    return truestep_layout.attend(query, key, value, style), None


AttentionInterface.register(NAME, _attention)
