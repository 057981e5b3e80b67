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

KeysAndValues = tuple[Tensor, Tensor]  # [1, P, heads, D] each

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
    opening: int = 0  # tokens that begin every prompt. The row holds them once, before the groups
    on_layer: Callable[[Sequence[KeysAndValues], Style], None] | None = None  # is shown each prompt's, in each layer
    _lengths: list[int] = field(init=False)

    def __post_init__(self) -> None:
        # With one completion there is nothing to share, and one causal call serves both parts.
        self.groups = [[sum(group)] if len(group) == 2 else group for group in self.groups]
        self._lengths = [self.opening]
        for prompt, *completions in self.groups:
            self._lengths += [prompt - self.opening, *completions]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        # Split along the tokens of [B, N, heads, D], which is how they lie in memory and how gradients are wanted.
        parts = zip(*(x.transpose(1, 2).split(self._lengths, dim=1) for x in (query, key, value)), strict=True)
        opening = next(parts)
        outputs: list[Tensor] = []
        prompts = []
        for group in self.groups:
            # The opening's queries are repeated too: a CPU skips the hidden half of the scores only in a square.
            prompt_query, prompt_key, prompt_value = map(_after, opening, next(parts))
            output = _attend_to_past(prompt_query, prompt_key, prompt_value, style)
            outputs.append(output[:, self.opening :] if outputs else output)
            prompts.append((prompt_key, prompt_value))
            for _ in group[1:]:
                own_query, own_key, own_value = next(parts)
                keys, values = _after(prompt_key, own_key), _after(prompt_value, own_value)
                outputs.append(_attend_to_past(own_query, keys, values, style))
        if self.on_layer:
            self.on_layer(prompts, style)
        return torch.cat(outputs, dim=1)


def _after(earlier: Tensor, later: Tensor) -> Tensor:
    return torch.cat([earlier, later], dim=1) if earlier.shape[1] else later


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
