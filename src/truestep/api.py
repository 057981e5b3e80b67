"""What the commands do, as functions. Slow imports come late, so that a mistake is reported at once."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.algorithms.config import PolicyConfig
from truestep.checks.settings import check_for_training, check_servers_see_weights, check_teachers
from truestep.errors import UserError
from truestep.launch.layout import is_started_as_rank, layout_here, needs_group
from truestep.launch.ranks import ONE_RANK, Ranks
from truestep.launch.signals import StopSignals
from truestep.measures import MEASURES
from truestep.messages import show_logs
from truestep.recipe import Recipe
from truestep.recipes.load import dump_recipe, load_recipe

if TYPE_CHECKING:
    from truestep.checks.plan import Plan
    from truestep.parts import Parts
    from truestep.rewards.scorer import Scorer

logger = logging.getLogger(__name__)

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]
Rows = Iterable[Mapping[str, Any]]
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
    allowed = [allow_change] if isinstance(allow_change, str) else list(allow_change)
    with show_logs(), StopSignals():
        settings = _without_replaced_data(_load(recipe, overrides, rewards), train_rows, eval_rows)
        check_for_training(settings, has_eval=eval_rows is not None or settings.data.eval is not None)
        if _starts_ranks(settings):
            from truestep.launch.supervisor import launch

            rows = [list(rows) if isinstance(rows, Iterator) else rows for rows in (train_rows, eval_rows)]
            launch(partial(_train_here, settings, rows[0], rows[1], allowed), settings)
        else:
            _train_here(settings, train_rows, eval_rows, allowed)
    run = Path(settings.output)
    return Result(run, [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()])


def evaluate(
    recipe: RecipeSource, overrides: Overrides = (), *, rewards: Rewards | None = None, eval_rows: Rows | None = None
) -> dict[str, float]:
    """Scores `model.path` on `data.eval`, and returns the `eval_` metrics. Writes nothing."""
    with show_logs():
        settings = _load(recipe, overrides, rewards)
        if settings.rewards and settings.algorithm.name in ("sft", "dpo"):  # rewards need samples
            settings = settings.model_copy(update={"algorithm": PolicyConfig()})
        _check_for_evaluation(settings, has_eval=eval_rows is not None or settings.data.eval is not None)
        from truestep.data.load import load_data
        from truestep.rewards.scorer import Scorer

        data = load_data(settings.data, settings.seed, eval_rows=eval_rows, need_train=False)
        with Scorer(settings.rewards, settings.scoring) as scorer, tempfile.TemporaryDirectory() as scratch:
            from truestep.checks.plan import plan_data, with_plain_models
            from truestep.training import run_evaluation

            metrics = run_evaluation(plan_data(with_plain_models(settings, Path(scratch)), data, scorer), scorer)
    if not any(measure.held_out in metrics for measure in MEASURES):
        raise UserError("No reward scored any sample. Check that the rows have the references that the rewards need.")
    return metrics


def build(recipe: RecipeSource, overrides: Overrides = ()) -> Parts:
    """The recipe's sampler, engine and algorithm, for a loop of your own. Reads no data, and writes nothing."""
    with show_logs():
        settings = load_recipe(recipe, overrides)
        check_teachers(settings)
        check_servers_see_weights(settings)
        from truestep.checks.plan import with_plain_models
        from truestep.checks.renderers import Renderers
        from truestep.engines.choice import check_supported
        from truestep.modeling.loading import read_architecture
        from truestep.parts import build_parts

        with contextlib.ExitStack() as cleanup:
            scratch = tempfile.TemporaryDirectory()
            cleanup.callback(scratch.cleanup)
            plain = with_plain_models(settings, Path(scratch.name))
            check_supported(plain.model, plain.engine, read_architecture(plain.model))
            parts = build_parts(plain, Renderers.load(plain), _ranks_for_own_loop(plain))
            if plain.model.path == settings.model.path:
                return parts
            cleanup.pop_all()
            return replace(parts, scratch=scratch)


def check(recipe: RecipeSource, overrides: Overrides, allow_change: Collection[str]) -> Iterator[str]:
    """Yields what `train` would find before it loads weights, and raises what would stop it."""
    settings = load_recipe(recipe, overrides)
    yield dump_recipe(settings)
    check_for_training(settings, has_eval=settings.data.eval is not None)
    with _planned(settings, None, None, allow_change, ONE_RANK) as (plan, _, resumes_at):
        yield f"The first row, as the model gets it:\n{plan.first_row()}\n"
        yield from plan.findings
        start = "start" if resumes_at is None else f"resume from step {resumes_at}"
        yield f"The run would {start} in {settings.output}, and end at step {plan.total_steps}."


