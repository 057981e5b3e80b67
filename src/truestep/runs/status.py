"""Whether a run is going on, and how it ended: what it wrote in `status.json`, held against its lock."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from truestep.errors import Interrupted, RunFailed, UserError
from truestep.runs import lock
from truestep.runs.checkpoints import STAMP, read_record
from truestep.system import disk

STATUS_FILE = "status.json"


@dataclass(frozen=True)
class Status:
    state: Literal["running", "finished", "stopped", "failed", "killed", "unknown"]
    """A run writes one of the first four."""
    total_steps: int | None = None
    reason: str = ""
    """The signal's name, or the error."""

    def ended_by(self, error: BaseException) -> "Status":
        if isinstance(error, Interrupted | KeyboardInterrupt):
            return replace(self, state="stopped", reason=str(error) or "SIGINT")
        kind = "" if isinstance(error, UserError | RunFailed) else f"{type(error).__name__}: "
        return replace(self, state="failed", reason=f"{kind}{error}")


def write_status(run: Path, status: Status) -> None:
    # A full disk must neither end a run from here, nor take the place of the error that ended it.
    with suppress(RunFailed, OSError), disk.staged(run / STATUS_FILE) as staging:
        staging.write_text(json.dumps(STAMP | asdict(status)) + "\n", encoding="utf-8")


def read_status(run: Path) -> Status:
    match read_record(run / STATUS_FILE):
        case {
            "state": "running" | "finished" | "stopped" | "failed" as state,
            "total_steps": int(total),
            "reason": str(reason),
        }:
            written = Status(state, total, reason)
        case _:
            written = Status("unknown")
    is_held = lock.is_held(run)
    if is_held and written.state != "finished":  # that is written before the lock is freed
        return Status("running", written.total_steps)
    return replace(written, state="killed") if written.state == "running" and is_held is False else written
