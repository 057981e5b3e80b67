"""Named tensors on disk, through `torch.distributed.checkpoint`, as safetensors: no pickle is written or read.

Every engine stores Hugging Face's names and shapes, each rank its own blocks, so any layout reads any other's.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import planner as plans
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from truestep.errors import UserError

_FILE_BYTES = 2**27  # the writer holds a whole file in memory


@dataclass(frozen=True)
class Shard:
    """A block of a larger tensor."""

    block: Tensor
    offsets: tuple[int, ...]
    whole_shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: "Tensor | Shard") -> "Shard":
        return tensor if isinstance(tensor, Shard) else cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape))

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(self.offsets), self.block.shape)

    def region(self, whole: Tensor) -> Tensor:
        return whole[tuple(slice(at, at + size) for at, size in zip(self.offsets, self.block.shape, strict=True))]


def save_tensors(tensors: Mapping[str, Tensor | Shard], folder: Path, rank: int | None = None) -> None:
    """No collective. Ranks that write to one folder give their `rank`, and between them each block once."""
    shards = {name: shard for name, tensor in tensors.items() if (shard := Shard.of(tensor)).block.numel()}
    files, written = {}, 0
    for name, shard in shards.items():
        files[name] = written // _FILE_BYTES + 1
        written += shard.block.nbytes
    with _in_one_process():
        dcp.save({}, storage_writer=_Writer(folder, files, rank), planner=_SavePlanner(shards), no_dist=True)


def load_tensors(into: Mapping[str, Tensor | Shard | list[Shard]], folder: Path) -> None:
    """No collective. The folder must hold no tensor beside these."""
    stored = Stored(folder)
    stored.check({name: _shards(value)[0].whole_shape for name, value in into.items()})
    stored.load(into)


class Stored:
    """A folder of tensors, whose headers are read once."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._reader = folder, dcp.HuggingFaceStorageReader(str(folder))
        metadata = self._reader.read_metadata()
        self._reader.read_metadata = lambda: metadata  # type: ignore[method-assign]
        self._entries: dict[str, Any] = metadata.state_dict_metadata

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, entry in self._entries.items():
            if sum(chunk.sizes.numel() for chunk in entry.chunks) < entry.size.numel():
                raise UserError(
                    f"{self._folder} lacks a part of {name}, as if one rank's file were missing. Copy all of its files "
                    "again, or remove it so that the run resumes from the one before."
                )
        if odd := sorted(
            dict({name: tuple(entry.size) for name, entry in self._entries.items()}.items() ^ shapes.items())
        ):
            raise UserError(
                f"{self._folder} was saved from another model: it differs in {odd[0]} and {len(odd) - 1} more tensors. "
                "Use the model that the run started from, or a new output."
            )

    def load(self, into: Mapping[str, Tensor | Shard | list[Shard]]) -> None:
        planner = _LoadPlanner({name: _shards(value) for name, value in into.items()}, self._entries)
        with _in_one_process():
            dcp.load({}, storage_reader=self._reader, planner=planner, no_dist=True)


def _shards(value: Tensor | Shard | list[Shard]) -> list[Shard]:
    return value if isinstance(value, list) else [Shard.of(value)]


class _Writer(dcp.HuggingFaceStorageWriter):
    def __init__(self, folder: Path, files: dict[str, int], rank: int | None) -> None:
        super().__init__(str(folder), fqn_to_index_mapping=files, save_distributed=rank is not None)
        self._file_rank = {} if rank is None else {"shard_index": rank + 1}

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        (plan,) = super().prepare_global_plan(plans)
        return [dataclasses.replace(plan, storage_data=plan.storage_data | self._file_rank)]


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__()
        self._shards = shards

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan([_write_item(name, shard) for name, shard in self._shards.items()])

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return all_plans, dcp.Metadata({})  # safetensors files describe themselves

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._shards[write_item.index.fqn].block.detach().contiguous()


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, shards: Mapping[str, list[Shard]], entries: Mapping[str, Any]) -> None:
        super().__init__()
        self._shards, self._entries = shards, entries

    def create_local_plan(self) -> dcp.LoadPlan:
        chunks = {name: [shard.chunk for shard in its] for name, its in self._shards.items()}
        reads = (create_read_items_for_chunk_list(name, self._entries[name], its) for name, its in chunks.items())
        return dcp.LoadPlan([item for items in reads for item in items])

    def lookup_tensor(self, index: dcp.metadata.MetadataIndex) -> Tensor:
        return self._shards[index.fqn][index.index or 0].block.detach()


def _write_item(name: str, shard: Shard) -> dcp.WriteItem:
    data = plans.TensorWriteData(
        shard.chunk, dcp.metadata.TensorProperties(shard.block.dtype), torch.Size(shard.whole_shape)
    )
    return dcp.WriteItem(dcp.metadata.MetadataIndex(name, shard.offsets), plans.WriteItemType.SHARD, tensor_data=data)


@contextlib.contextmanager
def _in_one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:  # wraps whatever went wrong on each rank, signals too
            raise next(iter(error.failures.values()))[0] from None
