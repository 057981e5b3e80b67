"""Attention in one decoding step as a Triton kernel, which reads lengths and pages on the device.

PyTorch has none that serves: FlexAttention's decoding needs a power of two of queries to a key, and in torch 2.11
`varlen_attn` takes no table of pages.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.models.attention import Layout, Style
from truestep.models.compiling import varying
from truestep.models.decoding.paged_cache import LayerCache, PagedCache
from truestep.models.decoding.step import new_pages
from truestep.system.devices import is_cuda

_ENOUGH_PROGRAMS = 256  # to fill a large GPU. With fewer, each row's tokens are split between several
_SHORTEST_SPLIT, _MOST_SPLITS = 256, 16


def kernel_steps(cache: PagedCache, rows: Tensor) -> list[Layout]:
    pages = varying(new_pages(cache.table, rows), 0)
    return [_KernelStep(layer, cache.table, varying(rows, 0), pages) for layer in cache.layers]


@dataclass
class _KernelStep:
    cache: LayerCache
    table: Tensor
    rows: Tensor
    pages: Tensor
    compiles: bool = True

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        self.cache.store(self.pages, key, value)
        pools = self.cache.keys, self.cache.values
        return paged_attention(query, *pools, self.table, self.rows, style.scale, style.window, style.softcap)


@torch.library.custom_op("truestep::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    rows: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """[R, heads, 1, D] -> [R, 1, heads, D]. A row sees the tokens that it has, and the one that was just stored."""
    count, heads, reach = len(query), query.shape[1], min(window or table.shape[1], table.shape[1])
    splits = max(1, min(_ENOUGH_PROGRAMS // (count * len(keys)), reach // _SHORTEST_SPLIT, _MOST_SPLITS))
    parts = query.new_empty(count, splits, heads, values.shape[2], dtype=torch.float32 if splits > 1 else None)
    masses = query.new_empty(count, splits, heads, 1, dtype=torch.float32)
    tensors = [x.contiguous() for x in (query, keys, values, table, rows)]
    with torch.cuda.device(query.device) if is_cuda(query.device) else contextlib.nullcontext():
        _attend[count, len(keys), splits](
            *(*tensors, parts, masses, keys.shape[1], table.shape[1], rows.shape[1], reach, scale),
            **_constants(heads // len(keys), keys.shape[2], values.shape[2], keys.dtype, softcap),
        )
    return parts if splits == 1 else (parts * masses.softmax(1)).sum(1, keepdim=True).to(query.dtype)


@paged_attention.register_fake
def _(query: Tensor, _keys: Tensor, values: Tensor, *_others: Any) -> Tensor:
    return query.new_empty(query.shape[0], 1, query.shape[1], values.shape[2])


def _constants(
    group: int, key_size: int, value_size: int, dtype: torch.dtype, softcap: float | None
) -> dict[str, float]:
    """A product's sides are powers of two, from 16. A block of keys takes at most 16 KiB."""
    padded = [max(16, triton.next_power_of_2(size)) for size in (group, key_size, value_size)]
    return {
        **{"GROUP": group, "KEY_SIZE": key_size, "VALUE_SIZE": value_size, "SOFTCAP": softcap or 0.0},
        **dict(zip(("GROUP_BLOCK", "KEY_BLOCK", "VALUE_BLOCK"), padded, strict=True)),
        "TOKEN_BLOCK": max(16, min(64, 2**14 // (max(padded[1:]) * dtype.itemsize))),
    }


@triton.jit(do_not_specialize=["pages", "width", "reach"])
def _attend(
    queries: tl.tensor,  # [R, heads, D]
    keys: tl.tensor,  # [key heads, pages, D]
    values: tl.tensor,
    table: tl.tensor,  # [lines, width]
    rows: tl.tensor,  # [R, columns]
    parts: tl.tensor,  # [R, splits, heads, D]: the output over each split's tokens alone
    masses: tl.tensor,  # [R, splits, heads]: the logsumexp of their scores
    pages: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,  # queries to a key
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
) -> None:
    """One program for a row, a key head and a split. The softmax runs along with the blocks of tokens, in fp32."""
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_heads, splits = tl.num_programs(1), tl.num_programs(2)
    line = table + tl.load(rows + row * columns) * width
    stop = tl.load(rows + row * columns + 1).to(tl.int32) + 1
    start = tl.maximum(stop - reach, 0)
    share = tl.cdiv(stop - start, splits)
    start += split * share
    stop = tl.minimum(stop, start + share)

    member, in_key, in_value = tl.arange(0, GROUP_BLOCK), tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    is_member, is_key, is_value = member < GROUP, (in_key < KEY_SIZE)[None, :], (in_value < VALUE_SIZE)[None, :]
    own = (row * key_heads + head) * GROUP + member
    query = tl.load(queries + own[:, None] * KEY_SIZE + in_key[None, :], is_member[:, None] & is_key, other=0.0)
    largest = tl.full([GROUP_BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    output = tl.zeros([GROUP_BLOCK, VALUE_BLOCK], tl.float32)
    while start < stop:  # Triton's interpreter fails on a `range` with such bounds
        token = start + tl.arange(0, TOKEN_BLOCK)
        exists = token < stop
        page = (head.to(tl.int64) * pages + tl.load(line + token, exists, other=0))[:, None]
        key = tl.load(keys + page * KEY_SIZE + in_key[None, :], exists[:, None] & is_key, other=0.0)
        value = tl.load(values + page * VALUE_SIZE + in_value[None, :], exists[:, None] & is_value, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1) * SOFTCAP
        scores = tl.where(exists[None, :], scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, kept = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = total * kept + tl.sum(weights, 1)
        output = output * kept[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        largest = new_largest
        start += TOKEN_BLOCK

    total = tl.where(total == 0, 1.0, total)  # a split with no token gives 0, with no mass
    at = ((row * splits + split) * key_heads + head) * GROUP + member
    output = (output / total[:, None]).to(parts.dtype.element_ty)
    tl.store(parts + at[:, None] * VALUE_SIZE + in_value[None, :], output, is_member[:, None] & is_value)
    tl.store(masses + at, largest + tl.log(total), is_member)
