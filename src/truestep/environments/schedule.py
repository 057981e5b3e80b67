"""Takes many episodes forward at once. Each is a generator, which yields what it waits for and is sent the result."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from truestep.interfaces import Stream
from truestep.records import Turn

T = TypeVar("T")
Play = Generator[Turn | Future[Any], Any, T]

_SECONDS_BETWEEN_LOOKS = 0.005


class Ending(Future[Any]):
    """Of another task."""


@dataclass(eq=False)
class _Task:
    play: Play[Any]
    ending: Ending
    awaited: Future[Any]
    waits_for: Literal["sampler", "environment", "task"]


class Schedule:
    def __init__(self, stream: Stream, is_fixed: bool, lanes: int) -> None:
        self.stream, self._is_fixed, self._free_lanes = stream, is_fixed, lanes
        self._tasks: list[_Task] = []
        self._queued: deque[tuple[Play[Any], Future[Any]]] = deque()

    def queue(self, play: Play[T]) -> Future[T]:
        """It starts when a lane is free."""
        self._queued.append((play, Future()))
        if self._free_lanes:
            self._free_lanes -= 1
            self.start(self._lane())
        return self._queued[-1][1]

    def start(self, play: Play[T]) -> Future[T]:
        nothing = Ending()
        nothing.set_result(None)
        self._tasks.append(_Task(play, Ending(), nothing, "task"))
        return self._tasks[-1].ending

    def run(self, until: Callable[[], bool] | None = None, pause: float = _SECONDS_BETWEEN_LOOKS) -> None:
        """By default, until all have ended. It also stops if the stream has stalled."""
        while not ((until() if until else not self._tasks) or self.stream.is_stalled()):
            ready = self._ready()
            for task in ready:
                self._resume(task)
            is_paused = self._is_fixed and self._awaited("environment")
            if not ready and (is_paused or not self.stream.work()):
                unanswered = [future for future in self._awaited("environment") if not future.done()]
                wait(unanswered or [Future()], pause, FIRST_COMPLETED)

    def _lane(self) -> Play[None]:
        while self._queued:
            play, ending = self._queued.popleft()
            ending.set_result((yield from play))
        self._free_lanes += 1

    def _ready(self) -> list[_Task]:
        """On the fixed schedule all environments answer, and then all turns are drawn, so timing decides nothing."""
        ready = [task for task in self._tasks if task.awaited.done()]
        if not self._is_fixed:
            return ready
        if after_tasks := [task for task in ready if task.waits_for == "task"]:
            return after_tasks
        phase = "environment" if self._awaited("environment") else "sampler"
        due = [task for task in self._tasks if task.waits_for == phase]
        return due if all(task.awaited.done() for task in due) else []

    def _awaited(self, waits_for: str) -> list[Future[Any]]:
        return [task.awaited for task in self._tasks if task.waits_for == waits_for]

    def _resume(self, task: _Task) -> None:
        try:
            wanted = task.play.send(task.awaited.result())
        except StopIteration as stop:
            self._tasks.remove(task)
            task.ending.set_result(stop.value)
            return
        if isinstance(wanted, Turn):
            task.awaited, task.waits_for = self.stream.add(wanted), "sampler"
        else:
            task.awaited, task.waits_for = wanted, "task" if isinstance(wanted, Ending) else "environment"
