"""On-policy distillation. Ratios are over the support that was sampled; divergences are over the vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from truestep.algorithms.config import DistillConfig
from truestep.algorithms.divergences import estimate_kl, forward_kl, forward_kl_topk, jsd, reverse_kl
from truestep.algorithms.interface import Group, Tally
from truestep.algorithms.policy import OnPolicy, trained
from truestep.algorithms.policy_losses import Tokens, ppo
from truestep.engines.interface import Engine
from truestep.records import Example, Needs, Scores
from truestep.samplers.config import RolloutConfig

ESTIMATORS = ("k1", "k2", "k3", "abs")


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
        self.needs = self._with_teacher(self.needs, config.loss)

    def held_out(self, engine: Engine, groups: Sequence[Group]) -> dict[str, list[float]]:
        # An estimator is only unbiased on untruncated samples, so evaluation reports what it estimates.
        name = "reverse_kl" if self._config.loss in ESTIMATORS else self._config.loss
        whole = [[replace(example, trained=torch.ones_like(example.trained)) for example in g] for g in groups]
        needs = self._with_teacher(Needs(self._rollout.temperature), name)
        scores = iter(engine.score([example for group in whole for example in group], needs))
        per_token = [[self._divergence(name, example, next(scores)) for example in group] for group in whole]
        return {"divergence": [torch.cat(group).mean().item() for group in per_token]}

    def _with_teacher(self, needs: Needs, name: str) -> Needs:
        return replace(needs, teacher=True, divergence=self._divergences.get(name) if self._exact else None)

    def _objective(self, tokens: Tokens, example: Example, scores: Scores, tally: Tally) -> Tensor:
        config = self._config
        divergence = self._divergence(config.loss, example, scores)
        tally.add("divergence", divergence)
        if example.teacher and not self._exact:
            tally.add("student_mass", trained(example, scores.top_logprobs).exp().sum(1))
            tally.add("teacher_mass", trained(example, example.teacher.top_logprobs).exp().sum(1))
        losses = ppo(replace(tokens, advantages=-divergence.detach()), config) if config.policy_gradient else divergence
        losses = config.distill_coef * losses
        return losses + config.reward_coef * ppo(tokens, config) if config.reward_coef else losses

    def _divergence(self, name: str, example: Example, scores: Scores) -> Tensor:
        """Of each trained token."""
        teacher, floor, cap = example.teacher, self._config.min_logprob, self._config.max_loss
        assert teacher is not None
        of = partial(trained, example)
        if name in ESTIMATORS:
            value = estimate_kl(name, of(scores.vocabulary_logprobs), of(teacher.logprobs), floor)
        elif name == "forward_kl_topk":
            value = forward_kl_topk(of(scores.top_logprobs), of(teacher.top_logprobs), floor)
        elif self._exact:
            value = of(scores.divergence)
        else:
            buckets = (
                torch.column_stack([of(side.top_logprobs), of(side.tail_logprobs)]) for side in (scores, teacher)
            )
            value = self._divergences[name](*buckets)
        return value if cap is None else value.clamp(-cap, cap)
