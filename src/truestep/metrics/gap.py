"""Measures the promise: the gap between the trainer's log-probs and the sampler's, at the weights that sampled."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the report reads GAP_ALARM, and must open without torch
    from torch import Tensor

    from truestep.records import Rollout

logger = logging.getLogger(__name__)

# On the mean |d| over tokens that had a choice. In half precision, over twice the most in docs/results.md.
GAP_ALARM = {"float64": 1e-4, "float32": 1e-3, "float16": 0.007, "bfloat16": 0.05}
_FINER = {"bfloat16": "fp16 or fp32", "float16": "fp32"}


def gap_metrics(rollouts: Sequence[Rollout], trainer_logprobs: Sequence[Tensor]) -> dict[str, float]:
    import torch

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


class GapAlarm:
    """Warns when the gap leaves its normal range, and again each time that it doubles."""

    def __init__(self, dtype: str, temperature: float, ignores_supports: bool, is_served: bool = False) -> None:
        self._dtype, self._temperature, self._ignores_supports = dtype, temperature, ignores_supports
        self._threshold = GAP_ALARM[dtype]
        self._was_normal, self._is_served = False, is_served

    def watch(self, step: int, metrics: dict[str, float]) -> None:
        gap = metrics.get("logp_diff_choice_abs_mean")
        if gap is None:
            return
        if gap <= self._threshold:
            self._was_normal |= gap <= GAP_ALARM[self._dtype]
            return
        logger.warning(
            f"Step {step}: the trainer's log-probs differ from the sampler's by {gap:.2g} on average; up to "
            f"{GAP_ALARM[self._dtype]:g} is normal in {self._dtype}. Likely cause: {self._likely_cause()}"
        )
        self._threshold = 2 * gap

    def _likely_cause(self) -> str:
        if self._ignores_supports:
            return "rollout.replay is false, so the trainer normalises over ids that could not be drawn. Turn it on."
        if self._is_served and (self._was_normal or self._dtype not in _FINER):
            return (
                "a vLLM server has ignored an update of its weights, kept a cache of older ones, or is shared with "
                "another run. Look at its log, and start it afresh. If the gap grows slowly, look at grad_norm."
            )
        if self._temperature < 0.3:
            return f"rollout.temperature {self._temperature:g} magnifies the logits' rounding. Raise it."
        if self._dtype in _FINER:
            return (
                f"rounding. Set model.dtype={_FINER[self._dtype]}, or correct for it with "
                "algorithm.importance_weights=token."
            )
        if self._was_normal:
            return (
                "the sampler no longer has the trainer's weights, or logits have grown as the run diverges. "
                "Look at grad_norm, and lower optimizer.lr."
            )
        return (
            "the model computes a sequence differently in decoding and in training, as when rounding "
            "tips its routing to experts. Correct for it with algorithm.importance_weights=token."
        )
