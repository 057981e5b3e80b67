"""One thread runs all jobs: each tenant's in the order of arrival, and next the tenant that has had the least time.

Jobs that may run together share a turn, also across tenants, and more of them join it while it lasts.
"""

import logging
import threading
import time
from collections import defaultdict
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
_ROUNDING = 1e-9  # of a sum of shares


@dataclass(eq=False)
class Job:
    run: Callable[["Turn"], None]  # the first job's does the work of all in a turn
    request: Any = None
    batch: Hashable = None  # jobs with the same one may run together, and ahead of their turn
    share: float = 1  # of what one tenant may have in a batch
    rows: float = 1  # as a share of a whole batch's
    future: Future[Result] = field(default_factory=Future)
    tenant: Hashable = None

    @classmethod
    def of(cls, work: Callable[[], Result]) -> "Job":
        return cls(lambda turn: turn.finish(turn.jobs[0], work()))


class Turn:
    def __init__(self, jobs: list[Job], joining: Callable[[list[Job]], list[Job]] = lambda _: []) -> None:
        self.jobs = jobs  # those that have not finished
        self.was_shared, self._joining = len(jobs) > 1, joining

    def more(self) -> list[Job]:
        """Those that join now."""
        joined = self._joining(self.jobs) if self.jobs else []
        self.jobs, self.was_shared = self.jobs + joined, self.was_shared or bool(joined)
        return joined

    def finish(self, job: Job, result: Result | Future[Result]) -> None:
        self.jobs = [other for other in self.jobs if other is not job]
        if isinstance(result, Future):
            result.add_done_callback(lambda done: job.future.set_result(done.result()))
        else:
            job.future.set_result(result)

    def fail(self, job: Job, error: Exception) -> None:
        self.finish(job, _failure(error))


class Scheduler:
    def __init__(
        self, tidy: Callable[[], None], clock: Callable[[], float] = time.monotonic, setup: Callable[[], object] = tuple
    ) -> None:
        """On its thread, `setup` runs first, and `tidy` between jobs and now and then while there are none."""
        self._tidy, self._clock, self._setup = tidy, clock, setup
        self._changed = threading.Condition()
        self._queues: dict[Hashable, list[Job]] = {}
        self._served: dict[Hashable, float] = {}  # seconds
        self._least_served = 0.0  # of the tenant that ran last, when it began
        self._running: tuple[list[Job], float] = [], 0.0  # the jobs that are charged for the time since then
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
        job.tenant = tenant
        with self._changed:
            # Time away earns no credit, or a returning tenant could hold the device for as long.
            self._served[tenant] = max(self._served.get(tenant, 0), self._least_served)
            self._queues.setdefault(tenant, []).append(job)
            self._changed.notify()

    def _work(self) -> None:
        self._setup()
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
            self._least_served, first = self._served[tenant], self._queues[tenant][0]
            self._dequeue([first])
            jobs = [first, *self._batch_mates([first], overtaking=True)]
            self._running = jobs, self._clock()
        _run(Turn(jobs, self._joining))
        with self._changed:
            self._charge([])

    def _joining(self, running: list[Job]) -> list[Job]:
        with self._changed:
            self._charge(running)
            tenants = [*self._queues, *(job.tenant for job in running)]
            self._least_served = min(self._served[tenant] for tenant in tenants)
            joined = [] if self._stopping else self._batch_mates(running, overtaking=False)
            self._charge(running + joined)
            return joined

    def _batch_mates(self, running: list[Job], overtaking: bool) -> list[Job]:
        """Without `overtaking`, none that comes after another kind of job, which would then wait without end."""
        if (batch := running[0].batch) is None:
            return []
        taken, rows, shares = list[Job](), sum(job.rows for job in running), defaultdict[Hashable, float](float)
        for job in running:
            shares[job.tenant] += job.share
        tenants = sorted(self._queues, key=self._served.__getitem__)
        for job in (job for tenant in tenants for job in self._queues[tenant]):
            if job.batch != batch or rows + job.rows > 1 + _ROUNDING:
                if not overtaking:
                    break
                continue
            shares[job.tenant] += job.share  # also of one that must wait, so that later ones do not pass it
            if shares[job.tenant] <= 1 + _ROUNDING:
                taken.append(job)
                rows += job.rows
        self._dequeue(taken)
        return taken

    def _dequeue(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._queues[job.tenant].remove(job)
            if not self._queues[job.tenant]:
                del self._queues[job.tenant]

    def _charge(self, next_running: list[Job]) -> None:
        """Those that ran together share the time by their rows."""
        (jobs, since), now = self._running, self._clock()
        rows = sum(job.rows for job in jobs)
        for job in jobs:
            self._served[job.tenant] += (now - since) * job.rows / rows
        self._running = next_running, now


def _run(turn: Turn) -> None:
    try:
        turn.jobs[0].run(turn)
    except Exception as error:
        for job in () if turn.was_shared else turn.jobs:
            turn.fail(job, error)
    half = len(turn.jobs) // 2
    for jobs in filter(None, (turn.jobs[:half], turn.jobs[half:])):  # so that only the one at fault fails
        _run(Turn(jobs))


def _failure(error: Exception) -> Result:
    if isinstance(error, UserError):
        return {"error": str(error), "category": "user"}
    logger.error("A request failed.", exc_info=error)
    # The error's own text may hold paths of this machine.
    if is_out_of_memory(error) or isinstance(error, SequenceDoesNotFit):
        return {"error": "The service ran out of memory. Send fewer or shorter sequences.", "category": "server"}
    return {"error": f"The service failed with {type(error).__name__}. Its log has the details.", "category": "server"}
