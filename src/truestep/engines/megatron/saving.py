"""The optimizer's parts in the files that every engine reads. No function here is collective."""

from collections.abc import Iterator
from pathlib import Path

import torch

from truestep.engines.megatron.optimizer import ShardedOptimizer
from truestep.engines.megatron.placement import Shapes, Shards, by_name
from truestep.engines.optimizer import MOMENTS
from truestep.engines.storage import Shard, load_tensors, save_tensors
from truestep.system.ranks import Ranks


def save_masters(optimizer: ShardedOptimizer, folder: Path, ranks: Ranks) -> None:
    _save(optimizer.shards(lambda part: part.master), folder, ranks)


def save_state(optimizer: ShardedOptimizer, folder: Path, ranks: Ranks) -> None:
    steps = [
        (f"{name}.step", Shard.of(optimizer.state(part)["step"].clone()))
        for part in optimizer.parts
        for name, shard in part.placement.shards(part.master, part.start)
        if not part.placement.is_copy and not any(shard.offsets)  # so one rank writes it
    ]
    _save([*_moments(optimizer, copies=False), *steps], folder, ranks)


def load_masters_and_state(optimizer: ShardedOptimizer, shapes: Shapes, checkpoint: Path) -> None:
    _load(optimizer.shards(lambda part: part.master, copies=True), shapes, checkpoint / "weights")
    steps = {f"{name}.step": Shard.of(torch.zeros(())) for name in shapes}
    stored = {f"{name}.{kind}": shape for name, shape in shapes.items() for kind in MOMENTS} | dict.fromkeys(steps, ())
    _load([*_moments(optimizer, copies=True), *steps.items()], stored, checkpoint / "optimizer")
    for part in optimizer.parts:
        optimizer.state(part)["step"].copy_(steps[f"{part.placement.slices[0].name}.step"].block)


def _moments(optimizer: ShardedOptimizer, copies: bool) -> Iterator[tuple[str, Shard]]:
    for kind in MOMENTS:
        for name, shard in optimizer.shards(lambda part: optimizer.state(part)[kind], copies):  # noqa: B023
            yield f"{name}.{kind}", shard


def _save(shards: Shards, folder: Path, ranks: Ranks) -> None:
    for turn, blocks in enumerate(_turns(shards)):
        save_tensors(blocks, folder, rank=turn * ranks.size + ranks.rank)


def _load(shards: Shards, shapes: Shapes, folder: Path) -> None:
    # Asking for an empty block of every tensor makes each rank check the whole folder against the model.
    nothing = {name: Shard(torch.empty((0,) * len(s)), (0,) * len(s), s) for name, s in shapes.items()}
    load_tensors({name: [empty] for name, empty in nothing.items()} | by_name(shards), folder)


def _turns(shards: Shards) -> Iterator[dict[str, Shard]]:
    """A file holds one block of a tensor, and a rank may have several."""
    grouped = by_name(shards)
    for turn in range(max(map(len, grouped.values()), default=0)):
        yield {name: blocks[turn] for name, blocks in grouped.items() if turn < len(blocks)}
