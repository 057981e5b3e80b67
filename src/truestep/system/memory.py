"""Keeping memory, giving it back, and running out of it."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

import torch

from truestep.errors import RunFailed
from truestep.system.devices import best_device_type, device_limits, is_cpu


def keep_freed_memory(device: torch.device) -> None:
    """glibc hands large blocks back to the kernel, and each micro-batch then pays a page fault for every page of them.

    A head's chunks must still go back. Kept, each is hemmed in by small blocks and never used again, so memory would
    grow by several rows of logits for every token.
    """
    if is_cpu(device) and platform.libc_ver()[0] == "glibc":
        trim_threshold, mapping_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mapping_threshold, device_limits(device).logits_per_chunk * 15 // 16)  # a chunk's mask, in bytes


def release_freed_memory() -> None:
    gc.collect()
    if not is_cpu(device := torch.device(best_device_type())):
        torch.get_device_module(device).empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and any(s in str(error) for s in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextlib.contextmanager
def outside_update() -> Iterator[None]:
    """There, running out of memory cannot be met with smaller micro-batches, so it ends the run with a remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunFailed(
            "Out of memory outside an update. Lower sampler.max_rows or move the teacher (teacher.device), "
            "and the run resumes. Or, with the torch engine, train an adapter (model.lora) in a new output."
        ) from error
