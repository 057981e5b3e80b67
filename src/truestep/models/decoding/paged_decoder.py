"""Decoding on a paged cache, with one copy of each prompt's keys and values, which all of its completions read."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from truestep.models.attention import Layout, PerLayer
from truestep.models.compiling import varying
from truestep.models.decoding.paged_cache import PagedCache, Storing
from truestep.models.decoding.prefixes import AfterPrefixes, Prefixes, known_pages
from truestep.models.decoding.step import (
    COLUMNS,
    GROUP,
    LENGTH,
    LINE,
    POSITION,
    PROMPT_LENGTH,
    ROOM,
    new_pages,
    plain_steps,
)
from truestep.models.language_model import LanguageModel
from truestep.models.prefix_tree import PrefixTree, pack
from truestep.models.vision import position_axes
from truestep.records import Prompt, Request, Routes, Turn
from truestep.system.devices import device_limits, fetch, send
from truestep.system.memory import is_out_of_memory

PAGES_AT_ONCE = 256  # that a sequence is given, as most stop far short of a large limit


class PagedDecoder:
    def __init__(
        self,
        model: LanguageModel,
        requests: Sequence[Request],
        max_rows: int,
        max_new_tokens: int,
        capacity: int | None = None,
    ) -> None:
        """For turns, which are not known beforehand, `capacity` is the most tokens that the cache should hold."""
        self._model, self._max_new_tokens, self._capacity = model, max_new_tokens, capacity or math.inf
        self._max_rows = max_rows if capacity else min(max_rows, sum(request.samples for request in requests))
        longest = sorted(
            (len(request.prompt.ids) for request in requests for _ in range(request.samples)), reverse=True
        )
        most_pages = capacity or sum(longest[: self._max_rows]) + self._max_rows * max_new_tokens
        self._cache = PagedCache(
            model.attention_layers, self._max_rows, most_pages, model.dtype, model.device, model.routers
        )
        self.prefixes = Prefixes(self._cache)
        self._seqs = np.zeros((0, COLUMNS), dtype=np.int64)
        self._groups = 0
        self._prompt_routes: dict[int, Routes] = {}  # by group
        self._kernel_step = model.graphed(partial(_kernel_step, model, self._cache))
        self._moves_at_capture = 0

    def has_room(self, requests: Sequence[Request]) -> bool:
        rows = len(self._seqs) + sum(request.samples for request in requests)
        prompts = int(self._seqs[:, PROMPT_LENGTH].sum()) + sum(len(request.prompt.ids) for request in requests)
        return rows <= self._max_rows and (rows == 1 or prompts + rows * self._max_new_tokens <= self._capacity)

    def admit(self, requests: Sequence[Request]) -> Tensor:
        own, new = min(self._max_new_tokens, PAGES_AT_ONCE), self._new_tokens(requests)
        pages = sum(new) + own * sum(request.samples for request in requests)
        self.prefixes.evict_down_to(self._capacity - pages)
        self._cache.find_free(pages)  # so that it grows only once
        budget = device_limits(self._model.device).tokens_per_pass
        batches: list[list[Request]] = [[]]
        taken = 0
        for request, tokens in zip(requests, new, strict=True):
            if batches[-1] and taken + tokens > budget:
                batches.append([])
                taken = 0
            batches[-1].append(request)
            taken += tokens
        return torch.cat([self._prefill(batch, own) for batch in batches])

    def park(self, seq: int, turn: Turn, ids: Sequence[int]) -> None:
        """Keeps the sequence's prompt and these ids, which it was advanced by, for the episode's next turn."""
        whole = np.append(turn.prompt.ids.numpy(), np.array(ids, dtype=np.int64))
        self.prefixes.keep(turn.episode, self._seqs[seq, LINE], whole, turn.prompt.vision)

    def routes(self, seqs: Sequence[int], tokens: Sequence[int]) -> list[Routes | None]:
        if self._cache.routes is None:
            return [None] * len(seqs)
        rows, routes = self._seqs[list(seqs)], list[Routes | None]()
        pages = [self._cache.pages_of(row[LINE])[: row[PROMPT_LENGTH] + n] for row, n in zip(rows, tokens, strict=True)]
        (whole,) = fetch([self._cache.routes[send(torch.from_numpy(np.concatenate(pages)), self._model.device)]])
        for row, its in zip(rows, whole.split(list(map(len, pages))), strict=True):
            if row[GROUP] not in self._prompt_routes:
                self._prompt_routes[row[GROUP]] = Routes(its[: row[PROMPT_LENGTH]].clone())
            routes.append(Routes(its[row[PROMPT_LENGTH] :].clone(), self._prompt_routes[row[GROUP]]))
        return routes

    def keep(self, seqs: Sequence[int]) -> None:
        for line in np.delete(self._seqs[:, LINE], seqs).tolist():
            self._cache.close_line(line)
        self._seqs = self._seqs[list(seqs)]
        self._prompt_routes = {
            group: its for group, its in self._prompt_routes.items() if group in self._seqs[:, GROUP]
        }

    def advance(self, ids: Tensor) -> Tensor:
        model, seqs = self._model, self._seqs
        self._make_room()
        ids, on_device = send(ids, model.device), send(torch.tensor(seqs), model.device)
        if model.features.paged_kernel:
            try:
                (hidden,) = self._kernel_step(ids, on_device)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                model.fall_back("paged_kernel", error)
        if not model.features.paged_kernel:
            hidden = _step(model, self._cache, ids, on_device, plain_steps(self._cache, seqs, on_device))
        seqs[:, [LENGTH, POSITION]] += 1
        return hidden

    def try_kernel_step(self) -> None:
        """Lets any error through. No sequence is advanced, so the next step writes over what this one stores."""
        seqs = send(torch.tensor(self._seqs), self._model.device)
        self._kernel_step(seqs.new_zeros(len(seqs)), seqs)

    def take_back(self, tokens: Sequence[int]) -> None:
        """Each sequence forgets that many of the last tokens that it was advanced by."""
        self._seqs[:, [LENGTH, POSITION]] -= np.array(tokens)[:, None]

    def _make_room(self) -> None:
        """For one more token in each sequence."""
        seqs = self._seqs
        if len(full := np.flatnonzero(seqs[:, LENGTH] == seqs[:, ROOM])):
            more = np.minimum(seqs[full, PROMPT_LENGTH] + self._max_new_tokens - seqs[full, ROOM], PAGES_AT_ONCE)
            if not more.all():
                raise ValueError(f"a row was advanced by more than the {self._max_new_tokens} tokens that it may have")
            self._cache.extend_lines(seqs[full, LINE], more)
            seqs[full, ROOM] += more
        if self._moves_at_capture != self._cache.moves:
            self._kernel_step.forget()
            self._moves_at_capture = self._cache.moves

    def _cached(self, request: Request) -> np.ndarray:
        return self.prefixes.pages_of(request.prompt, request.episode) if isinstance(request, Turn) else np.arange(0)

    def _new_tokens(self, requests: Sequence[Request]) -> list[int]:
        """About how many each must compute. The first turns of a group come in a row, with one prompt."""
        return [
            0 if before and before.prompt is one.prompt else len(one.prompt.ids) - len(self._cached(one))
            for before, one in pairwise([None, *requests])
            if one
        ]

    def _prefill(self, requests: Sequence[Request], own_pages: int) -> Tensor:
        """Appends their sequences. -> the state at the end of each sequence's prompt, [R, H]"""
        model, cache = self._model, self._cache
        tree = pack(model.module, [(request.prompt, request.prompt.ids[:0]) for request in requests])
        paths = [path for path, request in zip(tree.paths, requests, strict=True) for _ in range(request.samples)]
        pages = known_pages(tree, list(map(self._cached, requests)))
        new = np.flatnonzero(pages == 0)
        pages[new], own = np.split(cache.find_free(len(new) + len(paths) * own_pages), [len(new)])

        seqs = np.empty((len(paths), COLUMNS), dtype=np.int64)
        own = own.reshape(len(paths), -1)
        seqs[:, LINE] = cache.open_lines([np.append(pages[path], its) for path, its in zip(paths, own, strict=True)])
        seqs[:, LENGTH] = seqs[:, PROMPT_LENGTH] = list(map(len, paths))
        seqs[:, ROOM] = seqs[:, LENGTH] + own_pages
        seqs[:, POSITION] = [tree.positions.numpy()[:, path].max() + 1 for path in paths]
        seqs[:, GROUP] = self._groups + np.arange(len(requests)).repeat([request.samples for request in requests])
        self._seqs, self._groups = np.concatenate([self._seqs, seqs]), self._groups + len(requests)
        for seq, request in enumerate(requests, len(self._seqs) - len(requests)):
            if isinstance(request, Turn):  # so that episodes which begin later find the system prompt
                self.park(seq, request, ())

        if len(new) == len(tree):
            hidden = self._compute_whole(tree, pages)
        else:
            uncached = {r.prompt for r, path in zip(requests, tree.paths, strict=True) if path[0] in new}
            hidden = self._compute_rest(tree, pages, new, [prompt for prompt in tree.prompts if prompt in uncached])
        return hidden[0, send(torch.tensor(np.searchsorted(new, [path[-1] for path in paths])), model.device)]

    def _compute_whole(self, tree: PrefixTree, pages: np.ndarray) -> Tensor:
        model = self._model
        tree, layout = model.lay_out(tree)
        targets = varying(send(torch.tensor(np.pad(pages, (0, len(tree) - len(pages)))), model.device), 0)
        storing = PerLayer([Storing(layout, layer, targets, layout.compiles) for layer in self._cache.layers])
        images, routing = model.images.encode(tree.prompts), model.routing()
        read = torch.from_numpy(np.unique([path[-1] for path in tree.paths]))
        hidden, _ = model.forward(tree.ids[None], tree.positions[:, None], images, storing, routing, read)
        self._cache.store_routes(targets, routing)
        return hidden

    def _compute_rest(self, tree: PrefixTree, pages: np.ndarray, new: np.ndarray, prompts: list[Prompt]) -> Tensor:
        """The tokens at the places `new`, among which are the images of `prompts`."""
        model = self._model
        added = [int(np.isin(branch.path[branch.shared :], new).sum()) for branch in tree.branches]
        lists = [pages[new], *(pages[branch.path] for branch, count in zip(tree.branches, added, strict=True) if count)]
        targets, *paths = send(torch.from_numpy(np.concatenate(lists)), model.device).split(list(map(len, lists)))
        layout = PerLayer([AfterPrefixes(its, targets, paths, list(filter(None, added))) for its in self._cache.layers])
        images, routing = model.images.encode(prompts), model.routing()
        hidden, _ = model.forward(tree.ids[None, new], tree.positions[:, None, new], images, layout, routing)
        self._cache.store_routes(targets, routing)
        return hidden


def _kernel_step(model: LanguageModel, cache: PagedCache, ids: Tensor, seqs: Tensor) -> tuple[Tensor]:
    """It reads nothing from the host, so it can be captured."""
    from truestep.models.decoding.paged_kernel import kernel_steps  # imports Triton

    return (_step(model, cache, ids, seqs, kernel_steps(cache, seqs)),)


def _step(model: LanguageModel, cache: PagedCache, ids: Tensor, seqs: Tensor, layouts: Sequence[Layout]) -> Tensor:
    positions = seqs[:, POSITION, None].expand(position_axes(model.module), -1, -1)
    hidden, _ = model.forward(ids[:, None], positions, layout=PerLayer(layouts), routing=(routing := model.routing()))
    if routing:
        cache.store_routes(new_pages(cache.table, seqs), routing)
    return hidden[:, 0]
