"""On-policy distillation. Ratios are over the support that was sampled; divergences are over the vocabulary."""

import math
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
from truestep.records import ForwardOptions, Group, Rollout, flat
from truestep.system.devices import send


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
        batch, sizes = TrainedTokens(rollouts, outputs), [sum(int(r.trained.sum()) for r in group) for group in groups]
        sums, counts = (x.split(sizes) for x in (self._divergence(name, batch), _taught(batch)))
        return {"divergence": [(x.sum() / n.sum()).item() for x, n in zip(sums, counts, strict=True) if n.any()]}

    def has_gradient(self, group: Group) -> bool:
        config = self._config
        has_other_terms = config.reward_coef or config.kl_coef or config.entropy_coef or config.has_router_losses
        return any((r.trained if has_other_terms else r.trained & _is_taught(r)).any() for r in group)

    def has_signal(self, group: Group) -> bool:
        """What the teacher passes over has a metric of its own."""
        return super().has_gradient(group)

    def _with_teacher(self, options: ForwardOptions, name: str) -> ForwardOptions:
        return replace(options, teacher=True, divergence=self._divergences.get(name) if self._exact else None)

    def _objective(self, tokens: MicroBatchTokens, metrics: MetricsAccumulator) -> Tensor:
        config, batch = self._config, tokens.batch
        of_chunk, taught = self._divergence(config.loss, batch), _taught(batch)
        divergence = of_chunk / _over_chunk(batch, torch.ones_like(taught)) if config.loss in ESTIMATORS else of_chunk
        count = sum(int((r.trained & _is_taught(r)).sum()) for r in batch.rollouts)
        metrics.add("divergence", divergence, count)
        if not self._exact:
            for name, top in zip(("student_mass", "teacher_mass"), _both(batch, "top_logprobs"), strict=True):
                metrics.add(name, top.detach().exp().sum(1) * taught, count)
        losses = ppo(replace(tokens, advantages=-of_chunk.detach()), config) if config.policy_gradient else divergence
        losses = config.distill_coef * losses
        return losses + config.reward_coef * ppo(tokens, config) if config.reward_coef else losses

    def _divergence(self, name: str, batch: TrainedTokens) -> Tensor:
        """Of each trained token, or 0 where it is untaught. An estimator is that of the token's whole chunk."""
        floor, cap = self._config.min_logprob, self._config.max_loss
        if name in ESTIMATORS:
            student, teacher = batch.computed(lambda output: output.vocabulary_logprobs), _of_teacher(batch, "logprobs")
            lowest = _over_chunk(batch, torch.full_like(student, floor or -math.inf))
            student, teacher = (_over_chunk(batch, x).clamp(min=lowest) for x in (student, teacher))
            value = estimate_kl(name, student, teacher)
        elif name == "forward_kl_topk":
            value = forward_kl_topk(*_both(batch, "top_logprobs"), floor)
        elif self._exact:
            value = batch.computed(lambda output: output.divergence)
        else:
            buckets = zip(_both(batch, "top_logprobs"), _both(batch, "tail_logprobs"), strict=True)
            value = self._divergences[name](*map(torch.column_stack, buckets))
        return (value if cap is None else value.clamp(-cap, cap)).where(_taught(batch) > 0, 0)


def _is_taught(rollout: Rollout) -> Tensor:
    taught = rollout.teacher.taught if rollout.teacher else None
    return torch.ones_like(rollout.trained) if taught is None else taught


def _taught(batch: TrainedTokens) -> Tensor:
    return batch.given(_is_taught)


def _over_chunk(batch: TrainedTokens, values: Tensor) -> Tensor:
    """[N] -> [N]: each token gets its chunk's sum. With the student's own tokenizer, each token is one."""
    chunks = [rollout.teacher.chunks if rollout.teacher else None for rollout in batch.rollouts]
    if all(its is None for its in chunks):
        return values
    pairs = zip(batch.rollouts, chunks, strict=True)
    numbers = [(torch.arange(len(r.ids)) if its is None else its)[r.trained] for r, its in pairs]
    sizes = torch.cat([its.unique_consecutive(return_counts=True)[1] for its in numbers])
    index = send(torch.repeat_interleave(sizes), batch.device)
    return values.new_zeros(len(sizes)).index_add(0, index, values)[index]


def _of_teacher(batch: TrainedTokens, field: str) -> Tensor:
    return batch.given(lambda rollout: getattr(rollout.teacher, field, None))


def _both(batch: TrainedTokens, field: str) -> tuple[Tensor, Tensor]:
    """The student's, and the teacher's."""
    return batch.computed(attrgetter(field)), _of_teacher(batch, field)
