"""All that shows a run to people while it goes on: the terminal, trackers and the report. Only rank 0 shows any."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from truestep.recipes.recipe import Recipe
from truestep.runs.progress import Progress
from truestep.runs.report import PAGE, LiveReport
from truestep.runs.status import Status, write_status
from truestep.runs.trackers import Trackers


class Displays:
    def __init__(self, run: Path, recipe: Recipe, total_steps: int, done_steps: int, is_main: bool) -> None:
        self.progress = Progress(total_steps, done_steps)
        self._trackers = Trackers(recipe.log.trackers, run, recipe.model_dump(mode="json"), done_steps)
        self._report, self._is_main = LiveReport(run), is_main
        self._running = Status("running", total_steps)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._is_main:
                stack.enter_context(self.progress)
                stack.enter_context(self._trackers)
            yield

    def show(self, line: Mapping[str, Any]) -> None:
        if self._is_main:
            self._trackers.log(line)
            self.progress.show(line)

    def refresh(self) -> None:
        if self._is_main:
            self._report.refresh(self._running)


@contextlib.contextmanager
def telling_status(run: Path, total_steps: int) -> Iterator[None]:
    """Keeps `status.json` and the report true to how the block ends."""
    write_status(run, running := Status("running", total_steps))
    if (run / PAGE).exists():  # it tells how the last start ended
        LiveReport(run).refresh(running)
    try:
        yield
    except BaseException as error:
        _end(run, running.ended_by(error))
        raise
    _end(run, Status("finished", total_steps))


def _end(run: Path, status: Status) -> None:
    write_status(run, status)
    LiveReport(run).refresh(status)
