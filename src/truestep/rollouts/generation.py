"""Samples a step's groups and gives them their rewards, with dynamic sampling and sampling ahead."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch

from truestep.algorithms.interface import Algorithm
from truestep.algorithms.policy import OnPolicy
from truestep.config import RolloutConfig, Sampling
from truestep.data.order import DataIterator
from truestep.errors import UserError
from truestep.interfaces import Engine, Sampler
from truestep.records import Group, Prompt, Request, Rollout, Row, flat, numbered, regrouped
from truestep.rewards.markers import opened_thought
from truestep.rewards.records import Sample, Scored
from truestep.rewards.scorer import Scorer
from truestep.rollouts.mismatch import MismatchProbe
from truestep.rollouts.reporting import Report, Reporter

_EVALUATION_STEP = 0  # no training step has this number, and every evaluation draws the same random numbers


@dataclass(frozen=True)
class PendingRollouts:
    requests: Sequence[Request]
    ticket: int


@dataclass
class _Notes:
    """What a step reports beside the groups that it trains."""

    requests: Sequence[Request] = ()  # the last ones
    scored: list[Scored] = field(default_factory=list)
    dropped: list[Group] = field(default_factory=list)
    fresh_gap: dict[str, float] | None = None


@dataclass
class Rollouts:
    config: RolloutConfig
    data: DataIterator
    render: Callable[[Sequence[Row]], list[Prompt]]
    sampler: Sampler
    decode: Callable[[Rollout], str]
    scorer: Scorer
    algorithm: Algorithm
    engine: Engine
    reporter: Reporter
    total_steps: int
    samples_ahead: bool
    _ahead: PendingRollouts | None = None  # the next step's first attempt
    _notes: _Notes = field(default_factory=_Notes)

    def generate(self, rows: Sequence[Row], step: int) -> list[Group]:
        """A group for each of the rows, which are the next that `data` gave."""
        if not isinstance(self.algorithm, OnPolicy):
            raise UserError("This algorithm samples nothing to train on. Use `parts.render(rows)` for its groups.")
        self._notes = _Notes()
        return self._attempt(rows, step, 0)

    def score(self, groups: Sequence[Group], step: int) -> list[Group]:
        """With their texts and rewards."""
        rollouts, out_of = flat(groups), self.config.prompts_per_step * self.config.samples_per_prompt
        places = enumerate(groups)  # not their own numbers, which groups from two calls of `generate` may share
        samples = [
            Sample(r.prompt.row, self.decode(r), r.ids.tolist(), n, opened_thought(r.prompt.text))
            for n, group in places
            for r in group
        ]
        scored = self.scorer.score(samples, step, self.total_steps, out_of)
        self._notes.scored.append(scored)
        rewarded = (
            replace(rollout, text=sample.text, reward=total, rewards=scored.of(index), extras=scored.extras[index])
            for index, (rollout, sample, total) in enumerate(zip(rollouts, samples, scored.totals, strict=True))
        )
        return regrouped(rewarded, groups)

    def resample(self, groups: Sequence[Group], step: int, phase: Callable[[str], object] = str) -> list[Group]:
        """Dynamic sampling: new rows take the place of groups whose rewards are equal."""
        sampled, keeps = list(groups), self.algorithm.keeps
        for attempt in range(1, 1 + self.algorithm.resample_attempts):
            phase("sampling")
            if not (missing := len(groups) - sum(map(keeps, sampled))):
                self._sample_ahead(step)
                break
            more = numbered(self._attempt(self.data.take(missing), step, attempt), first=len(sampled))
            phase("scoring")
            sampled += self.score(more, step)
        self._notes.dropped = [group for group in sampled if not keeps(group)]
        # With none to train, the log-prob gap is still measured.
        return list(filter(keeps, sampled)) or [[replace(r, trained=~r.trained) for r in sampled[0]]]

    def report(self, groups: Sequence[Group], step: int) -> Report:
        """Of the step that has just trained these groups."""
        notes = self._notes
        dropped = [[replace(r, advantages=torch.zeros_like(r.logprobs)) for r in group] for group in notes.dropped]
        by_number = {group[0].group: group for group in (*groups, *dropped)}
        sampled = [by_number[number] for number in sorted(by_number)]
        metrics = self.reporter.metrics(sampled, notes.scored if self.scorer.names else [])
        metrics["no_signal_share"] = 1 - sum(map(self.algorithm.has_signal, groups)) / len(sampled)
        age = {"staleness_mean": fmean(step - 1 - r.weight_version for r in flat(sampled))}
        return Report(metrics, self.reporter.sample_lines(sampled), notes.fresh_gap and notes.fresh_gap | age)

    def held_out(self, rows: Sequence[Row], temperature: float, samples: int, first: int) -> list[Group]:
        """`first` is the index of `rows[0]` in its set."""
        self._notes, sampling = _Notes(), self.config.model_copy(update={"temperature": temperature})
        pending = self._submit(rows, sampling, samples, (_EVALUATION_STEP, 0), first)
        return numbered(self.sampler.collect(pending.ticket), first)

    def _attempt(self, rows: Sequence[Row], step: int, attempt: int) -> list[Group]:
        pending = self._ahead or self._submit(rows, self.config, self.config.samples_per_prompt, (step, attempt))
        self._ahead, self._notes.requests = None, pending.requests
        groups = self.sampler.collect(pending.ticket)
        if self.algorithm.options.replay and not all(rollout.support for rollout in flat(groups)):
            raise UserError(
                "sampler.name: this sampler records no supports, which replay needs. Use another, or sample without "
                "truncation (rollout.top_k=0 rollout.top_p=1 rollout.min_p=0)."
            )
        if attempt == self.algorithm.resample_attempts:
            self._sample_ahead(step)
        return groups

    def _submit(
        self, rows: Sequence[Row], sampling: Sampling, samples: int, attempt: tuple[int, int], first: int = 0
    ) -> PendingRollouts:
        slots = enumerate(self.render(rows), first)
        requests = [Request(prompt, samples, (self.data.seed, *attempt, slot)) for slot, prompt in slots]
        return PendingRollouts(requests, self.sampler.submit(requests, sampling))

    def _sample_ahead(self, step: int) -> None:
        """Once a step has taken its last row. The next one's are only looked at, so a stop does not use them up."""
        if self.samples_ahead:
            probe = MismatchProbe(self.sampler, self._notes.requests, self.config)
            if step < self.total_steps:
                rows = replace(self.data).take(self.config.prompts_per_step)
                self._ahead = self._submit(rows, self.config, self.config.samples_per_prompt, (step + 1, 0))
            self._notes.fresh_gap = probe.read(self.engine, self.algorithm.options)
