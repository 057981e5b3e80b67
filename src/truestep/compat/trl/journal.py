"""Makes `output_dir` a run folder: metrics under truestep's names, samples, status and the report."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.compat.trl.config import GRPOConfig
from truestep.errors import UserError
from truestep.plugins import package_versions
from truestep.recipes.load import dump_recipe
from truestep.recipes.recipe import Recipe
from truestep.runs import lock
from truestep.runs.changes import Settings
from truestep.runs.checkpoints import OF_TRL, STAMP, is_of_trl, list_checkpoints
from truestep.runs.displays import telling_status
from truestep.runs.logs import Logs
from truestep.runs.of_trl import last_checkpoint
from truestep.runs.report import PAGE, LiveReport, verdict
from truestep.runs.status import Status
from truestep.system import disk
from truestep.system.safe_json import json_safe

logger = logging.getLogger(__name__)

_FILES = ("run.json", "recipe.yaml", "metrics.jsonl", "status.json", "samples", PAGE)
_SECTIONS = ("model", "data", "environment", "rollout", "engine", "sampler", "log", "steps", "seed", "output")


def check_output(run: Path) -> None:
    if list_checkpoints(run, "step"):
        raise UserError(f"output_dir: {run} holds a run of `truestep train`, and is left as it is. Use another.")


def can_be_run_folder(run: Path) -> bool:
    """Not where that would overwrite a file of the user's."""
    taken = [] if is_of_trl(run) else [name for name in _FILES if (run / name).exists()]
    if taken:
        logger.warning(f"output_dir has its own {taken[0]}, so it gets no samples, metrics.jsonl or report.")
    return not taken


class Journal:
    """Only the main process has one. A step's line is written again if an evaluation adds to it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._run = recipe, Path(recipe.output)
        self._logs, self._report = Logs(self._run), LiveReport(self._run)
        self._line: dict[str, Any] = {}

    @contextlib.contextmanager
    def opened(self, done_steps: int, config: GRPOConfig, reward_weights: Mapping[str, float]) -> Iterator[None]:
        self._run.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.callback(lock.acquire(self._run).release)
            self._facts = STAMP | {"versions": package_versions()} | Settings(self._recipe, {}).to_json()
            settings = config.to_dict() | {"model_init_kwargs": None}  # those may hold a token
            self.describe(**{OF_TRL: settings}, reward_weights=reward_weights, saved_step=done_steps)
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
