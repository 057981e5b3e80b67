import logging
import os
from typing import Annotated

import typer

from truestep.cli.commands import AllowChange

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
    from truestep.compat.verl.translate import translate
    from truestep.recipes.load import dump_recipe, recipe_values
    from truestep.training.api import train

    with_vllm = has_vllm()
    # A recipe is often printed on a cluster's login node, so it keeps the script's devices.
    translation = translate(words or (), with_vllm, _accelerators() if with_vllm and not only_print else None)
    for reason, keys in translation.ignored.items():
        logger.info(f"Ignored, because {reason}: {', '.join(keys)}.")
    for notice in translation.notices:
        logger.warning(notice)
    if only_print:
        print(dump_recipe(translation.recipe), end="")
        return
    for name, value in translation.environment.items():
        os.environ.setdefault(name, value)
    train(recipe_values(translation.recipe), allow_change=allow_change or ())


def has_vllm() -> bool:
    from truestep.servers.config import vllm_at_hand  # imports pydantic, which `--help` does without

    return vllm_at_hand() is not None


def _accelerators() -> int:
    from truestep.system.devices import count_accelerators, pick_device  # imports torch

    return count_accelerators(pick_device("auto"))
