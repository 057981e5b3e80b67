"""Keeps an episode's keys and values between its turns, so that a prefill computes only what is new."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truestep.models.attention import Style
from truestep.models.attention.branches import attend_to_past
from truestep.models.decoding.paged_cache import LayerCache, PagedCache
from truestep.models.prefix_tree import PrefixTree, common_length
from truestep.records import Prompt


@dataclass(frozen=True)
class _Kept:
    ids: np.ndarray
    pages: np.ndarray
    vision: Mapping[str, Tensor]

    def shared_with(self, prompt: Prompt) -> np.ndarray:
        """Equal placeholders hide different images, so those must be the very same."""
        has_same_images = self.vision is prompt.vision or not (self.vision or prompt.vision)
        return self.pages[: common_length(self.ids, prompt.ids.numpy()) if has_same_images else 0]


class Prefixes:
    def __init__(self, cache: PagedCache) -> None:
        self._cache = cache
        self._kept: dict[int, _Kept] = {}  # by episode, the longest idle first

    def keep(self, episode: int, line: int, ids: np.ndarray, vision: Mapping[str, Tensor]) -> None:
        self.forget(episode)
        self._kept[episode] = _Kept(ids, self._cache.hold(line, len(ids)), vision)

    def forget(self, episode: int) -> None:
        if kept := self._kept.pop(episode, None):
            self._cache.release(kept.pages)

    def evict_down_to(self, pages: float) -> None:
        while self._kept and self._cache.pages_in_use > pages:
            self.forget(next(iter(self._kept)))

    def pages_of(self, prompt: Prompt, episode: int | None) -> np.ndarray:
        """Those that hold its beginning: the episode's own, or for a first turn any other's."""
        sources = [self._kept[episode]] if episode in self._kept else self._kept.values()
        return max((kept.shared_with(prompt) for kept in sources), key=len, default=np.arange(0))


def known_pages(tree: PrefixTree, beginnings: Sequence[np.ndarray]) -> np.ndarray:
    """[N], 0 for a token that must be computed. A sequence's last one must be, for its hidden state."""
    pages = np.zeros(len(tree), dtype=np.int64)
    for path, beginning in zip(tree.paths, beginnings, strict=True):
        pages[path[: len(beginning)]] = beginning
    ends = tree.ends
    for path in tree.paths:
        pages[path[-1] : ends[path[-1]]] = 0
    return pages


@dataclass
class AfterPrefixes:
    """Attention in one layer, for the new tokens of a tree whose others are in the cache."""

    cache: LayerCache
    targets: Tensor  # [N], the pages of the new tokens
    paths: Sequence[Tensor]  # the pages of each branch that has new tokens, from its root on
    added: list[int]  # how many each has
    compiles: bool = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        self.cache.store(self.targets, key, value)
        outputs = []
        for queries, pages in zip(query.transpose(1, 2).split(self.added, dim=1), self.paths, strict=True):
            past = (pool.index_select(1, pages).transpose(0, 1)[None] for pool in (self.cache.keys, self.cache.values))
            outputs.append(attend_to_past(queries, next(past), next(past), style))
        return torch.cat(outputs, dim=1)
