"""Attention over a prefix tree in one call of FlexAttention, which reads every key where it lies."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from truestep.models.attention import FallBack, Style, Unsupported
from truestep.models.attention.branches import BranchLayout
from truestep.models.compiling import Compiler, varying
from truestep.models.prefix_tree import PrefixTree
from truestep.system.devices import has_little_shared_memory, send

BLOCK = 128
SHORTEST = 2 * BLOCK  # a single block would be compiled apart
_WHOLE_BLOCKS: dict[str, Any] = {"IS_DIVISIBLE": True}  # which the compiler cannot tell of a length that varies
# With little shared memory, torch's own tiles do not fit for heads of more than this many bytes.
_WIDEST_HEAD = 256
_SMALL_TILES = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 2, "bwd_num_stages": 1}
_SMALL_TILES |= {f"bwd_BLOCK_{side}": 32 for side in ("M1", "N1", "M2", "N2")}


class FlexLayout:
    """The tree is padded to whole blocks."""

    compiles = True

    def __init__(
        self,
        tree: PrefixTree,
        windows: Iterable[int | None],
        device: torch.device,
        compiler: Compiler,
        fall_back: FallBack,
    ) -> None:
        def sent(array: np.ndarray, *varying_dimensions: int) -> Tensor:
            return varying(send(torch.from_numpy(array), device), *varying_dimensions)

        self._tree, self._compiler, self._fall_back = tree, compiler, fall_back
        self._is_small_gpu = has_little_shared_memory(device)
        ends, depths = tree.ends, tree.depths
        self._ends, self._depths = sent(ends, 0), sent(depths, 0)
        self._lists = {
            window: [sent(x[None, None], *range(2, 2 + x.ndim)) for x in block_lists(ends, depths, window)]
            for window in set(windows)
        }

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        if style.window in self._lists:
            is_tight = self._is_small_gpu and query.shape[3] * query.dtype.itemsize > _WIDEST_HEAD
            others = self._ends, self._depths, self._lists[style.window], style, _SMALL_TILES if is_tight else {}
            if torch.compiler.is_compiling():
                return _attend(query, key, value, *others)
            try:
                return self._compiler.call(_attend, *(varying(x, 2) for x in (query, key, value)), *others)
            except Unsupported as reason:
                self._fall_back("flex_attention", reason)
                del self._lists[style.window]  # layers with another window are recomputed the way that they ran
        return BranchLayout(self._tree).attend(query, key, value, style)


def block_lists(ends: np.ndarray, depths: np.ndarray, window: int | None) -> list[np.ndarray]:
    """Counts and indices, as `BlockMask` takes them: the blocks to mask and the full ones, by query and then by key."""
    ends, depths = ends.reshape(-1, BLOCK), depths.reshape(-1, BLOCK)
    of_key = np.arange(len(ends))
    of_query = of_key[:, None]
    needed = (of_key <= of_query) & (ends.max(1) > of_query * BLOCK)
    full = (of_key < of_query) & (ends.min(1) >= (of_query + 1) * BLOCK)
    if window is not None:
        needed &= depths.min(1)[:, None] - depths.max(1) < window
        full &= depths.max(1)[:, None] - depths.min(1) < window
    return [
        np.ascontiguousarray(array, dtype=np.int32)
        for blocks in (needed & ~full, full, (needed & ~full).T, full.T)
        for array in (blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable"))
    ]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ends: Tensor,
    depths: Tensor,
    lists: Sequence[Tensor],
    style: Style,
    tiles: dict[str, int],
) -> Tensor:
    """Only ever compiled: run as it is, FlexAttention would keep every score."""

    def sees(_row: Tensor, _head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        on_path = (k <= q) & (q < ends[k])
        return on_path if style.window is None else on_path & (depths[q] - depths[k] < style.window)

    def capped(score: Tensor, _row: Tensor, _head: Tensor, _q: Tensor, _k: Tensor) -> Tensor:
        return style.cap(score)

    arguments: Any = (query.shape[2], key.shape[2]), *lists, (BLOCK, BLOCK), sees
    mask = BlockMask(*arguments)
    options: Any = {**_WHOLE_BLOCKS, **tiles}
    output: Any = flex_attention(query, key, value, capped, mask, style.scale, enable_gqa=True, kernel_options=options)
    return output.transpose(1, 2)
