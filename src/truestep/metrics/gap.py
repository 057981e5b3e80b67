"""Measures the promise: the gap between the trainer's log-probs and the sampler's, at the weights that sampled."""

from collections.abc import Sequence

import torch
from torch import Tensor

from truestep.records import Rollout


def gap_metrics(rollouts: Sequence[Rollout], trainer_logprobs: Sequence[Tensor]) -> dict[str, float]:
    gaps, had_choice = [], []
    for rollout, logprobs in zip(rollouts, trainer_logprobs, strict=True):
        if len(rollout.logprobs):
            gaps.append(logprobs.double() - rollout.logprobs.double())
            had_choice.append(rollout.support.sizes > 1 if rollout.support else torch.ones_like(rollout.trained))
    if not gaps:
        return {}
    gap, choice = torch.cat(gaps), torch.cat(had_choice)
    return {
        "importance_ratio_mean": gap.exp().mean().item(),
        "logp_diff_mean": gap.mean().item(),
        "logp_diff_abs_mean": gap.abs().mean().item(),
        "logp_diff_abs_max": gap.abs().max().item(),
        "logp_diff_choice_abs_mean": gap[choice].abs().mean().item() if choice.any() else 0.0,
        "logp_diff_tokens": len(gap),
    }


def apart_from_staleness(learned: dict[str, float], fresh_gap: dict[str, float] | None) -> dict[str, float]:
    """On stale samples, the gap that training saw is mostly how far the weights have moved since."""
    if fresh_gap is None:
        return learned
    drift = {f"stale_{name}": learned[name] for name in ("logp_diff_abs_mean", "logp_diff_abs_max") if name in learned}
    return learned | drift | fresh_gap
