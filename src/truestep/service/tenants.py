"""What one key owns. Only the event loop changes these tables; jobs fill in the records that they are handed."""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic

from truestep.errors import UserError
from truestep.messages import shown
from truestep.service.adapters import Trainer
from truestep.service.catalog import ServedModel
from truestep.service.refusals import Busy, NotFound
from truestep.service.replay import ReplayMemory
from truestep.service.scheduler import Result
from truestep.service.settings import MEGABYTE, ServiceConfig
from truestep.service.store import CheckpointPath, CheckpointStore, LoraSpec, Manifest

_MAX_SESSIONS = _MAX_SAMPLERS = _KEPT_RESULTS = 4096
_REQUESTS_OF_FULL_SIZE = 8  # as many bytes may wait in the queue, and as many again are kept as results
_SHARE_FOR_SAMPLING = 0.75
_MISSED_HEARTBEATS_SECONDS = 60
_ENDED = "Its session may have ended, or the service restarted. Make a new ServiceClient, and resume from a checkpoint."


@dataclass(eq=False)
class Run:
    """A training client."""

    session: str
    metadata: dict[str, str] | None = None
    last_request: datetime = field(default_factory=lambda: datetime.now(UTC))
    trainer: Trainer | None = None  # set by the job that creates it
    failed: bool = False  # that job did
    last_seq_id: int = -1


@dataclass(eq=False)
class Snapshot:
    """A sampling client: on the base model, on a checkpoint, on an unnamed file, or on a teacher."""

    session: str
    spec: LoraSpec | None = None
    checkpoint: tuple[CheckpointPath, Manifest] | None = None
    file: Path | None = None
    teacher: ServedModel | None = None


class Futures:
    """Requests by id. Results are kept after they were fetched, since the reply may not have arrived."""

    def __init__(self, limits: ServiceConfig) -> None:
        self._max_queue, self._max_bytes = limits.max_queue, _REQUESTS_OF_FULL_SIZE * limits.max_request_bytes
        self._unfinished: dict[str, tuple[Future[Result], int]] = {}  # with the size of the request and its result
        self._finished: dict[str, Future[Result]] = {}
        self._finished_bytes = 0

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._unfinished or request_id in self._finished

    def get(self, request_id: str) -> Future[Result]:
        if request_id not in self:
            raise NotFound(f"There is no request {shown(request_id)}, or its result is no longer kept. {_ENDED}")
        return self._finished.get(request_id) or self._unfinished[request_id][0]

    def check_room(self, size: int, for_sampling: bool = False) -> None:
        """Samples leave a part of the queue free, or busy samplers would keep their key from training."""
        self.file_results()
        share = _SHARE_FOR_SAMPLING if for_sampling else 1
        waiting_bytes = sum(size for _, size in self._unfinished.values())
        if len(self._unfinished) >= share * self._max_queue or waiting_bytes + size > share * self._max_bytes:
            raise Busy(
                f"This key's queue is full: it takes {self._max_queue} requests (service.max_queue) or "
                f"{self._max_bytes / MEGABYTE:g} MB. Send the request again when earlier ones have finished."
            )

    def add(self, request_id: str, future: Future[Result], size: int) -> None:
        self._unfinished[request_id] = (future, size)

    def file_results(self) -> None:
        # Older ones go first, so that a result that has only just come is still there for its client.
        while len(self._finished) > _KEPT_RESULTS or self._finished_bytes > self._max_bytes:
            self._finished_bytes -= len(self._finished.pop(next(iter(self._finished))).result())
        for request_id, (future, _) in list(self._unfinished.items()):
            if future.done():
                self._finished[request_id] = self._unfinished.pop(request_id)[0]
                self._finished_bytes += len(future.result())


class Tenant:
    def __init__(
        self, store: CheckpointStore, limits: ServiceConfig, replay: bool, release: Callable[["Tenant", Run], None]
    ) -> None:
        """`release` frees a run's adapter, after the jobs that still wait for it."""
        self.reading = asyncio.Lock()  # one request at a time, or a key's images could keep every thread busy
        self.store, self.futures = store, Futures(limits)
        self.memory = ReplayMemory(int(limits.replay_megabytes * MEGABYTE)) if replay else None
        self.runs: dict[str, Run] = {}
        self.snapshots: dict[str, Snapshot] = {}  # the one that has gone unused longest first
        self._limits, self._release = limits, release
        self._last_heard: dict[str, float] = {}  # by session

    def open_session(self) -> str:
        if len(self._last_heard) >= _MAX_SESSIONS:
            self.end_silent_sessions(_MISSED_HEARTBEATS_SECONDS)
        if len(self._last_heard) >= _MAX_SESSIONS:
            raise UserError(f"This key has {_MAX_SESSIONS} open sessions, which is the limit. Close some clients.")
        session = secrets.token_hex(12)
        self._last_heard[session] = monotonic()
        return session

    def hear_from(self, session: str) -> None:
        if session not in self._last_heard:
            raise NotFound(f"There is no session {shown(session)}. {_ENDED}")
        self._last_heard[session] = monotonic()

    def is_open(self, session: str) -> bool:
        return session in self._last_heard

    def end_session(self, session: str) -> None:
        self._last_heard.pop(session, None)
        self.snapshots = {name: one for name, one in self.snapshots.items() if one.session != session}
        for model_id in [model_id for model_id, run in self.runs.items() if run.session == session]:
            self._release(self, self.runs.pop(model_id))

    def end_silent_sessions(self, seconds: float) -> None:
        for session, heard in list(self._last_heard.items()):
            if monotonic() - heard > seconds:
                self.end_session(session)

    def add_run(self, model_id: str, run: Run) -> None:
        self.runs = {name: one for name, one in self.runs.items() if not one.failed}
        if len(self.runs) >= self._limits.max_adapters:
            self.end_silent_sessions(_MISSED_HEARTBEATS_SECONDS)  # most scripts end without closing their client
        if len(self.runs) >= self._limits.max_adapters:
            raise UserError(
                f"This key has {len(self.runs)} adapters in training, which is the limit (service.max_adapters). "
                "Close a ServiceClient that has some. Those of a program that has ended make room after a minute."
            )
        self.runs[model_id] = run

    def run(self, model_id: str) -> Run:
        if not (run := self.runs.get(model_id)):
            raise NotFound(f"There is no model {shown(model_id)}. {_ENDED}")
        self.hear_from(run.session)
        run.last_request = datetime.now(UTC)
        return run

    def add_snapshot(self, sampler_id: str, snapshot: Snapshot) -> None:
        self.snapshots.setdefault(sampler_id, snapshot)
        unnamed = [name for name, one in self.snapshots.items() if one.file]
        for name in {*unnamed[: -self._limits.max_snapshots], *list(self.snapshots)[:-_MAX_SAMPLERS]}:
            del self.snapshots[name]

    def snapshot(self, sampler_id: str) -> Snapshot:
        if sampler_id not in self.snapshots:
            raise NotFound(
                f"There is no sampler {shown(sampler_id)}. Unnamed snapshots end with their session, and a key keeps "
                f"the {self._limits.max_snapshots} that it used last. For one that stays, use save_weights_for_sampler."
                " If the service restarted, make a new ServiceClient and sample from the checkpoint's path."
            )
        snapshot = self.snapshots[sampler_id] = self.snapshots.pop(sampler_id)
        self.hear_from(snapshot.session)
        return snapshot
