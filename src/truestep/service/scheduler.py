"""One thread runs all jobs: each tenant's in the order of arrival, and next the tenant that has had the least time."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from truestep.engines.retry import SequenceDoesNotFit
from truestep.errors import UserError
from truestep.system.memory import is_out_of_memory

logger = logging.getLogger(__name__)

Result = bytes | dict[str, Any]  # a protobuf message, or JSON

_TIDY_SECONDS = 1
_SECONDS_TO_END_A_JOB = 10


@dataclass(eq=False)
class Job:
    run: Callable[[list[Any]], list[Result]]  # from the requests of one or more jobs to their results
    request: Any = None
    batch: Hashable = None  # a tenant's jobs with the same one may run together, and ahead of their turn
    share: float = 1  # of a full batch
    future: Future[Result] = field(default_factory=Future)

    @classmethod
    def of(cls, work: Callable[[], Result]) -> "Job":
        return cls(lambda _: [work()])


class Scheduler:
    def __init__(self, tidy: Callable[[], None], clock: Callable[[], float] = time.monotonic) -> None:
        """`tidy` runs between jobs, and now and then while there are none."""
        self._tidy, self._clock = tidy, clock
        self._changed = threading.Condition()
        self._queues: dict[Hashable, list[Job]] = {}
        self._served: dict[Hashable, float] = {}  # seconds
        self._least_served = 0.0  # of the tenant that ran last, when it began
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="truestep-jobs", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Waits a while for the job that is running, and drops the others."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join(_SECONDS_TO_END_A_JOB)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def submit(self, tenant: Hashable, job: Job) -> None:
        job.future.set_running_or_notify_cancel()  # so that a client which hangs up cancels nothing
        with self._changed:
            # Time away earns no credit, or a returning tenant could hold the device for as long.
            self._served[tenant] = max(self._served.get(tenant, 0), self._least_served)
            self._queues.setdefault(tenant, []).append(job)
            self._changed.notify()

    def _work(self) -> None:
        while not self._stopping:
            self._take_turn()
            try:
                self._tidy()
            except Exception:
                logger.exception("Idle adapters could not be moved off the device.")

    def _take_turn(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queues or self._stopping, _TIDY_SECONDS)
            if self._stopping or not self._queues:
                return
            tenant = min(self._queues, key=self._served.__getitem__)
            self._least_served = self._served[tenant]
            queue = self._queues.pop(tenant)
            jobs = _next_batch(queue)
            if rest := [job for job in queue if job not in jobs]:
                self._queues[tenant] = rest
        start = self._clock()
        _run(jobs)
        with self._changed:
            self._served[tenant] += self._clock() - start


def _next_batch(queue: list[Job]) -> list[Job]:
    first, *others = queue
    jobs, room = [first], 1 - first.share
    for job in others if first.batch is not None else ():
        if job.batch == first.batch and job.share <= room:
            jobs.append(job)
            room -= job.share
    return jobs


def _run(jobs: list[Job]) -> None:
    results: list[Result] | None = None
    try:
        results = jobs[0].run([job.request for job in jobs])
    except Exception as error:
        if len(jobs) == 1:
            results = [_failure(error)]
    for index, job in enumerate(jobs):
        if results:
            job.future.set_result(results[index])
        else:  # so that only the one at fault fails
            _run([job])


def _failure(error: Exception) -> Result:
    if isinstance(error, UserError):
        return {"error": str(error), "category": "user"}
    logger.error("A request failed.", exc_info=error)
    # The error's own text may hold paths of this machine.
    if is_out_of_memory(error) or isinstance(error, SequenceDoesNotFit):
        return {"error": "The service ran out of memory. Send fewer or shorter sequences.", "category": "server"}
    return {"error": f"The service failed with {type(error).__name__}. Its log has the details.", "category": "server"}
