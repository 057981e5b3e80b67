"""TRL's advantages and losses. Its micro-batches decide only the denominators, which become a weight for each token."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from truestep.algorithms.policy_losses import bounded_exp
from truestep.algorithms.trained_tokens import TrainedTokens
from truestep.compat.trl.config import GRPOConfig
from truestep.records import ForwardOutput, Rollout

LOSS_TYPES = ("dapo", "grpo", "bnpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo")
_CLIPPED = LOSS_TYPES[:5]
POLICY, KL, ENTROPY = range(3)  # the columns of a rollout's weights, [T, 3]


def spread(values: Tensor, dim: int) -> Tensor:
    """The sample standard deviation of those that are not NaN."""
    freedom = ((~values.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0)
    return ((values - values.nanmean(dim, keepdim=True)).square().nansum(dim, keepdim=True) / freedom).sqrt()


def weighted_sum(scores: Tensor, weights: Tensor) -> Tensor:
    """[..., rewards] -> [...], NaN where no reward applies."""
    return (scores * weights).nansum(-1).masked_fill(scores.isnan().all(-1), math.nan)


def advantages(scores: Tensor, weights: Tensor, config: GRPOConfig) -> tuple[Tensor, Tensor]:
    """[G, samples, rewards] -> [G, samples], and the spreads that they were divided by."""
    if config.multi_objective_aggregation == "normalize_then_sum":
        standard = (scores - scores.nanmean(1, keepdim=True)) / (spread(scores, 1) + 1e-4)
        totals = (standard * weights).nansum(2).masked_fill(scores.isnan().all(2), math.nan)
        centred, spreads = totals - totals.nanmean(), spread(totals.flatten(), 0)
    else:
        totals = weighted_sum(scores, weights)
        centred = totals - totals.nanmean(1, keepdim=True)
        spreads = spread(totals.flatten(), 0) if config.scale_rewards == "batch" else spread(totals, 1)
    centred = centred.masked_fill(centred.abs() <= 1e-12 * totals.abs(), 0)  # the mean of equal numbers is rounded
    is_scaled = config.scale_rewards != "none" or config.multi_objective_aggregation == "normalize_then_sum"
    return (centred / (spreads + 1e-4) if is_scaled else centred).nan_to_num(0), spreads.expand_as(centred)


def token_weights(batch: Sequence[Rollout], round_tokens: float, config: GRPOConfig) -> list[Tensor]:
    """For the rollouts of one of TRL's micro-batches, [T, 3] each. `round_tokens` are trained in the mean one."""
    lengths = [int(rollout.trained.sum()) for rollout in batch]
    tokens, weights = max(1, sum(lengths)), []
    for rollout, length in zip(batch, lengths, strict=True):
        denominator = {
            **dict.fromkeys(("grpo", "sapo"), len(batch) * max(1, length)),
            **dict.fromkeys(("dapo", "cispo", "vespo"), round_tokens),
            "bnpo": tokens,
            "dr_grpo": len(batch) * (config.max_completion_length or 1),
            "luspo": len(batch),
        }[config.loss_type]
        weights.append(rollout.trained[:, None] / torch.tensor([denominator, denominator, tokens], dtype=torch.float64))
    return weights


