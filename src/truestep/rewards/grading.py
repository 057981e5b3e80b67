"""One step's calls: which are made, and how the samples at fault are found when one of them fails.

A failed call on several samples is repeated on each sample alone. Those that fail again are unscored. The others
are then scored in one more call, together, because the function may compare them with each other.
"""

import math
import zlib
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby, zip_longest

from truestep.rewards.calls import Call, CallBatch, TrainerState
from truestep.rewards.conventions import Reward
from truestep.rewards.records import Sample, ScoringModel
from truestep.rewards.results import Answer, Failure, Outcome
from truestep.rewards.runners import Runner
from truestep.system.ranks import ONE_RANK, Ranks

_MOST_CONCURRENT_CALLS = 64  # in one worker
_HANGING_PROMPTS = 4  # a reward that times out on so many prompts, and answers nothing, is taken to hang on all

Positions = tuple[int, ...]


@dataclass
class RewardResults:
    """What one reward has said so far, by the samples' positions."""

    answers: dict[Positions, Answer] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    has_answered: bool = False
    abandoned: bool = False

    def scores(self, count: int) -> list[float | None]:
        known = {
            position: score
            for positions, answer in self.answers.items()
            for position, score in zip(positions, answer.scores, strict=True)
        }
        return [None if position in self.failures else known.get(position) for position in range(count)]


@dataclass
class _Search:
    """For the samples that made one call fail."""

    positions: Positions
    failure: Failure
    alone: dict[int, Outcome] = field(default_factory=dict)


