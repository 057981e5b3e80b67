"""Translates the arguments of `python -m verl.trainer.main_ppo`, with verl's defaults and meanings."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from truestep.compat.ledger import RecipeKeys
from truestep.compat.verl import inputs, layout, multi_turn, objective, schedule
from truestep.compat.verl.arguments import Arguments
from truestep.compat.verl.critic import critic
from truestep.compat.verl.keys import ROLLOUT
from truestep.errors import UserError
from truestep.recipes.load import load_recipe
from truestep.recipes.recipe import Recipe

_TRACKERS = ("tensorboard", "wandb")


@dataclass(frozen=True)
class Translation:
    recipe: Recipe
    notices: list[str]
    """Where the run differs from verl's, or may surprise."""
    ignored: dict[str, list[str]]
    """verl's keys, by the reason."""
    environment: dict[str, str]
    """What a tracker takes from variables, and not from the recipe."""
    variables: list[str]
    """The names of those that the script gives its workers."""


def translate(words: Sequence[str], has_vllm: bool, accelerators: int | None = None) -> Translation:
    """Raises a `UserError` that names every argument which is unknown, or asks for what truestep lacks.

    `accelerators` are those of a node that will run it, if that is known.
    """
    verl = Arguments(words)
    backend = layout.backend_of(verl)
    length = schedule.length(verl, inputs.training_rows(verl))
    data = inputs.data(verl)
    model, teachers = inputs.model(verl, backend), layout.teachers(verl, has_vllm, accelerators)
    are_apart = any(
        teacher and "nodes" in teacher for teacher in (teachers if isinstance(teachers, list) else [teachers])
    )
    algorithm = objective.algorithm(verl)
    sections = {
        "model": model,
        "teacher": teachers,
        "data": data,
        "rewards": inputs.rewards(verl),
        "environment": multi_turn.environment(verl),
        "rollout": objective.rollout(verl),
        "algorithm": algorithm,
        "critic": critic(verl, backend, is_needed=algorithm["name"] == "ppo"),
        "optimizer": schedule.optimizer(verl, backend, length),
        "engine": layout.engine(verl, backend),
        "sampler": layout.sampler(verl, has_vllm, on_cpu=accelerators == 0),
        "cluster": layout.cluster(verl, are_apart),
        "eval": inputs.evaluation(verl) if data["eval"] else {},
        "checkpoint": _checkpoint(verl, length),
        "log": {"trackers": _trackers(verl)},
        "seed": _seed(verl),
        "output": _output(verl),
        **length.section,
    }
    environment = {"WANDB_PROJECT": verl["trainer.project_name"], "WANDB_NAME": verl["trainer.experiment_name"]}
    variables = list(verl.variables())
    ignored = verl.settle()
    try:
        recipe = load_recipe(sections)
    except UserError as error:
        raise UserError(f"The arguments of verl translate to a mistake in {error}") from None
    return Translation(recipe, list(dict.fromkeys(verl.notices)), ignored, environment, variables)


def _checkpoint(verl: Arguments, length: schedule.Length) -> RecipeKeys:
    every, key = max(0, verl["trainer.save_freq"]), "trainer.max_actor_ckpt_to_keep"
    if verl[key] or (every and length.steps):  # null keeps them all
        return {"every": every, "keep_last": verl[key] or math.ceil((length.steps or 0) / every)}
    if every:
        verl.notice(key, "the last two checkpoints are kept, where verl keeps all. Set a number to keep more")
    return {"every": every}


def _trackers(verl: Arguments) -> list[str]:
    """verl's default would send the metrics to Weights & Biases, which here has to be asked for."""
    given = verl.given("trainer.logger") or []
    names = [given] if isinstance(given, str) else given
    if others := [name for name in names if name not in (*_TRACKERS, "console", "file")]:
        verl.notice("trainer.logger", f"nothing is sent to {' or '.join(others)}; the metrics are in metrics.jsonl")
    return [name for name in _TRACKERS if name in names]


def _seed(verl: Arguments) -> int:
    """One seed orders the data and draws the samples."""
    key = f"{ROLLOUT}.seed"
    of_data, of_samples = verl["data.seed"], verl[key]
    if of_data is not None and key in verl and of_samples != of_data:
        verl.notice(key, f"there is one seed, which is data.seed, {of_data}")
    return (of_samples or 0) if of_data is None else of_data


def _output(verl: Arguments) -> str:
    key, mode = "trainer.default_local_dir", "trainer.resume_mode"
    folder = Path(os.path.expanduser(verl[key]))
    if os.path.exists(folder / "latest_checkpointed_iteration.txt"):
        reason = "it holds verl's checkpoints, which cannot be resumed here. Use another folder or experiment_name"
        verl.refuse(key, reason)
    if verl[mode] not in ("auto", "disable"):
        verl.refuse(mode, f"a run resumes from the last checkpoint in {key}. Use auto")
    if verl[mode] == "disable" and os.path.exists(folder / "run.json"):
        verl.refuse(mode, f"{folder} holds a run, which is never overwritten. Remove it, or use another folder")
    return verl[key]
