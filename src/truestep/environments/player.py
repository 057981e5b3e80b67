"""Plays a batch of rows: each rank its share of the groups, with that rank's own sampler."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from truestep.config import Sampling
from truestep.environments.agent.play import AgentPlay
from truestep.environments.dialect import Dialect
from truestep.environments.dialogue import Opening
from truestep.environments.environment import Environment
from truestep.environments.episode import EpisodePlay, Table, as_failed
from truestep.environments.health import Attempt, Health
from truestep.environments.host import Host, own_reward
from truestep.environments.jobs import Job
from truestep.environments.openenv.play import OpenEnvPlay
from truestep.environments.replies import Reply
from truestep.environments.schedule import Play, Schedule
from truestep.environments.verl.play import VerlPlay
from truestep.environments.workers import LOST, Seat
from truestep.errors import UserError
from truestep.interfaces import Sampler, Stream
from truestep.records import Group, Rollout, Row
from truestep.rewards.results import Answer, Failure, Outcome
from truestep.rewards.scorer import LiveCall
from truestep.system.ranks import Ranks

LiveCalls = Callable[[Group], list[LiveCall]]
"""For these episodes, a call of each reward that reads their environments."""

_PLAYS: dict[str | None, type[EpisodePlay | AgentPlay]] = {
    None: EpisodePlay,
    "agent": AgentPlay,
    "verifiers": AgentPlay,
    "openenv": OpenEnvPlay,
    "verl": VerlPlay,
}


@dataclass(frozen=True)
class Played:
    rollout: Rollout | None  # None: it failed before its first turn
    attempts: list[Attempt]
    serial: int = 0


class Player:
    def __init__(
        self, environment: Environment, dialect: Dialect, sampler: Sampler, context: float, ranks: Ranks
    ) -> None:
        """`context` is the most tokens that the models take."""
        self._environment, self._config, self._dialect = environment, environment.config, dialect
        self._sampler, self._context, self._ranks = sampler, context, ranks
        self._health, self._serials = Health(self._config.max_error_share), count()

    def play(
        self, rows: Sequence[tuple[Row, tuple[int, ...]]], sampling: Sampling, samples: int, live: LiveCalls
    ) -> list[list[Played]]:
        """Each row comes with its seed. The result is still to be `checked`."""
        with self._sampler.stream(self.sampling(sampling)) as stream:
            schedule = self.schedule(stream, samples)
            plays = (
                self.group(schedule, row, seed, sampling, samples, live) for row, seed in self._ranks.share_of(rows)
            )
            groups = list(map(schedule.queue, plays))
            self._ranks.locally(schedule.run)
            while stream.recover():
                self._ranks.locally(schedule.run)
        return self._ranks.joined(lambda: [group.result() for group in groups])

    @property
    def allows_threads(self) -> bool:
        """Code that runs in this process expects its main thread."""
        return not self._config.in_process

    def sampling(self, sampling: Sampling) -> Sampling:
        """A call ends a turn too."""
        ends = sorted(self._dialect.end_ids - {*sampling.stop_ids})
        return sampling.model_copy(update={"stop_ids": [*sampling.stop_ids, *ends]})

    def schedule(self, stream: Stream, samples: int) -> Schedule:
        return Schedule(stream, self._config.schedule == "fixed", lanes=max(1, self._config.concurrency // samples))

    def _table(self, row: Row, seed: tuple[int, ...], sampling: Sampling, schedule: Schedule) -> Table:
        openings: list[tuple[Reply, Opening]] = []

        def opening(reset: Reply) -> Opening:
            if not any(reply == reset for reply, _ in openings):
                openings.append((reset, Opening.of(self._dialect, row, reset)))
            return next(known for reply, known in openings if reply == reset)

        seat = self._environment.workers.take_seat() if self._config.factories else None
        limits = sampling.max_new_tokens, min(self._context, schedule.stream.context)
        return Table(self._environment, self._dialect, schedule, row, seat, opening, seed, *limits)

    def group(
        self, schedule: Schedule, row: Row, seed: tuple[int, ...], sampling: Sampling, samples: int, live: LiveCalls
    ) -> Play[list[Played]]:
        table, kind = self._table(row, seed, sampling, schedule), _PLAYS[self._config.played_by]
        plays = [kind(table, number, next(self._serials)) for number in range(samples)]
        rollouts: dict[int, Rollout] = {}
        for play, ending in [(play, schedule.start(_alone(play, table.row, schedule.stream))) for play in plays]:
            if rollout := (yield ending):
                rollouts[play.serial] = rollout
        if (seat := table.seat) and not self._environment.follows_trl:
            whole = {serial: r for serial, r in rollouts.items() if r.episode and not r.episode.error}
            rollouts |= yield from self._scored(whole, seat, live)
            serials = [play.serial for play in plays]
            job = Job(Host.release, (serials, {*serials} - {*whole}), self._config.timeout)
            yield self._environment.workers.submit(job, seat)
            seat.groups -= 1
        return [Played(rollouts.get(play.serial), play.attempts, play.serial) for play in plays]

    def _scored(self, rollouts: dict[int, Rollout], seat: Seat, live: LiveCalls) -> Play[dict[int, Rollout]]:
        """By the rewards that read the instances, before those are used again."""
        outcomes: dict[int, dict[str, Outcome]] = {serial: {} for serial in rollouts}
        alone = {serial: live([rollout]) for serial, rollout in rollouts.items()}
        for index, one in enumerate(live(list(rollouts.values())) if rollouts else ()):
            each = yield from self._outcomes(one, {serial: calls[index] for serial, calls in alone.items()}, seat)
            if each[0] == LOST and not index:
                return {serial: as_failed(rollout, f"It {LOST.summary}") for serial, rollout in rollouts.items()}
            for serial, outcome in zip(rollouts, each, strict=True):
                outcomes[serial][one[0].name] = outcome
        return {
            s: replace(r, episode=replace(r.episode, outcomes=outcomes[s])) for s, r in rollouts.items() if r.episode
        }

    def _outcomes(self, whole: LiveCall, alone: dict[int, LiveCall], seat: Seat) -> Play[list[Outcome]]:
        """Of one reward. If it fails on the group, it gets each episode alone, as `get_reward` always does."""

        def submit(serials: list[int], one: LiveCall) -> Any:
            reward, call = one
            function = reward.bound if self._config.in_process else reward.pickled
            job = Job(Host.score, (serials, function, call), reward.config.timeout, call.seed)
            return self._environment.workers.submit(job, seat)

        if whole[0].config.fn is not own_reward and len(alone) > 1:
            outcome = yield submit(list(alone), whole)
            if not (isinstance(outcome, Failure) and outcome.kind in ("error", "timeout")):
                return list(_for_each(outcome, len(alone)))
        outcomes = []
        for future in [submit([serial], call) for serial, call in alone.items()]:
            outcomes.append((yield future))
        return outcomes

    def checked(self, groups: list[list[Played]], earlier: Sequence[Played], needs_one: bool) -> list[list[Played]]:
        """While it is too early to say that the environment is broken, nothing that its errors touched is trained.

        `earlier` are those of the same step. With `needs_one`, the run cannot go on if no episode began.
        """
        everything = [played for group in groups for played in group]
        now, before = (self._ranks.pooled(a for one in some for a in one.attempts) for some in (everything, earlier))
        is_stuck = needs_one and not self._ranks.total(sum(bool(played.rollout) for played in everything))
        suspect = self._ranks.each(lambda: self._health.check(now, before, is_stuck))[0]

        def checked(played: Played) -> Played:
            failed = next((one for one in played.attempts if one.failure and one.kind in suspect), None)
            if not (failed and played.rollout):
                return played
            return replace(played, rollout=as_failed(played.rollout, str(failed)))

        return [list(map(checked, group)) for group in groups]


def _alone(play: EpisodePlay | AgentPlay, row: Row, stream: Stream) -> Play[Rollout | None]:
    try:
        rollout = yield from play.play()
    except UserError as error:
        raise UserError(f"{row.origin}: {str(error).removeprefix(f'{row.origin}: ')}") from error
    stream.forget(play.serial)
    return rollout


def _for_each(outcome: Outcome, samples: int) -> Iterator[Outcome]:
    for index in range(samples):
        if isinstance(outcome, Failure):
            yield outcome
        else:
            yield Answer([outcome.scores[index]], [outcome.extras[index]], [] if index else outcome.metrics)