class Grading:
    """`on_failure` hears of each failure as soon as it is traced to a sample, and may raise to end the step."""

    def __init__(
        self,
        rewards: Sequence[Reward],
        samples: Sequence[Sample],
        columns: Collection[str],
        state: TrainerState,
        on_failure: Callable[[Reward, Sample, Failure, int], None],
        ranks: Ranks = ONE_RANK,
        held: Collection[int] | None = None,
        models: Mapping[str, ScoringModel] | None = None,
    ) -> None:
        """Where ranks hold their shares, `held` are the numbers of this one's groups. `models` are by reward."""
        self.by_reward = [RewardResults() for _ in rewards]
        self.failed: set[int] = set()
        self._at_fault: set[int] = set()  # of those, all but the ones whose judge only wrote no score
        self._models = models or {}
        self._rewards, self._samples, self._columns, self._state = rewards, samples, columns, state
        self._on_failure, self._ranks = on_failure, ranks
        groups = ranks.share_of(_groups_far_apart_first(samples))
        self._groups = [group for group in groups if held is None or samples[group[0]].group in held]
        self._searches: dict[tuple[int, int], _Search] = {}
        self._queue: deque[CallBatch] = deque()

    def run(self, runner: Runner) -> None:
        """Each rank grades its share of the groups, and all end with all results."""
        self._ranks.locally(lambda: self._grade_share(runner))
        for rank, theirs in enumerate(self._ranks.gather(self.by_reward)):
            for index, results in enumerate(theirs if rank != self._ranks.rank else ()):
                self.by_reward[index].answers |= results.answers
                self.by_reward[index].failures |= results.failures
        self._ranks.each(self._count_all_failures)

    def _count_all_failures(self) -> None:
        for reward, results in zip(self._rewards, self.by_reward, strict=True):
            for position in sorted(results.failures.keys() - self._at_fault):
                self._report(reward, (position,), results.failures[position])

    def _report(self, reward: Reward, positions: Positions, failure: Failure) -> None:
        self.failed.update(positions)
        self._at_fault.update(() if failure.kind == "unreadable" else positions)
        self._on_failure(reward, self._samples[positions[0]], failure, len(self._at_fault))

    def _grade_share(self, runner: Runner) -> None:
        own = [position for group in self._groups for position in group]
        for index, reward in enumerate(self._rewards):
            if model := self._models.get(reward.name):
                with closing(model.score([self._samples[position] for position in own])) as scored:
                    for at, outcome in scored:
                        self._take(index, (own[at],), outcome)
            elif reward.is_live:
                for position in own:
                    if episode := self._samples[position].episode:
                        self._take(index, (position,), episode.outcomes[reward.name])
            elif not reward.model:
                self._queue += self._first_batches(index, runner.size)
        with closing(runner.run(self._queue)) as outcomes:
            for call, outcome in outcomes:
                self._take(call.reward, call.positions, outcome)

    def _first_batches(self, index: int, workers: int) -> list[CallBatch]:
        reward = self._rewards[index]
        parts = self._groups
        if reward.per_sample:
            parts = [(position,) for rank in zip_longest(*parts) for position in rank if position is not None]
        elif reward.config.whole_batch:
            parts = [tuple(range(len(self._samples)))] if self._samples and self._ranks.is_main else []
        calls = [self.call(index, positions) for positions in parts]
        width = min(math.ceil(len(calls) / workers), _MOST_CONCURRENT_CALLS) if reward.is_async and calls else 1
        return [calls[start : start + width] for start in range(0, len(calls), width)]

    def call(self, index: int, positions: Positions) -> Call:
        samples = [self._samples[position] for position in positions]
        return call_of(self._rewards[index], index, positions, samples, self._columns, self._state)

    def _take(self, index: int, positions: Positions, outcome: Outcome) -> None:
        results = self.by_reward[index]
        if results.abandoned:
            return
        results.has_answered |= isinstance(outcome, Answer)
        search = self._searches.get((index, positions[0]))
        if search and len(positions) == 1:
            self._continue_search(index, search, positions[0], outcome)
        elif isinstance(outcome, Answer):
            self._accept(index, positions, outcome)
        elif search or len(positions) == 1 or outcome.kind == "misuse":
            self._fail(index, positions, outcome)
        else:
            self._start_search(index, positions, outcome)
        if isinstance(outcome, Failure) and self._hangs_on_everything(results):
            self._abandon(index, outcome)

    def _accept(self, index: int, positions: Positions, answer: Answer) -> None:
        self.by_reward[index].answers[positions] = answer
        for position, score in zip(positions, answer.scores, strict=True):
            if score is not None and not math.isfinite(score):
                self._fail(index, (position,), Failure("not finite", f"gave {score}"))

    def _fail(self, index: int, positions: Positions, failure: Failure) -> None:
        self.by_reward[index].failures |= dict.fromkeys(positions, failure)
        self._report(self._rewards[index], positions, failure)

    def _start_search(self, index: int, positions: Positions, failure: Failure) -> None:
        search = _Search(positions, failure)
        self._searches |= {(index, position): search for position in positions}
        first, *others = ([self.call(index, (position,))] for position in positions)
        self._queue.appendleft(first)  # one sample of many prompts shows soonest whether the reward always hangs
        self._queue.extend(others)

    def _continue_search(self, index: int, search: _Search, position: int, outcome: Outcome) -> None:
        search.alone[position] = outcome
        if isinstance(outcome, Failure):
            # A function that assumes its batch's size is not misused by its author when we hand it one sample.
            self._fail(index, (position,), search.failure if outcome.kind == "misuse" else outcome)
        if len(search.alone) < len(search.positions):
            return
        answered = {place: each for place, each in sorted(search.alone.items()) if isinstance(each, Answer)}
        if len(answered) == len(search.positions):
            self._on_failure(self._rewards[index], self._samples[position], search.failure, len(self._at_fault))
        if len(answered) > 1:
            self._queue.appendleft([self.call(index, tuple(answered))])
        elif answered:
            self._accept(index, tuple(answered), *answered.values())

    def _hangs_on_everything(self, results: RewardResults) -> bool:
        if results.has_answered or any(failure.kind != "timeout" for failure in results.failures.values()):
            return False
        prompts = {self._samples[position].group for position in results.failures}
        return len(results.failures) >= _HANGING_PROMPTS and len(prompts) >= min(_HANGING_PROMPTS, len(self._groups))

    def _abandon(self, index: int, failure: Failure) -> None:
        results = self.by_reward[index]
        results.abandoned = True
        others = [batch for batch in self._queue if batch[0].reward != index]
        self._queue.clear()
        self._queue += others
        untried = [position for position in range(len(self._samples)) if position not in results.failures]
        self._fail(index, (*results.failures, *untried), failure)


def call_of(
    reward: Reward,
    index: int,
    positions: Sequence[int],
    samples: Sequence[Sample],
    columns: Collection[str],
    state: TrainerState,
) -> Call:
    seed = zlib.crc32(ascii((state.global_step, index, positions[0], samples[0].text)).encode())
    return Call(
        index, tuple(positions), reward.arguments(samples, columns, state), reward.per_sample, reward.loggers, seed
    )


def _groups_far_apart_first(samples: Sequence[Sample]) -> list[Positions]:
    """So that a stretch of bad rows at the start is not mistaken for a reward that always hangs."""
    groups = [tuple(run) for _, run in groupby(range(len(samples)), lambda position: samples[position].group)]
    stride = max(len(groups) // _HANGING_PROMPTS, 1)
    return [group for offset in range(stride) for group in groups[offset::stride]]
