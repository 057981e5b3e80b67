"""Makes `output_dir` a run folder: metrics under truestep's names, samples, status and the report."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerState

from truestep.errors import UserError
from truestep.plugins import package_versions
from truestep.recipes.load import dump_recipe
from truestep.recipes.recipe import Recipe
from truestep.runs import lock
from truestep.runs.changes import Settings
from truestep.runs.checkpoints import OF_TRL, STAMP, list_checkpoints
from truestep.runs.displays import telling_status
from truestep.runs.logs import Logs
from truestep.runs.report import PAGE, LiveReport, verdict
from truestep.runs.status import Status
from truestep.system import disk
from truestep.system.safe_json import json_safe

logger = logging.getLogger(__name__)

_SECTIONS = ("model", "data", "environment", "rollout", "engine", "sampler", "log", "steps", "seed", "output")


def last_checkpoint(run: Path) -> Path | None:
    """Of those that are whole: the state is written last."""
    saved = [file.parent for file in run.glob("checkpoint-*/trainer_state.json") if file.parent.name[11:].isdecimal()]
    return max(saved, key=lambda folder: int(folder.name[11:]), default=None)


def check_output(run: Path) -> None:
    if list_checkpoints(run, "step"):
        raise UserError(f"output_dir: {run} holds a run of `truestep train`, and is left as it is. Use another.")


class Journal:
    """Only the main process has one. A step's line is written again if an evaluation adds to it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._run = recipe, Path(recipe.output)
        self._logs, self._report = Logs(self._run), LiveReport(self._run)
        self._line: dict[str, Any] = {}

    @contextlib.contextmanager
    def opened(self, done_steps: int, facts: Mapping[str, Any]) -> Iterator[None]:
        self._run.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.callback(lock.acquire(self._run).release)
            self._facts = STAMP | {"versions": package_versions()} | Settings(self._recipe, {}).to_json()
            self.describe(**facts)
            disk.write_durably(self._run / "recipe.yaml", dump_recipe(self._recipe, _SECTIONS))
            self._logs.cut(done_steps + 1 if done_steps else -1)
            if not done_steps and (earlier := last_checkpoint(self._run)):
                logger.warning(f"Training starts anew. To go on from {earlier}, give resume_from_checkpoint=True.")
            with telling_status(self._run, self._recipe.steps or 0):
                yield
        for sentence in (*verdict(self._run), f"The report is in {self._run / PAGE}."):
            logger.info(sentence)

    def describe(self, **facts: Any) -> None:
        self._facts |= json_safe(facts)
        assert OF_TRL in self._facts
        disk.write_durably(self._run / "run.json", json.dumps(self._facts, indent=1) + "\n")

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self._line.get("step") == step:
            self._logs.cut(step)
        else:
            self._line = {"step": step}
        self._line |= metrics
        self._logs.write_metrics(self._line)
        self._report.refresh(Status("running", self._recipe.steps))

    def write_samples(self, step: int, lines: Sequence[Mapping[str, Any]], eval_set: str | None = None) -> None:
        if lines:
            self._logs.write_samples(step, lines, eval_set)

    def point_at_model(self, state: TrainerState, is_best: bool) -> None:
        """`model` is a link to the checkpoint with the weights that training has ended with."""
        link, saved = self._run / "model", self._run / f"checkpoint-{state.global_step}"
        saved = Path(state.best_model_checkpoint) if is_best and state.best_model_checkpoint else saved
        if link.is_symlink():
            link.unlink()
        if saved.is_dir() and not os.path.lexists(link):
            with contextlib.suppress(OSError):  # some file systems have no links
                link.symlink_to(saved.name, target_is_directory=True)
