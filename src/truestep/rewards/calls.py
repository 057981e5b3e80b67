"""Calls reward functions in the present process, which is a worker unless `scoring.in_process` is set."""

import asyncio
import inspect
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from truestep.errors import Interrupted, UserError
from truestep.rewards.results import Failure, Logbook, Outcome, WrongResult, read_batch, read_single
from truestep.system.signals import LONGEST_WAIT_SECONDS, result_of

_REQUESTS_TO_STOP = (Interrupted, KeyboardInterrupt, BdbQuit)


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that rewards use for schedules."""

    global_step: int
    """Steps finished, so 0 during the first."""
    max_steps: int


@dataclass(frozen=True)
class Call:
    reward: int
    """Its place in the recipe's list."""
    positions: tuple[int, ...]
    """Of its samples, in the step."""
    arguments: dict[str, Any]
    per_sample: bool
    loggers: tuple[str, ...]
    """The methods of `Logbook` that the function takes as arguments."""
    seed: int


CallBatch = Sequence[Call]
"""Calls of one reward that run at the same time. Only an async reward has more than one."""


class Caller:
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self._functions = functions
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self, batch: CallBatch, report: Callable[[int, Outcome], None]) -> None:
        """Reports each call's outcome, by its place in the batch, as soon as there is one."""
        waiting = []
        for index, call in enumerate(batch):
            logbook = Logbook()
            loggers = {name: getattr(logbook, name) for name in call.loggers}
            try:
                result = self._functions[call.reward](**call.arguments, **loggers)
                if inspect.isawaitable(result):
                    waiting.append(_finish(result, call, logbook, index, report))
                    continue
                outcome = _read(result, call, logbook)
            except BaseException as error:
                outcome = _failure(error)
            report(index, outcome)
        if waiting:
            self._await_all(waiting)

    def close(self) -> None:
        if self._loop is not None and not self._loop.is_running():
            self._loop.close()
        self._loop = None

    def _await_all(self, waiting: list[Coroutine[Any, Any, None]]) -> None:
        async def together() -> None:
            calls = asyncio.gather(*waiting)
            while not calls.done():
                await asyncio.wait([calls], timeout=LONGEST_WAIT_SECONDS)
            await calls

        # One loop for good, since an HTTP client that a reward keeps is bound to the loop that first used it.
        self._loop = self._loop or asyncio.new_event_loop()
        if not _inside_a_loop():
            self._loop.run_until_complete(together())
            return
        thread = ThreadPoolExecutor(1)  # a notebook's own loop occupies this thread
        try:
            result_of(thread.submit(self._loop.run_until_complete, together()))
        finally:
            thread.shutdown(wait=False)


async def _finish(
    awaitable: Any, call: Call, logbook: Logbook, index: int, report: Callable[[int, Outcome], None]
) -> None:
    try:
        outcome = _read(await awaitable, call, logbook)
    except BaseException as error:
        outcome = _failure(error)
    report(index, outcome)


def _read(result: Any, call: Call, logbook: Logbook) -> Outcome:
    return read_single(result) if call.per_sample else read_batch(result, len(call.positions), logbook)


def _failure(error: BaseException) -> Failure:
    if isinstance(error, _REQUESTS_TO_STOP):
        raise error
    if isinstance(error, WrongResult):
        return Failure("misuse", str(error))
    if isinstance(error, UserError):
        return Failure("misuse", f"cannot go on: {str(error).rstrip('.')}")
    own_frames = error.__traceback__.tb_next if error.__traceback__ else None
    lines = traceback.format_exception(type(error), error, own_frames)
    summary = traceback.format_exception_only(error)[0].strip()[:300]
    return Failure("error", f"raised {summary}", "".join(lines).rstrip())


def _inside_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
