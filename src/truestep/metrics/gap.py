"""Measures the promise: the gap between the trainer's log-probs and the sampler's, at the weights that sampled."""

from collections.abc import Sequence

import torch
from torch import Tensor

from truestep.records import Rollout
from truestep.system.ranks import ONE_RANK, Ranks


def gap_metrics(
    rollouts: Sequence[Rollout], trainer_logprobs: Sequence[Tensor], ranks: Ranks = ONE_RANK
) -> dict[str, float]:
    gaps, had_choice = [], []
    for rollout, logprobs in zip(rollouts, trainer_logprobs, strict=True):
        if len(rollout.logprobs):
            gaps.append(logprobs.double() - rollout.logprobs.double())
            had_choice.append(rollout.support.sizes > 1 if rollout.support else torch.ones_like(rollout.trained))
    if not (sums := ranks.pooled([_sums(torch.cat(gaps), torch.cat(had_choice))] if gaps else [])):
        return {}
    by_rank = torch.tensor(sums, dtype=torch.float64)
    tokens, ratio, gap, size, choices, size_with_choice, _ = by_rank.sum(0).tolist()
    return {
        "importance_ratio_mean": ratio / tokens,
        "logp_diff_mean": gap / tokens,
        "logp_diff_abs_mean": size / tokens,
        "logp_diff_abs_max": by_rank[:, -1].max().item(),
        "logp_diff_choice_abs_mean": size_with_choice / max(1, choices),
        "logp_diff_tokens": int(tokens),
    }


def _sums(gap: Tensor, had_choice: Tensor) -> list[float]:
    size = gap.abs()
    sums = gap.exp().sum(), gap.sum(), size.sum(), had_choice.sum(), size[had_choice].sum(), size.max()
    return [len(gap), *map(float, sums)]


def apart_from_staleness(learned: dict[str, float], fresh_gap: dict[str, float] | None) -> dict[str, float]:
    """On stale samples, the gap that training saw is mostly how far the weights have moved since."""
    if fresh_gap is None:
        return learned
    drift = {f"stale_{name}": learned[name] for name in ("logp_diff_abs_mean", "logp_diff_abs_max") if name in learned}
    return learned | drift | fresh_gap
