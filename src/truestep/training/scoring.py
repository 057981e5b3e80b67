"""A run's environment and its scorer, which is also given the environment's own rewards."""

from contextlib import ExitStack

from truestep.environments.environment import Environment
from truestep.recipes.recipe import Recipe
from truestep.rewards.scorer import Scorer
from truestep.system.ranks import ONE_RANK, Ranks


def open_environment(recipe: Recipe, stack: ExitStack, ranks: Ranks = ONE_RANK) -> Environment | None:
    if not recipe.environment.plays:
        return None
    return ranks.locally(lambda: stack.enter_context(Environment(recipe.environment)))


def open_scorer(recipe: Recipe, environment: Environment | None, stack: ExitStack, ranks: Ranks = ONE_RANK) -> Scorer:
    rewards = [*recipe.rewards, *(environment.rewards if environment else ())]
    expects_turn_rewards = bool(environment) and recipe.algorithm.learns_from_rewards
    return stack.enter_context(
        Scorer(rewards, recipe.scoring, ranks, bool(recipe.environment.factories), expects_turn_rewards)
    )
