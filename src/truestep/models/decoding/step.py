"""Attention in one decoding step, without the Triton kernel: by our kernel for CPUs, or by torch's products."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from truestep.models.attention import Layout, Style, at_least_fp32
from truestep.models.cpu_kernels import kernels_for
from truestep.models.decoding.paged_cache import LayerCache, PagedCache
from truestep.system.devices import send

# Of the rows being decoded, [R, COLUMNS]. The kernels read the first two: a row's line in the cache's table, and the
# tokens that it has there. The rows of a group have one prompt. ROOM is the pages in a row's line.
COLUMNS = 6
LINE, LENGTH, POSITION, GROUP, PROMPT_LENGTH, ROOM = range(COLUMNS)


def new_pages(table: Tensor, rows: Tensor) -> Tensor:
    """[R]: where each row's token goes."""
    return table[rows[:, LINE], rows[:, LENGTH]].long()


def plain_steps(cache: PagedCache, rows: np.ndarray, on_device: Tensor) -> list[Layout]:
    step = _Step(cache.table, rows, on_device)
    return [_InLayer(step, layer) for layer in cache.layers]


@dataclass
class _InLayer:
    step: "_Step"
    cache: LayerCache
    compiles: bool = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        step, keys, values = self.step, self.cache.keys, self.cache.values
        is_plain = style.softcap is None and key.shape == value.shape and query.dtype == key.dtype == torch.float32
        if is_plain and (kernels := kernels_for(keys, values)):
            return kernels.attend((query, key, value), (keys, values), step.table, step.rows, style.scale, style.window)
        self.cache.store(step.new_pages, key, value)
        with torch.autocast(query.device.type, enabled=False):
            return step.products.attend(query, self.cache, style)


class _Step:
    def __init__(self, table: Tensor, on_host: np.ndarray, rows: Tensor) -> None:
        self.table, self._on_host, self.rows = table, on_host, rows

    @cached_property
    def new_pages(self) -> Tensor:
        return new_pages(self.table, self.rows)

    @cached_property
    def products(self) -> "_Products":
        return _Products(self.table, self._on_host, self.rows)


class _Products:
    """A group's rows meet its prompt's keys in one product, so those are read once. Scores are in fp32."""

    def __init__(self, table: Tensor, on_host: np.ndarray, rows: Tensor) -> None:
        _, firsts, groups = np.unique(on_host[:, GROUP], return_index=True, return_inverse=True)
        places = (groups == np.arange(len(firsts))[:, None]).cumsum(1)[groups, np.arange(len(groups))] - 1
        self._group, self._place = send(torch.tensor(np.stack([groups, places])), table.device)
        self._groups, self._places = len(firsts), int(places.max()) + 1

        line, prompt_length, length = (rows[:, column, None] for column in (LINE, PROMPT_LENGTH, LENGTH))
        in_prompt = torch.arange(on_host[:, PROMPT_LENGTH].max(), device=table.device).expand(len(rows), -1)
        longest = (on_host[:, LENGTH] - on_host[:, PROMPT_LENGTH]).max()
        in_own = prompt_length + torch.arange(longest + 1, device=table.device)
        # Where a row has no token, it reads its first one, and gives that no weight. A free page may hold a NaN.
        exists = torch.cat([in_prompt < prompt_length, in_own <= length], dim=1)
        tokens = torch.cat([in_prompt, in_own], dim=1)
        self._distance = torch.where(exists, length - tokens, -1)[None, :, None]  # [1, R, 1, P + T]
        self._widths = [in_prompt.shape[1], in_own.shape[1]]
        of_prompt, self._own_pages = table[line, tokens * exists].split(self._widths, dim=1)
        self._prompt_pages = of_prompt[send(torch.tensor(firsts), table.device)]
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, cache: LayerCache, style: Style) -> Tensor:
        """[R, heads, 1, D] -> [R, 1, heads, D]"""
        query = at_least_fp32(query[:, :, 0]).unflatten(1, (len(cache.keys), -1)).transpose(0, 1) * style.scale
        prompt_keys, own_keys = map(at_least_fp32, self._read(cache.keys))
        scores = torch.cat([self._by_prompt(query, prompt_keys.mT), query @ own_keys.mT], dim=3)
        weights = (style.cap(scores) + self._bias(style.window)).softmax(3).to(cache.values.dtype)
        (on_prompt, on_own), (prompt_values, own_values) = weights.split(self._widths, dim=3), self._read(cache.values)
        output = self._by_prompt(on_prompt, prompt_values).add_(on_own @ own_values)
        return output.transpose(0, 1).flatten(1, 2)[:, None]

    def _read(self, pool: Tensor) -> list[Tensor]:
        """[heads, G, P, D] and [heads, R, T, D]"""
        return [pool.index_select(1, x.flatten()).unflatten(1, x.shape) for x in (self._prompt_pages, self._own_pages)]

    def _by_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """[heads, R, queries, X] times each row's own prompt's [heads, G, X, Y] -> [heads, R, queries, Y]"""
        grouped = left.new_zeros(len(left), self._groups, self._places, *left.shape[2:])
        grouped[:, self._group, self._place] = left
        return (grouped.flatten(2, 3) @ right).unflatten(2, (self._places, -1))[:, self._group, self._place]

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            hidden = (self._distance < 0) | (self._distance >= window) if window else self._distance < 0
            self._biases[window] = torch.where(hidden, -torch.inf, 0.0)
        return self._biases[window]
