"""Starts a function on every rank, here or on Ray, and ends them all when one fails."""

import contextlib
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import cloudpickle

from truestep.errors import Interrupted, RunFailed, UserError
from truestep.launch.layout import Layout, layout_here
from truestep.launch.node import Ending, Node
from truestep.launch.worker import Job
from truestep.recipe import Recipe

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_SECONDS_FOR_OTHER_CAUSES = 3.0
_ERRORS: dict[str, type[BaseException]] = {error.__name__: error for error in (UserError, RunFailed, Interrupted)}
_LIKELIEST_CAUSE_FIRST = ("died", "bug", "RunFailed", "UserError", "Interrupted", "lost contact")


class Supervised(Protocol):
    def endings(self) -> list[Ending]: ...

    def ask_to_stop(self) -> None: ...


def launch(work: Callable[[], None], recipe: Recipe) -> None:
    """Returns when all ranks are done. Raises what ended the first that failed."""
    with _started(_pickled(work), recipe) as (nodes, layout):
        _supervise(nodes, layout.ranks)


def _started(job: bytes, recipe: Recipe) -> AbstractContextManager[tuple[Sequence[Supervised], Layout]]:
    if not recipe.cluster.address:
        return _started_here(job, recipe)
    from truestep.launch.ray_nodes import started_on_ray

    return started_on_ray(job, recipe)


@contextlib.contextmanager
def _started_here(job: bytes, recipe: Recipe) -> Iterator[tuple[Sequence[Supervised], Layout]]:
    layout = layout_here(recipe)
    with contextlib.closing(Node()) as node:
        node.start(job, layout, 0, node.meeting_place())
        yield [node], layout


def _supervise(nodes: Sequence[Supervised], ranks: int) -> None:
    stop: Interrupted | None = None
    try:
        endings = _wait(nodes, ranks)
    except Interrupted as first:  # a second one leaves at once, and the ranks are killed
        stop = first
        logger.warning("%s: the ranks stop at the next safe point. Send it again to stop at once.", first)
        for node in nodes:
            node.ask_to_stop()
        endings = _wait(nodes, ranks)
    if failures := [ending for ending in endings if ending.kind != "done"]:
        cause = min(failures, key=lambda ending: (_LIKELIEST_CAUSE_FIRST.index(ending.kind), ending.rank))
        raise stop if stop and cause.kind in ("died", "Interrupted", "lost contact") else _as_error(cause)


def _wait(nodes: Sequence[Supervised], ranks: int) -> list[Ending]:
    deadline = None
    while len(endings := [ending for node in nodes for ending in node.endings()]) < ranks:
        if deadline is None and any(ending.kind != "done" for ending in endings):
            deadline = time.monotonic() + _SECONDS_FOR_OTHER_CAUSES
        if deadline is not None and time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    return endings


def _as_error(ending: Ending) -> BaseException:
    resume = "The other ranks were ended. Run the same command to resume from the last checkpoint."
    if ending.kind in _ERRORS:
        return _ERRORS[ending.kind](ending.message)
    if ending.kind == "died":
        return RunFailed(f"Rank {ending.rank} {ending.message}. {resume}")
    if ending.kind == "lost contact":
        resume += " If a rank was only slow, raise cluster.timeout_minutes."
    return RunFailed(f"Rank {ending.rank} failed:\n{ending.message}{resume}")


def _pickled(work: Callable[[], None]) -> bytes:
    try:
        return pickle.dumps(Job(cloudpickle.dumps(work), [os.path.abspath(entry) for entry in sys.path], os.getcwd()))
    except Exception as error:
        raise UserError(
            f"The rewards and rows cannot be pickled for the ranks ({error}). Name the rewards as file.py:fn and keep "
            "plain data in the rows, or start this program with torchrun."
        ) from error
