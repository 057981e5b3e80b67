"""The two places where calls run: a pool of replaceable processes with deadlines, or the training process."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from multiprocessing.connection import Pipe, wait

import cloudpickle

from truestep.errors import RunFailed, UserError
from truestep.rewards.calls import Call, CallBatch, Caller
from truestep.rewards.conventions import Reward
from truestep.rewards.dependencies import noting_state
from truestep.rewards.results import Failure, Outcome, timed_out
from truestep.system.signals import LONGEST_WAIT_SECONDS

logger = logging.getLogger(__name__)

_MOST_WORKERS = 8
_START_SECONDS = 900
_EXIT_SECONDS = 1.0
_BOOT = (
    "import sys; channel, trainer, program, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from truestep.rewards.worker import main; main(int(channel), int(trainer), program)"
)

Outcomes = Generator[tuple[Call, Outcome], None, None]


class InProcess:
    size = 1  # how many batches run at a time

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._caller = Caller(dict(enumerate(each.bound for each in rewards)))
        self._from_python = [each.config.fn for each in rewards if callable(each.config.fn)]

    def run(self, queue: deque[CallBatch]) -> Outcomes:
        with noting_state(self._from_python):
            while queue:
                batch = queue.popleft()
                outcomes: dict[int, Outcome] = {}
                self._caller.run(deepcopy(batch), outcomes.__setitem__)  # a copy, as a reward may alter its arguments
                yield from ((call, outcomes[index]) for index, call in enumerate(batch))

    def close(self) -> None:
        self._caller.close()


class Worker:
    def __init__(self, program: str = "truestep.rewards.worker:serve") -> None:
        self.channel, far_end = Pipe()
        self.ready = False
        self.jobs = 0  # batches so far, which also numbers them
        self.batch: CallBatch = ()  # before it is ready: the batch that waits for it
        self.unanswered: dict[int, Call] = {}
        self.deadline = time.monotonic() + _START_SECONDS
        with far_end:
            arguments = [str(far_end.fileno()), str(os.getpid()), program, *map(str, sys.path)]
            self._guard = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, *arguments],
                stdin=subprocess.PIPE,
                stdout=2,
                bufsize=0,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
                env={"PYTHONHASHSEED": "0", **os.environ},  # the same `hash` and set order in every worker
            )

    @property
    def idle(self) -> bool:
        return self.ready and not self.batch

    def send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # its death is noticed when its channel is read
            self.channel.send_bytes(message)

    def stop(self) -> str:
        """Returns how it ended, in words."""
        self.channel.close()
        self._guard.communicate(b"!")
        status = self._guard.returncode
        with suppress(ValueError):
            return f"signal {signal.Signals(status - 128).name}"
        return f"exit status {status}"


class Pool:
    """Workers start when there is work for them, and a dead or overdue one is replaced the same way."""

    def __init__(self, rewards: Sequence[Reward], workers: int | None) -> None:
        self.size = workers or min(_usable_cores(), _MOST_WORKERS)
        self._size_while_hanging = workers or _MOST_WORKERS
        self._rewards = rewards
        self._pickled = {index: each.pickled for index, each in enumerate(rewards) if not (each.is_live or each.model)}
        self._workers: list[Worker] = []
        self._limit = self.size
        self._has_retried = False

    def run(self, queue: deque[CallBatch]) -> Outcomes:
        self._limit = self.size
        try:
            while queue or any(worker.batch for worker in self._workers):
                self._dispatch(queue)
                yield from self._collect(queue)
        finally:
            # In this order a worker that is ready is kept in preference to one that is still starting.
            spare = sorted((each for each in self._workers if not each.batch), key=lambda each: not each.ready)
            self._dismiss([worker for worker in self._workers if worker not in spare[: self.size]])

    def close(self) -> None:
        self._dismiss(list(self._workers))

    def _dispatch(self, queue: deque[CallBatch]) -> None:
        for worker in [worker for worker in self._workers if worker.idle]:
            if worker.channel.poll():  # it died between calls, which is no sample's fault
                self._remove(worker)
            elif queue:
                self._assign(worker, queue.popleft())
        starting = sum(not worker.ready and not worker.batch for worker in self._workers)
        self._start(min(len(queue) - starting, self._limit - len(self._workers)))

    def _start(self, count: int) -> list[Worker]:
        newcomers = [Worker() for _ in range(count)]
        self._workers += newcomers
        for worker in newcomers:
            worker.send(cloudpickle.dumps(self._pickled))
        return newcomers

    def _assign(self, worker: Worker, batch: CallBatch) -> None:
        reward = self._rewards[batch[0].reward]
        worker.jobs += 1
        try:
            message = cloudpickle.dumps((worker.jobs, batch))
        except Exception as error:
            raise UserError(
                f"{reward.label} takes a column that cannot be pickled for a worker process ({error}). "
                "Keep plain data in the rows, or set scoring.in_process=true."
            ) from error
        worker.batch, worker.unanswered = batch, dict(enumerate(batch))
        worker.send(message)
        worker.deadline = time.monotonic() + reward.config.timeout

    def _collect(self, queue: deque[CallBatch]) -> Iterator[tuple[Call, Outcome]]:
        active = [worker for worker in self._workers if not worker.idle]
        patience = min(worker.deadline for worker in active) - time.monotonic()
        readable = wait([worker.channel for worker in active], min(max(patience, 0), LONGEST_WAIT_SECONDS))
        now = time.monotonic()
        for worker in active:
            if worker.channel in readable:
                yield from self._receive(worker, queue)
            elif worker.deadline <= now:
                yield from self._time_out(worker, queue)

    def _receive(self, worker: Worker, queue: deque[CallBatch]) -> Iterator[tuple[Call, Outcome]]:
        try:
            message = worker.channel.recv()
        except (EOFError, OSError):
            ending = self._remove(worker)
            if not worker.ready:
                raise RunFailed(
                    f"A reward worker ended with {ending} while it loaded the rewards. If memory is short, lower "
                    "scoring.workers; to debug, set scoring.in_process=true."
                ) from None
            if worker.jobs > 1 and len(worker.batch) == 1:
                self._retry(worker.batch, ending)
            else:
                yield from _blame(worker, Failure("crash", f"ended its process with {ending}"), queue)
            return
        if not worker.ready:
            if message is not None:
                self._remove(worker)
                raise UserError(message)
            worker.ready = True
            if worker.batch:
                self._assign(worker, worker.batch)
            return
        job, index, outcome = message
        if job != worker.jobs or index not in worker.unanswered:
            return
        call = worker.unanswered.pop(index)
        worker.deadline = time.monotonic() + self._rewards[call.reward].config.timeout
        if not worker.unanswered:
            worker.batch = ()
        yield call, outcome

    def _retry(self, batch: CallBatch, ending: str) -> None:
        """Earlier calls may have worn the worker out, as a leak does. Only a new one's death is the sample's fault."""
        if not self._has_retried:
            logger.warning(
                "%s ended a worker with %s. Such a call is tried again in a new worker. If it succeeds there, look "
                "for a leak.",
                *(self._rewards[batch[0].reward].label, ending),
            )
        self._has_retried = True
        (worker,) = self._start(1)
        worker.batch = batch

    def _time_out(self, worker: Worker, queue: deque[CallBatch]) -> Iterator[tuple[Call, Outcome]]:
        self._remove(worker)
        if not worker.ready:
            raise RunFailed(
                f"A reward worker did not load the rewards in {_START_SECONDS} s. Look for something that waits "
                "when their files are imported, or set scoring.in_process=true."
            )
        self._limit = self._size_while_hanging  # so that further deadlines pass side by side
        seconds = self._rewards[worker.batch[0].reward].config.timeout
        yield from _blame(worker, timed_out(seconds), queue)

    def _remove(self, worker: Worker) -> str:
        self._workers.remove(worker)
        return worker.stop()

    def _dismiss(self, workers: list[Worker]) -> None:
        """Idle workers get a moment to exit by themselves, which flushes the files that rewards keep open."""
        idle = [worker for worker in workers if worker.idle]
        try:
            for worker in idle:
                worker.send(b"")
            deadline = time.monotonic() + _EXIT_SECONDS
            for worker in idle:
                worker.channel.poll(max(deadline - time.monotonic(), 0))
        finally:
            for worker in workers:
                self._remove(worker)


Runner = InProcess | Pool
"""`run` empties the queue, to which the consumer may add on the way. Closing its generator abandons the rest."""


def _blame(worker: Worker, failure: Failure, queue: deque[CallBatch]) -> Iterator[tuple[Call, Outcome]]:
    """One of several concurrent calls can take the others down with it, so each is tried again alone."""
    if len(worker.batch) == 1:
        yield worker.batch[0], failure
    else:
        queue.extendleft([call] for call in reversed(worker.unanswered.values()))


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
