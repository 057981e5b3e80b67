"""A whole run, from its checks to its exported model."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.errors import UserError
from truestep.launch.layout import is_started_as_rank, layout_here, needs_group
from truestep.messages import show_logs
from truestep.recipes.recipe import Recipe
from truestep.system.ranks import ONE_RANK, Ranks
from truestep.system.signals import StopSignals

if TYPE_CHECKING:  # slow imports come late, so that a mistake is reported at once
    from truestep.runs.shared import SharedFolder
    from truestep.training.checks.plan import Plan
    from truestep.training.components import Components

logger = logging.getLogger(__name__)

Rows = Iterable[Mapping[str, Any]]
_SHOWN_CHARACTERS = 2000


def is_in_group(recipe: Recipe) -> bool:
    return is_started_as_rank() and needs_group(recipe, layout_here(recipe).ranks)


def train_here(recipe: Recipe, train_rows: Rows | None, eval_rows: Rows | None, allow_change: Collection[str]) -> None:
    """The whole run on one device, or one rank's part in it."""
    with show_logs(), StopSignals() as signals, contextlib.ExitStack() as stack:
        ranks = ONE_RANK
        if is_in_group(recipe):
            from truestep.launch.group import as_rank

            ranks = stack.enter_context(as_rank(recipe, signals))
        recipe, plan, _ = stack.enter_context(planned(recipe, train_rows, eval_rows, allow_change, ranks))
        from truestep.runs.report import PAGE, verdict

        for finding in (first_row(plan, _SHOWN_CHARACTERS), *plan.findings) if ranks.is_main else ():
            logger.info(finding)
        _train_and_export(recipe, plan, signals, allow_change, ranks)
        run = Path(recipe.output)
        for sentence in verdict(run) if ranks.is_main else ():
            logger.info(sentence)
        logger.info(f"The model is in {run / 'model'}, and the report in {run / PAGE}.")


@contextlib.contextmanager
def planned(
    recipe: Recipe,
    train_rows: Rows | None,
    eval_rows: Rows | None,
    allow_change: Collection[str],
    ranks: Ranks,
    weights: bool = True,
) -> Iterator[tuple[Recipe, Plan, int | None]]:
    """Makes the checks, the quickest first. Also gives the recipe with its commits, and the step to resume from."""
    from truestep.data.load import load_data
    from truestep.environments.verifiers.tasks import with_tasks
    from truestep.runs.folder import inspect_run
    from truestep.training.revisions import with_commits, with_set_commits
    from truestep.training.scoring import open_environment, open_scorer

    with contextlib.ExitStack() as stack:
        environment, need_prompts = open_environment(recipe, stack, ranks), recipe.environment.needs_prompts
        scorer = open_scorer(recipe, environment, stack, ranks)
        recipe = with_set_commits(recipe, ranks, train_rows is None, eval_rows is None)
        rows = with_tasks(recipe.environment.verifiers, recipe.data, train_rows, eval_rows)
        data = ranks.once(lambda: load_data(recipe.data, recipe.seed, *rows, need_prompts=need_prompts))
        data = replace(data, fingerprints=data.fingerprints | (environment.fingerprints if environment else {}))
        recipe = with_commits(recipe, ranks, weights)
        resumes_at = ranks.on_main(lambda: inspect_run(recipe, data.fingerprints, allow_change))
        from truestep.training.checks.plan import plan_training, with_plain_models

        resumes = resumes_at is not None
        plain = ranks.locally(lambda: with_plain_models(recipe, stack, resumes))
        plan = plan_training(plain, data, scorer, environment, resumes, ranks)
        if len(set(ranks.gather((*sorted(data.fingerprints.items()), len(plan.data.train))))) > 1:
            raise UserError("data: the ranks read different rows. Give every node the same files and the same model.")
        if resumes_at is not None and resumes_at >= plan.total_steps and recipe.epochs:  # only now is the length known
            as_steps = recipe.model_copy(update={"steps": plan.total_steps, "epochs": None})
            ranks.on_main(lambda: inspect_run(as_steps, data.fingerprints, allow_change))
        yield recipe, plan, resumes_at


def first_row(plan: Plan, most: int | None = None) -> str:
    text = plan.first_row()
    if most and len(text) > most:
        left_out = f"[{len(text) - most:,} characters, which `truestep check` shows]"
        text = f"{text[: most // 2]}\n{left_out}\n{text[-most // 2 :]}"
    return f"{plan.first_row_title}:\n{text}\n"


def _train_and_export(
    recipe: Recipe, plan: Plan, signals: StopSignals, allow_change: Collection[str], ranks: Ranks
) -> None:
    from truestep.runs.checkpoints import checkpoint_at
    from truestep.runs.displays import telling_status
    from truestep.runs.shared import SharedFolder
    from truestep.system.memory import release_freed_memory
    from truestep.training.export import export_checkpoint

    with (
        SharedFolder(recipe, plan.data.fingerprints, plan.total_steps, allow_change, ranks) as folder,
        telling_status(folder.path, plan.total_steps) if ranks.is_main else contextlib.nullcontext(),
    ):
        _train(recipe, plan, folder, signals, ranks)
        release_freed_memory()  # the engine's, which the export does not need
        last = checkpoint_at(folder.path, "step", plan.total_steps)
        folder.on_main(lambda run: run.save_model(plan.total_steps, lambda staging: export_checkpoint(last, staging)))


def _train(recipe: Recipe, plan: Plan, folder: SharedFolder, signals: StopSignals, ranks: Ranks) -> None:
    from truestep.system.memory import outside_update
    from truestep.training.assembly import assemble
    from truestep.training.components import RunInputs
    from truestep.training.loop import Loop

    inputs = RunInputs(recipe, lambda: plan, lambda _: folder, folder.path / "vllm")
    with outside_update(), contextlib.closing(assemble(plan.recipe, plan.renderers, inputs, ranks)) as parts:
        _announce(parts)
        Loop(parts, signals).run()


def _announce(parts: Components) -> None:
    from truestep.system.devices import dtype_name

    engine, rollout, dtype = parts.recipe.engine, parts.recipe.rollout, dtype_name(parts.dtype)
    active = ", ".join(name.replace("_", " ") for name, on in vars(parts.model.features).items() if on)
    logger.info(f"Training {parts.run.given.model.path} on {parts.device} in {dtype}, with {active}.")
    if parts.ranks.group:
        logger.info(
            f"The {engine.name} engine: data {parts.ranks.size // engine.ranks_per_replica} x tensor "
            f"{engine.tensor_parallel} x pipeline {engine.pipeline_parallel}"
            + f" x context {engine.context_parallel}" * (engine.context_parallel > 1)
            + f", with each layer's experts on {engine.expert_parallel} ranks" * (engine.expert_parallel > 1)
            + "."
        )
    if parts.recipe.samples:
        replay = "no truncation" if not rollout.truncates else "mask replay " + ("on" if rollout.replay else "off")
        logger.info(
            f"Sampling at temperature {rollout.temperature:g}, top-k {rollout.top_k}, top-p {rollout.top_p:g}, "
            f"min-p {rollout.min_p:g}: {replay}."
        )
