"""The GRPO family: an advantage, a per-token loss and an aggregation, with optional KL and entropy terms."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from truestep.algorithms.advantages import ADVANTAGES, are_equal, group_advantages, overlong_penalty, whiten
from truestep.algorithms.aggregation import aggregator
from truestep.algorithms.config import OnPolicyConfig, PolicyConfig
from truestep.algorithms.divergences import estimate_kl
from truestep.algorithms.interface import Algorithm, MetricsAccumulator
from truestep.algorithms.policy_losses import (
    POLICY_LOSSES,
    MicroBatchTokens,
    Tokens,
    importance_weights,
    sequence_ratio,
)
from truestep.algorithms.trained_tokens import TrainedTokens
from truestep.config import RolloutConfig
from truestep.errors import UserError
from truestep.interfaces import Loss
from truestep.plugins import check_takes, load_function
from truestep.records import ForwardOptions, ForwardOutput, Group, Rollout, flat, numbered, regrouped


class OnPolicy(Algorithm):
    """What all algorithms that learn from samples share. A subclass gives the objective."""

    _groups_so_far = 0
    _known_advantages = ADVANTAGES

    def __init__(self, config: OnPolicyConfig, rollout: RolloutConfig) -> None:
        self._config, self._rollout = config, rollout
        self._advantage = load_function(config.advantage, "algorithm.advantage", self._known_advantages)
        check_takes(self._advantage, "algorithm.advantage", "rewards")
        self.options = ForwardOptions(
            rollout.temperature, rollout.replay and rollout.truncates, entropy=config.entropy_coef != 0
        )

    def advantages(self, groups: Sequence[Group]) -> list[Group]:
        """From the rollouts' rewards. It also marks what is trained."""
        rollouts = flat(groups)
        rewards = ([self._penalised(r) if r.trained.any() else None for r in group] for group in groups)
        values = self.ranks.together(
            lambda: [x for its in rewards for x in group_advantages(self._advantage, its).tolist()]
        )
        if self._config.whiten:
            tokens = [len(r.ids) if r.reward is not None and self._is_trained(r) else 0 for r in rollouts]
            own = list(zip(values, tokens, strict=True))
            values = whiten(own, self.ranks.pooled(own))
        return regrouped(map(self._with_advantage, rollouts, values), groups)

    def examples(self, groups: Sequence[Group], rewards: Sequence[Sequence[float | None]]) -> list[Group]:
        """As `advantages`, for rewards of one's own."""
        pairs = (zip(group, values, strict=True) for group, values in zip(groups, rewards, strict=True))
        rewarded = numbered(([replace(r, reward=value) for r, value in its] for its in pairs), self._groups_so_far)
        self._groups_so_far += len(groups)  # one update may take the results of several calls
        return self.advantages(rewarded)

    def keeps(self, group: Group) -> bool:
        scored = torch.tensor([r.reward for r in group if r.reward is not None], dtype=torch.float64)
        return not (self.resample_attempts and are_equal(scored))

    def loss(self, examples: Sequence[Rollout], metrics: MetricsAccumulator | None = None) -> Loss:
        share = aggregator(self._config.aggregation, examples, self._rollout.max_new_tokens, self.ranks)
        notes = metrics or MetricsAccumulator()

        def total(some: Sequence[Rollout], outputs: Sequence[ForwardOutput]) -> Tensor:
            batch = TrainedTokens.of(some, outputs)
            return share(self._token_losses(batch, notes), batch) if batch else torch.zeros(())

        return Loss(self._options_for(examples), total)

    @abstractmethod
    def _objective(self, tokens: MicroBatchTokens, metrics: MetricsAccumulator) -> Tensor:
        """A loss for each trained token."""

    def _shaped(self, rollout: Rollout) -> float | None:
        return rollout.reward

    def _penalised(self, rollout: Rollout) -> float | None:
        reward, penalties = self._shaped(rollout), rollout.kl_penalties
        return reward if reward is None or penalties is None else reward - penalties[rollout.trained].sum().item()

    def _is_trained(self, rollout: Rollout) -> bool:
        return not (self._config.mask_truncated and rollout.finish_reason == "length")

    def _with_advantage(self, rollout: Rollout, advantage: float) -> Rollout:
        return replace(
            rollout,
            advantages=torch.full_like(rollout.logprobs, advantage),
            trained=rollout.trained & self._is_trained(rollout),
            old_logprobs=rollout.logprobs if self._config.old_logprobs == "sampler" else None,
        )

    def _token_losses(self, batch: TrainedTokens, metrics: MetricsAccumulator) -> Tensor:
        config = self._config
        logprobs = batch.logprobs
        old = _old_logprobs(batch, logprobs)
        losses = self._objective(MicroBatchTokens(logprobs, old, batch.given(lambda e: e.advantages), batch), metrics)
        if config.importance_weights:
            if config.corrects_beforehand:
                weights = batch.given(lambda rollout: rollout.importance.weights if rollout.importance else None)
            else:
                weights = importance_weights(old, batch, config)
            losses = losses * weights / (known.mean if (known := batch.rollouts[0].importance) else 1)
            metrics.add("importance_weight_mean", weights)
            metrics.add("masked_share", weights == 0)
            metrics.add("masked_sequence_share", batch.sums(weights) == 0)
            metrics.add("importance_capped_share", weights == config.importance_cap)
        if config.kl_coef:
            kl = estimate_kl(config.kl_estimator, logprobs, batch.given(lambda rollout: rollout.reference_logprobs))
            losses = losses + config.kl_coef * kl
            metrics.add("kl_mean", kl)
        if config.entropy_coef:
            losses = losses - config.entropy_coef * batch.computed(lambda output: output.entropy)
        return losses


