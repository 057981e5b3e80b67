"""Lets Megatron, which calls CUDA by name, compute on a CPU. Beside `devices.py`, only this names device types."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from truestep.system.devices import is_cpu


@contextlib.contextmanager
def cuda_calls_redirected(device: torch.device) -> Iterator[None]:
    """Does nothing on an accelerator. It ends with the block, so the rest of the process sees PyTorch as it is."""
    if not is_cpu(device):
        yield
        return
    streams: dict[str, Any] = {"Stream": _NoStream, "current_stream": _NoStream, "stream": contextlib.nullcontext}
    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", synchronize=lambda *_: None, **streams),
        _OnCpu(),
    ):
        yield


class _NoStream:
    """The dispatch of tokens to experts copies its counts on a stream of its own."""

    def wait_stream(self, _other: object) -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_NoStream":
        return self


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "type" and len(args) == 1 and not kwargs:  # the optimizer tells dtypes apart by this string
            return func(*args).replace("torch.", "torch.cuda.")
        if kwargs.get("device") in ("cuda", "npu"):
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs | ({"pin_memory": False} if "pin_memory" in kwargs else {}))
