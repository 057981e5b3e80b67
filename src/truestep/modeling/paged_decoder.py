"""Decoding on a paged cache, with one copy of each prompt's keys and values, which all of its completions read."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from truestep.launch.devices import appetite, send
from truestep.launch.memory import is_out_of_memory
from truestep.modeling.attention import Layout, PerLayer
from truestep.modeling.compiling import varying
from truestep.modeling.decoding_step import COLUMNS, GROUP, LENGTH, LINE, POSITION, PROMPT_LENGTH, plain_steps
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.paged_cache import PagedCache, Storing
from truestep.modeling.prefix_tree import pack
from truestep.modeling.vision import position_axes
from truestep.records import Request


class PagedDecoder:
    """A row gets the pages for its longest completion when it is admitted, so none ever has to give way."""

    def __init__(self, model: LanguageModel, requests: Sequence[Request], max_rows: int, max_new_tokens: int) -> None:
        self._model, self._max_new_tokens = model, max_new_tokens
        self._max_rows = min(max_rows, sum(request.samples for request in requests))
        lengths = sorted((len(request.prompt.ids) for request in requests), reverse=True)
        # Twice the prompts that full groups would take, since groups thin out before they end.
        prompts = min(self._max_rows, 2 * -(-self._max_rows * len(requests) // sum(r.samples for r in requests)))
        pages, width = sum(lengths[:prompts]) + self._max_rows * max_new_tokens, lengths[0] + max_new_tokens
        self._cache = PagedCache(model.attention_layers, self._max_rows, width, pages, model.dtype, model.device)
        self._rows = np.zeros((0, COLUMNS), dtype=np.int64)
        self._groups = 0
        self._kernel_step = model.graphed(partial(_kernel_step, model, self._cache))

    def has_room(self, requests: Sequence[Request]) -> bool:
        rows = sum(request.samples for request in requests)
        pages = sum(len(request.prompt.ids) for request in requests) + rows * self._max_new_tokens
        return len(self._rows) + rows <= self._max_rows and pages <= self._cache.free_pages

    def admit(self, requests: Sequence[Request]) -> Tensor:
        budget = appetite(self._model.device).tokens_per_pass
        batches: list[list[Request]] = [[]]
        for request in requests:
            if batches[-1] and sum(len(one.prompt.ids) for one in (*batches[-1], request)) > budget:
                batches.append([])
            batches[-1].append(request)
        return torch.cat(list(map(self._prefill, batches)))

    def keep(self, rows: Sequence[int]) -> None:
        for line in np.delete(self._rows[:, LINE], rows).tolist():
            self._cache.close_line(line)
        self._rows = self._rows[list(rows)]

    def advance(self, ids: Tensor) -> Tensor:
        model, rows = self._model, self._rows
        if (rows[:, LENGTH] - rows[:, PROMPT_LENGTH]).max() == self._max_new_tokens:  # it would write past its line
            raise ValueError(f"a row was advanced by more than the {self._max_new_tokens} tokens that it has room for")
        ids, on_device = send(ids, model.device), send(torch.tensor(rows), model.device)
        if model.features.paged_kernel:
            try:
                (hidden,) = self._kernel_step(ids, on_device)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                model.give_way("paged_kernel", error)
        if not model.features.paged_kernel:
            hidden = _step(model, ids, on_device, plain_steps(self._cache, rows, on_device))
        rows[:, [LENGTH, POSITION]] += 1
        return hidden

    def try_kernel_step(self) -> None:
        """Advances no row, and lets any error through."""
        rows = send(torch.tensor(self._rows), self._model.device)
        self._kernel_step(rows.new_zeros(len(rows)), rows)

    def take_back(self, tokens: Sequence[int]) -> None:
        """Each row forgets that many of the last tokens that it was advanced by."""
        self._rows[:, [LENGTH, POSITION]] -= np.array(tokens)[:, None]

    def _prefill(self, requests: Sequence[Request]) -> Tensor:
        """Appends their rows. -> the state at the end of each row's prompt, [rows, H]"""
        model, cache = self._model, self._cache
        tree = pack(model.module, [(request.prompt, request.prompt.ids[:0]) for request in requests])
        paths = [path for path, request in zip(tree.paths, requests, strict=True) for _ in range(request.samples)]
        pages, own = np.split(cache.find_free(len(tree) + len(paths) * self._max_new_tokens), [len(tree)])

        rows = np.empty((len(paths), COLUMNS), dtype=np.int64)
        own = own.reshape(len(paths), -1)
        rows[:, LINE] = cache.open_lines([np.append(pages[path], its) for path, its in zip(paths, own, strict=True)])
        rows[:, LENGTH] = rows[:, PROMPT_LENGTH] = list(map(len, paths))
        rows[:, POSITION] = [tree.positions.numpy()[:, path].max() + 1 for path in paths]
        rows[:, GROUP] = self._groups + np.arange(len(requests)).repeat([request.samples for request in requests])
        self._rows, self._groups = np.concatenate([self._rows, rows]), self._groups + len(requests)

        tree, layout = model.lay_out(tree)
        targets = varying(send(torch.tensor(np.pad(pages, (0, len(tree) - len(pages)))), model.device), 0)
        storing = PerLayer([Storing(layout, layer, targets, layout.compiles) for layer in cache.layers])
        hidden, _ = model.forward(tree.ids[None], tree.positions[:, None], model.images.encode(tree.prompts), storing)
        return hidden[0, send(torch.tensor([path[-1] for path in paths]), model.device)]


def _kernel_step(model: LanguageModel, cache: PagedCache, ids: Tensor, rows: Tensor) -> tuple[Tensor]:
    """It reads nothing from the host, so it can be captured."""
    from truestep.modeling.paged_kernel import kernel_steps  # imports Triton

    return (_step(model, ids, rows, kernel_steps(cache, rows)),)


def _step(model: LanguageModel, ids: Tensor, rows: Tensor, layouts: Sequence[Layout]) -> Tensor:
    positions = rows[:, POSITION, None].expand(position_axes(model.module), -1, -1)
    return model.forward(ids[:, None], positions, layout=PerLayer(layouts))[0][:, 0]