class PolicyGradient(OnPolicy):
    _config: PolicyConfig

    def __init__(self, config: PolicyConfig, rollout: RolloutConfig) -> None:
        super().__init__(config, rollout)
        self._loss: Callable[[Tokens, Any], Tensor] = load_function(config.loss, "algorithm.loss", POLICY_LOSSES)
        check_takes(self._loss, "algorithm.loss", "tokens", "config")
        self.resample_attempts = config.resample_attempts

    def advantages(self, groups: Sequence[Group]) -> list[Group]:
        self._check_penalised(groups)
        return super().advantages(groups)

    def has_gradient(self, group: Group) -> bool:
        # A user's loss may have a term that no advantage multiplies.
        config = self._config
        if (
            config.kl_coef
            or config.entropy_coef
            or config.has_router_losses
            or self._loss not in POLICY_LOSSES.values()
        ):
            return super().has_gradient(group)
        return _has_advantage(group)

    def has_signal(self, group: Group) -> bool:
        # Whitening or a user's advantage can turn equal rewards into advantages, which then only tell prompts apart.
        rewards = [shaped for rollout in group if (shaped := self._shaped(rollout)) is not None]
        has_baseline = len(group) > 1 and self._advantage is not ADVANTAGES["reward"]
        return _has_advantage(group) and not (has_baseline and are_equal(torch.tensor(rewards, dtype=torch.float64)))

    def _check_penalised(self, groups: Sequence[Group]) -> None:
        if self._config.reward_kl_coef and any(rollout.kl_penalties is None for rollout in flat(groups)):
            raise UserError("algorithm.reward_kl_coef: in a loop of your own, first call `parts.kl_penalty.score`.")

    def _shaped(self, rollout: Rollout) -> float | None:
        limit = self._rollout.max_new_tokens
        buffer = self._config.overlong_buffer or max(1, limit // 5)
        penalty = overlong_penalty(max(rollout.turn_lengths), limit, buffer, self._config.overlong_penalty)
        return None if rollout.reward is None else rollout.reward - penalty

    def _objective(self, tokens: MicroBatchTokens, metrics: MetricsAccumulator) -> Tensor:
        config = self._config
        is_ours = self._loss in POLICY_LOSSES.values()
        losses = self._loss(tokens, config) if is_ours else self._users_losses(tokens)
        ratio = sequence_ratio(tokens) if config.loss == "gspo" else tokens.ratio
        metrics.add("clip_share", (ratio < 1 - config.clip_low) | (ratio > 1 + config.clip_high))
        return losses

    def _users_losses(self, tokens: MicroBatchTokens) -> Tensor:
        """A user's function is given one sequence at a time, on the CPU and in fp64, in copies that it may change."""
        on_host = torch.stack([tokens.logprobs, tokens.old_logprobs, tokens.advantages]).cpu().double()
        fields = on_host[0], *on_host[1:].detach()
        losses = []
        for logprobs, old, advantages in zip(*(values.split(tokens.batch.lengths) for values in fields), strict=True):
            losses.append(self._loss(Tokens(logprobs.clone(), old.clone(), advantages.clone()), self._config))
            if not isinstance(losses[-1], Tensor) or losses[-1].shape != logprobs.shape:
                raise UserError(
                    "algorithm.loss must return a tensor with one loss per token, shaped like tokens.logprobs."
                )
        return torch.cat(losses).to(tokens.logprobs.dtype).to(tokens.logprobs.device)


def _has_advantage(group: Group) -> bool:
    return any(rollout.advantages is None or rollout.advantages[rollout.trained].any() for rollout in group)


def _old_logprobs(batch: TrainedTokens, logprobs: Tensor) -> Tensor:
    """Where a rollout has none, the current ones."""
    if all(rollout.old_logprobs is None for rollout in batch.rollouts):
        return logprobs.detach()
    old = batch.given(lambda e: torch.full(e.ids.shape, torch.nan) if e.old_logprobs is None else e.old_logprobs)
    lacks = batch.given(lambda rollout: torch.full(rollout.ids.shape, rollout.old_logprobs is None))
    return torch.where(lacks > 0, logprobs.detach(), old)
