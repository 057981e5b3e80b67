"""Runs a host's jobs: sync code on the main thread, where signals and SQLite expect it, and async code on one loop."""

import asyncio
import inspect
import math
import os
import pickle
import signal
import threading
import traceback
from bdb import BdbQuit
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from truestep.environments.described import WrongArguments
from truestep.environments.host import Host, Work
from truestep.errors import Interrupted
from truestep.rewards.calls import described, ending_forks
from truestep.rewards.results import Failure, WrongResult, timed_out
from truestep.rewards.worker import seed_everything
from truestep.system.signals import result_of
from truestep.user_files import without_module_names

SECONDS_TO_CLOSE = 30
SECONDS_TO_STOP = 5
WAITS = "waits"  # a worker's word for a job that has gone to its loop, so that it can take the next


@dataclass(frozen=True)
class Job:
    method: Callable[..., Work]  # of `Host`
    arguments: tuple[Any, ...]
    seconds: float  # infinite for one whose caller keeps the time
    seed: int = 0


@dataclass(frozen=True)
class Raised(Failure):
    message: str = ""  # for the model


class _TimedOut(BaseException):
    """Not an `Exception`, so that a tool's own handler lets it through."""


class JobRunner:
    def __init__(self, host: Host, has_deadlines: bool) -> None:
        self._host, self._has_deadlines = host, has_deadlines
        self.loop = asyncio.new_event_loop()
        self._waiting: dict[Future[Any], Job] = {}
        self._thread = threading.Thread(target=self.loop.run_forever, name="truestep-tools", daemon=True)
        self._thread.start()

    def run(self, job: Job) -> Future[Any]:
        """Its result is the job's, or a `Failure`."""
        done: Future[Any] = Future()
        seconds = job.seconds if self._has_deadlines and job.seconds < math.inf else None
        try:
            with ending_forks(), _deadline(seconds):
                work = job.method(self._host, *job.arguments)
                if inspect.isawaitable(result := work.call()):
                    done = asyncio.run_coroutine_threadsafe(_finish(result, work, seconds), self.loop)
                    self._waiting[done] = job
                    done.add_done_callback(self._waiting.pop)
                    return done
                outcome = work.read(result)
        except (Interrupted, KeyboardInterrupt, BdbQuit):
            raise
        except BaseException as error:
            outcome = _failure(error, job.seconds)
        done.set_result(outcome)
        return done

    def let_loop_catch_up(self) -> None:
        """An async call that never awaits then holds its worker as a sync one does, and the next goes to another."""
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self.loop).result()

    def close(self) -> None:
        if self._thread.is_alive():
            # An agent's key is dead by now, so it ends by itself, and can clean up.
            wait([future for future, job in self._waiting.copy().items() if job.seconds == math.inf], SECONDS_TO_STOP)
            for waiting in self._waiting.copy():
                waiting.cancel()
            result_of(self.run(Job(Host.close, (), SECONDS_TO_CLOSE)))
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()


def serve(channel: Connection) -> None:
    """The program of a worker. SIGTERM breaks off what it is doing, and it then closes its environments."""
    try:
        runner = JobRunner(pickle.loads(channel.recv_bytes())(), has_deadlines=True)
    except (Exception, SystemExit) as error:
        channel.send(without_module_names(traceback.format_exception_only(error)[0]).strip())
        return
    lock = threading.Lock()

    def send(message: Any) -> None:
        with lock, suppress(OSError):
            channel.send_bytes(cloudpickle.dumps(message))

    def answer(number: int, done: Future[Any]) -> None:
        if not done.cancelled():
            send((number, done.result()))

    try:
        signal.signal(signal.SIGTERM, _interrupt)
        send(os.getpid())
        while message := channel.recv_bytes():
            number, job = pickle.loads(message)
            seed_everything(job.seed)
            if not (done := runner.run(job)).done():
                if job.seconds < math.inf:  # or no deadline would end the wait
                    runner.let_loop_catch_up()
                send((number, WAITS))
            done.add_done_callback(partial(answer, number))
    except Interrupted:
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        runner.close()


def _interrupt(*_: object) -> None:
    raise Interrupted("SIGTERM")


@contextmanager
def _deadline(seconds: float | None) -> Iterator[None]:
    """A call that sets an alarm of its own, or never returns to Python, is left to the trainer's deadline."""

    def time_out(*_: object) -> None:
        raise _TimedOut

    if seconds is None:
        yield
        return
    signal.signal(signal.SIGALRM, time_out)
    signal.setitimer(signal.ITIMER_REAL, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


async def _finish(awaitable: Awaitable[Any], work: Work, seconds: float | None) -> Any:
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            return work.read(await awaitable)
    except BaseException as error:
        return _failure(_TimedOut() if limit.expired() else error, seconds or 0)


def _failure(error: BaseException, seconds: float) -> Failure:
    if isinstance(error, _TimedOut):
        return timed_out(seconds)
    if isinstance(error, WrongResult):
        return Failure("misuse", str(error))
    if isinstance(error, WrongArguments):
        return Raised("misuse", "was given wrong arguments", message=f"Wrong arguments: {error}.")
    summary, lines = described(error)
    return Raised("error", f"raised {summary}", lines[-20_000:], message=str(error)[:100_000] or type(error).__name__)
