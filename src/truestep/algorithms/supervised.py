"""SFT and DPO: learning from sequences in the data, at temperature 1 over the whole vocabulary."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.algorithms.aggregation import aggregator
from truestep.algorithms.config import DpoConfig
from truestep.algorithms.interface import Algorithm, MetricsAccumulator
from truestep.algorithms.trained_tokens import TrainedTokens
from truestep.interfaces import Engine, Loss
from truestep.records import ForwardOptions, ForwardOutput, Group, Rollout, flat


class Sft(Algorithm):
    def loss(self, examples: Sequence[Rollout], metrics: MetricsAccumulator | None = None) -> Loss:
        share = aggregator("token-mean", examples, 1, self.ranks)

        def total(some: Sequence[Rollout], outputs: Sequence[ForwardOutput]) -> Tensor:
            batch = TrainedTokens(some, outputs)
            return share(-batch.logprobs, batch)

        return Loss(self._options_for(examples), total)

    def held_out(self, engine: Engine, groups: Sequence[Group]) -> dict[str, list[float]]:
        rollouts = flat(groups)
        if not (outputs := engine.forward(rollouts, self.options)):
            return {}
        batch = TrainedTokens(rollouts, outputs)
        return {"loss": (-batch.sums(batch.logprobs) / torch.tensor(batch.lengths)).tolist()}


class Dpo(Algorithm):
    """A group is a chosen rollout followed by a rejected one."""

    options = ForwardOptions(whole_groups=True)

    def __init__(self, config: DpoConfig) -> None:
        self._beta = config.beta

    def has_gradient(self, group: Group) -> bool:
        return True

    def loss(self, examples: Sequence[Rollout], metrics: MetricsAccumulator | None = None) -> Loss:
        pairs = self.ranks.total(len(examples)) // 2

        def total(some: Sequence[Rollout], outputs: Sequence[ForwardOutput]) -> Tensor:
            margins = self._margins(some, outputs)
            (metrics or MetricsAccumulator()).add("preference_accuracy", margins > 0)
            return -F.logsigmoid(margins).sum() / pairs

        return Loss(self._options_for(examples), total)

    def held_out(self, engine: Engine, groups: Sequence[Group]) -> dict[str, list[float]]:
        rollouts = flat(groups)
        reference = engine.forward(rollouts, self.options, reference=True)
        rollouts = [replace(e, reference_logprobs=s.logprobs) for e, s in zip(rollouts, reference, strict=True)]
        if not (outputs := engine.forward(rollouts, self.options)):
            return {}
        margins = self._margins(rollouts, outputs)
        return {"loss": (-F.logsigmoid(margins)).tolist(), "preference_accuracy": (margins > 0).double().tolist()}

    def _margins(self, rollouts: Sequence[Rollout], outputs: Sequence[ForwardOutput]) -> Tensor:
        """[pairs]"""
        batch = TrainedTokens(rollouts, outputs)
        gains = batch.sums(batch.logprobs - batch.given(lambda rollout: rollout.reference_logprobs))
        return self._beta * (gains[0::2] - gains[1::2])