def _load(recipe: RecipeSource, overrides: Overrides, rewards: Rewards | None) -> Recipe:
    settings = load_recipe(recipe, overrides)
    return settings if rewards is None else load_recipe(settings, {"rewards": rewards})


def _without_replaced_data(recipe: Recipe, train_rows: Rows | None, eval_rows: Rows | None) -> Recipe:
    """So that the run's `recipe.yaml` names no data that was not used."""
    replaced = {key: None for key, rows in (("train", train_rows), ("eval", eval_rows)) if rows is not None}
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=replaced)})


def _starts_ranks(recipe: Recipe) -> bool:
    return not is_started_as_rank() and bool(recipe.cluster.address or needs_group(recipe, layout_here(recipe).ranks))


def _is_in_group(recipe: Recipe) -> bool:
    return is_started_as_rank() and needs_group(recipe, layout_here(recipe).ranks)


def _ranks_for_own_loop(recipe: Recipe) -> Ranks:
    from truestep.launch.group import join_ranks

    if _is_in_group(recipe):
        return join_ranks(recipe)
    replicas = 1 if recipe.engine.data_parallel == "auto" else recipe.engine.data_parallel
    if recipe.cluster.address or needs_group(recipe, replicas * recipe.engine.ranks_per_replica):
        raise UserError("engine: this layout needs ranks, and `build` starts none. Start your program with torchrun.")
    return ONE_RANK


def _train_here(recipe: Recipe, train_rows: Rows | None, eval_rows: Rows | None, allow_change: Collection[str]) -> None:
    """The whole run on one device, or one rank's part in it."""
    with show_logs(), StopSignals() as signals, contextlib.ExitStack() as stack:
        ranks = ONE_RANK
        if _is_in_group(recipe):
            from truestep.launch.group import as_rank

            ranks = stack.enter_context(as_rank(recipe, signals))
        plan, scorer, _ = stack.enter_context(_planned(recipe, train_rows, eval_rows, allow_change, ranks))
        from truestep.runs.report import verdict
        from truestep.training import run_training

        for finding in plan.findings:
            logger.info(finding)
        run_training(recipe, plan, scorer, signals, allow_change, ranks)
        run = Path(recipe.output)
        for sentence in verdict(run) if ranks.leads else ():
            logger.info(sentence)
        logger.info(f"The model is in {run / 'model'}, and the report in {run / 'report.html'}.")


@contextlib.contextmanager
def _planned(
    recipe: Recipe, train_rows: Rows | None, eval_rows: Rows | None, allow_change: Collection[str], ranks: Ranks
) -> Iterator[tuple[Plan, Scorer, int | None]]:
    """Makes the checks, the quickest first."""
    from truestep.data.load import load_data
    from truestep.rewards.scorer import Scorer
    from truestep.runs.folder import inspect_run

    with Scorer(recipe.rewards, recipe.scoring, ranks) as scorer, tempfile.TemporaryDirectory() as scratch:
        data = ranks.locally(lambda: load_data(recipe.data, recipe.seed, train_rows, eval_rows))
        resumes_at = ranks.lead(lambda: inspect_run(recipe, data.fingerprints, allow_change))
        from truestep.checks.plan import plan_training, with_plain_models

        resumes = resumes_at is not None
        plan = ranks.locally(
            lambda: plan_training(with_plain_models(recipe, Path(scratch), resumes), data, scorer, resumes)
        )
        if len(set(ranks.gather((*sorted(data.fingerprints.items()), len(plan.data.train))))) > 1:
            raise UserError("data: the ranks read different rows. Give every node the same files and the same model.")
        if resumes_at is not None and resumes_at >= plan.total_steps and recipe.epochs:  # only now is the length known
            as_steps = recipe.model_copy(update={"steps": plan.total_steps, "epochs": None})
            ranks.lead(lambda: inspect_run(as_steps, data.fingerprints, allow_change))
        yield plan, scorer, resumes_at


def _check_for_evaluation(recipe: Recipe, has_eval: bool) -> None:
    check_teachers(recipe)
    if not has_eval:
        raise UserError("data.eval is not set, so there is nothing to score. Give a file: data.eval=test.jsonl.")
    if recipe.algorithm.name == "dpo":
        raise UserError(
            "DPO's held-out loss compares a model with the one it started from, so only `train` reports it. "
            "To score this model's samples, name rewards, such as rewards=[gsm8k]."
        )
    if not recipe.rewards and not recipe.teachers and recipe.algorithm.name != "sft":
        raise UserError("rewards is empty, so there is nothing to score by. Name one, such as rewards=[gsm8k].")
