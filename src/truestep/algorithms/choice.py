"""From the `algorithm` section to its algorithm."""

from truestep.algorithms.config import DistillConfig, DpoConfig, PolicyConfig, UpdateConfig
from truestep.algorithms.distill import Distillation
from truestep.algorithms.interface import Algorithm
from truestep.algorithms.policy import PolicyGradient
from truestep.algorithms.supervised import Dpo, Sft
from truestep.config import RolloutConfig


def build_algorithm(config: UpdateConfig, rollout: RolloutConfig, teacher_top_k: int = 0) -> Algorithm:
    match config:
        case PolicyConfig():
            return PolicyGradient(config, rollout)
        case DistillConfig():
            return Distillation(config, rollout, teacher_top_k)
        case DpoConfig():
            return Dpo(config)
    return Sft()
