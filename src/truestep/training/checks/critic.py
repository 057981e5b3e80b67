"""Whether a recipe's engine can hold its critic beside the policy."""

from truestep.engines.config import BUILT_IN
from truestep.engines.setup import check_supported
from truestep.errors import UserError
from truestep.models.loading import read_architecture
from truestep.recipes.recipe import Recipe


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
    try:
        check_supported(config, engine, architecture, here)
    except UserError as error:
        raise UserError(
            f"critic: it runs on the model's engine and layout, where this holds of it too: {error}"
        ) from error


def describe_critic(recipe: Recipe) -> list[str]:
    if not (recipe.critic and (config := recipe.value_model)):
        return []
    start = recipe.critic.path or "a copy of the model"
    trained = f"with LoRA of rank {config.lora.rank}" if config.lora else "in full"
    alone = f", and alone in the first {steps} step(s)" if (steps := recipe.critic.warmup_steps) else ""
    return [f"Critic: {start}, trained {trained} at a rate of {recipe.critic.lr:g}{alone}."]
