"""The run folder: what a run writes, and how it takes up again after a stop at any moment."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from truestep.errors import UserError
from truestep.plugins import package_versions
from truestep.recipes.load import dump_recipe
from truestep.recipes.recipe import Recipe
from truestep.runs import checkpoints, lock
from truestep.runs.changes import Settings, check_allowed_keys, is_under
from truestep.runs.checkpoints import COMPANIONS, MODEL_RECORD, STAMP, checkpoint_at, exported_step, list_checkpoints
from truestep.runs.fingerprints import file_fingerprints
from truestep.runs.logs import Logs
from truestep.runs.origin import START
from truestep.runs.rescoring import note_of_new_ends, notices, reasons_to_score_anew
from truestep.runs.resume import check_place, find_resume
from truestep.system import disk
from truestep.system.safe_json import json_safe

logger = logging.getLogger(__name__)

_DECIDE_THE_SCORE = ("data.eval", "rewards", "eval", "teacher", "algorithm.name", "scoring.special_tokens")


def inspect_run(recipe: Recipe, fingerprints: Mapping[str, str], allow_change: Collection[str] = ()) -> int | None:
    """The step that `recipe` would resume from, or None. Raises what would refuse it, and writes nothing."""
    run = Path(os.path.abspath(recipe.output))
    with _opening(run):
        check_allowed_keys(allow_change)
        check_place(run, recipe)
        if (run / lock.LOCK_FILE).exists():  # locking would create it
            lock.acquire(run).release()
        resume = find_resume(run, _settings(recipe, fingerprints), recipe.steps, allow_change)
    return resume.checkpoint.step if resume else None


class RunFolder:
    """Locks the folder until the `with` block ends. Call `restore` before writing to it."""

    path: Path
    recipe: Recipe
    """With the length of a decaying schedule fixed."""
    changed: frozenset[str]
    """The keys that were allowed to change, and differ from those of the checkpoint that `restore` loads."""

    def __init__(
        self, recipe: Recipe, fingerprints: Mapping[str, str], total_steps: int, allow_change: Collection[str] = ()
    ) -> None:
        self.path = Path(os.path.abspath(recipe.output))
        self.logs = Logs(self.path)
        self._record: dict[str, Any] = {}
        self._last_save = time.monotonic()
        settings = _settings(recipe, fingerprints)
        with _opening(self.path):
            check_allowed_keys(allow_change)
            check_place(self.path, recipe)
            if not (self.path / lock.LOCK_FILE).exists():  # a refused start must not leave even that file
                find_resume(self.path, settings, total_steps, allow_change)
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = lock.acquire(self.path)
            try:
                self._resume = find_resume(self.path, settings, total_steps, allow_change)
                self._begin(settings, total_steps)
            except BaseException:
                self._lock.release()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def describe(self, **facts: Any) -> None:
        """Adds `facts` to `run.json`."""
        ours = STAMP | {"versions": package_versions()}
        facts |= note_of_new_ends(self._resume, facts.get("end_ids")) if self._resume else {}
        self._record = ours | self._record | json_safe(facts) | ours | self._settings.to_json()
        disk.write_durably(self.path / "run.json", json.dumps(self._record, indent=1) + "\n")

    def restore(self, load: Callable[[Path], None]) -> dict[str, Any] | None:
        """Has `load` read the newest intact checkpoint, drops what came after it, and returns its state.

        The metrics line of that step is dropped too: the caller writes it again, from the state.
        """
        if self._resume is None:
            if self.logs.has_steps():
                logger.warning("%s stopped before its first checkpoint, so it starts again.", self.path)
            self._cut_back_to(-1)
            return None
        checkpoint = self._resume.checkpoint
        for problem in self._resume.problems:
            logger.warning("%s Falling back to step %d.", problem, checkpoint.step)
        load(checkpoint.folder)
        self._cut_back_to(checkpoint.step)
        logger.info("Resuming %s from step %d.", self.path, checkpoint.step)
        for notice in notices(self.recipe, self._resume, self._record):
            logger.warning("%s", notice)
        self._last_save = time.monotonic()
        return dict(self._resume.manifest["state"])

    def checkpoint_due(self, step: int) -> bool:
        every, minutes = self.recipe.checkpoint.every, self.recipe.checkpoint.every_minutes
        by_time = minutes is not None and time.monotonic() - self._last_save >= 60 * minutes
        return by_time or (every > 0 and step % every == 0)

    def save_checkpoint(
        self,
        state: Mapping[str, Any],
        write_weights: Callable[[Path], None],
        write_optimizer: Callable[[Path], None],
        write_companions: Callable[[Path], None] | None = None,
    ) -> None:
        """`state` is JSON data with a `step`. If that step is already saved, only its state is replaced."""
        checkpoint = checkpoint_at(self.path, "step", state["step"])
        self.logs.sync()
        if checkpoints.read_record(checkpoint.folder / checkpoints.MANIFEST):
            checkpoints.update_manifest(checkpoint, state=dict(state))
        else:
            parts = {"weights": write_weights, "optimizer": write_optimizer}
            parts |= {COMPANIONS: write_companions} if write_companions else {}
            checkpoints.write_checkpoint(checkpoint, {"state": dict(state)} | self._facts(checkpoint.step), parts)
        self._last_save = time.monotonic()
        self._prune()

    def save_if_best(self, step: int, score: float, write_weights: Callable[[Path], None]) -> None:
        """Higher is better, and a tie keeps the earlier step."""
        checkpoint, facts = checkpoint_at(self.path, "best", step), self._facts(step)
        ranks = checkpoints.best_ranks(self.path)
        ahead = sum(rank > (facts["score_era"], score, -step) for rank in ranks.values())
        if math.isfinite(score) and checkpoint not in ranks and ahead < self.recipe.checkpoint.keep_best:
            checkpoints.write_checkpoint(checkpoint, {"score": float(score)} | facts, {"weights": write_weights})
        self._prune()

    def save_model(self, step: int, write: Callable[[Path], None]) -> None:
        if exported_step(self.path / "model") == step:
            return
        with disk.staged_folder(self.path / "model") as staging:
            write(staging)
            (staging / MODEL_RECORD).write_text(json.dumps(STAMP | {"step": step}) + "\n", encoding="utf-8")
        self.logs.sync()
        disk.sync(self.path)

    def score_era(self, step: int) -> int:
        """A change to what evaluation measures starts a new era of scores, which do not compare with earlier ones."""
        if not self._resume:
            return 0
        measures_anew = any(is_under(key, _DECIDE_THE_SCORE) for key in self.changed)
        measures_anew |= any(reasons_to_score_anew(self.recipe, self._resume, self._record))
        return self._resume.manifest["score_era"] + (measures_anew and step > self._resume.checkpoint.step)

    def _begin(self, settings: Settings, total_steps: int) -> None:
        resume = self._resume
        self.changed = frozenset(change.key for change in resume.changes) if resume else frozenset()
        self.recipe = _with_schedule(settings.recipe, resume.schedule_steps if resume else None, total_steps)
        self._settings = Settings(self.recipe, settings.fingerprints)
        self._record = resume.record if resume else {}
        self.describe()  # before anything else, since run.json marks the folder as a run
        disk.write_durably(self.path / "recipe.yaml", dump_recipe(self.recipe))

    def _facts(self, step: int) -> dict[str, Any]:
        """For a manifest."""
        return {"score_era": self.score_era(step)} | self._settings.to_json()

    def _cut_back_to(self, step: int) -> None:
        """Nothing here changes which checkpoint the next start finds, so a kill only makes it happen again."""
        with disk.writing(self.path):
            if (model_step := exported_step(self.path / "model")) is not None and model_step > step:
                (self.path / "model" / MODEL_RECORD).unlink()  # the model stays until a new one replaces it
            for checkpoint in list_checkpoints(self.path, "best") + list_checkpoints(self.path, "step"):
                if checkpoint.step > step:
                    disk.discard(checkpoint.folder)
                else:
                    disk.remove_leftovers(checkpoint.folder)
            self.logs.cut(step)
            disk.remove_leftovers(self.path / "checkpoints")
            disk.remove_leftovers(self.path)
        self._prune()

    def _prune(self) -> None:
        config = self.recipe.checkpoint
        full, best = list_checkpoints(self.path, "step"), list(checkpoints.best_ranks(self.path))
        # A resume drops every best that is newer than its checkpoint, and then needs the best before those.
        safe = [checkpoint for checkpoint in best if full and checkpoint.step <= full[0].step]
        kept = {*full[: config.keep_last], *best[: config.keep_best], *safe[: config.keep_best]}
        for checkpoint in full + best:
            if checkpoint not in kept:
                disk.discard(checkpoint.folder)


def _settings(recipe: Recipe, fingerprints: Mapping[str, str]) -> Settings:
    files = file_fingerprints(recipe)
    if Path(recipe.output, START).is_dir():  # the run has its own copy, so the source may change or go
        files.pop("model.path", None)
    return Settings(recipe, files | dict(fingerprints))


@contextmanager
def _opening(run: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"output: {run} cannot be used: {error.strerror}. Use another output.") from None


def _with_schedule(recipe: Recipe, earlier_length: int | None, total_steps: int) -> Recipe:
    optimizer = recipe.optimizer
    if optimizer.schedule == "constant":
        return recipe
    length = optimizer.schedule_steps or earlier_length or total_steps
    optimizer = optimizer.model_copy(update={"schedule_steps": length})
    if total_steps > length:
        logger.warning(
            "The %s schedule ends at step %d, and the rate then stays at %.3g up to step %d. For a longer schedule, "
            "set optimizer.schedule_steps (on a resume, with --allow-change optimizer.schedule_steps).",
            *(optimizer.schedule, length, optimizer.lr_at(total_steps), total_steps),
        )
    return recipe.model_copy(update={"optimizer": optimizer})
