"""The one module that knows device types."""

import contextlib
import os
import platform
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch

from truestep.errors import UserError

_DTYPES = {
    "fp32": torch.float32,
    "float32": torch.float32,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "fp64": torch.float64,
    "float64": torch.float64,
}


@dataclass(frozen=True)
class _Accelerator:
    backend: str
    ray_resource: str
    visible: str  # the variable that lists those a process sees


_FOR_RANKS = {
    "cuda": _Accelerator("nccl", "GPU", "CUDA_VISIBLE_DEVICES"),
    "npu": _Accelerator("hccl", "NPU", "ASCEND_RT_VISIBLE_DEVICES"),
}


@dataclass(frozen=True)
class DeviceLimits:
    """How much work at once keeps a kind of device busy. More would only take memory."""

    tokens_per_pass: int
    decoding_rows: int
    logits_per_chunk: int
    tokens_ahead: int = 0  # that a sequence draws before the host waits for any of them


def device_limits(device: torch.device) -> DeviceLimits:
    if is_cpu(device):
        return DeviceLimits(1536, 64, 2**24)
    logits = min(2**28, total_memory(device) // 320)  # a chunk takes about 20 bytes for each
    return DeviceLimits(8192, 512, logits, tokens_ahead=31 if can_pin_memory(device) else 0)


def best_device_type() -> str:
    """`torch_npu`, where it is installed, registers itself when torch is imported."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator and accelerator.type in (*_FOR_RANKS, "mps") else "cpu"


def count_accelerators(device: torch.device) -> int:
    """Of that kind, on this machine. 0 for a kind that ranks cannot have one each of."""
    return torch.get_device_module(device.type).device_count() if device.type in _FOR_RANKS else 0


def claim_device(device: torch.device, index: int) -> str:
    """Makes accelerator `index` the one that `auto` means in this process. Returns the backend for its collectives."""
    if device.type == "mps":
        raise UserError("model.device: mps has no collectives. Use the torch engine on one rank, or model.device=cpu.")
    if device.type not in _FOR_RANKS:
        return "gloo"
    torch.get_device_module(device.type).set_device(index)
    return f"cpu:gloo,{device.type}:{_FOR_RANKS[device.type].backend}"


def keeping_device(name: str) -> Callable[[], object]:
    """For a new thread to call. It would else take `auto` for the first accelerator, whichever this one has claimed."""
    if not count_accelerators(device := pick_device(name)):
        return tuple
    return partial(claim_device, device, torch.empty(0, device=device).device.index)


def collective_defaults(device: torch.device) -> dict[str, str]:
    """The variables to default in a process, before it forms a group on that kind of device."""
    if not is_ascend(device):
        return {}
    return {
        "HCCL_HOST_SOCKET_PORT_RANGE": "auto",  # with HCCL's fixed ports, a rank and a server could not share an NPU
        "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
        "HCCL_CONNECT_TIMEOUT": "1500",  # its own 120 s are too few while a peer compiles kernels
    }


def ray_resource(device_name: str, offered: Collection[str]) -> str | None:
    """What Ray calls the accelerator that `device_name` asks for, of those `offered`. None: CPUs."""
    fitting = [kind.ray_resource for name, kind in _FOR_RANKS.items() if device_name in ("auto", name)]
    return next((resource for resource in fitting if resource in offered or device_name != "auto"), None)


def showing_only(device: torch.device, indices: Sequence[int]) -> dict[str, str]:
    """The environment of a process that is to see only these of the accelerators that this one sees."""
    variable = _FOR_RANKS[device.type].visible
    seen = os.environ[variable].split(",") if os.environ.get(variable) else None
    return {variable: ",".join(seen[index].strip() if seen else str(index) for index in indices)}


def is_ascend(device: torch.device) -> bool:
    return device.type == "npu"


def can_pin_memory(device: torch.device) -> bool:
    return device.type in _FOR_RANKS


def pick_device(name: str, key: str = "model.device") -> torch.device:
    present = best_device_type()
    numbered = [f"{present}:{index}" for index in range(count_accelerators(torch.device(present)))]
    names = [*dict.fromkeys(["cpu", present]), *numbered]
    if name != "auto" and name not in names:
        raise UserError(f"{key}: this machine has no device '{name}'. Use auto or {' or '.join(names)}.")
    return torch.device(present if name == "auto" else name)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        if _DTYPES[name].itemsize > widest_float(device).itemsize:
            raise UserError(f"dtype {name}: the device {device} lacks it. Use fp32, or the device cpu.")
        return _DTYPES[name]
    return torch.bfloat16 if has_bf16_units(device) else torch.float32


def keep_fp32_exact(device: torch.device, dtype: torch.dtype) -> None:
    """By default a convolution, such as a vision tower's first layer, rounds fp32 to TF32 or HF32."""
    if dtype == torch.float32 and is_cuda(device):
        torch.backends.cudnn.allow_tf32 = False
    elif dtype == torch.float32 and is_ascend(device):
        torch.get_device_module(device.type).conv.allow_hf32 = False


def has_bf16_units(device: torch.device) -> bool:
    return device.type == "npu" or (is_cuda(device) and torch.cuda.get_device_capability(device)[0] >= 8)


def has_little_shared_memory(device: torch.device) -> bool:
    """A consumer's GPU has about 100 KB for a block of threads, and a data centre's at least 160."""
    return is_cuda(device) and torch.cuda.get_device_capability(device) not in ((8, 0), (9, 0), (10, 0), (10, 3))


def describe(device: torch.device) -> str:
    if device.type in _FOR_RANKS:
        name = torch.get_device_module(device.type).get_device_name(device)
    else:
        name = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return f"{device}: {name}, {total_memory(device) / 1e9:.0f} GB"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in ("mps", "npu") else torch.float64


def total_memory(device: torch.device) -> int:
    """Batch sizes follow this, not free memory, so that a resumed run rounds as the unbroken one would."""
    if device.type in _FOR_RANKS:
        return torch.get_device_module(device.type).get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    with contextlib.suppress(OSError, ValueError):
        return min(psutil.virtual_memory().total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return psutil.virtual_memory().total


def free_memory(device: torch.device) -> int:
    if device.type in _FOR_RANKS:
        return torch.get_device_module(device.type).mem_get_info(device)[0]
    return min(total_memory(device), psutil.virtual_memory().available)


def fuses_grouped_heads(query: torch.Tensor, value: torch.Tensor, has_dense_mask: bool) -> bool:
    """Whether attention has a fused kernel for fewer key heads than query heads. Without one it keeps every score."""
    if query.device.type != "cuda":
        return query.device.type in ("cpu", "npu")
    suits_flash = query.dtype.itemsize == 2 and not has_dense_mask and query.shape[-1] == value.shape[-1] <= 256
    return suits_flash and has_bf16_units(query.device)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without waiting for the device's queue, where pinned memory allows that."""
    if can_pin_memory(device) and is_cpu(tensor.device):
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def fetch(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """On the CPU, after one wait for the device however many they are."""
    copies = [tensor.to("cpu", non_blocking=can_pin_memory(tensor.device)) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if can_pin_memory(tensor.device)}:
        torch.get_device_module(device.type).current_stream(device).synchronize()
    return copies


def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


@contextlib.contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """On a CPU, makes scattered sums add up in a fixed order. Accelerators pay too much for that."""
    before = torch.get_deterministic_debug_mode()
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    if device.type == "cpu":
        torch.set_deterministic_debug_mode(max(before, 1))
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
        torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
