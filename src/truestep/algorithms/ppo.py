"""PPO: an advantage for each token, by GAE over a critic's values, and the loss that fits the critic."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.algorithms.advantages import reward
from truestep.algorithms.aggregation import aggregator
from truestep.algorithms.config import Aggregation, PolicyConfig
from truestep.algorithms.interface import Algorithm, MetricsAccumulator
from truestep.algorithms.policy import PolicyGradient
from truestep.algorithms.trained_tokens import TrainedTokens
from truestep.config import RolloutConfig
from truestep.errors import UserError
from truestep.interfaces import Loss
from truestep.records import ForwardOptions, ForwardOutput, Group, Rollout, flat, regrouped
from truestep.system.ranks import Ranks


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """[T], [T] -> [T]. After the last token the value is 0, also where the completion was cut off."""
    errors = rewards + gamma * F.pad(values[1:], (0, 1)) - values
    backwards = accumulate(reversed(errors.tolist()), lambda later, error: error + gamma * lam * later)
    return values.new_tensor(list(backwards)).flip(0)


def mean_and_variance(held: Sequence[Tensor], ranks: Ranks) -> tuple[float, float]:
    """Over all ranks' values, the same however they are dealt. The variance is over n - 1."""
    parts = ranks.pooled((len(x), x.mean().item(), x.var(correction=0).item()) for x in held if len(x))
    count = sum(n for n, _, _ in parts)
    mean = math.fsum(n * its_mean for n, its_mean, _ in parts) / max(1, count)
    return mean, math.fsum(n * (variance + (its_mean - mean) ** 2) for n, its_mean, variance in parts) / max(
        1, count - 1
    )


class Gae(PolicyGradient):
    """Without a critic all values are 0, which leaves each token the rewards still to come, as in REINFORCE++."""

    _known_advantages = {"gae": reward, "reward": reward}  # noqa: RUF012

    def __init__(self, config: PolicyConfig, rollout: RolloutConfig, gamma: float = 1, lam: float = 1) -> None:
        super().__init__(config, rollout)
        self._gamma, self._lam = gamma, lam

    def advantages(self, groups: Sequence[Group]) -> list[Group]:
        self._check_penalised(groups)
        if self._config.uses_critic and any(rollout.values is None for rollout in flat(groups)):
            raise UserError("ppo needs each token's value. In a loop of your own, first call `parts.critic.score`.")
        rollouts, advantages = [], []
        for rollout in flat(groups):
            is_scored = rollout.reward is not None
            rollouts.append(self._with_advantage(replace(rollout, trained=rollout.trained & is_scored), 0))
            advantages.append(self._of_trained_tokens(rollouts[-1]))
        mean, variance = mean_and_variance(advantages, self.ranks) if self._config.whiten else (0, None)
        scale = 1 if variance is None else 1 / math.sqrt(variance + 1e-8)

        def finished(rollout: Rollout, own: Tensor) -> Rollout:
            spread = own.new_zeros(len(rollout.ids)).masked_scatter(rollout.trained, own)
            returns = None if rollout.values is None else rollout.values + spread
            return replace(rollout, advantages=((spread - mean) * scale).where(rollout.trained, 0), returns=returns)

        return regrouped(map(finished, rollouts, advantages), groups)

    def _of_trained_tokens(self, rollout: Rollout) -> Tensor:
        """The others are skipped, and cost no discount. The reward falls on the last trained one."""
        zeros = torch.zeros(len(rollout.ids), dtype=torch.float64)
        values, penalties = (
            (zeros if x is None else x)[rollout.trained] for x in (rollout.values, rollout.kl_penalties)
        )
        if not len(values):
            return values
        rewards = -penalties
        rewards[-1] += self._shaped(rollout) or 0
        return gae(rewards, values, self._gamma, self._lam)


class ValueRegression(Algorithm):
    """The clipped loss of a critic's values against the returns."""

    options = ForwardOptions(values=True)

    def __init__(self, clip: float | None, aggregation: Aggregation, max_new_tokens: int, ranks: Ranks) -> None:
        self._clip, self._aggregation, self._max_new_tokens = clip or math.inf, aggregation, max_new_tokens
        self.ranks = ranks

    def loss(self, examples: Sequence[Rollout], metrics: MetricsAccumulator | None = None) -> Loss:
        share = aggregator(self._aggregation, examples, self._max_new_tokens, self.ranks)

        def total(some: Sequence[Rollout], outputs: Sequence[ForwardOutput]) -> Tensor:
            if not (batch := TrainedTokens.of(some, outputs)):
                return torch.zeros(())
            values, old, returns = batch.logprobs, batch.given(lambda r: r.values), batch.given(lambda r: r.returns)
            plain, clipped = (
                (x - returns).square() for x in (values, values.clamp(old - self._clip, old + self._clip))
            )
            if metrics:
                metrics.add("value_clip_share", clipped > plain)
            return share(torch.maximum(plain, clipped) / 2, batch)

        return Loss(self.options, total)
