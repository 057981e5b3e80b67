"""From a recipe to its algorithm."""

from truestep.algorithms.config import DistillConfig, DpoConfig, PolicyConfig
from truestep.algorithms.distill import Distillation
from truestep.algorithms.policy import PolicyGradient
from truestep.algorithms.supervised import Dpo, Sft
from truestep.recipe import Recipe

AnyAlgorithm = PolicyGradient | Distillation | Sft | Dpo


def build_algorithm(recipe: Recipe) -> AnyAlgorithm:
    match recipe.algorithm:
        case PolicyConfig() as config:
            return PolicyGradient(config, recipe.rollout)
        case DistillConfig() as config:
            return Distillation(config, recipe.rollout, recipe.teachers[0].top_k)
        case DpoConfig() as config:
            return Dpo(config)
    return Sft()
