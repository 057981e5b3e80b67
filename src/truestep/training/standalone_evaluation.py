"""`truestep eval`: scores one model outside a run, and says which."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from truestep.errors import RunFailed, UserError
from truestep.metrics.measures import MEASURES
from truestep.recipes.load import bundled_names, load_recipe
from truestep.recipes.recipe import Recipe
from truestep.runs.checkpoints import (
    candidates_for,
    exported_step,
    find_checkpoint,
    is_adapter,
    is_run,
    list_checkpoints,
    read_record,
)
from truestep.runs.logs import json_line
from truestep.runs.of_trl import saved_model
from truestep.runs.resume import with_reading_of_run
from truestep.system import disk
from truestep.training.revisions import with_commits

logger = logging.getLogger(__name__)


def recipe_of_run(source: object) -> Recipe | None:
    """For `RUN`, `RUN@best`, `RUN/model` and the like: the run's recipe, with those weights as its model."""
    if not isinstance(source, str | os.PathLike) or source in bundled_names():
        return None
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if saved_model(str(path)):
        raise UserError(f"{source} had its rows from a script. Run: truestep eval RECIPE model.path={source}")
    if is_run(path) and not list_checkpoints(path, "step") and (path / "model").is_dir():
        path /= "model"  # its checkpoints were deleted
    if candidates := candidates_for(str(path)):
        run = candidates[0].run
    elif path.name == "model" and is_run(path.parent):
        run = path.parent
    elif (path / "config.json").is_file() or is_adapter(str(path)):
        raise UserError(f"{source} is a model, which names no rows. Run: truestep eval RECIPE model.path={source}")
    else:
        return None
    recipe = load_recipe(run / "recipe.yaml", {"model.path": path, "output": run})
    if recipe.model.quantize and not _is_one_plain_adapter(run, recipe):
        recipe = load_recipe(recipe, {"model.quantize": None})  # merged, it has the rounded weights already
    return with_reading_of_run(recipe)


def _is_one_plain_adapter(run: Path, recipe: Recipe) -> bool:
    from truestep.models.stacking import Stack
    from truestep.runs.origin import START

    has_base = not (run / START).is_dir() or Stack.read(run / START)
    return bool(has_base and recipe.model.lora and not recipe.model.lora.extra)


def evaluate_alone(
    given: Recipe, eval_rows: Iterable[Mapping[str, Any]] | None, completions: Path | None
) -> dict[str, float]:
    from truestep.data.load import load_data
    from truestep.environments.verifiers.tasks import with_tasks
    from truestep.training.scoring import open_environment, open_scorer

    recipe = given.model_copy(update={"steps": 1, "epochs": None, "critic": None})
    if completions:
        _check_is_new(completions)
        recipe = recipe.model_copy(update={"log": recipe.log.model_copy(update={"max_samples": sys.maxsize})})
    tasks, eval_rows = with_tasks(recipe.environment.verifiers, recipe.data, None, eval_rows)
    if eval_rows is None and isinstance(recipe.data.eval, float) and not (recipe.data.train or tasks):
        raise UserError(
            "data.eval is a fraction of data.train, which is not set, as in a run that got its rows from Python. Give "
            "those rows as data.train=rows.jsonl, or others as data.eval=test.jsonl (from Python, eval_rows=)."
        )
    data = load_data(
        recipe.data, recipe.seed, tasks, eval_rows, need_train=False, need_prompts=recipe.environment.needs_prompts
    )
    _say_what_is_scored(recipe)
    if eval_rows is None:
        _warn_of_other_rows(recipe, data.fingerprints["data.eval"])
    with contextlib.ExitStack() as cleanup:
        environment = open_environment(recipe, cleanup)
        scorer = open_scorer(recipe, environment, cleanup)
        from truestep.system.memory import outside_update
        from truestep.training.assembly import assemble
        from truestep.training.checks.plan import plan_data, with_plain_models
        from truestep.training.components import RunInputs
        from truestep.training.evaluation import evaluate

        plain = with_plain_models(with_commits(recipe), cleanup)
        plan = plan_data(plain, data, scorer, environment)
        with outside_update():
            parts = assemble(plain, plan.renderers, RunInputs(given, lambda: plan), trains=False)
            with contextlib.closing(parts):
                evaluation = evaluate(parts, step=0, always_samples=completions is not None)
    if completions:
        _write(completions, ({"set": name} | line for name, lines in evaluation.samples.items() for line in lines))
    if not any(measure.held_out in evaluation.metrics for measure in MEASURES):
        raise UserError("No reward scored any sample. Check that the rows have the references that the rewards need.")
    return evaluation.metrics


def _say_what_is_scored(recipe: Recipe) -> None:
    path, run = recipe.model.path, Path(recipe.output)
    if list_checkpoints(run, "step") and _last_start(run).get("recipe", {}).get("model", {}).get("path") == path:
        logger.warning(f"Scoring the starting model, {path}. For the trained one, run: truestep eval {run}")
    elif checkpoint := find_checkpoint(path):
        logger.info(f"Scoring step {checkpoint.step} of {checkpoint.run}.")
    elif step := exported_step(Path(path)):
        logger.info(f"Scoring {path}, the model of step {step}.")
    else:
        logger.info(f"Scoring {path}.")


def _warn_of_other_rows(recipe: Recipe, fingerprint: str) -> None:
    """A fraction of a file that has changed holds rows that were trained on."""
    then = _last_start(Path(recipe.output)).get("fingerprints", {}).get("data.eval", fingerprint)
    if isinstance(recipe.data.eval, float) and then != fingerprint:
        logger.warning(f"These are not the rows that {recipe.output} held out, so it may have trained on them.")


def _last_start(run: Path) -> dict[str, Any]:
    return read_record(run / "run.json") or {}


def _check_is_new(file: Path) -> None:
    if os.path.lexists(file):
        raise UserError(f"{file} exists already, and is left as it is. Give a new file for the completions.")
    if not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise UserError(f"{file} cannot be written. Give a file in a folder that exists and can be written.")


def _write(file: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    try:
        with disk.staged(file) as staging, staging.open("w", encoding="utf-8") as stream:
            stream.writelines(map(json_line, lines))
    except RunFailed as error:
        raise UserError(f"{file} cannot be written ({error.__cause__}). Give another file.") from error
    logger.info(f"The completions are in {file}.")
