"""Calls reward functions in the present process, which is a worker unless `scoring.in_process` is set."""

import asyncio
import inspect
import os
import re
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from truestep.errors import Interrupted, UserError
from truestep.rewards.results import Failure, Logbook, Outcome, WrongResult, read_batch, read_single
from truestep.system.signals import LONGEST_WAIT_SECONDS, result_of
from truestep.user_files import without_module_names

_REQUESTS_TO_STOP = (Interrupted, KeyboardInterrupt, BdbQuit)
_TOOK_STRING_FOR_MESSAGES = re.compile("string indices must be integers|'str' object has no attribute 'get'")
_TOOK_MESSAGES_FOR_STRING = re.compile("'list' object has no attribute|(got|not) [\"']?list")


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
    def __init__(self, functions: Mapping[int, Callable[..., Any]]) -> None:
        self._functions = functions
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self, batch: CallBatch, report: Callable[[int, Outcome], None]) -> None:
        """Reports each call's outcome, by its place in the batch, as soon as there is one."""
        waiting = []
        for index, call in enumerate(batch):
            logbook = Logbook()
            loggers = {name: getattr(logbook, name) for name in call.loggers}
            try:
                with ending_forks():
                    result = self._functions[call.reward](**call.arguments, **loggers)
                    outcome: Outcome | None = None if inspect.isawaitable(result) else _read(result, call, logbook)
            except BaseException as error:
                outcome = _failure(error, call)
            if outcome is None:
                waiting.append(_finish(result, call, logbook, index, report))
            else:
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
        with ending_forks():
            outcome = _read(await awaitable, call, logbook)
    except BaseException as error:
        outcome = _failure(error, call)
    report(index, outcome)


@contextmanager
def ending_forks() -> Iterator[None]:
    """A child that the reward forked ends here, as a script's would at its end. Else it would answer calls too."""
    process, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        if os.getpid() == process:
            raise
        code = error.code if isinstance(error, SystemExit) else error
        status = code & 0xFF if isinstance(code, int) else int(code is not None)
        if not isinstance(code, int | None):
            traceback.print_exception(error)
    finally:
        if os.getpid() != process:
            with suppress(BaseException):
                sys.stdout.flush()
            os._exit(status)


def _read(result: Any, call: Call, logbook: Logbook) -> Outcome:
    return read_single(result) if call.per_sample else read_batch(result, len(call.positions), logbook)


def _failure(error: BaseException, call: Call) -> Failure:
    if isinstance(error, _REQUESTS_TO_STOP):
        raise error
    if isinstance(error, WrongResult):
        return Failure("misuse", str(error))
    if isinstance(error, UserError):
        return Failure("misuse", f"cannot go on: {str(error).rstrip('.')}")
    summary, lines = described(error)
    return Failure("error", f"raised {summary}{_form_hint(summary, call)}", lines)


def described(error: BaseException) -> tuple[str, str]:
    """In a line, and as a traceback of the user's own frames."""
    own_frames = error.__traceback__.tb_next if error.__traceback__ else None
    lines = traceback.format_exception(type(error), error, own_frames)
    summary = without_module_names(traceback.format_exception_only(error)[0]).strip()[:300]
    return summary, without_module_names("".join(lines)).rstrip()


def _form_hint(summary: str, call: Call) -> str:
    """For a function that was written for strings and got messages, or the reverse."""
    given = call.arguments.get("completions") or call.arguments.get("prompts") or [None]
    if isinstance(given[0], str) and _TOOK_STRING_FOR_MESSAGES.search(summary):
        return (
            ". `prompts` and `completions` hold strings here, because the row's `prompt` is a string. For message "
            "lists, name that column `question`"
        )
    if isinstance(given[0], list) and _TOOK_MESSAGES_FOR_STRING.search(summary):
        return (
            ". `prompts` and `completions` hold message lists here, as for every row whose `prompt` column is not a "
            "string. For the completions as strings, take the argument `texts`"
        )
    return ""


def _inside_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
