"""Starts a function on every rank, here or on Ray, and ends them all when one fails."""

import contextlib
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import cloudpickle

from truestep.errors import Interrupted, RunFailed, UserError
from truestep.launch.layout import layout_here
from truestep.launch.node import ExitStatus, Node
from truestep.launch.worker import Entrypoint
from truestep.recipes.recipe import Recipe
from truestep.system.signals import how_to_hurry

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_SECONDS_FOR_OTHER_CAUSES = 3.0
_ERRORS: dict[str, type[BaseException]] = {error.__name__: error for error in (UserError, RunFailed, Interrupted)}
_LIKELIEST_CAUSE_FIRST = ("died", "bug", "RunFailed", "UserError", "Interrupted", "lost contact")


class Supervised(Protocol):
    def exits(self) -> list[ExitStatus]: ...

    def ask_to_stop(self) -> None: ...


def launch(work: Callable[[], None], recipe: Recipe) -> None:
    """Returns when all ranks are done. Raises what ended the first that failed."""
    entrypoint = _pickled(work)
    if recipe.cluster.address:
        from truestep.launch.ray_nodes import started_on_ray

        with started_on_ray(entrypoint, recipe) as (nodes, layout):
            return _supervise(nodes, layout.ranks)
    with contextlib.closing(Node()) as node:
        node.start(entrypoint, layout := layout_here(recipe), 0, node.init_method())
        return _supervise([node], layout.ranks)


def _supervise(nodes: Sequence[Supervised], ranks: int) -> None:
    stop: Interrupted | None = None
    try:
        exits = _wait(nodes, ranks)
    except Interrupted as first:  # a second one leaves at once, and the ranks are killed
        stop = first
        logger.warning("%s: the ranks stop at the next safe point.%s", first, how_to_hurry(str(first)))
        for node in nodes:
            node.ask_to_stop()
        exits = _wait(nodes, ranks)
    if failures := [status for status in exits if status.kind != "done"]:
        cause = min(failures, key=lambda status: (_LIKELIEST_CAUSE_FIRST.index(status.kind), status.rank))
        raise stop if stop and cause.kind in ("died", "Interrupted", "lost contact") else _as_error(cause)


def _wait(nodes: Sequence[Supervised], ranks: int) -> list[ExitStatus]:
    deadline = None
    while len(exits := [status for node in nodes for status in node.exits()]) < ranks:
        if deadline is None and any(status.kind != "done" for status in exits):
            deadline = time.monotonic() + _SECONDS_FOR_OTHER_CAUSES
        if deadline is not None and time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    return exits


def _as_error(status: ExitStatus) -> BaseException:
    resume = "The other ranks were ended. Run the same command to resume from the last checkpoint."
    if status.kind in _ERRORS:
        return _ERRORS[status.kind](status.message)
    if status.kind == "died":
        return RunFailed(f"Rank {status.rank} {status.message}. {resume}")
    if status.kind == "lost contact":
        resume += " If a rank was only slow, raise cluster.timeout_minutes."
    return RunFailed(f"Rank {status.rank} failed:\n{status.message}{resume}")


def _pickled(work: Callable[[], None]) -> bytes:
    try:
        return pickle.dumps(Entrypoint(cloudpickle.dumps(work), list(map(os.path.abspath, sys.path)), os.getcwd()))
    except Exception as error:
        raise UserError(
            f"The rewards and rows cannot be pickled for the ranks ({error}). Name the rewards as file.py:fn and keep "
            "plain data in the rows, or start this program with torchrun."
        ) from error
