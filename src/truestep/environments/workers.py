"""The two places where an environment runs: replaceable processes with deadlines, or the training process."""

import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import count
from multiprocessing.connection import Pipe, wait
from typing import Any

import cloudpickle

from truestep.environments.host import Host
from truestep.environments.jobs import SECONDS_TO_CLOSE, WAITS, Job, JobRunner
from truestep.errors import RunFailed, UserError
from truestep.rewards.results import Failure, timed_out
from truestep.rewards.runners import Worker

LOST = Failure("crash", "was lost with its worker, which another call ended")
IN_PROCESS_REMEDY = "Put it in a file and name it as file.py:name, or set environment.in_process=true."

_GRACE_SECONDS = 5  # for a worker to keep a deadline by itself
_PATIENCE_SECONDS = 0.1  # of a job that finds all workers busy, before more are started


@dataclass(eq=False)
class _Ticket:
    number: int
    seconds: float
    message: bytes
    on_start: Callable[[], object]
    future: Future[Any] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)  # it began to wait, and later to run


@dataclass(eq=False)
class Seat:
    """One worker. A group's environments all live in one, since a reward may compare them."""

    groups: int = 0
    worker: Worker | None = None
    pid: int = 0  # once it is ready
    is_lost: bool = False
    is_retired: bool = False  # it holds code that cannot be stopped, so it is ended once it has no groups
    queue: deque[_Ticket] = field(default_factory=deque)
    running: dict[int, _Ticket] = field(default_factory=dict)
    blocked_by: _Ticket | None = None


class InProcess:
    def __init__(self, host: Host) -> None:
        self.host, self._runner = host, JobRunner(host, has_deadlines=False)
        self.loop = self._runner.loop

    def take_seat(self) -> Seat:
        return Seat()

    def submit(self, job: Job, seat: Seat | None = None, on_start: Callable[[], object] = tuple) -> Future[Any]:
        arguments = tuple(value if callable(value) else deepcopy(value) for value in job.arguments)  # it may alter them
        on_start()
        return self._runner.run(replace(job, arguments=arguments))

    def close(self) -> None:
        self._runner.close()


