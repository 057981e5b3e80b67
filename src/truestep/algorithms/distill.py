"""On-policy distillation. Ratios are over the support that was sampled; divergences are over the vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from truestep.algorithms.config import ESTIMATORS, DistillConfig
from truestep.algorithms.divergences import estimate_kl, forward_kl, forward_kl_topk, jsd, reverse_kl
from truestep.algorithms.interface import MetricsAccumulator
from truestep.algorithms.policy import OnPolicy
from truestep.algorithms.policy_losses import MicroBatchTokens, ppo
from truestep.algorithms.trained_tokens import TrainedTokens
from truestep.config import RolloutConfig
from truestep.interfaces import Engine
from truestep.records import ForwardOptions, Group, flat


class Distillation(OnPolicy):
    _config: DistillConfig

    def __init__(self, config: DistillConfig, rollout: RolloutConfig, teacher_top_k: int) -> None:
        super().__init__(config, rollout)
        self._exact = teacher_top_k == 0
        self._divergences: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "forward_kl": forward_kl,
            "reverse_kl": reverse_kl,
            "jsd": partial(jsd, beta=config.beta),
        }
        self.options = self._with_teacher(self.options, config.loss)

    def held_out(self, engine: Engine, groups: Sequence[Group]) -> dict[str, list[float]]:
        # An estimator is only unbiased on untruncated samples, so evaluation reports what it estimates.
        name = "reverse_kl" if self._config.loss in ESTIMATORS else self._config.loss
        options = self._with_teacher(ForwardOptions(self._rollout.temperature), name)
        rollouts = flat(groups)
        if not (outputs := engine.forward(rollouts, options)):
            return {}
        divergence = self._divergence(name, TrainedTokens(rollouts, outputs))
        by_group = divergence.split([sum(int(rollout.trained.sum()) for rollout in group) for group in groups])
        return {"divergence": [values.mean().item() for values in by_group if len(values)]}

    def _with_teacher(self, options: ForwardOptions, name: str) -> ForwardOptions:
        return replace(options, teacher=True, divergence=self._divergences.get(name) if self._exact else None)

    def _objective(self, tokens: MicroBatchTokens, metrics: MetricsAccumulator) -> Tensor:
        config, batch = self._config, tokens.batch
        divergence = self._divergence(config.loss, batch)
        metrics.add("divergence", divergence)
        if not self._exact:
            for name, top in zip(("student_mass", "teacher_mass"), _both(batch, "top_logprobs"), strict=True):
                metrics.add(name, top.detach().exp().sum(1))
        losses = ppo(replace(tokens, advantages=-divergence.detach()), config) if config.policy_gradient else divergence
        losses = config.distill_coef * losses
        return losses + config.reward_coef * ppo(tokens, config) if config.reward_coef else losses

    def _divergence(self, name: str, batch: TrainedTokens) -> Tensor:
        """Of each trained token."""
        floor, cap = self._config.min_logprob, self._config.max_loss
        if name in ESTIMATORS:
            student = batch.computed(lambda output: output.vocabulary_logprobs)
            value = estimate_kl(name, student, _of_teacher(batch, "logprobs"), floor)
        elif name == "forward_kl_topk":
            value = forward_kl_topk(*_both(batch, "top_logprobs"), floor)
        elif self._exact:
            value = batch.computed(lambda output: output.divergence)
        else:
            buckets = zip(_both(batch, "top_logprobs"), _both(batch, "tail_logprobs"), strict=True)
            value = self._divergences[name](*map(torch.column_stack, buckets))
        return value if cap is None else value.clamp(-cap, cap)


def _of_teacher(batch: TrainedTokens, field: str) -> Tensor:
    return batch.given(lambda rollout: getattr(rollout.teacher, field, None))


def _both(batch: TrainedTokens, field: str) -> tuple[Tensor, Tensor]:
    """The student's, and the teacher's."""
    return batch.computed(attrgetter(field)), _of_teacher(batch, field)