def keep_most_uncertain(weights: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
    """Of a micro-batch, in place. The KL term stays on all tokens."""
    count = max(1, sum(int((one[:, ENTROPY] > 0)[its].sum()) for one, its in zip(weights, kept, strict=True)))
    for one, its in zip(weights, kept, strict=True):
        one[:, POLICY] *= its
        one[:, ENTROPY] = ((one[:, ENTROPY] > 0) & its) / count


class Terms:
    """Of the trained tokens of some rollouts, [N] each."""

    def __init__(self, tokens: TrainedTokens, config: GRPOConfig) -> None:
        self._tokens, self._config, self._logprobs = tokens, config, tokens.logprobs
        self._advantages = tokens.given(lambda rollout: rollout.advantages)
        has_old = tokens.rollouts[0].old_logprobs is not None
        self._change = self._logprobs - (tokens.given(lambda r: r.old_logprobs) if has_old else self._logprobs.detach())
        self._is_by_sequence = config.importance_sampling_level == "sequence"
        self._ratio = bounded_exp(tokens.sequence_mean(self._change) if self._is_by_sequence else self._change)
        self._low = 1 - config.epsilon
        self._epsilon_high = config.epsilon if config.epsilon_high is None else config.epsilon_high

    def total(self, weights: Mapping[Rollout, Tensor]) -> Tensor:
        config, by_term = self._config, self._tokens.given(weights.__getitem__)
        losses = by_term[:, POLICY] * self._policy()
        if config.beta:
            losses = losses + config.beta * by_term[:, KL] * self._kl()
        if config.entropy_coef:
            losses = losses - config.entropy_coef * by_term[:, ENTROPY] * self._entropy()
        return losses.sum()

    def measures(self) -> dict[str, tuple[float, float]]:
        """Under TRL's names, a sum and its count."""
        config, tokens = self._config, self._tokens
        by_token = {"entropy": self._entropy()} | ({"kl": self._kl()} if config.beta else {})
        shares, ratio = {}, self._capped_ratio()
        if config.loss_type in _CLIPPED:
            low = (ratio < self._low) & (self._advantages < 0)
            high = (ratio > 1 + self._epsilon_high) & (self._advantages > 0)
            shares = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}
        elif config.loss_type == "cispo":
            shares = {"cispo_clip_ratio": (self._ratio > self._epsilon_high) & (self._advantages > 0)}
        by_sequence = {name: tokens.sums(is_.double()) / torch.tensor(tokens.lengths) for name, is_ in shares.items()}
        values = by_token | (by_sequence if self._is_by_sequence else shares)
        if config.loss_type in _CLIPPED:
            values["clip_ratio/low_min"] = by_sequence["clip_ratio/low_mean"].min()
            values["clip_ratio/high_max"] = by_sequence["clip_ratio/high_mean"].max()
        return {name: (float(its.sum()), its.numel()) for name, its in values.items()}

    def _policy(self) -> Tensor:
        config, advantages, ratio = self._config, self._advantages, self._ratio
        if config.loss_type == "cispo":
            gain = ratio.detach().clamp(max=self._epsilon_high) * advantages * self._logprobs
        elif config.loss_type == "sapo":
            tau = self._by_sign(advantages > 0, config.sapo_temperature_pos, config.sapo_temperature_neg)
            gain = torch.sigmoid(tau * (ratio - 1)) * 4 / tau * advantages
        elif config.loss_type == "vespo":
            gain = self._vespo_weights() * advantages * self._logprobs
        else:
            clipped = ratio.clamp(self._low, 1 + self._epsilon_high)
            gain = torch.minimum(self._capped_ratio() * advantages, clipped * advantages)
        if config.off_policy_mask_threshold is not None:
            drift = self._tokens.sequence_mean(-self._change.detach())
            gain = gain * ((advantages >= 0) | (drift <= config.off_policy_mask_threshold))
        return -gain

    def _vespo_weights(self) -> Tensor:
        config, is_good = self._config, self._advantages >= 0
        power = self._by_sign(is_good, config.vespo_k_pos, config.vespo_k_neg)
        rate = self._by_sign(is_good, config.vespo_lambda_pos, config.vespo_lambda_neg).clamp(min=1e-4)
        log_ratio = self._tokens.sequence_sum(self._change.detach().clamp(-20, 20)).clamp(math.log(1e-8), 20)
        return (power * log_ratio + rate * (1 - log_ratio.exp())).exp()

    def _by_sign(self, is_good: Tensor, good: float, bad: float) -> Tensor:
        return torch.full_like(self._advantages, bad).masked_fill(is_good, good)

    def _capped_ratio(self) -> Tensor:
        return self._ratio if self._config.delta is None else self._ratio.clamp(max=self._config.delta)

    def _kl(self) -> Tensor:
        gap = self._tokens.given(lambda rollout: rollout.reference_logprobs) - self._logprobs
        estimate = bounded_exp(gap) - gap - 1
        return estimate * bounded_exp(self._change) if self._config.use_bias_correction_kl else estimate

    def _entropy(self) -> Tensor:
        return self._tokens.computed(lambda output: output.entropy)


def as_sampled(rollout: Rollout) -> ForwardOutput:
    """For one that has no gradient, and is not computed. Minus a drawn token's log-prob estimates the entropy."""
    return ForwardOutput(rollout.logprobs, -rollout.logprobs)
