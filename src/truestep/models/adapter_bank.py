"""Several LoRA adapters on one frozen model, so that each row of a batch can take its own.

An adapter has a slot in stacked factors, padded with zeros to the largest rank. A layer's rows are sorted into their
slots, and two batched products serve them all. On a CPU, a kernel does that.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from truestep.models.attention import OneToken
from truestep.models.cpu_kernels import kernels_for
from truestep.models.cuda_graphs import Graphed
from truestep.models.head import LinearHead
from truestep.models.language_model import LanguageModel
from truestep.models.layers import wrapped_forwards
from truestep.system.devices import send

_FEWEST_PLACES = 16  # as a graph pads its rows


class Factors(NamedTuple):
    """A layer's output changes by `x @ down.mT @ up`. In a bank, each has a first dimension of slots."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [rank, outputs]


class _Window(NamedTuple):
    """The part of the bank that a forward call computes with."""

    first: int = 0
    end: int = 0
    rank: int = 0
    rows: int = 0  # in each slot


class AdapterBank:
    def __init__(self, base: LanguageModel, layers: Mapping[str, nn.Module]) -> None:
        """`layers` are those that may be adapted, by their places."""
        assert base.head
        head = next((place for place, layer in layers.items() if layer is base.head.layer), "")
        self._layers = {place: layer for place, layer in layers.items() if place != head}
        self._stacks: dict[str, Factors] = {}
        self._ranks: dict[int, int] = {}  # by slot
        self._graphs: list[Graphed] = []
        self._dtype = torch.promote_types(base.dtype, torch.float32)
        self._base, self._head = base, _Head(**vars(base.head), change=partial(self._changed, head))
        self._look_through(_Window())
        self._slots: list[int] = []  # of each row
        self._adapters = torch.empty(0)  # [R, 2]: each row's slot and rank, on the CPU
        self._sequences: dict[int, Tensor] = {}  # by slot
        self._sources = self._places = torch.empty(0)  # each place's row, and each row's place

    @torch.no_grad()
    def load(self, slot: int, adapter: Mapping[str, Factors]) -> None:
        """No row that is being decoded may have that slot."""
        rank = max((len(factors.down) for factors in adapter.values()), default=0)
        self._ranks[slot], self._slots = rank, []
        shape = max(self._ranks) + 1, max(self._ranks.values())
        try:
            for place in dict.fromkeys([*self._stacks, *adapter]):
                stacks = self._stacks.get(place) or Factors(*(self._zeros(0, 0, x.shape[1]) for x in adapter[place]))
                self._stacks[place] = stacks = Factors(*(self._holding(shape, stack) for stack in stacks))
                for index, stack in enumerate(stacks):
                    stack[slot].zero_()
                    if place in adapter:
                        stack[slot, :rank].copy_(adapter[place][index])
        finally:
            self._look_through(self._window)

    @contextlib.contextmanager
    def applied(self, max_rows: int) -> Iterator[LanguageModel]:
        """For one round of sampling. Meanwhile the base model's own layers are adapted too."""
        model = copy.copy(self._base)
        model.head, model.graphed = self._head, self._graphed  # type: ignore[method-assign]
        self._places = torch.zeros(max(_FEWEST_PLACES, _power_of_two(max_rows)), dtype=torch.long, device=model.device)
        self._sources = self._places[:0]
        try:
            with contextlib.ExitStack() as wrapping:
                for place, layer in self._layers.items():
                    wrapping.enter_context(wrapped_forwards([layer], partial(self._forward, place)))
                yield model
        finally:
            self._graphs, self._slots = [], []
            self._look_through(_Window())

    @contextlib.contextmanager
    def only(self, slot: int) -> Iterator[None]:
        """All tokens take that adapter. For calls that no graph records."""
        before = self._window
        self._look_through(_Window(slot, slot + 1, self._ranks[slot]))
        try:
            yield
        finally:
            self._look_through(before)

    @contextlib.contextmanager
    def by_sequence(self, slots: list[int]) -> Iterator[None]:
        """For a call on padded sequences, each with that adapter. No graph records it."""
        places = {slot: torch.tensor(slots).eq(slot).nonzero()[:, 0] for slot in set(slots)}
        self._sequences = {slot: send(its, self._base.device) for slot, its in places.items()}
        try:
            yield
        finally:
            self._sequences = {}

    def assign(self, slots: list[int]) -> None:
        """Each row's, for the calls that follow. Graphs read them from tensors that stay in place."""
        if not slots or slots == self._slots:
            return
        window = self._window_for(slots)
        if window != self._window:
            self._look_through(window)
            self._outdate_graphs()
        if len(self._sources) != (size := (window.end - window.first) * window.rows):
            self._sources = self._places.new_zeros(size)
        order = np.argsort(own := np.array(slots) - window.first, kind="stable")
        places, sources = np.zeros(len(self._places), dtype=np.int64), np.zeros(size, dtype=np.int64)
        places[order] = own[order] * window.rows + np.arange(len(own)) - np.searchsorted(own[order], own[order])
        sources[places[: len(own)]] = np.arange(len(own))
        for fixed, values in ((self._places, places), (self._sources, sources)):
            fixed.copy_(send(torch.from_numpy(values), fixed.device))
        self._slots, self._adapters = slots, torch.tensor([(slot, self._ranks[slot]) for slot in slots])

    def _window_for(self, slots: list[int]) -> _Window:
        rank, rows = max(self._ranks[slot] for slot in slots), int(np.bincount(slots).max())
        window, old = _Window(min(slots), max(slots) + 1, rank, rows), self._window
        if not self._base.features.cuda_graphs:
            return window
        # Each new window is captured anew, so within a round they only grow.
        first = min(window.first, old.first) if old.rows else window.first
        return _Window(first, max(window.end, old.end), max(rank, old.rank), max(_power_of_two(rows), old.rows))

    def _look_through(self, window: _Window) -> None:
        self._window, self._views = window, dict[str, tuple[Tensor, Tensor]]()

    def _forward(self, place: str, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        return self._changed(place, inputs, forward(inputs))

    def _changed(self, place: str, inputs: Tensor, outputs: Tensor) -> Tensor:
        first, end, rank, is_by_row = self._window
        if self._sequences and place in self._stacks:
            return self._changed_by_sequence(self._stacks[place], inputs, outputs)
        if not rank or place not in self._stacks:
            return outputs
        stacks = self._stacks[place]
        if is_by_row and inputs.dtype == self._dtype and (kernels := kernels_for(outputs, *stacks)):
            return kernels.adapt(outputs, inputs, *stacks, self._adapters)
        if place not in self._views:
            down, up = (stack[first:end, :rank] for stack in stacks)
            self._views[place] = down.mT, up
        down, up = self._views[place]
        rows = inputs.reshape(-1, inputs.shape[-1]).to(self._dtype)
        if len(down) == 1:
            change = rows @ down[0] @ up[0]
        else:
            in_slots = rows.index_select(0, self._sources).view(len(down), -1, rows.shape[1])
            change = in_slots.bmm(down).bmm(up).flatten(0, 1).index_select(0, self._places[: len(rows)])
        return outputs.add_(change.view(outputs.shape))

    def _changed_by_sequence(self, stacks: Factors, inputs: Tensor, outputs: Tensor) -> Tensor:
        count = sum(map(len, self._sequences.values()))
        inputs, changed = (x.reshape(count, -1, x.shape[-1]) for x in (inputs, outputs))
        for slot, places in self._sequences.items():
            down, up = (stack[slot, : self._ranks[slot]] for stack in stacks)
            changed[places] = (changed[places] + inputs[places].to(self._dtype) @ down.T @ up).to(changed.dtype)
        return changed.view(outputs.shape)

    def _graphed(self, function: Callable[..., Any]) -> Graphed:
        self._graphs.append(graphed := self._base.graphed(function))
        return graphed

    def _outdate_graphs(self) -> None:
        for graphed in self._graphs:
            graphed.forget()

    def _holding(self, shape: tuple[int, int], stack: Tensor) -> Tensor:
        """With room for that many slots, of that rank."""
        slots, rank, width = stack.shape
        if slots >= shape[0] and rank >= shape[1]:
            return stack
        larger = self._zeros(max(slots, shape[0]), max(rank, shape[1]), width)
        larger[:slots, :rank] = stack
        self._outdate_graphs()
        return larger

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype, device=self._base.device)


@torch.no_grad()
def can_have_bank(model: LanguageModel, layers: Iterable[nn.Module]) -> bool:
    """Whether it decodes with a cache and our head, and each of these layers takes its tokens' inputs in order."""
    if not (model.head and (model.features.shared_prompts or model.features.cached_decoding)):
        return False
    shape, layout = ((1, 1), OneToken()) if model.features.shared_prompts else ((2, 3), None)
    fitting = []

    def watched(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = forward(*args, **kwargs)
        is_plain = len(args) == 1 and not kwargs and isinstance(outputs, Tensor)
        fitting.append(is_plain and args[0].shape[:-1] in (shape, (math.prod(shape),)))
        return outputs

    with wrapped_forwards([layer for layer in layers if layer is not model.head.layer], watched):
        model.forward(torch.zeros(shape, dtype=torch.long), layout=layout)
    return all(fitting)


@dataclass(frozen=True, kw_only=True)
class _Head(LinearHead):
    change: Callable[[Tensor, Tensor], Tensor]

    def whole(self, hidden: Tensor) -> Tensor:
        raw = LinearHead.whole(replace(self, scale=1, softcap=None), hidden)
        return self._finish(self.change(hidden, raw))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
