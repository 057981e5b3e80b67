"""What the commands do, as functions. Slow imports come late, so that a mistake is reported at once."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.algorithms.config import PolicyConfig
from truestep.errors import UserError
from truestep.launch.layout import is_started_as_rank, layout_here, needs_group
from truestep.messages import show_logs
from truestep.metrics.measures import MEASURES
from truestep.recipes.load import dump_recipe, load_recipe
from truestep.recipes.recipe import Recipe
from truestep.runs.logs import read_lines
from truestep.runs.resume import with_reading_of_run
from truestep.system.ranks import ONE_RANK, Ranks
from truestep.system.signals import StopSignals
from truestep.training.checks.settings import (
    check_for_evaluation,
    check_for_training,
    check_servers_see_weights,
    check_teachers,
)
from truestep.training.run import Rows, is_in_group, planned, train_here

if TYPE_CHECKING:
    from truestep.training.components import Components

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]
Rewards = Sequence[str | Callable[..., Any] | Mapping[str, Any]] | str | Callable[..., Any]


@dataclass(frozen=True)
class Result:
    path: Path
    """The run folder. The trained model is in `path / "model"`."""
    metrics: list[dict[str, Any]]
    """The lines of `metrics.jsonl`."""


def train(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    rewards: Rewards | None = None,
    train_rows: Rows | None = None,
    eval_rows: Rows | None = None,
    allow_change: Collection[str] = (),
) -> Result:
    """Trains, or resumes if the recipe's `output` holds this run.

    `recipe` is a YAML file, a bundled recipe's name or a dict. `overrides` are `key=value` words, or a dict with dotted
    keys. `rewards`, `train_rows` and `eval_rows` take the place of the recipe's.
    """
    allowed = _listed(allow_change)
    with show_logs(), StopSignals():
        settings = _without_replaced_data(_load(recipe, overrides, rewards), train_rows, eval_rows)
        check_for_training(settings, has_eval=eval_rows is not None or settings.data.eval is not None)
        if _starts_ranks(settings):
            from truestep.launch.supervisor import launch

            rows = [list(rows) if isinstance(rows, Iterator) else rows for rows in (train_rows, eval_rows)]
            launch(partial(train_here, settings, rows[0], rows[1], allowed), settings)
        else:
            train_here(settings, train_rows, eval_rows, allowed)
    log = Path(settings.output, "metrics.jsonl")  # a loop of one's own, which may have taken all steps, writes none
    return Result(log.parent, list(read_lines(log)))


def evaluate(
    recipe: RecipeSource, overrides: Overrides = (), *, rewards: Rewards | None = None, eval_rows: Rows | None = None
) -> dict[str, float]:
    """Scores `model.path` on `data.eval`, and returns the `eval_` metrics. Writes nothing."""
    with show_logs():
        settings = _load(recipe, overrides, rewards)
        if settings.rewards and not settings.samples:  # rewards need samples
            settings = settings.model_copy(update={"algorithm": PolicyConfig()})
        check_for_evaluation(settings, has_eval=eval_rows is not None or settings.data.eval is not None)
        from truestep.data.load import load_data
        from truestep.rewards.scorer import Scorer

        data = load_data(settings.data, settings.seed, eval_rows=eval_rows, need_train=False)
        with Scorer(settings.rewards, settings.scoring) as scorer, tempfile.TemporaryDirectory() as scratch:
            from truestep.system.memory import outside_update
            from truestep.training import evaluation
            from truestep.training.assembly import assemble
            from truestep.training.checks.plan import plan_data, with_plain_models
            from truestep.training.components import RunInputs

            plain = with_plain_models(settings.model_copy(update={"steps": 1, "epochs": None}), Path(scratch))
            plan = plan_data(plain, data, scorer)
            with outside_update():
                parts = assemble(plain, plan.renderers, RunInputs(settings, lambda: plan), trains=False)
                with contextlib.closing(parts):
                    metrics = evaluation.evaluate(parts, step=0).metrics
    if not any(measure.held_out in metrics for measure in MEASURES):
        raise UserError("No reward scored any sample. Check that the rows have the references that the rewards need.")
    return metrics


def build(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    rewards: Rewards | None = None,
    train_rows: Rows | None = None,
    allow_change: Collection[str] = (),
) -> Components:
    """The parts that `train` uses, for a loop of your own. Data, rewards and `output` wait until it asks for them."""
    with show_logs():
        settings = _without_replaced_data(_load(recipe, overrides, rewards), train_rows, None)
        check_teachers(settings)
        check_servers_see_weights(settings)
        from truestep.training.assembly import assemble_for_own_loop

        return assemble_for_own_loop(
            settings, train_rows, _listed(allow_change), partial(_ranks_for_own_loop, settings)
        )


def check(recipe: RecipeSource, overrides: Overrides, allow_change: Collection[str]) -> Iterator[str]:
    """Yields what `train` would find before it loads weights, and raises what would stop it."""
    settings = _load(recipe, overrides, None)
    yield dump_recipe(settings)
    check_for_training(settings, has_eval=settings.data.eval is not None)
    with planned(settings, None, None, allow_change, ONE_RANK) as (plan, resumes_at):
        yield f"The first row, as the model gets it:\n{plan.first_row()}\n"
        yield from plan.findings
        start = "start" if resumes_at is None else f"resume from step {resumes_at}"
        yield f"The run would {start} in {settings.output}, and end at step {plan.total_steps}."


def _listed(keys: Collection[str]) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys)


def _load(recipe: RecipeSource, overrides: Overrides, rewards: Rewards | None) -> Recipe:
    settings = with_reading_of_run(load_recipe(recipe, overrides))
    return settings if rewards is None else load_recipe(settings, {"rewards": rewards})


def _without_replaced_data(recipe: Recipe, train_rows: Rows | None, eval_rows: Rows | None) -> Recipe:
    """So that the run's `recipe.yaml` names no data that was not used."""
    replaced = {key: None for key, rows in (("train", train_rows), ("eval", eval_rows)) if rows is not None}
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=replaced)})


def _starts_ranks(recipe: Recipe) -> bool:
    return not is_started_as_rank() and bool(recipe.cluster.address or needs_group(recipe, layout_here(recipe).ranks))


def _ranks_for_own_loop(recipe: Recipe) -> Ranks:
    from truestep.launch.group import join_ranks

    if is_in_group(recipe):
        return join_ranks(recipe)
    replicas = 1 if recipe.engine.data_parallel == "auto" else recipe.engine.data_parallel
    if recipe.cluster.address or needs_group(recipe, replicas * recipe.engine.ranks_per_replica):
        raise UserError("engine: this layout needs ranks, and `build` starts none. Start your program with torchrun.")
    return ONE_RANK
