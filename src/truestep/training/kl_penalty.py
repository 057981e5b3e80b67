"""A KL from the starting model that is taken from the reward, with a coefficient that may adapt."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from truestep.algorithms.config import PolicyConfig
from truestep.algorithms.divergences import estimate_kl
from truestep.interfaces import Companion
from truestep.records import Group, flat, regrouped
from truestep.system.ranks import Ranks
from truestep.training.update import Learner

_LARGEST_ERROR = 0.2  # relative to the target


class KlPenalty(Companion):
    def __init__(self, learner: Learner, config: PolicyConfig, ranks: Ranks) -> None:
        self._learner, self._config, self._ranks = learner, config, ranks
        self._growth = 1.0  # of the recipe's coefficient
        self.metrics: dict[str, float] = {}  # of the last step

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """With each token's penalty. Call it once in a step, since the coefficient then adapts."""
        config, rollouts, coef = self._config, flat(groups), self._config.reward_kl_coef * self._growth
        # Not the sampler's log-probs or routes: in a group of equal rewards, their rounding would be all the advantage.
        freely = [rollout.routing_freely() for rollout in rollouts]
        own, reference = (
            [output.logprobs for output in self._learner.forward(freely, reference)] for reference in (False, True)
        )
        kls = [
            estimate_kl(config.reward_kl_estimator, x.double(), y.double()) for x, y in zip(own, reference, strict=True)
        ]
        means = self._ranks.pooled(
            kl[r.trained].mean().item() for r, kl in zip(rollouts, kls, strict=True) if r.trained.any()
        )
        self.metrics = {"reward_kl_coef": coef} | ({"reward_kl_mean": fmean(means)} if means else {})
        if config.reward_kl_target and means:
            error = min(max(fmean(means) / config.reward_kl_target - 1, -_LARGEST_ERROR), _LARGEST_ERROR)
            self._growth *= 1 + error * min(len(means) / config.reward_kl_horizon, 4)  # from 5 on it could reach 0
        scored = zip(rollouts, kls, reference, strict=True)
        return regrouped((replace(r, kl_penalties=coef * kl, reference_logprobs=x) for r, kl, x in scored), groups)

    def state(self) -> Any:
        return self._growth

    def restore(self, state: Any) -> None:
        self._growth = state if self._config.reward_kl_target else 1.0
