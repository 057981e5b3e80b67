"""Policy-gradient losses: from trained tokens to a loss for each, [T]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from truestep.algorithms.config import OnPolicyConfig, PolicyConfig
from truestep.algorithms.trained_tokens import TrainedTokens


@dataclass(frozen=True)
class Tokens:
    logprobs: Tensor  # [T] now, with gradient; over the support under replay
    old_logprobs: Tensor  # [T] at the step's start
    advantages: Tensor  # [T]

    @property
    def ratio(self) -> Tensor:
        return bounded_exp(self.logprobs - self.old_logprobs)


@dataclass(frozen=True)
class MicroBatchTokens(Tokens):
    """Of several sequences, end to end. Our losses take these, and a user's is given one sequence at a time."""

    batch: TrainedTokens


def bounded_exp(log_ratio: Tensor) -> Tensor:
    """Bounded first: clipping an overflowed ratio gives a finite loss with a NaN gradient."""
    return log_ratio.clamp(-20, 20).exp()


def ppo(tokens: Tokens, config: OnPolicyConfig) -> Tensor:
    loss = _clipped(tokens.ratio, tokens.advantages, config)
    if config.dual_clip is None:
        return loss
    return torch.where(tokens.advantages < 0, loss.minimum(-tokens.advantages * config.dual_clip), loss)


def gspo(tokens: Tokens, config: PolicyConfig) -> Tensor:
    return _clipped(sequence_ratio(tokens), tokens.advantages, config)


def cispo(tokens: Tokens, config: PolicyConfig) -> Tensor:
    weight = tokens.ratio.detach().clamp(1 - config.clip_low, 1 + config.clip_high)
    return -weight * tokens.advantages * tokens.logprobs


def sapo(tokens: Tokens, config: PolicyConfig) -> Tensor:
    tau = torch.full_like(tokens.logprobs, config.tau_negative).masked_fill(tokens.advantages > 0, config.tau_positive)
    return -tokens.advantages * 4 / tau * torch.sigmoid(tau * (tokens.ratio - 1))


POLICY_LOSSES = {function.__name__: function for function in (ppo, gspo, cispo, sapo)}


def sequence_ratio(tokens: Tokens) -> Tensor:
    """[T]: in value the geometric mean of the sequence's ratios, with each token's own gradient."""
    change = (tokens.logprobs - tokens.old_logprobs).detach()
    mean = tokens.batch.sequence_mean(change) if isinstance(tokens, MicroBatchTokens) else change.mean()
    return (mean + (tokens.logprobs - tokens.logprobs.detach())).clamp(max=10).exp()


def _clipped(ratio: Tensor, advantages: Tensor, config: OnPolicyConfig) -> Tensor:
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return torch.where(clipped > plain, clipped, plain)


def importance_weights(old_logprobs: Tensor, batch: TrainedTokens, config: OnPolicyConfig) -> Tensor:
    """[N], without gradient: how much likelier the trainer was than the sampler to draw what was drawn."""
    gap = (old_logprobs - batch.given(lambda rollout: rollout.logprobs)).detach()
    return bounded_weights(batch.sequence_sum(gap) if config.importance_weights == "sequence" else gap, config)


def bounded_weights(log_ratio: Tensor, config: OnPolicyConfig) -> Tensor:
    weights = bounded_exp(log_ratio)
    if config.importance_band is None:
        return weights.clamp(max=config.importance_cap)
    low, high = config.importance_band
    return weights * ((low <= weights) & (weights <= high))
