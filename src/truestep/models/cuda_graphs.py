"""Replays a function of rows as CUDA graphs, so that a call costs the host one launch."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from truestep.models.attention import FallBack, Unsupported
from truestep.system.devices import free_memory

_FEWEST_ROWS = 16
_ROOM_TO_CAPTURE = 4 * 2**30
Outputs = Sequence[Tensor]

# By device. It is kept, to keep alive the one pool that all graphs share: new pools would pile up.
_first_graph: dict[torch.device, Any] = {}


@dataclass(frozen=True)
class _Captured:
    graph: Any
    inputs: list[Tensor]
    outputs: Outputs


class Graphed:
    """Rows are padded with zeros to a power of two, and each such size is captured when it is first needed.

    A graph holds the addresses of all that `function` touches, so this must not outlive one round of sampling. Calling
    `function` twice on the same rows must do no harm. Destroying a graph can free a workspace that the others use,
    so outdated ones are kept, and once any has failed, none is replayed.
    """

    def __init__(self, function: Callable[..., Outputs], is_on: Callable[[], bool], fall_back: FallBack) -> None:
        self._function, self._is_on, self._fall_back = function, is_on, fall_back
        self._by_size: dict[int, _Captured] = {}
        self._outdated: list[Any] = []

    def __call__(self, *inputs: Tensor) -> Outputs:
        """[R, ...] each, and on the device."""
        if not self._is_on():
            return self._function(*inputs)
        try:
            return self._replay(inputs)
        except Exception as error:
            failure = error.with_traceback(None)
        outputs = self._function(*inputs)  # if this fails too, the graph was not the cause
        self._fall_back("cuda_graphs", failure)
        return outputs

    def forget(self) -> None:
        """After a tensor that `function` touches has been replaced."""
        self._outdated += [captured.graph for captured in self._by_size.values()]
        self._by_size = {}

    def _replay(self, inputs: Sequence[Tensor]) -> Outputs:
        rows = len(inputs[0])
        size = max(_FEWEST_ROWS, 1 << (rows - 1).bit_length())
        if size not in self._by_size:
            padded = [torch.cat([x, x.new_zeros(size - rows, *x.shape[1:])]) for x in inputs]
            self._by_size[size] = _capture(self._function, padded)
        captured = self._by_size[size]
        for fixed, given in zip(captured.inputs, inputs, strict=True):
            fixed[:rows] = given
            if rows < size:
                fixed[rows:].zero_()
        captured.graph.replay()
        # Copies, since the next graph of the pool may write there.
        return [output[:rows].clone() for output in captured.outputs]


def _capture(function: Callable[..., Outputs], inputs: list[Tensor]) -> _Captured:
    """Not by `torch.cuda.graph`, which always empties the allocator's cache, for training to fill again."""
    device = inputs[0].device
    if free_memory(device) < _ROOM_TO_CAPTURE:  # the allocator cannot free its cache during a capture
        torch.cuda.empty_cache()
    graph, first = torch.cuda.CUDAGraph(), _first_graph.get(device)
    pool = first.pool() if first else torch.cuda.graph_pool_handle()
    with _on_side_stream(device):
        expected = function(*inputs)  # it also compiles, and lets libraries set themselves up
        with torch.inference_mode(False):  # it makes tensors of the generator's that later captures write to
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            outputs = function(*inputs)
        finally:
            _end_capture(graph, device, pool)
        _first_graph.setdefault(device, graph)
        graph.replay()
        _check_alike(outputs, expected)
    return _Captured(graph, inputs, outputs)


def _end_capture(graph: Any, device: torch.device, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        with contextlib.suppress(RuntimeError):  # torch 2.11 leaves the allocator recording, unable to free its cache
            torch._C._cuda_endAllocateToPool(device.index, pool)
        raise


def _check_alike(replayed: Outputs, expected: Outputs) -> None:
    """With room for kernels that add up in no fixed order."""
    pairs = [
        (one.float().nan_to_num(), other.float().nan_to_num()) for one, other in zip(replayed, expected, strict=True)
    ]
    if not torch.stack([(one - other).norm() <= 0.05 * other.norm() for one, other in pairs]).all():
        raise Unsupported("a graph's replay differs from the operations that it recorded")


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
