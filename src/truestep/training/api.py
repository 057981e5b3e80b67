"""What the commands do, as functions. Slow imports come late, so that a mistake is reported at once."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.algorithms.config import PolicyConfig
from truestep.errors import UserError
from truestep.launch.layout import is_started_as_rank, layout_here, needs_group
from truestep.messages import show_logs
from truestep.recipes.load import dump_compactly, load_recipe
from truestep.recipes.recipe import Recipe
from truestep.runs.logs import read_lines
from truestep.runs.of_trl import saved_model
from truestep.runs.resume import with_commits_of_run, with_reading_of_run
from truestep.system.ranks import ONE_RANK, Ranks
from truestep.system.signals import StopSignals
from truestep.training.checks.settings import (
    check_for_evaluation,
    check_for_training,
    check_servers_see_weights,
    check_teachers,
)
from truestep.training.run import Rows, first_row, is_in_group, planned, train_here
from truestep.training.standalone_evaluation import evaluate_alone, recipe_of_run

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
        check_for_training(settings, has_eval=eval_rows is not None or settings.has_eval)
        if _starts_ranks(settings):
            from truestep.launch.supervisor import launch

            rows = [list(rows) if isinstance(rows, Iterator) else rows for rows in (train_rows, eval_rows)]
            launch(partial(train_here, settings, rows[0], rows[1], allowed), settings)
        else:
            train_here(settings, train_rows, eval_rows, allowed)
    log = Path(settings.output, "metrics.jsonl")  # a loop of one's own, which may have taken all steps, writes none
    return Result(log.parent, list(read_lines(log)))


def evaluate(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    rewards: Rewards | None = None,
    eval_rows: Rows | None = None,
    completions: str | os.PathLike[str] | None = None,
) -> dict[str, float]:
    """Scores a run's trained model, or a recipe's `model.path`, on `data.eval`, and returns the `eval_` metrics.

    `completions` is a new file for all the samples. Nothing else is written.
    """
    with show_logs():
        settings = _load(recipe_of_run(recipe) or recipe, overrides, rewards)
        if settings.rewards and not settings.samples and settings.algorithm.uses_reference:  # there is none here
            settings = settings.model_copy(update={"algorithm": PolicyConfig()})
        check_for_evaluation(settings, has_eval=eval_rows is not None or settings.has_eval)
        return evaluate_alone(settings, eval_rows, Path(completions).expanduser() if completions else None)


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
    """Yields what `train` would find before it loads weights, and one episode, and raises what would stop it."""
    settings = _load(recipe, overrides, None)
    with _counting_warnings() as warnings:
        check_for_training(settings, has_eval=settings.has_eval)
        with planned(settings, None, None, allow_change, ONE_RANK, weights=False) as (settings, plan, resumes_at):
            from truestep.training.checks.preview import preview_episode, preview_gpu, preview_model

            yield from (dump_compactly(settings), first_row(plan), *plan.findings, *preview_gpu(plan))
            preview_model(plan)
            yield from preview_episode(plan) if plan.environment and settings.needs_sampler else ()
    start = "start" if resumes_at is None else f"resume from step {resumes_at}"
    yield f"The run would {start} in {settings.output}, and end at step {plan.total_steps}."
    if warnings:
        yield f"See the {'warning' if len(warnings) == 1 else f'{len(warnings)} warnings'} above."


@contextlib.contextmanager
def _counting_warnings() -> Iterator[list[logging.LogRecord]]:
    handler, logger = BufferingHandler(sys.maxsize), logging.getLogger("truestep")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _listed(keys: Collection[str]) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys)


def _load(recipe: RecipeSource | Recipe, overrides: Overrides, rewards: Rewards | None) -> Recipe:
    settings = load_recipe(recipe, overrides)
    if saved := saved_model(settings.model.path):
        settings = load_recipe(settings, {"model.path": saved})
    settings = with_commits_of_run(with_reading_of_run(settings))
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
