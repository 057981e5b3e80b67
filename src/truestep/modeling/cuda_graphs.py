"""Replays a function of rows as CUDA graphs, so that a call costs the host one launch."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from truestep.modeling.attention import GiveWay

_FEWEST_ROWS = 16
Outputs = Sequence[Tensor]

# By device, and never replayed. It keeps alive the one pool that all graphs share: new pools would pile up.
_last_graph: dict[torch.device, Any] = {}


@dataclass(frozen=True)
class _Captured:
    graph: Any
    inputs: list[Tensor]
    outputs: Outputs


class Graphed:
    """Rows are padded with zeros to a power of two, and each such size is captured when it is first needed.

    A graph holds the addresses of all that `function` touches, so this must not outlive one round of sampling. Calling
    `function` twice on the same rows must do no harm.
    """

    def __init__(self, function: Callable[..., Outputs], give_way: GiveWay) -> None:
        self._function, self._give_way = function, give_way
        self._by_size: dict[int, _Captured] = {}
        self._has_failed = False

    def __call__(self, *inputs: Tensor) -> Outputs:
        """[R, ...] each, and on the device."""
        if not self._has_failed:
            try:
                return self._replay(inputs)
            except Exception as error:
                self._has_failed, self._by_size = True, {}
                _last_graph.pop(inputs[0].device, None)  # its pool may be left recording
                failure = error.with_traceback(None)
            outputs = self._function(*inputs)  # if this fails too, the graph was not the cause
            self._give_way("cuda_graphs", failure)
            return outputs
        return self._function(*inputs)

    def _replay(self, inputs: Sequence[Tensor]) -> Outputs:
        rows = len(inputs[0])
        size = max(_FEWEST_ROWS, 1 << (rows - 1).bit_length())
        if size not in self._by_size:
            self._by_size[size] = _capture(self._function, [x.new_zeros(size, *x.shape[1:]) for x in inputs])
        captured = self._by_size[size]
        for fixed, given in zip(captured.inputs, inputs, strict=True):
            fixed[:rows] = given
            if rows < size:
                fixed[rows:].zero_()
        captured.graph.replay()
        # Copies, since the next graph of the pool may write there.
        return [output[:rows].clone() for output in captured.outputs]


def _capture(function: Callable[..., Outputs], inputs: list[Tensor]) -> _Captured:
    """Not by `torch.cuda.graph`, which empties the allocator's cache, for training to fill again."""
    device = inputs[0].device
    graph, last = torch.cuda.CUDAGraph(), _last_graph.get(device)
    with _on_side_stream(device):
        function(*inputs)  # compiles, and lets libraries set themselves up
        with torch.inference_mode(False):  # it makes tensors of the generator's that later captures write to
            graph.capture_begin(pool=last.pool() if last else None, capture_error_mode="thread_local")
        try:
            outputs = function(*inputs)
        finally:
            graph.capture_end()
    _last_graph[device] = graph
    return _Captured(graph, inputs, outputs)


@contextlib.contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def never_waiting() -> Iterator[None]:
    """Makes an error of any wait for the device. In a capture, one could leave the device's state half changed."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
