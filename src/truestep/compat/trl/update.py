"""The gradient of one of TRL's optimizer steps, in one pass over the rollouts of all of its micro-batches."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from truestep.algorithms.trained_tokens import TrainedTokens
from truestep.compat.trl import objective
from truestep.compat.trl.config import GRPOConfig
from truestep.compat.trl.replica import Replica
from truestep.engines.retry import within_memory
from truestep.errors import UserError
from truestep.interfaces import Loss
from truestep.models.sizes import expert_count
from truestep.recipes.recipe import Recipe
from truestep.records import ForwardOptions, ForwardOutput, Rollout
from truestep.system.ranks import Ranks

logger = logging.getLogger(__name__)

Outputs = Mapping[Rollout, ForwardOutput]


@dataclass(frozen=True)
class MicroBatch:
    """One of TRL's, in this process."""

    rollouts: list[Rollout]
    round_tokens: float  # that are trained in the mean micro-batch of its round


@dataclass(frozen=True)
class Update:
    loss: float  # of all processes
    grad_norm: float
    outputs: Outputs


class Updater:
    def __init__(self, replica: Replica, recipe: Recipe, config: GRPOConfig, ranks: Ranks) -> None:
        self._replica, self._config, self._ranks, sampling = replica, config, ranks, recipe.rollout
        self._logprobs_only = ForwardOptions(sampling.temperature, sampling.replay and sampling.truncates)
        self._options = replace(self._logprobs_only, entropy=True)
        self._aux_coef = _aux_coef(replica, config)

    def with_fixed_logprobs(self, rollouts: Sequence[Rollout], old: bool) -> tuple[list[Rollout], Outputs]:
        """The reference's, and with `old` those at the present weights, whose outputs it also returns."""
        computed, forward = list(filter(self._has_gradient, rollouts)), self._replica.forward
        now = forward(computed, self._logprobs_only) if old else {}
        reference = forward(computed, self._logprobs_only, reference=True) if self._config.beta else {}

        def filled(rollout: Rollout) -> Rollout:
            own, other = (its.get(rollout, objective.as_sampled(rollout)).logprobs for its in (now, reference))
            return replace(rollout, old_logprobs=own if old else None, reference_logprobs=other)

        return list(map(filled, rollouts)), now

    def backward(self, batches: Sequence[MicroBatch]) -> Update:
        """Collective. It leaves the gradient on the live weights. One that overflows in fp16 is computed again."""
        engine, weights = self._replica.engine, self._weights(batches)
        computed = list(filter(self._has_gradient, weights))
        sequences = self._ranks.total(sum(len(rollout.transcripts) for rollout in computed))
        options = replace(self._options, router_weights=(self._aux_coef / max(1, sequences), 0))

        def total(some: Sequence[Rollout], outputs: Sequence[ForwardOutput]) -> Tensor:
            return self._total(some, outputs, weights)

        while True:
            loss, outputs = within_memory(engine, lambda: engine.forward_backward(computed, Loss(options, total)))
            norm = self._replica.hand_over_gradients()
            if not engine.loss_scale.overflows:
                return Update(sum(self._ranks.gather(loss)), norm, dict(zip(computed, outputs, strict=True)))

    def forward(self, batch: MicroBatch) -> Update:
        """As `backward`, for an evaluation."""
        weights = self._weights([batch])
        outputs = self._replica.forward(list(filter(self._has_gradient, weights)), self._options)
        loss = self._total(list(outputs), list(outputs.values()), weights)
        return Update(sum(self._ranks.gather(loss.item())), 0, outputs)

    def measures(self, batches: Sequence[MicroBatch], outputs: Outputs) -> list[dict[str, float]]:
        """Collective. TRL's metrics of each micro-batch."""

        def own(rollouts: list[Rollout]) -> dict[str, tuple[float, float]]:
            tokens = TrainedTokens.of(rollouts, [outputs.get(one) or objective.as_sampled(one) for one in rollouts])
            return objective.Terms(tokens, self._config).measures() if tokens else {}

        by_rank = self._ranks.gather([own(batch.rollouts) for batch in batches])
        return [_joined(of_ranks) for of_ranks in zip(*by_rank, strict=True)]

    def _has_gradient(self, rollout: Rollout) -> bool:
        config, advantages = self._config, rollout.advantages
        needs_none = config.beta or config.entropy_coef or self._aux_coef
        return bool(rollout.trained.any() and (needs_none or (advantages is not None and advantages.any())))

    def _total(
        self, some: Sequence[Rollout], outputs: Sequence[ForwardOutput], weights: dict[Rollout, Tensor]
    ) -> Tensor:
        tokens = TrainedTokens.of(some, outputs)
        return objective.Terms(tokens, self._config).total(weights) if tokens else torch.zeros(())

    def _weights(self, batches: Sequence[MicroBatch]) -> dict[Rollout, Tensor]:
        """A rollout that is in several of the micro-batches is computed once."""
        summed: dict[Rollout, Tensor] = {}
        for batch in batches:
            weights = objective.token_weights(batch.rollouts, batch.round_tokens, self._config)
            if self._config.top_entropy_quantile < 1:
                objective.keep_most_uncertain(weights, self._most_uncertain(batch.rollouts))
            for rollout, its in zip(batch.rollouts, weights, strict=True):
                summed[rollout] = summed.get(rollout, 0) + its / (len(batches) * self._ranks.size)
        return summed

    def _most_uncertain(self, rollouts: Sequence[Rollout]) -> list[Tensor]:
        outputs = self._replica.forward(rollouts, self._options)
        entropies = {r: output.entropy.float() for r, output in outputs.items() if output.entropy is not None}
        pooled = torch.cat([torch.zeros(0), *self._ranks.pooled(its[r.trained] for r, its in entropies.items())])
        least = pooled.quantile(1 - self._config.top_entropy_quantile) if len(pooled) else 0
        return [its >= least for its in entropies.values()]


def _aux_coef(replica: Replica, config: GRPOConfig) -> float:
    architecture, asked = replica.model.module.config, config.router_aux_loss_coef
    own = getattr(architecture.get_text_config(), "router_aux_loss_coef", 0) if expert_count(architecture) else 0
    if asked and not replica.model.routers:
        raise UserError("router_aux_loss_coef: the model has no routers whose load can be read. Remove it.")
    if coef := own if asked is None else asked:
        how = "balances each sequence, and TRL's each micro-batch" if replica.model.routers else "cannot be computed"
        logger.warning(f"router_aux_loss_coef={coef:g}: here the loss {how}.")
    return coef if replica.model.routers else 0


def _joined(of_ranks: Sequence[Mapping[str, tuple[float, float]]]) -> dict[str, float]:
    pooled = defaultdict(list)
    for name, pair in (item for its in of_ranks for item in its.items()):
        pooled[name].append(pair)
    metrics = {}
    for name, pairs in pooled.items():
        sums, counts = zip(*pairs, strict=True)
        extreme = {"min": min, "max": max}.get(name.rpartition("_")[2])
        metrics[name] = extreme(sums) if extreme else sum(sums) / sum(counts)
    return metrics
