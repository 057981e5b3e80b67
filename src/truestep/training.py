"""Joins a plan, its parts and a run folder into a run, or into one evaluation."""

import logging
from collections.abc import Collection
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from truestep.algorithms.policy import OnPolicy
from truestep.algorithms.supervised import Dpo
from truestep.checks.plan import Plan
from truestep.evaluation import evaluate
from truestep.exporting import export_checkpoint
from truestep.launch.devices import dtype_name
from truestep.launch.memory import outside_training_pass, release_freed_memory
from truestep.launch.ranks import Ranks
from truestep.launch.signals import StopSignals
from truestep.loop import Loop
from truestep.parts import Parts, build_parts
from truestep.recipe import Recipe
from truestep.rewards.scorer import Scorer
from truestep.runs.checkpoints import checkpoint_at, is_run, list_checkpoints
from truestep.runs.folder import RunFolder
from truestep.runs.origin import keep_origin
from truestep.runs.shared import SharedFolder
from truestep.sources.demonstrations import Demonstrations
from truestep.sources.interface import Source
from truestep.sources.rollouts import Rollouts

logger = logging.getLogger(__name__)


def run_training(
    recipe: Recipe, plan: Plan, scorer: Scorer, signals: StopSignals, allow_change: Collection[str], ranks: Ranks
) -> None:
    """`recipe` is as the user gave it, which is how the run folder keeps it."""
    with SharedFolder(recipe, plan.data.fingerprints, plan.total_steps, allow_change, ranks) as folder:
        with outside_training_pass():
            _train(folder, plan, scorer, signals, ranks)
        release_freed_memory()  # the engine's, since exporting loads the model once more
        last = checkpoint_at(folder.path, "step", plan.total_steps)
        folder.ask(lambda run: run.save_model(plan.total_steps, lambda staging: export_checkpoint(last, staging)))


def run_evaluation(plan: Plan, scorer: Scorer) -> dict[str, float]:
    with outside_training_pass(), closing(build_parts(plan.recipe, plan.renderers, trains=False)) as parts:
        return evaluate(_source(parts, scorer, 1), plan.data.eval, 0, plan.recipe).metrics


def _train(folder: SharedFolder, plan: Plan, scorer: Scorer, signals: StopSignals, ranks: Ranks) -> None:
    with closing(build_parts(plan.recipe, plan.renderers, ranks, run=folder.path)) as parts:
        folder.ask(lambda run: _keep_origin(run, plan, parts))
        folder.ask(lambda run: _describe(run, parts))
        source = _source(parts, scorer, plan.total_steps)
        Loop(parts, source, plan.data.train, plan.data.eval, folder, signals, plan.total_steps).run()


def _keep_origin(folder: RunFolder, plan: Plan, parts: Parts) -> None:
    if not list_checkpoints(folder.path, "step"):
        start = Path(plan.recipe.model.path)
        is_fleeting = plan.recipe.model.path != folder.recipe.model.path or is_run(start.parent)
        keep_origin(folder.path, start if is_fleeting else None, parts.renderer.save)


def _source(parts: Parts, scorer: Scorer, total_steps: int) -> Source:
    algorithm, renderer = parts.algorithm, parts.renderer
    if isinstance(algorithm, OnPolicy):
        return Rollouts(parts, algorithm, scorer, total_steps)
    pairs = isinstance(algorithm, Dpo)
    return Demonstrations(
        lambda row: list(renderer.preference(row)) if pairs else [renderer.demonstration(row)],
        parts.engine,
        algorithm,
        parts.recipe.rollout.prompts_per_step,
    )


def _describe(folder: RunFolder, parts: Parts) -> None:
    model, rollout = parts.model, parts.recipe.rollout
    features, dtype = asdict(model.features), dtype_name(parts.dtype)
    folder.describe(features=features, device=str(parts.device), dtype=dtype, end_ids=list(model.vocabulary.end_ids))
    active = ", ".join(name.replace("_", " ") for name, on in features.items() if on)
    logger.info(f"Training {folder.recipe.model.path} on {parts.device} in {dtype}, with {active}.")
    if parts.ranks.group:
        engine = parts.recipe.engine
        logger.info(
            f"The {engine.name} engine: data {parts.ranks.size // engine.ranks_per_replica} x tensor "
            f"{engine.tensor_parallel} x pipeline {engine.pipeline_parallel}."
        )
    if isinstance(parts.algorithm, OnPolicy):
        replay = "no truncation" if not rollout.truncates else "mask replay " + ("on" if rollout.replay else "off")
        logger.info(
            f"Sampling at temperature {rollout.temperature:g}, top-k {rollout.top_k}, top-p {rollout.top_p:g}, "
            f"min-p {rollout.min_p:g}: {replay}."
        )
