"""Takes many episodes forward at once. Each is a generator, which yields what it waits for and is sent the result."""

from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from truestep.interfaces import Stream
from truestep.records import Turn

T = TypeVar("T")
Play = Generator[Turn | Future[Any], Any, T]

_SECONDS_BETWEEN_LOOKS = 0.005


class _Ending(Future[Any]):
    """Of another task."""


@dataclass(eq=False)
class _Task:
    play: Play[Any]
    ending: _Ending
    awaited: Future[Any]
    waits_for: Literal["sampler", "environment", "task"]


class Schedule:
    def __init__(self, stream: Stream, is_fixed: bool) -> None:
        self._stream, self._is_fixed = stream, is_fixed
        self._tasks: list[_Task] = []

    def start(self, play: Play[T]) -> Future[T]:
        nothing = _Ending()
        nothing.set_result(None)
        self._tasks.append(_Task(play, _Ending(), nothing, "task"))
        return self._tasks[-1].ending

    def run(self) -> None:
        """Until all have ended, or the stream has stalled."""
        while self._tasks and not self._stream.is_stalled():
            ready = self._ready()
            for task in ready:
                self._resume(task)
            is_paused = self._is_fixed and self._awaited("environment")
            if not ready and (is_paused or not self._stream.work()):
                unanswered = [future for future in self._awaited("environment") if not future.done()]
                wait(unanswered or [Future()], _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED)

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
            task.awaited, task.waits_for = self._stream.add(wanted), "sampler"
        else:
            task.awaited, task.waits_for = wanted, "task" if isinstance(wanted, _Ending) else "environment"
