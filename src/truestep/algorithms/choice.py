"""From the `algorithm` section to its algorithm."""

from truestep.algorithms.config import DistillConfig, DpoConfig, PolicyConfig, PpoConfig, UpdateConfig
from truestep.algorithms.distill import Distillation
from truestep.algorithms.interface import Algorithm
from truestep.algorithms.policy import PolicyGradient
from truestep.algorithms.ppo import Gae
from truestep.algorithms.supervised import Dpo, Sft
from truestep.config import RolloutConfig


def build_algorithm(config: UpdateConfig, rollout: RolloutConfig, teacher_top_k: int = 0) -> Algorithm:
    algorithm: Algorithm
    match config:
        case PpoConfig():
            algorithm = Gae(config, rollout, config.gamma, config.lam)
        case PolicyConfig(advantage="reward") if config.reward_kl_coef:
            algorithm = Gae(config, rollout)
        case PolicyConfig():
            algorithm = PolicyGradient(config, rollout)
        case DistillConfig():
            algorithm = Distillation(config, rollout, teacher_top_k)
        case DpoConfig():
            algorithm = Dpo(config)
        case _:
            algorithm = Sft()
    algorithm.router_coefs = config.router_aux_coef, config.router_z_coef
    return algorithm
