"""Moves an engine's tensors off its device for a while."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor, UntypedStorage

from truestep.errors import Interrupted, Unsavable
from truestep.system.memory import release_freed_memory


@contextlib.contextmanager
def offloaded(tensors: Iterable[Tensor]) -> Iterator[None]:
    """It is the storages that are emptied and filled again, so every view and every tie stays as it is."""
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    copies = []
    try:
        for storage in storages.values():
            if storage.resizable():  # a mapped file is not, and takes no memory of the device
                copies.append((storage, UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)
        release_freed_memory()
        yield
    except GeneratorExit:  # their owner was dropped while they were away
        copies.clear()
        raise
    finally:
        _bring_back(copies)


def _bring_back(copies: list[tuple[UntypedStorage, UntypedStorage]]) -> None:
    """A stop signal waits for this, since the checkpoint that follows it would read the emptied storages."""
    try:
        while copies:
            storage, copy = copies[-1]
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
            copies.pop()
    except (Interrupted, KeyboardInterrupt):
        _bring_back(copies)
        raise
    except (RuntimeError, MemoryError) as error:
        raise Unsavable(
            "The weights no longer fit the device that they had left. Free its memory, or lower "
            "sampler.memory_share, and the same command resumes from the last checkpoint."
        ) from error
