"""What can be said of a run's episodes before any is played."""

from truestep.data.render import Renderer
from truestep.environments.dialect import Dialect
from truestep.environments.environment import Environment
from truestep.models.ends import listed_vocabulary
from truestep.models.loading import build_without_weights
from truestep.recipes.recipe import Recipe


def describe_episodes(recipe: Recipe, renderer: Renderer, environment: Environment) -> str:
    turns = f"Episodes have up to {recipe.environment.max_turns} turns of {recipe.rollout.max_new_tokens} tokens"
    own = renderer.template.own_format
    style = f"truestep's {own} format" if own else "the chat template's format"
    if recipe.environment.has_agent:
        return f"{turns}, and call the agent's tools in {style}. It writes the prompts, and has your rights."
    if not (names := environment.tool_names):
        return f"{turns}, and no tools."
    vocabulary = listed_vocabulary(build_without_weights(recipe.model), renderer.tokenizer, recipe.model)
    Dialect(renderer, vocabulary.end_ids).check_reads_calls()
    return f"{turns}, and call {', '.join(names)} in {style}. Tools run with your rights."
