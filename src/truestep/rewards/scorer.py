"""Scores a step's samples with the recipe's rewards. A failure leaves a sample unscored, and never becomes 0."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, Self

from truestep.errors import RunFailed, UserError
from truestep.records import Row
from truestep.rewards.calls import Call, TrainerState
from truestep.rewards.config import AnyRewardConfig, JudgeConfig, RewardModelConfig, ScoringConfig
from truestep.rewards.conventions import Reward, resolve, unused_name
from truestep.rewards.grading import Grading, call_of
from truestep.rewards.records import Sample, Scored, ScoringModel
from truestep.rewards.results import Failure
from truestep.rewards.row_checks import check_references
from truestep.rewards.runners import InProcess, Pool, Runner
from truestep.rewards.trial import failure_line, run_trial
from truestep.system.ranks import ONE_RANK, Ranks

logger = logging.getLogger(__name__)

LiveCall = tuple[Reward, Call]

TURN_REWARDS = "turns"
_REMEDIES = {
    "error": "Fix the function, or return None where it does not apply; scoring.in_process=true suits a debugger",
    "timeout": "Find what it waits for, or raise the reward's `timeout`",
    "crash": "Fix the function, or lower scoring.workers if memory is short",
    "not finite": "Return a finite number, or None where it does not apply",
    "too long": "Lower rollout.max_new_tokens, or set the reward's `truncate` to true, or its `reads` to completion",
    "no answer": "Look at the server, lower the reward's `concurrency`, or raise its `timeout`",
}


class Scorer:
    def __init__(
        self,
        rewards: Sequence[AnyRewardConfig],
        config: ScoringConfig,
        ranks: Ranks = ONE_RANK,
        has_environments: bool = False,
        expects_turn_rewards: bool = False,
    ) -> None:
        """With `expects_turn_rewards`, a step in which no episode was given any has earned 0."""
        self._rewards, self._ranks = resolve(rewards, has_environments), ranks
        self.names = [reward.name for reward in self._rewards]
        self.scores = bool(self.names) or expects_turn_rewards
        self.weights = {reward.name: reward.config.weight for reward in self._rewards}
        self._max_failure_share = config.max_failure_share
        self._runner: Runner = InProcess(self._rewards) if config.in_process else Pool(self._rewards, config.workers)
        self.columns: dict[str, None] = {}  # of all rows so far: in mixed data, a whole step may lack one
        self._warned: set[tuple[str, str]] = set()
        self._models: dict[str, ScoringModel] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._runner.close()

    def open_models(self, rewards: Sequence[AnyRewardConfig]) -> None:
        """`rewards` are its own, now with their commits. No weights are loaded before they are needed."""
        for index, (name, config) in enumerate(zip(self.names, rewards, strict=False)):
            if isinstance(config, JudgeConfig):
                from truestep.rewards.judge import Judge

                self._models[name] = Judge(config, self._ranks.size)
            elif isinstance(config, RewardModelConfig):
                from truestep.rewards.classifier import Classifier  # imports torch

                self._models[name] = Classifier(config, f"rewards.{index}")

    def score(self, samples: Sequence[Sample], step: int, total_steps: int, out_of: int = 0) -> Scored:
        """`step` counts from 1. A few samples that are part of a larger batch fail as a share `out_of` that."""
        self.columns |= dict.fromkeys(self._ranks.pooled(_columns_of([sample.row for sample in samples])))
        if self._ranks.holds_all:
            return self._score(samples, None, step, total_steps, out_of)
        of_step, held = self._of_step(samples)
        return self._score(of_step, {sample.group for sample in samples}, step, total_steps, out_of).among(held)

    def _of_step(self, held: Sequence[Sample]) -> tuple[list[Sample], list[int]]:
        """All ranks' samples in order, those of the others without their content, and the places of the `held` ones."""
        outlines = self._ranks.pooled(map(Sample.outline, held))
        needs_all = any(reward.config.whole_batch and not reward.is_live for reward in self._rewards)
        known = (self._ranks.pooled_on_main(held) if needs_all else []) or held
        groups, own = {sample.group for sample in known}, {sample.group for sample in held}
        of_step = sorted([*known, *(one for one in outlines if one.group not in groups)], key=lambda one: one.group)
        return of_step, [place for place, sample in enumerate(of_step) if sample.group in own]

    def _score(
        self, samples: Sequence[Sample], held: set[int] | None, step: int, total_steps: int, out_of: int
    ) -> Scored:
        for reward in self._rewards if samples else ():
            reward.check_columns(self.columns)
        state = TrainerState(global_step=max(step - 1, 0), max_steps=total_steps)
        on_failure = partial(self._note_failure, max(len(samples), out_of))
        grading = Grading(self._rewards, samples, self.columns, state, on_failure, self._ranks, held, self._models)
        grading.run(self._runner)
        scored = _summarise(self._rewards, grading, len(samples))
        given = {sample.episode.turn_reward for sample in samples if sample.episode}
        if given - {None} or (given and self.scores and not self.names):
            scored = _with_turn_rewards(scored, samples, grading.failed)
        if self._rewards and samples and not scored.failed and all(total is None for total in scored.totals):
            self._warn_once(
                ("", "unscored"),
                f"No reward applies to any sample of step {step}, such as those of {samples[0].row.origin}: all gave "
                "None. Check the references, and that each function returns its score.",
            )
        return scored

    def live_calls(self, samples: Sequence[Sample], step: int, total_steps: int) -> list[LiveCall]:
        """For one group, of the rewards that read its environments. `score` finds the outcomes in the samples."""
        state = TrainerState(global_step=max(step - 1, 0), max_steps=total_steps)
        columns = self.columns | _columns_of([sample.row for sample in samples])
        live = [(index, reward) for index, reward in enumerate(self._rewards) if reward.is_live]
        return [
            (reward, call_of(reward, index, range(len(samples)), samples, columns, state)) for index, reward in live
        ]

    def check_every_row(self, rows: Iterable[Row]) -> None:
        check_references(self._rewards, rows)

    def try_on(self, rows: Sequence[Row], plays: bool = False) -> list[str]:
        """Checks the columns of all `rows`, then scores a few rows' own answers. Returns a line for each reward."""
        if not rows:
            return []
        columns = _columns_of(rows)
        self.columns |= columns
        for reward in self._rewards:
            reward.check_columns(columns)
        lines = [f"{name}: {model.describe()}" for name, model in self._models.items()]
        tried = [] if plays else self._rewards  # an answer is no episode
        return lines + run_trial(tried, rows, self.columns, self._runner, self._models) if tried else lines

    def _note_failure(self, count: int, reward: Reward, sample: Sample, failure: Failure, failed: int) -> None:
        what = failure_line(reward, sample, failure)
        if failure.kind == "misuse":
            raise UserError(what)
        self._warn_once(
            (reward.name, failure.kind),
            f"{what} Samples on which it keeps failing are left unscored and counted; only this first case is shown."
            f"\n{failure.traceback}".rstrip(),
        )
        if failure.kind != "unreadable" and failed / count > self._max_failure_share:
            raise RunFailed(
                f"Rewards failed on at least {failed} of {count} samples, more than scoring.max_failure_share "
                f"({self._max_failure_share:g}) allows. {what} {_REMEDIES[failure.kind]}."
            )

    def _warn_once(self, subject: tuple[str, str], message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            logger.warning("%s", message)


def _columns_of(rows: Sequence[Row]) -> dict[str, None]:
    return {name: None for row in rows for name in row.columns}


def _summarise(rewards: Sequence[Reward], grading: Grading, count: int) -> Scored:
    by_reward = {}
    logged: dict[str, list[float]] = {}
    extras: list[dict[str, Any]] = [{} for _ in range(count)]
    timed_out = set()
    for reward, results in zip(rewards, grading.by_reward, strict=True):
        by_reward[reward.name] = results.scores(count)
        for positions, answer in sorted(results.answers.items()):
            for key, value in answer.metrics:
                logged.setdefault(f"{reward.name}/{key}", []).append(value)
            for position, extra in zip(positions, answer.extras, strict=True):
                extras[position] |= {f"{reward.name}/{key}": entry for key, entry in extra.items()}
        for position, failure in results.failures.items():
            extras[position][f"{reward.name}/error"] = failure.summary
            if failure.kind == "timeout":
                timed_out.add(position)
    totals = [None if at in grading.failed else _total(rewards, by_reward, at) for at in range(count)]
    metrics = {key: fmean(values) for key, values in logged.items()}
    return Scored(totals, by_reward, len(grading.failed), len(timed_out), metrics, extras)


def _with_turn_rewards(scored: Scored, samples: Sequence[Sample], failed: Collection[int]) -> Scored:
    """An episode that was given none has 0 of them. That scores it only where there is no other reward."""
    given = [sample.episode.turn_reward for sample in samples if sample.episode]
    totals = [
        None if at in failed or (scored.by_reward and total is None and own is None) else (total or 0.0) + (own or 0.0)
        for at, (total, own) in enumerate(zip(scored.totals, given, strict=True))
    ]
    name = unused_name(TURN_REWARDS, list(scored.by_reward))
    return replace(scored, totals=totals, by_reward=scored.by_reward | {name: [own or 0.0 for own in given]})


def _total(rewards: Sequence[Reward], by_reward: Mapping[str, list[float | None]], position: int) -> float | None:
    terms = [each.config.weight * score for each in rewards if (score := by_reward[each.name][position]) is not None]
    return sum(terms) if terms else None
