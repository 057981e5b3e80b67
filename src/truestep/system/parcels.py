"""Sends each rank records of its own, in one collective. Their tensors travel as the bytes that they hold."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def exchange(parcels: Sequence[T], rank: int, group: Any) -> list[T]:
    """What a rank addresses to itself is not copied."""
    stream, ends = io.BytesIO(), [0]
    for to, parcel in enumerate(parcels):
        _Pickler(stream, protocol=5).dump(None if to == rank else parcel)
        ends.append(stream.tell())
    sizes = torch.tensor(ends).diff()
    dist.all_to_all_single(coming := torch.empty_like(sizes), sizes, group=group)
    sent, received = (
        torch.frombuffer(stream.getbuffer(), dtype=torch.uint8),
        torch.empty(int(coming.sum()), dtype=torch.uint8),
    )
    dist.all_to_all_single(received, sent, coming.tolist(), sizes.tolist(), group=group)
    parts = enumerate(received.split(coming.tolist()))
    return [parcels[rank] if sender == rank else pickle.loads(part.numpy().data) for sender, part in parts]


class _Pickler(pickle.Pickler):
    """By itself, torch writes an archive for each tensor, with all the storage that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return NotImplemented
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
        return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _tensor(content: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = content
    return tensor
