"""SFT and DPO: learning from sequences in the data, at temperature 1 over the whole vocabulary."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.algorithms.aggregation import aggregator
from truestep.algorithms.config import DpoConfig
from truestep.algorithms.interface import Tally
from truestep.algorithms.trained_tokens import TrainedTokens
from truestep.engines.interface import Engine, Loss
from truestep.records import Example, Group, Needs, Scores, flat


class Supervised:
    needs = Needs()

    def advantages(self, groups: Sequence[Group]) -> list[Group]:
        """It needs none."""
        return list(groups)

    def has_gradient(self, group: Group) -> bool:
        return any(example.trained.any() for example in group)


class Sft(Supervised):
    def loss(self, examples: Sequence[Example], tally: Tally | None = None) -> Loss:
        share = aggregator("token-mean", examples, 1)

        def total(some: Sequence[Example], scores: Sequence[Scores]) -> Tensor:
            batch = TrainedTokens(some, scores)
            return share(-batch.scored(_logprobs), batch)

        return Loss(self.needs, total)

    def held_out(self, engine: Engine, groups: Sequence[Group]) -> dict[str, list[float]]:
        examples = flat(groups)
        batch = TrainedTokens(examples, engine.score(examples, self.needs))
        return {"loss": (-batch.sums(batch.scored(_logprobs)) / torch.tensor(batch.lengths)).tolist()}


class Dpo(Supervised):
    """A group is a chosen example followed by a rejected one."""

    needs = Needs(whole_groups=True)

    def __init__(self, config: DpoConfig) -> None:
        self._beta = config.beta

    def has_gradient(self, group: Group) -> bool:
        return True

    def loss(self, examples: Sequence[Example], tally: Tally | None = None) -> Loss:
        def total(some: Sequence[Example], scores: Sequence[Scores]) -> Tensor:
            margins = self._margins(some, scores)
            (tally or Tally()).add("preference_accuracy", margins > 0)
            return -F.logsigmoid(margins).sum() / (len(examples) // 2)

        return Loss(self.needs, total)

    def held_out(self, engine: Engine, groups: Sequence[Group]) -> dict[str, list[float]]:
        examples = flat(groups)
        reference = engine.score(examples, self.needs, reference=True)
        examples = [replace(e, reference_logprobs=s.logprobs) for e, s in zip(examples, reference, strict=True)]
        margins = self._margins(examples, engine.score(examples, self.needs))
        return {"loss": (-F.logsigmoid(margins)).tolist(), "preference_accuracy": (margins > 0).double().tolist()}

    def _margins(self, examples: Sequence[Example], scores: Sequence[Scores]) -> Tensor:
        """[pairs]"""
        batch = TrainedTokens(examples, scores)
        gains = batch.sums(batch.scored(_logprobs) - batch.given(lambda example: example.reference_logprobs))
        return self._beta * (gains[0::2] - gains[1::2])


def _logprobs(scores: Scores) -> Tensor:
    return scores.logprobs
