"""Decides, without writing anything, whether a recipe may use its `output`, and where it would start."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.data.config import HubSource
from truestep.errors import UserError
from truestep.recipes.recipe import Recipe
from truestep.runs.changes import (
    Change,
    Settings,
    find_changes,
    find_doubts,
    refuse_reshaping,
    refuse_unless_allowed,
    with_reading_version,
)
from truestep.runs.checkpoints import (
    MANIFEST,
    Checkpoint,
    first_intact,
    is_of_trl,
    is_run,
    list_checkpoints,
    read_manifest,
    read_record,
)
from truestep.runs.fingerprints import model_paths
from truestep.runs.lock import LOCK_FILE
from truestep.runs.logs import Logs
from truestep.system.disk import STAGING

logger = logging.getLogger(__name__)

_IN_AN_EMPTY_FOLDER = {LOCK_FILE, f"{STAGING}run.json", ".DS_Store", "lost+found", ".ipynb_checkpoints"}
_LOG_SUFFIXES = (".log", ".out", ".err")  # a shell or a scheduler opens its file before the run begins


@dataclass(frozen=True)
class Resume:
    checkpoint: Checkpoint
    manifest: dict[str, Any]
    record: dict[str, Any]
    """`run.json` as the last start left it."""
    schedule_steps: int | None
    changes: list[Change]
    """Since the checkpoint, all of them allowed."""
    problems: list[str]
    """Of newer checkpoints."""
    doubts: list[Change]


def with_reading_of_run(recipe: Recipe) -> Recipe:
    """A run that has taken a step goes on reading its rows by the rules that it began with."""
    began = _recipe_so_far(Path(recipe.output))
    return with_reading_version(recipe, began.data.reading_version) if began else recipe


def with_commits_of_run(recipe: Recipe) -> Recipe:
    """It also keeps to the commits of its models and data sets, unless the recipe names other commits."""
    if not (began := _recipe_so_far(Path(recipe.output))):
        return recipe
    from truestep.models.hub import COMMIT, cached_commit

    def kept(name: str, asked: str | None, commit: str | None) -> str | None:
        if not commit or COMMIT.fullmatch(asked or ""):
            return asked
        if asked not in (None, "main"):
            logger.info(f"The run keeps to commit {commit[:12]} of {name}, whatever {asked} stands for now.")
        return commit

    revisions, sets = dict[str, str | None](), dict[tuple[str, str], HubSource]()
    earlier = {key.removesuffix(".0"): model for key, model in began.models.items()}  # one teacher may become several
    for key, now in recipe.models.items():
        if (then := earlier.get(key.removesuffix(".0"))) and then.path == now.path:
            # Release 0.1.0 recorded no commit, and left the one that it used in the cache.
            revisions[key] = kept(now.path, now.revision, then.revision or cached_commit(then))

    def as_then(now: HubSource, key: str) -> HubSource:
        then = sets.get((key, now.hub))
        return now.model_copy(update={"revision": kept(now.hub, now.revision, then.revision if then else None)})

    began.data.with_hub_sources(lambda source, key: sets.setdefault((key, source.hub), source))
    return recipe.with_revisions(revisions).model_copy(update={"data": recipe.data.with_hub_sources(as_then)})


def _recipe_so_far(run: Path) -> Recipe | None:
    with suppress(OSError):  # `check_place` has the better message
        if (record := read_record(run / "run.json")) and (list_checkpoints(run, "step") or Logs(run).has_steps()):
            return Settings.from_json(record, run / "run.json").recipe
    return None


def check_place(run: Path, recipe: Recipe) -> None:
    existing = next(path for path in (run, *run.parents) if os.path.lexists(path))
    if not os.path.isdir(existing):
        raise UserError(f"output: {existing} is not a folder. Use another output.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"output: {existing} is not writable. Use another output, or change its permissions.")
    if existing == run and not is_run(run) and (foreign := _foreign_files(run)):
        raise UserError(
            f"output: {run} holds something other than a run ({', '.join(foreign[:3])}), and is left as it is. "
            "Use a new or empty folder."
        )
    if is_of_trl(run):
        raise UserError(f"output: {run} holds a run of truestep.trl, which only that resumes. Use a new output.")
    for key, path in model_paths(recipe).items():
        if os.path.isabs(path) and f"{os.path.realpath(path)}/".startswith((f"{run.resolve()}/", f"{run.resolve()}@")):
            raise UserError(f"{key}: {path} is part of this run's output, which training changes. Use a new output.")


def find_resume(run: Path, settings: Settings, total_steps: int | None, allow_change: Collection[str]) -> Resume | None:
    """None: the run starts from its beginning."""
    record = read_record(run / "run.json") or {}
    checkpoint, problems = first_intact(list_checkpoints(run, "step"))
    if checkpoint is None:
        _check_restart(run, problems)
        if record and Logs(run).has_steps():
            last_start = Settings.from_json(record, run / "run.json")
            refuse_unless_allowed(find_changes(last_start, settings), allow_change, run)
        return None
    manifest = read_manifest(checkpoint)
    saved = Settings.from_json(manifest, checkpoint.folder / MANIFEST)
    last_start = Settings.from_json(record, run / "run.json") if record else saved
    changes = find_changes(saved, settings)
    refuse_reshaping(changes, run)
    # A change that an earlier start was allowed to make needs no second permission.
    new_keys = {change.key for change in find_changes(last_start, settings)}
    refuse_unless_allowed([change for change in changes if _overlaps(change.key, new_keys)], allow_change, run)
    if total_steps is not None and (checkpoint.step > total_steps or (checkpoint.step == total_steps and changes)):
        raise UserError(
            f"{run} is already at step {checkpoint.step}, and the recipe ends at step {total_steps}"
            f"{', so the change would affect nothing' if changes else ''}. Raise steps or epochs, or use a new output."
        )
    schedule_steps = last_start.recipe.optimizer.schedule_steps or saved.recipe.optimizer.schedule_steps
    return Resume(checkpoint, manifest, record, schedule_steps, changes, problems, find_doubts(saved, settings))


def _foreign_files(folder: Path) -> list[str]:
    return sorted(name for name in set(os.listdir(folder)) - _IN_AN_EMPTY_FOLDER if not name.endswith(_LOG_SUFFIXES))


def _overlaps(key: str, others: Collection[str]) -> bool:
    """Keys are compared only as deep as two recipes have the same shape, so one may be a section of the other."""
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)


def _check_restart(run: Path, problems: list[str]) -> None:
    if problems:
        raise UserError(
            f"No checkpoint can be resumed. {' '.join(problems)} Copy one back from a backup, or use a new output."
        )
    if (run / "model").exists():
        raise UserError(
            f"output: {run} holds a finished run without its checkpoints, so it cannot be resumed. "
            f"Use a new output (model.path={run / 'model'} starts that from this run's model)."
        )
