"""The update half of a step: from groups of examples to new weights, and what was measured on the way."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from truestep.algorithms.config import UpdateConfig
from truestep.algorithms.interface import Algorithm, Group, Tally
from truestep.engines.interface import Engine
from truestep.engines.retry import within_memory
from truestep.errors import Diverged
from truestep.exactness import gap_metrics
from truestep.launch.ranks import Ranks
from truestep.records import Example, Needs, Scores

logger = logging.getLogger(__name__)

MAX_BAD_UPDATES_IN_A_ROW = 3


class Learner:
    def __init__(self, engine: Engine, algorithm: Algorithm, config: UpdateConfig, ranks: Ranks) -> None:
        self._engine, self._algorithm, self._config, self._ranks = engine, algorithm, config, ranks
        self._logprobs_only = Needs(algorithm.needs.temperature, algorithm.needs.replay)
        self._bad_in_a_row = 0

    def learn(self, groups: Sequence[Group], lr: float, before_update: Callable[[], None]) -> dict[str, float]:
        """`before_update` is called each time that the weights are about to change."""
        batches = self._mini_batches(groups)
        losses: list[float] = []
        norms: list[float] = []
        tally = Tally()
        at_start = self._score_before_updates([live for _, live in batches[1:]])
        for index in list(range(len(batches))) * self._config.epochs_per_step:
            counted, live = batches[index]
            loss, scores, norm = self._update(counted, [_with_old(e, at_start) for e in live], lr, tally, before_update)
            if not norms:  # the first update's own forward ran at the weights that sampled
                at_start.update(zip(live, scores, strict=True))
            losses.append(loss)
            norms.append(norm)
            self._watch(norms[-1])
        if not batches and groups:
            at_start.update(zip(groups[0], self._score(groups[0]), strict=True))

        finite = [index for index, norm in enumerate(norms) if math.isfinite(norm)]
        return {
            "loss": fmean([losses[index] for index in finite] or losses or [0]),
            "grad_norm": fmean([norms[index] for index in finite] or norms or [0]),
            "updates": len(finite),
            "skipped_updates": len(norms) - len(finite),
            **({"loss_scale": scale.value} if (scale := self._engine.loss_scale).adapts else {}),
            **tally.means(),
            **gap_metrics(list(at_start), [scores.logprobs for scores in at_start.values()]),
        }

    def _mini_batches(self, groups: Sequence[Group]) -> list[tuple[list[Example], list[Example]]]:
        """For each update that has a gradient: the examples that count in its denominator, and those computed."""
        batches = []
        for indices in np.array_split(np.arange(len(groups)), self._config.updates_per_step):
            counted = [example for index in indices for example in groups[index]]
            live = [example for i in indices if self._algorithm.has_signal(groups[i]) for example in groups[i]]
            if live and self._algorithm.uses_reference:
                reference = self._score(live, reference=True)
                live = [replace(e, reference_logprobs=s.logprobs) for e, s in zip(live, reference, strict=True)]
            if live:
                batches.append((counted, live))
        return batches

    def _score_before_updates(self, batches: list[list[Example]]) -> dict[Example, Scores]:
        lacking = [example for batch in batches for example in batch if example.old_logprobs is None]
        return dict(zip(lacking, self._score(lacking), strict=True)) if self._algorithm.uses_old_logprobs else {}

    def _score(self, examples: Sequence[Example], reference: bool = False) -> list[Scores]:
        return within_memory(
            self._engine, lambda: self._engine.score(examples, self._logprobs_only, reference), self._ranks
        )

    def _update(
        self, counted: list[Example], live: list[Example], lr: float, tally: Tally, before_update: Callable[[], None]
    ) -> tuple[float, list[Scores], float]:
        """The loss, the scores and the gradient's norm. One that overflows in fp16 is redone at a smaller scale."""

        def attempt() -> tuple[float, list[Scores], Tally]:
            notes = Tally()
            return *self._engine.forward_backward(live, self._algorithm.loss(counted, notes)), notes

        while True:
            loss, scores, notes = within_memory(self._engine, attempt, self._ranks)
            before_update()
            norm = self._engine.step(lr)
            if not self._engine.loss_scale.overflows:
                break
        for its in self._ranks.gather(notes.on_host()):  # ranks that share examples repeat them, which alters no mean
            tally.merge(its)
        return loss, scores, norm

    def _watch(self, norm: float) -> None:
        self._bad_in_a_row = 0 if math.isfinite(norm) else self._bad_in_a_row + 1
        if self._bad_in_a_row == MAX_BAD_UPDATES_IN_A_ROW:
            raise Diverged(
                f"{MAX_BAD_UPDATES_IN_A_ROW} gradients in a row were not finite; none reached the weights. "
                "Lower optimizer.lr, try model.dtype=fp32, or check a loss of your own."
            )
        if self._bad_in_a_row:
            logger.warning(f"A gradient's norm was {norm}, so its update was skipped.")


def _with_old(example: Example, at_start: dict[Example, Scores]) -> Example:
    if example.old_logprobs is None and example in at_start:
        return replace(example, old_logprobs=at_start[example].logprobs)
    return example
