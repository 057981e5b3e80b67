"""Scores a step's samples with the recipe's rewards. A failure leaves a sample unscored, and never becomes 0."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, Self

from truestep.errors import RunFailed, UserError
from truestep.records import Row
from truestep.rewards import built_in
from truestep.rewards.answers import reference_in, spellings
from truestep.rewards.calls import TrainerState
from truestep.rewards.config import RewardConfig, ScoringConfig
from truestep.rewards.conventions import Reward, resolve
from truestep.rewards.grading import Grading, RewardResults
from truestep.rewards.records import Sample, Scored
from truestep.rewards.results import Failure
from truestep.rewards.runners import InProcess, Pool, Runner
from truestep.system.ranks import ONE_RANK, Ranks

logger = logging.getLogger(__name__)

_TRIAL_ROWS = 4
_TRIAL_TEXT = "This row has no answer to try."
_ACCEPT_BARE_ANSWERS = (built_in.gsm8k, built_in.math, built_in.exact_match)
_REMEDIES = {
    "error": "Fix the function, or return None where it does not apply; scoring.in_process=true suits a debugger",
    "timeout": "Find what it waits for, or raise the reward's `timeout`",
    "crash": "Fix the function, or lower scoring.workers if memory is short",
    "not finite": "Return a finite number, or None where it does not apply",
}


class Scorer:
    def __init__(self, rewards: Sequence[RewardConfig], config: ScoringConfig, ranks: Ranks = ONE_RANK) -> None:
        self._rewards, self._ranks = resolve(rewards), ranks
        self.names = [reward.name for reward in self._rewards]
        self._max_failure_share = config.max_failure_share
        self._runner: Runner = InProcess(self._rewards) if config.in_process else Pool(self._rewards, config.workers)
        self._columns: dict[str, None] = {}  # of all rows so far: in mixed data, a whole step may lack one
        self._warned: set[tuple[str, str]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._runner.close()

    def score(self, samples: Sequence[Sample], step: int, total_steps: int, out_of: int = 0) -> Scored:
        """`step` counts from 1. A few samples that are part of a larger batch fail as a share `out_of` that."""
        self._columns |= _columns_of([sample.row for sample in samples])
        for reward in self._rewards if samples else ():
            reward.check_columns(self._columns)
        state = TrainerState(global_step=max(step - 1, 0), max_steps=total_steps)
        on_failure = partial(self._note_failure, max(len(samples), out_of))
        grading = Grading(self._rewards, samples, self._columns, state, on_failure, self._ranks)
        grading.run(self._runner)
        scored = _summarise(self._rewards, grading, len(samples))
        if self._rewards and samples and not scored.failed and all(total is None for total in scored.totals):
            self._warn_once(
                ("", "unscored"),
                f"No reward applies to any sample of step {step}, such as those of {samples[0].row.origin}: all gave "
                "None. Check the references, and that each function returns its score.",
            )
        return scored

    def check_every_row(self, rows: Iterable[Row]) -> None:
        if any(reward.function is built_in.by_data_source for reward in self._rewards):
            _check_data_sources(rows)

    def try_on(self, rows: Sequence[Row]) -> list[str]:
        """Checks the columns of all `rows`, then scores a few rows' own answers. Returns a line for each reward."""
        if not rows:
            return []
        columns = _columns_of(rows)
        self._columns |= columns
        for reward in self._rewards:
            reward.check_columns(columns)
        samples = [_own_answer(row, group) for group, row in enumerate(rows[:_TRIAL_ROWS])]
        grading = Grading(self._rewards, samples, self._columns, TrainerState(0, 1), on_failure=lambda *_: None)
        grading.run(self._runner)
        return [_trial_line(*pair, samples) for pair in zip(self._rewards, grading.by_reward, strict=True)]

    def _note_failure(self, count: int, reward: Reward, sample: Sample, failure: Failure, failed: int) -> None:
        what = _failure_line(reward, sample, failure)
        if failure.kind == "misuse":
            raise UserError(what)
        self._warn_once(
            (reward.name, failure.kind),
            f"{what} Samples on which it keeps failing are left unscored and counted; only this first case is shown."
            f"\n{failure.traceback}".rstrip(),
        )
        if failed / count > self._max_failure_share:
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


def _failure_line(reward: Reward, sample: Sample, failure: Failure) -> str:
    return f"{reward.label}, on {sample.row.origin}, {failure.summary.rstrip('.')}."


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


def _total(rewards: Sequence[Reward], by_reward: Mapping[str, list[float | None]], position: int) -> float | None:
    terms = [each.config.weight * score for each in rewards if (score := by_reward[each.name][position]) is not None]
    return sum(terms) if terms else None


def _check_data_sources(rows: Iterable[Row]) -> None:
    for row in rows:
        try:
            built_in.rule_for(row.columns.get("data_source"))
        except UserError as error:
            raise UserError(f"{row.origin}: {error}") from None


def _own_answer(row: Row, group: int) -> Sample:
    """verl's rows keep the worked solution in `extra_info`. There is no tokenizer yet, so bytes stand in for ids."""
    extra_info = row.columns.get("extra_info")
    worked = spellings(extra_info.get("answer")) if isinstance(extra_info, Mapping) else []
    text = (worked or spellings(reference_in(row.columns)) or [_TRIAL_TEXT])[0]
    return Sample(row, text, list(text.encode(errors="replace")), group)


def _trial_line(reward: Reward, results: RewardResults, samples: Sequence[Sample]) -> str:
    scores = results.scores(len(samples))
    shown = ["failed" if at in results.failures else "None" if s is None else f"{s:g}" for at, s in enumerate(scores)]
    has_answers = any(sample.text != _TRIAL_TEXT for sample in samples)
    line = f"{reward.name}: {', '.join(shown)} on {'reference answers' if has_answers else 'a stand-in text'}"
    given = [score for score in scores if score is not None]
    reads_reference = not reward.named.isdisjoint(["answer", "solution", "ground_truth"])
    expects_credit = reads_reference and (
        reward.is_one_of(_ACCEPT_BARE_ANSWERS) or not reward.is_one_of(built_in.GRADERS)
    )
    if results.failures:
        position = min(results.failures)
        failure = results.failures[position]
        trouble = f"{_failure_line(reward, samples[position], failure)}\n{failure.traceback}".rstrip()
        logger.warning("In a trial before training: %s", trouble)
    elif not given and reward.is_one_of(built_in.GRADERS):
        logger.warning(
            "%s finds no reference that it can read in %s. Check that row.", reward.label, samples[0].row.origin
        )
    elif given and has_answers and expects_credit and max(given) <= 0:
        logger.warning(
            "%s gives no credit to the rows' own answers, such as that of %s. That is fine if it also asks for a "
            "format; otherwise check it, and data.columns.",
            reward.label,
            samples[0].row.origin,
        )
    return line
