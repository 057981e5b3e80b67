"""Moves an engine's tensors off its device for a while."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from truestep.launch.devices import release_freed_memory


@contextlib.contextmanager
def parked(tensors: Iterable[Tensor]) -> Iterator[None]:
    """It is the storages that are emptied and filled again, so every view and every tie stays as it is."""
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    copies = []
    try:
        for storage in storages.values():
            if storage.resizable():  # a mapped file is not, and takes no memory of the device
                copies.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)
        release_freed_memory()
        yield
    finally:
        for storage, copy in copies:
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
