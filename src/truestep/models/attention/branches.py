"""Attention over a prefix tree by our kernel for CPUs, or on any device by a call of torch's own for each branch."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from truestep.models.attention import Style, at_least_fp32
from truestep.models.cpu_kernels import kernels_for
from truestep.models.cpu_kernels.tree_attention import WIDEST_HEAD, TreeAttention
from truestep.models.prefix_tree import PrefixTree
from truestep.system.devices import fuses_grouped_heads, is_cpu


class BranchLayout:
    compiles = False

    def __init__(self, tree: PrefixTree, known: int = 0) -> None:
        """The first `known` tokens come with keys and values, and without queries."""
        starts = [branch.path[branch.shared] for branch in tree.branches]
        forks = [branch.path[branch.shared - 1] + 1 for branch in tree.branches if branch.shared]
        cuts = np.unique([*starts, *forks, len(tree)])
        self._added, self._node_lengths = np.diff([known, *starts[1:], len(tree)]).tolist(), np.diff(cuts).tolist()
        self._nodes = [np.flatnonzero(np.isin(cuts, branch.path)).tolist() for branch in tree.branches]
        self._ends, self._longest = torch.from_numpy(tree.ends), max(len(branch.path) for branch in tree.branches)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        is_plain = style.softcap is None and (style.window or self._longest) >= self._longest
        is_alike = query.dtype == key.dtype == value.dtype and key.shape == value.shape and key.shape[3] <= WIDEST_HEAD
        kernels = kernels_for(key[0, 0, 0]) if is_plain and is_alike and len(key) == 1 else None
        # The kernel gives other sequences' values a weight of 0, through which a NaN would still pass.
        if kernels and value.detach().sum().isfinite():
            return TreeAttention.apply(kernels, query, key, value, self._ends, style.scale)
        # Split along the tokens of [B, N, heads, D], which is how they lie in memory and how gradients are wanted.
        keys, values = (x.transpose(1, 2).split(self._node_lengths, dim=1) for x in (key, value))
        outputs = [
            attend_to_past(queries, _joined(keys, nodes), _joined(values, nodes), style)
            for queries, nodes in zip(query.transpose(1, 2).split(self._added, dim=1), self._nodes, strict=True)
        ]
        return torch.cat(outputs, dim=1)


def _joined(parts: tuple[Tensor, ...], nodes: list[int]) -> Tensor:
    return torch.cat([parts[node] for node in nodes], dim=1) if len(nodes) > 1 else parts[nodes[0]]


def attend_to_past(query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
    """Causal attention of queries that stand at the end of the keys. All are [B, tokens, heads, D]."""
    queries, keys = query.shape[1], key.shape[1]
    if is_cpu(query.device) and queries < keys < 2 * queries:  # it skips the hidden half of the scores only in a square
        return attend_to_past(F.pad(query, (0, 0, 0, 0, keys - queries, 0)), key, value, style)[:, -queries:]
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
