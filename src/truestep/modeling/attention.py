"""The attention function that we register with `transformers`, and the layout of a packed pass.

A forward call carries a `Layout`, which says who attends to whom and may own a cache. No mask of the whole pass exists.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from truestep.launch.devices import fuses_grouped_heads

NAME = "truestep"

# Passed down by many models for other parts of their stack; none changes what attention computes.
_IRRELEVANT = {"position_ids", "cache_position", "use_cache", "return_dict", "output_router_logits", "logits_to_keep"}


class Declined(Exception):
    """The model asks for something that a fast path does not implement."""


@dataclass(frozen=True)
class Style:
    """How one layer attends."""

    scale: float
    window: int | None  # a token sees itself and the window - 1 before it
    softcap: float | None

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        """[B, heads, N, D] each -> [B, N, heads, D]. Called once per layer, in order."""


@dataclass
class Packed:
    """One row of groups, each a prompt followed by its completions. A completion sees its prompt and itself."""

    groups: Sequence[Sequence[int]]  # per group, the prompt's length and then each completion's
    on_layer: Callable[[Tensor, Tensor, Style], None] | None = None  # is shown each layer's keys and values
    _lengths: list[int] = field(init=False)

    def __post_init__(self) -> None:
        # With one completion there is nothing to share, and one causal call serves both parts.
        self.groups = [[sum(group)] if len(group) == 2 else group for group in self.groups]
        self._lengths = [length for group in self.groups for length in group]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        if self.on_layer:
            self.on_layer(key, value, style)
        # Split along the tokens of [B, N, heads, D], which is how they lie in memory and how gradients are wanted.
        parts = zip(*(x.transpose(1, 2).split(self._lengths, dim=1) for x in (query, key, value)), strict=True)
        outputs = []
        for group in self.groups:
            prompt_query, prompt_key, prompt_value = next(parts)
            outputs.append(_attend_to_past(prompt_query, prompt_key, prompt_value, style))
            for _ in group[1:]:
                own_query, own_key, own_value = next(parts)
                keys, values = torch.cat([prompt_key, own_key], dim=1), torch.cat([prompt_value, own_value], dim=1)
                outputs.append(_attend_to_past(own_query, keys, values, style))
        return torch.cat(outputs, dim=1)


def _attend_to_past(query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
    """Causal attention of queries that stand at the end of the keys. All are [B, tokens, heads, D]."""
    queries, keys = query.shape[1], key.shape[1]
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    window = min(style.window or keys, keys)
    mask: Any
    if window < keys or style.softcap is not None:
        everything = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
        mask = everything.tril(keys - queries).triu(keys - queries - window + 1)
    else:
        mask = None if queries == keys else causal_lower_right(queries, keys)
    if style.softcap is None:
        if not fuses_grouped_heads(query, value, has_dense_mask=window < keys):
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            is_causal=mask is None,
            scale=style.scale,
            enable_gqa=key.shape[1] != query.shape[1],
        )
    else:
        scores = query.unflatten(1, (key.shape[1], -1)) @ key.unsqueeze(2).mT * style.scale
        weights = style.cap(at_least_fp32(scores)).masked_fill(~mask, -torch.inf).softmax(-1)
        output = (weights.to(value.dtype) @ value.unsqueeze(2)).flatten(1, 2)
    return output.transpose(1, 2)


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
        raise Declined(f"its attention takes {', '.join(unknown)}")
    if truestep_layout is None:
        raise Declined("it does not pass keywords down to its attention")
    if (
        attention_mask is not None
        or dropout
        or not (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    ):
        raise Declined("its attention is not plainly causal")
    style = Style(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap)
    return truestep_layout.attend(query, key, value, style), None


AttentionInterface.register(NAME, _attention)
