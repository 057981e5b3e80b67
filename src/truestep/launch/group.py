"""Makes this process one of a run's ranks."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial

import torch.distributed as dist

from truestep.engines.config import BUILT_IN
from truestep.launch.layout import accelerators_here, is_started_as_rank, layout_here, trainer_accelerators
from truestep.launch.worker import INIT_METHOD
from truestep.recipes.recipe import Recipe
from truestep.system.devices import claim_device, collective_defaults, pick_device
from truestep.system.memory import outside_update
from truestep.system.ranks import Ranks
from truestep.system.signals import StopSignals


def join_ranks(recipe: Recipe) -> Ranks:
    """Joins the default process group, unless the program has done so already."""
    assert is_started_as_rank()
    layout, rank, local_rank = layout_here(recipe), int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    device = pick_device(recipe.model.device)
    for name, value in collective_defaults(device).items():
        os.environ.setdefault(name, value)
    free = trainer_accelerators(recipe, accelerators_here(recipe))
    backend = claim_device(device, free[local_rank] if free and device.index is None else device.index or 0)
    timeout = timedelta(minutes=recipe.cluster.timeout_minutes)
    if not dist.is_initialized():
        place = os.environ.get(INIT_METHOD, "env://")
        dist.init_process_group(backend, init_method=place, rank=rank, world_size=layout.ranks, timeout=timeout)
    group = _group_for_records(dist.group.WORLD, timeout)
    return Ranks(rank, layout.ranks, local_rank, layout.ranks_per_node, group, timeout)


@contextlib.contextmanager
def as_rank(recipe: Recipe, signals: StopSignals) -> Iterator[Ranks]:
    """For the length of a run: only rank 0 logs, and a stop signal takes effect where all ranks can stop."""
    ranks, logger = join_ranks(recipe), logging.getLogger("truestep")
    level = logger.level
    signals.hold()  # a single rank too, which may get a scheduler's signal and then the launcher's copy of it
    holds_all = recipe.engine.name not in BUILT_IN  # as another package's engine expects
    ranks = replace(ranks, working_alone=partial(_working_alone, signals), holds_all=holds_all)
    if not ranks.is_main:
        logger.setLevel(logging.ERROR)
    try:
        yield ranks
        ranks.gather(None)
    except BaseException as error:
        if ranks.all_raised(error):
            ranks.gather(None)  # a launcher ends all ranks once one has left, and rank 0 may still be writing
        raise
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _working_alone(signals: StopSignals) -> Iterator[None]:
    """No collective is under way, so whatever stops this rank can still be told to the others."""
    with signals.let_in(), outside_update():
        yield


@cache
def _group_for_records(_world: object, timeout: timedelta) -> object:
    return dist.new_group(backend="gloo", timeout=timeout)