class Pool:
    """A thread deals out the jobs, so that they go on while the model decodes."""

    def __init__(self, load_host: bytes, most: int) -> None:
        self._load_host, self._most = load_host, most
        self._seats: list[Seat] = []
        self._anywhere: deque[_Ticket] = deque()
        self._numbers, self._lock = count(), threading.Lock()
        self._woken, self._wake = Pipe(duplex=False)
        self._error: BaseException | None = None
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="truestep-environments", daemon=True)
        self._thread.start()

    def take_seat(self) -> Seat:
        with self._lock:
            seats = [seat for seat in self._seats if not seat.is_retired]
            if len(seats) < self._most and all(seat.groups for seat in seats):
                seats.append(Seat())
                self._seats.append(seats[-1])
            seat = min(seats, key=lambda seat: seat.groups)
            seat.groups += 1
        return seat

    def submit(self, job: Job, seat: Seat | None = None, on_start: Callable[[], object] = tuple) -> Future[Any]:
        """Its result is the job's, or a `Failure`."""
        number = next(self._numbers)
        try:
            ticket = _Ticket(number, job.seconds, cloudpickle.dumps((number, job)), on_start)
        except Exception as error:
            raise UserError(
                f"environment: a column cannot be pickled for a worker process ({error}). Keep plain data in the rows, "
                "or set environment.in_process=true."
            ) from error
        with self._lock:
            if self._error:
                raise self._error
            if seat and seat.is_lost:
                ticket.future.set_result(LOST)
            else:
                (seat.queue if seat else self._anywhere).append(ticket)
        self._wake.send_bytes(b"")
        return ticket.future

    def close(self) -> None:
        if self._is_closing:
            return
        self._is_closing = True
        workers: list[Worker] = []
        try:
            self._wake.send_bytes(b"")
            self._thread.join()
            workers = [seat.worker for seat in self._seats if seat.worker]
            self._let_workers_close()
        finally:
            for worker in workers:
                worker.stop()
            self._wake.close()
            self._woken.close()

    def _let_workers_close(self) -> None:
        ready = [(seat.worker, seat) for seat in self._seats if seat.worker and seat.pid]
        for worker, seat in ready:
            if seat.blocked_by:
                with suppress(ProcessLookupError):
                    os.kill(seat.pid, signal.SIGTERM)
            worker.send(b"")
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        for worker, _ in ready:
            with suppress(EOFError, OSError):
                while worker.channel.poll(max(0, deadline - time.monotonic())):
                    worker.channel.recv_bytes()

    def _run(self) -> None:
        try:
            while not self._is_closing:
                channels = [seat.worker.channel for seat in list(self._seats) if seat.worker]
                wait([self._woken, *channels], _PATIENCE_SECONDS if self._anywhere else 1)
                while self._woken.poll():
                    self._woken.recv_bytes()
                with self._lock:
                    for seat in list(self._seats):
                        self._look_after(seat)
                    self._start_workers()
        except BaseException as error:
            with self._lock:
                self._error = error
                queues = [self._anywhere, *([*seat.queue, *seat.running.values()] for seat in self._seats)]
                for ticket in (ticket for queue in queues for ticket in queue):
                    ticket.future.set_exception(error)

    def _look_after(self, seat: Seat) -> None:
        if not (worker := seat.worker):
            return
        try:
            while worker.channel.poll():
                self._receive(seat, worker.channel.recv())
        except (EOFError, OSError):
            crash = Failure("crash", f"ended its process with {worker.stop()}")
            blamed = seat.blocked_by or next(iter(seat.running.values()), None)  # of async calls, it may be any
            self._lose(seat, lambda ticket: crash if ticket is blamed else LOST)
            return
        deadlines = [ticket.since + ticket.seconds + _GRACE_SECONDS for ticket in seat.running.values()]
        is_overdue = min(deadlines if seat.pid else [worker.deadline], default=float("inf")) < time.monotonic()
        if is_overdue or (seat.is_retired and not seat.groups):
            worker.stop()
            self._lose(seat, lambda ticket: timed_out(ticket.seconds) if ticket.seconds < math.inf else LOST)
        elif seat.pid and not seat.blocked_by and (queue := seat.queue or self._anywhere):
            ticket = seat.blocked_by = queue.popleft()
            seat.running[ticket.number], ticket.since = ticket, time.monotonic()
            worker.send(ticket.message)
            ticket.on_start()

    def _receive(self, seat: Seat, message: Any) -> None:
        if isinstance(message, str):
            raise UserError(f"environment: it cannot be loaded in a worker process ({message}). {IN_PROCESS_REMEDY}")
        if not seat.pid:
            seat.pid = message
            for ticket in self._anywhere:
                ticket.since = time.monotonic()
            return
        number, outcome = message
        if seat.blocked_by and seat.blocked_by.number == number:
            seat.blocked_by = None
        if not (isinstance(outcome, str) and outcome == WAITS):
            seat.running.pop(number).future.set_result(outcome)

    def _lose(self, seat: Seat, failure_of: Callable[[_Ticket], Failure]) -> None:
        seat.worker, seat.is_lost = None, True
        if not seat.pid:
            raise RunFailed(
                "A worker ended, or hung, while it loaded the environment. If memory is short, lower "
                "environment.workers; to debug, set environment.in_process=true."
            )
        self._seats.remove(seat)
        for ticket in seat.running.values():
            ticket.future.set_result(failure_of(ticket))
        for ticket in seat.queue:
            ticket.future.set_result(LOST)

    def _start_workers(self) -> None:
        if self._anywhere and not self._seats:
            self._seats.append(Seat())
        elif self._anywhere and all(seat.pid for seat in self._seats):
            overdue = sum(time.monotonic() - ticket.since > _PATIENCE_SECONDS for ticket in self._anywhere)
            self._seats += [Seat() for _ in range(min(overdue, self._most - len(self._seats)))]
        for seat in self._seats:
            if not seat.worker:
                seat.worker = Worker("truestep.environments.jobs:serve")
                seat.worker.send(self._load_host)


Workers = InProcess | Pool
