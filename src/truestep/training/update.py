"""A step's updates: from groups with their advantages to new weights, and what was measured on the way."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from truestep.algorithms.config import OnPolicyConfig, UpdateConfig
from truestep.algorithms.correction import corrected
from truestep.algorithms.interface import Algorithm, MetricsAccumulator
from truestep.engines.retry import within_memory
from truestep.errors import Diverged
from truestep.interfaces import Engine
from truestep.metrics.experts import router_metrics
from truestep.metrics.gap import gap_metrics
from truestep.records import ForwardOptions, ForwardOutput, Group, Rollout, RouterTally, flat, numbered, regrouped
from truestep.system.ranks import Ranks

logger = logging.getLogger(__name__)

MAX_BAD_UPDATES_IN_A_ROW = 3


@dataclass(frozen=True)
class MiniBatch:
    counted: list[Rollout]  # in the loss's denominator
    computed: list[Rollout]  # those of them that have a gradient


@dataclass(frozen=True)
class Update:
    loss: float
    outputs: list[ForwardOutput]
    grad_norm: float


class BadUpdates:
    def __init__(self, rate_key: str) -> None:
        self._rate_key, self._in_a_row = rate_key, 0

    def watch(self, norm: float) -> None:
        self._in_a_row = 0 if math.isfinite(norm) else self._in_a_row + 1
        if self._in_a_row == MAX_BAD_UPDATES_IN_A_ROW:
            raise Diverged(
                f"{MAX_BAD_UPDATES_IN_A_ROW} gradients in a row were not finite; none reached the weights. "
                f"Lower {self._rate_key}, try model.dtype=fp32, or check a loss of your own."
            )
        if self._in_a_row:
            logger.warning(f"A gradient's norm was {norm}, so its update was skipped.")


class Learner:
    def __init__(self, engine: Engine, algorithm: Algorithm, config: UpdateConfig, ranks: Ranks) -> None:
        self._engine, self._algorithm, self._config, self._ranks = engine, algorithm, config, ranks
        options = algorithm.options
        self._logprobs_only = ForwardOptions(options.temperature, options.replay, values=options.values)
        self._watch = BadUpdates("critic.lr" if options.values else "optimizer.lr").watch

    def update(
        self, groups: Sequence[Group], lr: float, before_update: Callable[[], object], only_measures: bool = False
    ) -> dict[str, float]:
        groups, numbers = self._numbered(groups)
        groups, known, rejection = self._corrected(groups)
        batches = [] if only_measures else self._mini_batches(groups, numbers)
        metrics, tally = MetricsAccumulator(), RouterTally()
        at_start = self._outputs_at_start(batches[1:])
        updates: list[Update] = []
        for batch in batches * self._config.epochs_per_step:
            with_old = [_with_old_logprobs(rollout, at_start) for rollout in batch.computed]
            first_tally = None if updates else tally
            updates.append(self._update(MiniBatch(batch.counted, with_old), lr, metrics, before_update, first_tally))
            if len(updates) == 1:  # its own forward ran at the weights that sampled
                at_start.update(zip(batch.computed, updates[0].outputs, strict=True))
            self._watch(updates[-1].grad_norm)
        if not batches and numbers:
            first = [rollout for rollout in flat(groups) if rollout.group == numbers[0]]
            at_start.update(zip(first, self.forward(first, tally=tally), strict=True))
        at_start = known or at_start
        gap = gap_metrics(list(at_start), [outputs.logprobs for outputs in at_start.values()], self._ranks)
        routers = router_metrics(tally, self._ranks.total(sum(r.has_routes for r in at_start)) > 0, self._ranks)
        return self._summary(updates) | metrics.means() | gap | routers | rejection

    def fit(self, groups: Sequence[Group], lr: float, before_update: Callable[[], object]) -> dict[str, float]:
        """Only the updates, for a model that did not sample."""
        metrics, updates = MetricsAccumulator(), []
        for batch in self._mini_batches(*self._numbered(groups)) * self._config.epochs_per_step:
            updates.append(self._update(batch, lr, metrics, before_update, None))
            self._watch(updates[-1].grad_norm)
        return self._summary(updates) | metrics.means()

    def forward(
        self, rollouts: Sequence[Rollout], reference: bool = False, tally: RouterTally | None = None
    ) -> list[ForwardOutput]:
        engine, options = self._engine, replace(self._logprobs_only, router_tally=tally)
        return within_memory(engine, lambda: engine.forward(rollouts, options, reference), self._ranks)

    def _numbered(self, groups: Sequence[Group]) -> tuple[Sequence[Group], list[int]]:
        """Also the numbers of the whole step's groups."""
        groups = numbered(groups) if self._ranks.holds_all else groups
        return groups, sorted(self._ranks.pooled(group[0].group for group in groups if group))

    def _corrected(
        self, groups: Sequence[Group]
    ) -> tuple[Sequence[Group], dict[Rollout, ForwardOutput], dict[str, float]]:
        """Also the outputs that this took, and the share of trained tokens that it rejected."""
        config, rollouts = self._config, flat(groups)
        if not (isinstance(config, OnPolicyConfig) and config.corrects_beforehand):
            return groups, {}, {}
        known = dict(zip(rollouts, self.forward(rollouts), strict=True))
        logprobs = [output.logprobs for output in known.values()]
        kept = corrected([_with_old_logprobs(rollout, known) for rollout in rollouts], logprobs, config, self._ranks)
        before, after = (self._ranks.total(sum(int(r.trained.sum()) for r in some)) for some in (rollouts, kept))
        return regrouped(kept, groups), known, {"rejected_share": 1 - after / max(1, before)} if config.reject else {}

    def _mini_batches(self, groups: Sequence[Group], numbers: list[int]) -> list[MiniBatch]:
        """One for each update that has a gradient."""
        batches, held = [], {group[0].group: group for group in groups if group}
        for its_numbers in np.array_split(numbers, self._config.updates_per_step):
            counted = [held[number] for number in its_numbers if number in held]
            computed = flat(filter(self._algorithm.has_gradient, counted))
            if not self._ranks.total(len(computed)):
                continue
            if self._config.uses_reference and self._ranks.total(sum(r.reference_logprobs is None for r in computed)):
                reference = self.forward(computed, reference=True)
                computed = [replace(r, reference_logprobs=s.logprobs) for r, s in zip(computed, reference, strict=True)]
            batches.append(MiniBatch(flat(counted), computed))
        return batches

    def _outputs_at_start(self, batches: list[MiniBatch]) -> dict[Rollout, ForwardOutput]:
        lacking = [rollout for batch in batches for rollout in batch.computed if rollout.old_logprobs is None]
        return dict(zip(lacking, self.forward(lacking), strict=True)) if batches and self._config.samples else {}

    def _update(
        self,
        batch: MiniBatch,
        lr: float,
        metrics: MetricsAccumulator,
        before_update: Callable[[], object],
        tally: RouterTally | None,
    ) -> Update:
        """One that overflows in fp16 is redone at a smaller scale."""

        def attempt() -> tuple[float, list[ForwardOutput], MetricsAccumulator]:
            loss = self._algorithm.loss(batch.counted, notes := MetricsAccumulator())
            loss = replace(loss, options=replace(loss.options, router_tally=tally))
            return *self._engine.forward_backward(batch.computed, loss), notes

        while True:
            loss, outputs, notes = within_memory(self._engine, attempt, self._ranks)
            before_update()
            norm = self._engine.step(lr)
            if not self._engine.loss_scale.overflows:
                break
        for its in self._ranks.gather(notes.on_host()):  # ranks that share rollouts repeat them, which alters no mean
            metrics.merge(its)
        return Update(loss, outputs, norm)

    def _summary(self, updates: list[Update]) -> dict[str, float]:
        finite = [update for update in updates if math.isfinite(update.grad_norm)]
        return {
            "loss": fmean([update.loss for update in finite or updates] or [0]),
            "grad_norm": fmean([update.grad_norm for update in finite or updates] or [0]),
            "updates": len(finite),
            "skipped_updates": len(updates) - len(finite),
            **({"loss_scale": scale.value} if (scale := self._engine.loss_scale).adapts else {}),
        }


def _with_old_logprobs(rollout: Rollout, at_start: dict[Rollout, ForwardOutput]) -> Rollout:
    if rollout.old_logprobs is None and rollout in at_start:
        return replace(rollout, old_logprobs=at_start[rollout].logprobs)
    return rollout
