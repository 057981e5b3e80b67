"""Whether a recipe's engine can hold its critic beside the policy."""

import logging
from pathlib import Path

from truestep.engines.config import BUILT_IN
from truestep.engines.setup import check_supported
from truestep.errors import UserError
from truestep.models.config import LoraConfig
from truestep.models.loading import build_without_weights, prepare_for_training, read_architecture
from truestep.recipes.recipe import Recipe
from truestep.runs.origin import START

logger = logging.getLogger(__name__)


def check_critic(recipe: Recipe, here: bool = True) -> None:
    if not (config := recipe.value_model):
        return
    engine, architecture, of_policy = (
        recipe.engine,
        read_architecture(config, "critic"),
        read_architecture(recipe.model),
    )
    if engine.name not in BUILT_IN:
        raise UserError(f"engine.name: {engine.name} is another package's, and holds no critic. Set it to torch.")
    # Megatron keeps one layout of ranks in a process, and MindSpeed-LLM one set of sizes too.
    is_alike = {
        "megatron": architecture.model_type == of_policy.model_type,
        "mindspeed_llm": config.path == recipe.model.path,
    }
    if not is_alike.get(engine.name, True):
        raise UserError(
            f"critic.path: the {engine.name} engine cannot hold {config.path} beside {recipe.model.path}. "
            "Remove critic.path, or set engine.name=torch."
        )
    if any("Classification" in name for name in architecture.architectures or ()) and architecture.num_labels > 1:
        raise UserError(f"critic.path: {config.path} has {architecture.num_labels} labels. Give a model with one.")
    try:
        if recipe.critic and isinstance(recipe.critic.lora, LoraConfig):
            prepare_for_training(build_without_weights(config), config, seed=0)
    except UserError as error:
        raise UserError(str(error).replace("model.lora", "critic.lora")) from error
    try:
        check_supported(config, engine, architecture, here)
    except UserError as error:
        raise UserError(
            f"critic: it runs on the model's engine and layout, where this holds of it too: {error}"
        ) from error


def describe_critic(recipe: Recipe, total_steps: int) -> list[str]:
    if not (recipe.critic and (config := recipe.value_model)):
        return []
    if recipe.critic.warmup_steps >= total_steps:
        logger.warning(f"critic.warmup_steps takes all {total_steps} step(s), so only the critic is trained.")
    start = recipe.critic.path or "a copy of the model"
    start = "merged from a run or an adapter" if Path(start).name == START else start
    trained = f"with LoRA of rank {config.lora.rank}" if config.lora else "in full"
    alone = f", and alone in its first {steps} step(s)" if (steps := recipe.critic.warmup_steps) else ""
    return [f"Critic: {start}, trained {trained} at a rate of {recipe.critic.lr:g}{alone}."]
