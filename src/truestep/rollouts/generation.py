"""Samples a step's groups and gives them their rewards, with dynamic sampling and sampling ahead."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from truestep.algorithms.interface import Algorithm
from truestep.algorithms.policy import OnPolicy
from truestep.config import RolloutConfig, Sampling
from truestep.data.order import DataIterator
from truestep.environments.player import LiveCalls, Played, Player
from truestep.errors import UserError
from truestep.interfaces import Engine, Sampler
from truestep.metrics.gap import gap_metrics
from truestep.records import ForwardOptions, Group, Prompt, Request, Rollout, Row, flat
from truestep.rewards.markers import opened_thought
from truestep.rewards.records import EpisodeSample, Sample, Scored
from truestep.rewards.scorer import Scorer
from truestep.rollouts.ahead import Ahead
from truestep.rollouts.reporting import Report, Reporter, episode_metrics, staleness_metrics
from truestep.system.ranks import ONE_RANK, Ranks

_EVALUATION_STEP = 0  # no training step has this number, and every evaluation draws the same random numbers
_SPARE_ATTEMPTS = (2**20, 2**20 + 1)  # at other rows, when no episode could start. Resampling has the low numbers


@dataclass
class _Notes:
    """What a step reports beside the groups that it trains."""

    scored: list[Scored] = field(default_factory=list)
    played: list[Played] = field(default_factory=list)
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
    ahead: Ahead | None = None  # with a staleness
    player: Player | None = None  # with an environment
    ranks: Ranks = ONE_RANK  # rows and groups are those that this one holds
    _notes: _Notes = field(default_factory=_Notes)

    def generate(self, rows: Sequence[Row], step: int) -> list[Group]:
        """A group for each of the rows, which are the next that `data` gave."""
        if not isinstance(self.algorithm, OnPolicy):
            raise UserError("This algorithm samples nothing to train on. Use `parts.render(rows)` for its groups.")
        self._notes = _Notes()
        groups = self._attempt(rows, step, 0)
        for attempt in _SPARE_ATTEMPTS if self.player else ():
            if not self.ranks.total(len(groups)):
                groups = self._attempt(self.data.take(self.ranks.total(len(rows))), step, attempt)
        return groups

    def score(self, groups: Sequence[Group], step: int) -> list[Group]:
        """With their texts and rewards. An episode that failed gets none."""
        out_of = self.config.prompts_per_step * self.config.samples_per_prompt
        # In a loop of one's own, groups from two calls of `generate` may have the same number.
        places = enumerate(groups) if self.ranks.holds_all else ((group[0].group, group) for group in groups)
        samples = [self._sample(rollout, place) for place, group in places for rollout in group if not rollout.error]
        scored = self.scorer.score(samples, step, self.total_steps, out_of)
        self._notes.scored.append(scored)
        indices = iter(range(len(samples)))

        def rewarded(rollout: Rollout) -> Rollout:
            if rollout.error:
                return replace(rollout, text=self.decode(rollout), extras={"environment/error": rollout.error})
            at = next(indices)
            total, extras = scored.totals[at], scored.extras[at]
            return replace(rollout, text=samples[at].text, reward=total, rewards=scored.of(at), extras=extras)

        return [list(map(rewarded, group)) for group in groups]

    def resample(self, groups: Sequence[Group], step: int, phase: Callable[[str], object] = str) -> list[Group]:
        """Dynamic sampling: new rows take the place of groups whose rewards are equal."""
        sampled, keeps, total = list(groups), self.algorithm.keeps, self.ranks.total
        for attempt in range(1, 1 + self.algorithm.resample_attempts):
            phase("sampling")
            if not (missing := total(len(groups) - sum(map(keeps, sampled)))):
                break
            more = self._attempt(self.data.take(missing), step, attempt, first=total(len(sampled)))
            phase("scoring")
            sampled += self.score(more, step)
        self._notes.dropped = [group for group in sampled if not keeps(group)]
        if total(len(kept := list(filter(keeps, sampled)))):
            return kept
        # With none to train, the log-prob gap is still measured.
        first = sampled[:1] if self.ranks.holds_all else [group for group in sampled if not group[0].group]
        return [[replace(r, trained=torch.zeros_like(r.trained)) for r in group] for group in first]

    def report(self, groups: Sequence[Group], step: int) -> Report:
        """Of the step that has just trained these groups."""
        notes, total = self._notes, self.ranks.total
        dropped = [[replace(r, advantages=torch.zeros_like(r.logprobs)) for r in group] for group in notes.dropped]
        by_number = {group[0].group: group for group in (*groups, *dropped)}
        sampled = [by_number[number] for number in sorted(by_number)]
        metrics = self.reporter.metrics(sampled, notes.scored if self.scorer.scores else [])
        metrics["no_signal_share"] = 1 - total(sum(map(self.algorithm.has_signal, groups))) / total(len(sampled))
        metrics |= episode_metrics(notes.played, self.ranks)
        metrics |= staleness_metrics(sampled, step, self.ranks) if self.ahead else {}
        return Report(metrics, self.reporter.sample_lines(sampled, has_versions=bool(self.ahead)), notes.fresh_gap)

    def held_out(self, rows: Sequence[Row], temperature: float, samples: int, first: int, step: int = 0) -> list[Group]:
        """`first` is the index in their set at which the rows of all ranks begin."""
        self._notes, sampling = (
            _Notes(),
            self.config.model_copy(update={"temperature": temperature, "replay_routes": False}),
        )
        groups = self._in_step(rows, sampling, samples, (_EVALUATION_STEP, 0), step, first)
        return self._numbered(groups, self.ranks.places(), first)

    def _attempt(self, rows: Sequence[Row], step: int, attempt: int, first: int = 0) -> list[Group]:
        places: Iterable[int] = self.ranks.places()
        if self.ahead and self.data.has_just_given(rows):  # a loop of one's own may have others, which nothing foresaw
            places, groups = self._begun_ahead(self.ahead, rows, step, attempt)
        else:
            groups = self._in_step(rows, self.config, self.config.samples_per_prompt, (step, attempt), step)
        if self.algorithm.options.replay and self.ranks.total(sum(not r.support for r in flat(groups))):
            raise UserError(
                "sampler.name: this sampler records no supports, which replay needs. Use another, or sample without "
                "truncation (rollout.top_k=0 rollout.top_p=1 rollout.min_p=0)."
            )
        return self._numbered(groups, places, first)

    def _in_step(
        self, rows: Sequence[Row], sampling: Sampling, samples: int, attempt: tuple[int, int], step: int, first: int = 0
    ) -> list[Group]:
        if self.ahead:
            self.ahead.rest()
        seeds = [(self.data.seed, *attempt, slot) for slot, _ in zip(self.ranks.places(first), rows, strict=False)]
        if self.player:
            played = self.player.play(list(zip(rows, seeds, strict=True)), sampling, samples, self._live_calls(step))
            return self._checked(played, attempt)
        requests = [Request(prompt, samples, seed) for prompt, seed in zip(self.render(rows), seeds, strict=True)]
        return self.sampler.collect(self.sampler.submit(requests, sampling))

    def _begun_ahead(self, ahead: Ahead, rows: Sequence[Row], step: int, attempt: int) -> tuple[list[int], list[Group]]:
        """Also the groups' places among the rows of all ranks."""
        by_place, fresh = ahead.take(rows, step, self._live_calls, begins_step=not attempt)
        if not attempt:
            options = ForwardOptions(self.algorithm.options.temperature, self.algorithm.options.replay)
            outputs = self.engine.forward(fresh, options) if self.ranks.total(len(fresh)) else []
            self._notes.fresh_gap = gap_metrics(fresh, [output.logprobs for output in outputs], self.ranks)
        return list(by_place), self._checked(list(by_place.values()), (step, attempt))

    def _checked(self, groups: list[list[Played]], attempt: tuple[int, int]) -> list[Group]:
        """Without the episodes that failed before their first turn."""
        if self.player:
            is_last_chance = attempt[0] == _EVALUATION_STEP or attempt[1] == _SPARE_ATTEMPTS[-1]
            groups = self.player.checked(groups, self._notes.played, is_last_chance)
            self._notes.played += [played for group in groups for played in group]
        return [[played.rollout for played in group if played.rollout] for group in groups]

    def _numbered(self, groups: Sequence[Group], places: Iterable[int], first: int) -> list[Group]:
        """Without the empty ones, and in the order of the whole step's rows."""
        by_place = {place: group for place, group in zip(places, groups, strict=False) if group}
        numbers = {place: number for number, place in enumerate(sorted(self.ranks.pooled(by_place)), first)}
        return [[replace(rollout, group=numbers[place]) for rollout in group] for place, group in by_place.items()]

    def _live_calls(self, step: int) -> LiveCalls:
        return lambda group: self.scorer.live_calls([self._sample(one, 0) for one in group], step, self.total_steps)

    def _sample(self, rollout: Rollout, group: int) -> Sample:
        text, row, last = self.decode(rollout), rollout.prompt.row, rollout.transcripts[-1]
        if not (episode := rollout.episode):
            return Sample(row, text, rollout.ids.tolist(), group, opened_thought(rollout.prompt.text))
        messages = episode.messages[episode.prompt_messages :]
        ids = [token for transcript in episode.transcripts for token in transcript.completion_ids.tolist()]
        played = EpisodeSample(messages, len(episode.turn_lengths), episode.turn_reward, episode.outcomes, episode.verl)
        return Sample(row, text, ids, group, opened_thought(last.prompt.text), played)
