import logging
import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from truestep.cli.commands import AllowChange
from truestep.launch.variables import FORWARD

if TYPE_CHECKING:
    from truestep.compat.verl.translate import Translation

logger = logging.getLogger(__name__)

HYDRA_OPTIONS = {"ignore_unknown_options": True}
"""So that `--config-name` and its like reach the translation."""


def command(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="key=value ...", help="Such as algorithm.adv_estimator=grpo.")
    ] = None,
    only_print: Annotated[bool, typer.Option("--print", help="Write the equivalent recipe, and do not train.")] = False,
    allow_change: AllowChange = None,
) -> None:
    """Train with verl's own arguments, in place of `python -m verl.trainer.main_ppo`."""
    from truestep.compat.ledger import announce
    from truestep.recipes.load import dump_recipe, recipe_values
    from truestep.training.api import train

    translation = _fitted(_translated(words or [], only_print), only_print)
    announce(translation.ignored, translation.notices)
    if only_print:
        _name_what_to_export(translation)
        print(dump_recipe(translation.recipe), end="")
        return
    for name, value in translation.environment.items():
        os.environ.setdefault(name, value)
    train(recipe_values(translation.recipe), allow_change=allow_change or ())


def _translated(words: list[str], only_print: bool) -> "Translation":
    """For the machines that will run it."""
    from truestep.compat.verl.arguments import Arguments
    from truestep.compat.verl.layout import cluster
    from truestep.compat.verl.translate import translate
    from truestep.launch.layout import is_started_as_rank

    script = Arguments(words)
    elsewhere = bool(cluster(script)) and not is_started_as_rank()
    if only_print:  # often on a cluster's login node, so it keeps the script's devices
        return translate(words, elsewhere or has_vllm())
    _export(script.variables())  # before torch reads them
    if not elsewhere:
        return translate(words, with_vllm := has_vllm(), _accelerators() if with_vllm else None)
    draft = translate(words, has_vllm=False)  # the script's mistakes come before the cluster's
    from truestep.launch.ray_nodes import survey

    return translate(words, *survey(draft.recipe.cluster))


def _fitted(translation: "Translation", only_print: bool) -> "Translation":
    """To its model, whose config `--print` does not download."""
    recipe = translation.recipe
    if not (recipe.engine.needs_group or recipe.engine.ranks_per_replica > 1):
        return translation
    if only_print and not os.path.isfile(os.path.join(recipe.model.path, "config.json")):
        return translation
    from truestep.compat.verl.fitting import fitted  # imports torch

    recipe, notices = fitted(recipe)
    return replace(translation, recipe=recipe, notices=translation.notices + notices)


def _export(variables: dict[str, str]) -> None:
    os.environ.update(variables | {FORWARD: ",".join([os.environ.get(FORWARD, ""), *variables])})
    sys.argv[1:] = [word for word in sys.argv[1:] if "env_vars" not in word]  # wandb stores the command line


def _name_what_to_export(translation: "Translation") -> None:
    of_tracker = translation.environment if "wandb" in translation.recipe.log.trackers else ()
    if names := [*of_tracker, *translation.variables]:
        logger.warning(
            f"A recipe holds no environment variables. Export {', '.join(names)} before you train it, and for a Ray "
            f"cluster also {FORWARD}={','.join(names)}."
        )


def has_vllm() -> bool:
    from truestep.servers.config import vllm_at_hand  # imports pydantic, which `--help` does without

    return vllm_at_hand() is not None


def _accelerators() -> int:
    from truestep.system.devices import count_accelerators, pick_device  # imports torch

    return count_accelerators(pick_device("auto"))
