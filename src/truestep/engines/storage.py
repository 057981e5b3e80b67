"""Named tensors on disk, through `torch.distributed.checkpoint`, as safetensors: no pickle is written or read."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor

from truestep.errors import UserError

_FILE_BYTES = 2**27  # the writer holds a whole file in memory


def save_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    files, written = {}, 0
    for name, tensor in tensors.items():
        files[name] = written // _FILE_BYTES + 1
        written += tensor.nbytes
    with _in_one_process():
        writer = dcp.HuggingFaceStorageWriter(str(folder), fqn_to_index_mapping=files)
        dcp.save({name: tensor.detach() for name, tensor in tensors.items()}, storage_writer=writer, no_dist=True)


def load_tensors(into: Mapping[str, Tensor], folder: Path) -> None:
    reader = dcp.HuggingFaceStorageReader(str(folder))
    stored = {name: getattr(entry, "size", None) for name, entry in reader.read_metadata().state_dict_metadata.items()}
    if odd := sorted(dict(stored.items() ^ {name: tensor.shape for name, tensor in into.items()}.items())):
        raise UserError(
            f"{folder} was saved from another model: it differs in {odd[0]} and {len(odd) - 1} more tensors. "
            "Use the model that the run started from, or a new output."
        )
    with _in_one_process():
        dcp.load({name: tensor.detach() for name, tensor in into.items()}, storage_reader=reader, no_dist=True)


@contextlib.contextmanager
def _in_one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:  # wraps whatever went wrong on each rank, signals too
            raise next(iter(error.failures.values()))[0] from None
