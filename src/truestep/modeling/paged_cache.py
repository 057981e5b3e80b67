"""Keys and values for decoding, in the compute dtype. A page holds one token, so any prefix can be shared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truestep.launch.devices import send
from truestep.modeling.attention import LayerShape, Layout, Style
from truestep.modeling.compiling import varying


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor  # [heads, pages, D]
    values: Tensor

    def store(self, pages: Tensor, key: Tensor, value: Tensor) -> None:
        """[B * N], and [B, heads, N, D] each."""
        self.keys[:, pages] = key.transpose(0, 1).flatten(1, 2)
        self.values[:, pages] = value.transpose(0, 1).flatten(1, 2)


@dataclass
class Storing:
    """Attends as another layout does, and keeps one layer's keys and values."""

    layout: Layout
    cache: LayerCache
    pages: Tensor  # [N]
    compiles: bool

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        self.cache.store(self.pages, key, value)
        return self.layout.attend(query, key, value, style)


class PagedCache:
    """Each line of `table` lists a sequence's pages. Line 0 and page 0 are nobody's: padding writes there."""

    def __init__(
        self, shapes: Sequence[LayerShape], lines: int, width: int, pages: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        def pool(heads: int, size: int) -> Tensor:
            tensor = torch.empty(heads, pages + 1, size, dtype=dtype, device=device)  # a CPU commits it as it is used
            tensor[:, 0].zero_()
            return varying(tensor, 1)

        self.layers = [LayerCache(pool(s.key_heads, s.key_size), pool(s.key_heads, s.value_size)) for s in shapes]
        self.table = varying(torch.zeros(lines + 1, width, dtype=torch.int32, device=device), 0, 1)
        self._users = np.zeros(pages + 1, dtype=np.int32)
        self._users[0] = 1
        self._pages_of: dict[int, np.ndarray] = {}
        self.free_pages = pages

    def find_free(self, count: int) -> np.ndarray:
        """They stay free until a line lists them. The lowest, so that they mostly lie side by side."""
        return np.flatnonzero(self._users == 0)[:count]

    def open_lines(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        """Lists each sequence's pages in a free line, and returns those lines."""
        lines = np.setdiff1d(np.arange(1, len(self.table)), list(self._pages_of))[: len(sequences)]
        listed = np.zeros((len(sequences), self.table.shape[1]), dtype=np.int32)
        for line, entries, pages in zip(lines.tolist(), listed, sequences, strict=True):
            entries[: len(pages)] = self._pages_of[line] = pages
            self.free_pages -= int((self._users[pages] == 0).sum())
            self._users[pages] += 1
        device = self.table.device
        self.table[send(torch.from_numpy(lines), device)] = send(torch.from_numpy(listed), device)
        return lines

    def close_line(self, line: int) -> None:
        pages = self._pages_of.pop(line)
        self._users[pages] -= 1
        self.free_pages += int((self._users[pages] == 0).sum())
