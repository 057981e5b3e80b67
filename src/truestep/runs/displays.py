"""All that shows a run to people while it goes on: the terminal, trackers and the report. Only rank 0 has them."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from truestep.recipes.recipe import Recipe
from truestep.runs.progress import Progress
from truestep.runs.report import LiveReport
from truestep.runs.trackers import Trackers


class NoDisplays:
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None: ...

    def phase(self, name: str) -> None: ...

    def show(self, line: Mapping[str, Any]) -> None: ...

    def refresh(self) -> None: ...


class Displays(NoDisplays):
    def __init__(self, run: Path, recipe: Recipe, total_steps: int, done_steps: int) -> None:
        self._progress = Progress(total_steps, done_steps)
        self._trackers = Trackers(recipe.log.trackers, run, recipe.model_dump(mode="json"), done_steps)
        self._report = LiveReport(run)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._progress)
            stack.enter_context(self._trackers)
            stack.callback(self._report.refresh, force=True)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._open.__exit__(*exception)

    def phase(self, name: str) -> None:
        self._progress.phase(name)

    def show(self, line: Mapping[str, Any]) -> None:
        self._trackers.log(line)
        self._progress.show(line)

    def refresh(self) -> None:
        self._report.refresh()
