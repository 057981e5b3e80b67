"""Turns the signals that end a run into an exception, and holds it back where state would be left half changed."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self, TypeVar

from truestep.errors import Interrupted

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A signal that reaches another thread, or comes just before a wait begins, does not end that wait, and Python runs its
# handler only afterwards. So a wait for a server's answer or for a reward is cut into waits of this length.
LONGEST_WAIT_SECONDS = 0.2

_REQUESTS = (signal.SIGINT, signal.SIGTERM)
# A closed terminal's, and those with which Slurm, LSF, Grid Engine and `ulimit -t` announce a kill.
_WARNINGS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


def stop_signals() -> list[signal.Signals]:
    """A warning that is ignored, as under `nohup`, or that the user's program handles, is left so."""
    handlers = {warning: signal.getsignal(warning) for warning in _WARNINGS}
    ours = [w for w, handler in handlers.items() if handler == signal.SIG_DFL or _is_ours(handler)]
    return [*_REQUESTS, *ours]


class StopSignals:
    """Does nothing off the main thread, where Python delivers no signals."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._old_handlers: dict[int, Any] = {}
        self._depth = 0
        self._noted: str | None = None
        self._held = self._let_in = self._was_requested = False

    def __enter__(self) -> Self:
        if _on_main_thread():
            self._old_handlers = {stop: signal.signal(stop, self._handle) for stop in stop_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        for stop, handler in self._old_handlers.items():
            signal.signal(stop, signal.SIG_DFL if handler is None else handler)
        self._old_handlers = {}

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A first signal is raised on leaving the outermost of these blocks, and a second request at once."""
        if not _on_main_thread():
            yield
            return
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if self._noted and not self._depth and not self._held:
            name, self._noted = self._noted, None
            raise Interrupted(name)

    def hold(self) -> None:
        """From now on a signal is only raised inside `let_in`. Ranks need that: they must all stop at one place."""
        self._held = True

    @contextmanager
    def let_in(self) -> Iterator[None]:
        if self._noted and self._held:
            raise Interrupted(self._noted)
        self._let_in = True
        try:
            yield
        finally:
            self._let_in = False

    def _handle(self, number: int, _: FrameType | None) -> None:
        name = signal.Signals(number).name
        # A terminal hangs up twice, and a scheduler's warning is followed by its SIGTERM. Neither is impatience.
        insists = number in _REQUESTS and self._was_requested
        self._was_requested |= number in _REQUESTS
        if os.getpid() != self._pid:  # a forked worker inherits the handler, but must stay easy to end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif self._held:
            self._noted = name
            if self._let_in:
                self._let_in = False
                raise Interrupted(name)
        elif (self._noted or _is_stopping()) and not insists:
            pass
        elif self._depth and not self._noted:
            self._noted = name
            logger.warning("%s: stopping at the next safe point.%s", name, how_to_hurry(name))
        else:
            self._noted = None
            raise Interrupted(name)


def how_to_hurry(name: str) -> str:
    return " Send it again to stop at once." if signal.Signals[name] in _REQUESTS else ""


def wait_for_all(futures: Iterable[Future[T]]) -> None:
    while futures := [future for future in futures if not future.done()]:
        wait(futures, LONGEST_WAIT_SECONDS)


def result_of(future: Future[T]) -> T:
    wait_for_all([future])
    return future.result()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_ours(handler: object) -> bool:
    return isinstance(getattr(handler, "__self__", None), StopSignals)


def _is_stopping() -> bool:
    error = sys.exception()
    while error and not isinstance(error, Interrupted):
        error = error.__context__
    return error is not None
