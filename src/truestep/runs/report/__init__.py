"""`report.html`: the verdict, curves and samples of one or several runs, in one file that opens offline."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

from truestep.errors import RunFailed, UserError
from truestep.runs.report.findings import findings
from truestep.runs.report.page import render
from truestep.runs.report.reading import read_runs
from truestep.runs.status import Status, read_status
from truestep.system import disk

logger = logging.getLogger(__name__)

PAGE = "report.html"
_LIVE_TIME_SHARE = 0.02


def write_report(runs: Sequence[Path], destination: Path, status: Status | None = None) -> None:
    """`status` is for a run that reports on itself, and holds its lock even as it ends."""
    read = read_runs(runs)
    page = render(read, [status or read_status(run.folder) for run in read])
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with disk.staged(destination, writer=f"{os.getpid()}-") as staging:
            staging.write_text(page, encoding="utf-8")
    except (OSError, RunFailed) as error:
        reason = getattr(error.__cause__ or error, "strerror", error)
        raise UserError(f"cannot write {destination}: {reason}; choose a file that can be written") from error


def verdict(run: Path) -> list[str]:
    """The sentences at the top of the page, safe to print."""
    return [finding.text for finding in findings(read_runs([run])[0])]


class LiveReport:
    """Keeps a running run's `report.html` fresh, at a bounded share of the run's time."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._due = monotonic()
        self._warned = False

    def refresh(self, status: Status | None = None) -> None:
        started = monotonic()
        if started < self._due:
            return
        try:
            write_report([self._run], self._run / PAGE, status)
        except Exception as error:
            if not self._warned:
                logger.warning("report.html was not updated (%s); `truestep report %s` writes it.", error, self._run)
            self._warned = True
        self._due = started + (monotonic() - started) / _LIVE_TIME_SHARE
