"""Attention over a prefix tree by our kernel, with its gradient."""

import ctypes
import math
from ctypes import c_float, c_long, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from truestep.models.cpu_kernels import Kernels

WIDEST_HEAD = 256  # a block's queries lie on a thread's stack
_MOST_PARTS = 16  # of a head's backward pass, each with gradients of its own


class _Tree(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("keys", "values", "ends")),
        *((name, c_long) for name in ("tokens", "known", "heads", "group", "width")),
        ("scale", c_float),
    )


class TreeAttention(torch.autograd.Function):
    """query [1, heads, queries, D] of the last tokens, key and value [1, heads, N, D], ends [N] int32."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, ends: Tensor, scale: float
    ) -> Tensor:
        query, key, value = query.transpose(1, 2).contiguous(), key.contiguous(), value.contiguous()
        outputs, log_sums = torch.empty_like(query), query.new_empty(query.shape[:3])
        tree, rooms = _described(query, key, value, ends, scale)
        pointers = outputs.data_ptr(), log_sums.data_ptr(), query.data_ptr(), ctypes.addressof(tree), rooms.data_ptr()
        kernels.library.attend_in_tree(*pointers, len(rooms))
        ctx.save_for_backward(outputs, log_sums, query, key, value, ends)
        ctx.kernels, ctx.scale = kernels, scale
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_outputs: Tensor) -> tuple[Tensor | None, ...]:
        outputs, log_sums, query, key, value, ends = ctx.saved_tensors
        tree, rooms = _described(query, key, value, ends, ctx.scale)
        parts = min(_MOST_PARTS, len(rooms) // math.gcd(len(rooms), key.shape[1]))
        to_query, to_others = torch.empty_like(query), key.new_zeros(parts, 2, *key.shape)
        tensors = to_query, to_others, to_outputs.contiguous(), outputs, log_sums, query
        ctx.kernels.library.attend_in_tree_backward(
            *(x.data_ptr() for x in tensors), ctypes.addressof(tree), rooms.data_ptr(), parts, len(rooms)
        )
        return None, to_query.transpose(1, 2), *to_others.sum(0), None, None


def _described(query: Tensor, key: Tensor, value: Tensor, ends: Tensor, scale: float) -> tuple[_Tree, Tensor]:
    """Also each thread's room for the keys that a block sees."""
    (batch, heads, tokens, width), queries = key.shape, query.shape[1]
    assert batch == 1 and value.shape == key.shape and queries <= tokens == len(ends) and width <= WIDEST_HEAD
    assert len(query) == 1 and query.shape[2] % heads == 0 and query.shape[3] == width and ends.dtype == torch.int32
    pointers = key.data_ptr(), value.data_ptr(), ends.data_ptr()
    tree = _Tree(*pointers, tokens, tokens - queries, heads, query.shape[2] // heads, width, scale)
    return tree, key.new_empty(torch.get_num_threads(), 2 * tokens, dtype=torch.long)
