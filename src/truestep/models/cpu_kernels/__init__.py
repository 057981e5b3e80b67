"""Builds the kernels in this folder, where a C compiler is at hand, and calls those for decoding on tensors."""

import contextlib
import ctypes
import logging
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from ctypes import c_float, c_long, c_void_p
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.system.devices import is_cpu

logger = logging.getLogger(__name__)

_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
_MAX_ROWS = 64  # with more, the weights' way from memory counts for little, and torch's own product is as quick


class Kernels:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        library.linear.argtypes = [*[c_void_p] * 3, *[c_long] * 4]
        library.attend.argtypes = [*[c_void_p] * 9, c_float, *[c_long] * 10]
        library.adapt.argtypes = [*[c_void_p] * 5, *[c_long] * 5]
        library.attend_in_tree.argtypes = [*[c_void_p] * 5, c_long]
        library.attend_in_tree_backward.argtypes = [*[c_void_p] * 8, c_long, c_long]
        library.rms_norm.argtypes = [*[c_void_p] * 3, c_float, *[c_long] * 3]
        library.rms_norm_backward.argtypes = [*[c_void_p] * 5, c_float, *[c_long] * 3]
        library.swiglu.argtypes = [*[c_void_p] * 3, c_long, c_long]
        library.swiglu_backward.argtypes = [*[c_void_p] * 5, c_long, c_long]

    def linear(self, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        (outputs, width), shape = weight.shape, inputs.shape
        rows = inputs.numel() // width
        if not 0 < rows <= _MAX_ROWS or shape[-1] != width or inputs.dtype != torch.float32:
            return F.linear(inputs, weight, bias)
        inputs, result = inputs.contiguous(), inputs.new_empty((*shape[:-1], outputs))
        pointers = result.data_ptr(), inputs.data_ptr(), weight.data_ptr()
        self.library.linear(*pointers, rows, outputs, width, torch.get_num_threads())
        return result if bias is None else result.add_(bias)

    def adapt(self, outputs: Tensor, inputs: Tensor, down: Tensor, up: Tensor, adapters: Tensor) -> Tensor:
        """Adds each row's own adapter to the outputs, which are contiguous.

        down: [slots, rank, inputs]. up: [slots, rank, outputs]. adapters: [R, 2] int64, each row's slot and rank.
        """
        rows, (_, rank, width) = len(adapters), down.shape
        assert inputs.numel() == rows * width and outputs.numel() == rows * up.shape[2]
        inputs = inputs.contiguous()
        pointers = (x.data_ptr() for x in (outputs, inputs, down, up, adapters))
        self.library.adapt(*pointers, rows, up.shape[2], width, rank, torch.get_num_threads())
        return outputs

    def attend(
        self,
        new: Sequence[Tensor],
        pools: Sequence[Tensor],
        table: Tensor,
        rows: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Stores each row's new key and value, and attends. -> [R, 1, heads, D]

        new: query, key and value, [R, heads, 1, D]. The others are contiguous. pools: keys and values,
        [heads, pages, D]. table: int32. rows: int64, each beginning with its line of the table and its length so far.
        """
        query, key, value = (x.contiguous() for x in new)
        (count, heads, _, width), threads = key.shape, torch.get_num_threads()
        group, longest = query.shape[1] // heads, table.shape[1]
        outputs, scratch = (
            query.new_zeros(count, 1, heads * group, width),
            query.new_empty(threads, group, longest + 16),
        )
        self.library.attend(
            *(x.data_ptr() for x in (outputs, query, key, value, scratch, *pools, table, rows)),
            *(scale, count, rows.shape[1], heads, group, width, pools[0].shape[1], longest, window or longest),
            *(scratch.shape[2], threads),
        )
        return outputs


def kernels_for(*operands: Tensor) -> Kernels | None:
    """None unless all of these weights or caches suit the kernels, and those can be built."""
    for x in operands:
        is_plain = type(x) in (Tensor, nn.Parameter) and is_cpu(x.device) and x.dtype is torch.float32
        if not (is_plain and x.is_contiguous() and x.shape[-1] % 16 == 0):
            return None
    return None if torch.is_autocast_enabled("cpu") else build_kernels()


@cache
def build_kernels() -> Kernels | None:
    """Anew in each process, in about a second: a stored copy could be shared by machines with other instructions."""
    if sys.platform != "linux":  # elsewhere, a second OpenMP runtime beside torch's can abort the process
        return None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # NFS keeps a library that is in use
        sources, library = sorted(Path(__file__).parent.glob("*.c")), str(Path(folder, "cpu_kernels.so"))
        try:
            compiler = shlex.split(os.environ.get("CC") or "cc")
            subprocess.run(
                [*compiler, *_FLAGS, *sources, "-o", library, "-lm"], check=True, capture_output=True, timeout=120
            )
            return Kernels(ctypes.CDLL(library))
        except (OSError, ValueError, subprocess.SubprocessError):
            logger.info("This CPU would be faster with a C compiler that has OpenMP, as `cc` or in CC.")
            return None


@contextlib.contextmanager
def linear_kernels(module: nn.Module) -> Iterator[None]:
    """While this lasts, the module's linear layers give a few rows to the kernel. Their weights must stay in place."""
    layers = [layer for layer in module.modules() if type(layer) is nn.Linear and _is_plain(layer)]
    try:
        for layer in layers:
            if kernels := kernels_for(layer.weight):
                layer.forward = partial(kernels.linear, layer.weight, layer.bias)  # type: ignore[method-assign]
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _is_plain(layer: nn.Linear) -> bool:
    return type(layer.weight) is nn.Parameter and "forward" not in vars(layer) and len(layer.weight) % 4 == 0
