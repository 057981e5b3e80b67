"""Keys and values for decoding, in the compute dtype. A page holds one token, so any prefix can be shared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.models.attention import LayerShape, Layout, Style
from truestep.models.compiling import varying
from truestep.models.routing import Routers, Routing
from truestep.system.devices import send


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
        self,
        shapes: Sequence[LayerShape],
        lines: int,
        most_pages: int,
        dtype: torch.dtype,
        device: torch.device,
        routers: Routers | None = None,
    ) -> None:
        def pool(heads: int, size: int) -> Tensor:
            return torch.zeros(heads, 1, size, dtype=dtype, device=device)

        self.layers = [LayerCache(pool(s.key_heads, s.key_size), pool(s.key_heads, s.value_size)) for s in shapes]
        self.routes = routers.free(1).to(routers.dtype).to(device) if routers else None  # [pages, L, K]
        self.table = torch.zeros(lines + 1, 0, dtype=torch.int32, device=device)
        self.moves = 0  # how often its tensors have been replaced by larger ones
        self._most_pages = most_pages
        self._users = np.ones(1, dtype=np.int32)
        self._pages_of: dict[int, np.ndarray] = {}

    def find_free(self, count: int) -> np.ndarray:
        """They stay free until a line lists them. The lowest, so that they mostly lie side by side."""
        if (lacking := count - int((self._users == 0).sum())) > 0:
            self._add_pages(max(lacking, min(len(self._users), self._most_pages + 1 - len(self._users))))
        return np.flatnonzero(self._users == 0)[:count]

    def open_lines(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        """Lists each sequence's pages in a free line, and returns those lines."""
        lines = np.setdiff1d(np.arange(1, len(self.table)), list(self._pages_of))[: len(sequences)]
        self._append(lines, sequences)
        return lines

    def extend_lines(self, lines: np.ndarray, counts: np.ndarray) -> None:
        self._append(lines, np.split(self.find_free(int(counts.sum())), counts.cumsum()[:-1]))

    def close_line(self, line: int) -> None:
        self.release(self._pages_of.pop(line))

    def pages_of(self, line: int) -> np.ndarray:
        return self._pages_of[line]

    def store_routes(self, pages: Tensor, routing: Routing | None) -> None:
        if routing and self.routes is not None:
            self.routes[pages] = routing.recorded()

    def hold(self, line: int, length: int) -> np.ndarray:
        """The line's first pages, which stay in use until they are released."""
        pages = self._pages_of[line][:length]
        self._users[pages] += 1
        return pages

    def release(self, pages: np.ndarray) -> None:
        self._users[pages] -= 1

    @property
    def pages_in_use(self) -> int:
        return int(np.count_nonzero(self._users))

    def _append(self, lines: np.ndarray, sequences: Sequence[np.ndarray]) -> None:
        for line, pages in zip(lines.tolist(), sequences, strict=True):
            self._pages_of[line] = np.append(self._pages_of.get(line, pages[:0]), pages)
            self._users[pages] += 1
        whole = [self._pages_of[line] for line in lines.tolist()]
        if (lacking := max(map(len, whole)) - self.table.shape[1]) > 0:
            self.table = varying(F.pad(self.table, (0, max(lacking, self.table.shape[1]))), 0, 1)
            self.moves += 1
        listed = np.zeros((len(lines), self.table.shape[1]), dtype=np.int32)
        for entries, pages in zip(listed, whole, strict=True):
            entries[: len(pages)] = pages
        device = self.table.device
        self.table[send(torch.tensor(lines), device)] = send(torch.from_numpy(listed), device)

    def _add_pages(self, count: int) -> None:
        def grown(pool: Tensor) -> Tensor:
            larger = pool.new_empty(len(pool), pool.shape[1] + count, pool.shape[2])  # a CPU commits it as it is used
            larger[:, : pool.shape[1]] = pool
            return varying(larger, 1)

        for index in range(len(self.layers)):  # one at a time, so that only one is there twice
            self.layers[index] = LayerCache(grown(self.layers[index].keys), grown(self.layers[index].values))
        if self.routes is not None:
            self.routes = F.pad(self.routes, (0, 0, 0, 0, 0, count))
        self._users = np.pad(self._users, (0, count))
        self.moves += 1
