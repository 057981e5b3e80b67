"""Corrections for inexact samples that take a whole step's log-probs: rejection, and weights with a mean of 1."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from truestep.algorithms.config import OnPolicyConfig
from truestep.algorithms.policy_losses import bounded_weights
from truestep.records import Importance, Rollout
from truestep.system.ranks import Ranks


def corrected(
    rollouts: Sequence[Rollout], logprobs: Sequence[Tensor], config: OnPolicyConfig, ranks: Ranks
) -> list[Rollout]:
    """`logprobs` are the trainer's. Weights are found first, and then rejected tokens stop being trained at all."""
    gaps = [(ours.double() - r.logprobs).where(r.trained, 0) for r, ours in zip(rollouts, logprobs, strict=True)]
    by_sequence = config.importance_weights == "sequence"
    weights = [bounded_weights(gap.sum().expand_as(gap) if by_sequence else gap, config) for gap in gaps]
    counted = (its[r.trained][: 1 if by_sequence else None] for r, its in zip(rollouts, weights, strict=True))
    sums = ranks.pooled((its.sum().item(), len(its)) for its in counted)
    mean = math.fsum(total for total, _ in sums) / max(1, sum(count for _, count in sums))
    mean = mean if config.importance_normalize and mean > 1e-8 else 1.0
    return [
        replace(r, trained=_kept(gap, r.trained, config), importance=Importance(its, mean))
        for r, gap, its in zip(rollouts, gaps, weights, strict=True)
    ]


def _kept(gap: Tensor, trained: Tensor, config: OnPolicyConfig) -> Tensor:
    """The estimators are of the KL from the sampler to the trainer, so k1 is the log of sampler over trainer."""
    gap, kept = gap.clamp(-20, 20), trained.clone()
    estimates = {"k1": -gap, "k2": gap.square() / 2, "k3": gap.exp() - 1 - gap}
    for name, limit in config.reject.items():
        level, _, estimator = name.rpartition("_")
        values = estimates[estimator]
        levels = {
            "seq_sum": values.sum(),
            "seq_mean": values.sum() / trained.sum().clamp(min=1),
            "seq_max": values.max(),
        }
        kept &= _within(levels.get(level, values), estimator, limit)
    return kept


def _within(values: Tensor, estimator: str, limit: Any) -> Tensor:
    if estimator != "k1":
        return values <= limit
    low, high = limit if isinstance(limit, tuple) else (1 / limit, limit)
    return (math.log(low) <= values) & (values <= math.log(high))
