"""Calls each reward on a few rows before a run, with the rows' own answers as completions."""

import logging
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from truestep.data.names import ANSWERS
from truestep.errors import UserError
from truestep.records import Row
from truestep.rewards import built_in
from truestep.rewards.answers import reference_in, spellings
from truestep.rewards.calls import TrainerState
from truestep.rewards.config import JudgeConfig
from truestep.rewards.conventions import Reward
from truestep.rewards.grading import Grading, RewardResults
from truestep.rewards.records import Sample, ScoringModel
from truestep.rewards.results import Failure
from truestep.rewards.row_checks import ANSWER_NAMES, columns_taken
from truestep.rewards.runners import Runner

logger = logging.getLogger(__name__)

_ROWS = 4
_STAND_IN = "This row has no answer to try."
_REFERENCES = "reference answers"
_ACCEPT_BARE_ANSWERS = (built_in.gsm8k, built_in.math, built_in.exact_match)


def run_trial(
    rewards: Sequence[Reward],
    rows: Sequence[Row],
    columns: Collection[str],
    runner: Runner,
    models: Mapping[str, ScoringModel],
) -> list[str]:
    """Returns a line for each reward, but for the classifiers, which would have to be loaded."""
    column, answers = _own_answers(rewards, rows, columns)
    # There is no tokenizer yet, so bytes stand in for ids.
    samples = [Sample(row, text, list(text.encode(errors="replace")), at) for at, (row, text) in enumerate(answers)]
    judges = {reward.name: models[reward.name] for reward in rewards if isinstance(reward.model, JudgeConfig)}
    grading = Grading(
        rewards, samples, columns, TrainerState(0, 1), on_failure=_stop_at_a_refusing_judge, models=judges
    )
    grading.run(runner)
    tried = [(x, its) for x, its in zip(rewards, grading.by_reward, strict=True) if not x.model or x.name in judges]
    for reward, results in tried:
        _warn_of_trouble(reward, results, samples, column)
    return [_line(*pair, samples, column) for pair in tried]


def failure_line(reward: Reward, sample: Sample, failure: Failure) -> str:
    return f"{reward.label}, on {sample.row.origin}, {failure.summary.rstrip('.')}."


def _stop_at_a_refusing_judge(reward: Reward, sample: Sample, failure: Failure, _failed: int) -> None:
    """A function may fail only because an answer is no completion. A wrong key or address is wrong for all."""
    if reward.model and failure.kind == "misuse":
        raise UserError(failure_line(reward, sample, failure))


def _own_answers(
    rewards: Sequence[Reward], rows: Sequence[Row], columns: Collection[str]
) -> tuple[str | None, list[tuple[Row, str]]]:
    """From the references, else from the likeliest other column. Also says from where."""
    taken = [name for reward in rewards for name in columns_taken(reward)]
    others = [*sorted(taken, key=lambda name: name not in ANSWER_NAMES), *ANSWER_NAMES]
    for column in (_REFERENCES, *(name for name in others if name in columns)):
        answers = ((row, text) for row in rows if (text := _own_answer(row, column)))
        if found := list(islice(answers, _ROWS)):
            return column, found
    return None, [(row, _STAND_IN) for row in rows[:_ROWS]]


def _own_answer(row: Row, column: str) -> str:
    if column != _REFERENCES:
        value = row.columns.get(column)
        return "".join(spellings(value)) if isinstance(value, str | int | float) else ""
    extra_info = row.columns.get("extra_info")  # where verl's rows keep the worked solution
    worked = spellings(extra_info.get("answer")) if isinstance(extra_info, Mapping) else []
    return (worked or spellings(reference_in(row.columns)) or [""])[0]


def _line(reward: Reward, results: RewardResults, samples: Sequence[Sample], column: str | None) -> str:
    scores = results.scores(len(samples))
    shown = ["failed" if at in results.failures else "None" if s is None else f"{s:g}" for at, s in enumerate(scores)]
    sources = {None: "a stand-in text, which shows only that it runs", _REFERENCES: _REFERENCES}
    line = f"{reward.name}: {', '.join(shown)} on {sources.get(column, f'the column {column!r}')}"
    if column == _REFERENCES and reward.is_one_of((built_in.gsm8k, built_in.math)):
        # A misread reference matches itself, so the scores alone would prove nothing.
        line += f", which it reads as {'; '.join(_reading(reward, sample.row) for sample in samples)}"
    elif column == _REFERENCES and reward.is_one_of(built_in.GRADERS) and all(s is not None and s <= 0 for s in scores):
        line += ", which lack the format that it asks for"
    return line


def _reading(reward: Reward, row: Row) -> str:
    _, read = built_in.references_read(reward.function, row.columns)
    if not read:
        return "nothing"
    formula, number = read[0]
    text = " ".join((str(number) if number and reward.function is built_in.gsm8k else formula).split())
    return text if len(text) <= 30 else f"{text[:27]}..."


def _warn_of_trouble(reward: Reward, results: RewardResults, samples: Sequence[Sample], column: str | None) -> None:
    given = [score for score in results.scores(len(samples)) if score is not None]
    taken = set(columns_taken(reward)).intersection(ANSWER_NAMES)
    takes_the_answers = taken.intersection(ANSWERS) if column == _REFERENCES else column in taken
    if results.failures:
        position = min(results.failures)
        failure = results.failures[position]
        trouble = f"{failure_line(reward, samples[position], failure)}\n{failure.traceback}".rstrip()
        logger.warning("In a trial before training: %s", trouble)
    elif given and max(given) <= 0 and (takes_the_answers or reward.is_one_of(_ACCEPT_BARE_ANSWERS)):
        logger.warning(
            "%s gives no credit to the rows' own answers, such as that of %s. That is fine if it also asks for a "
            "format; otherwise check it, and data.columns.",
            reward.label,
            samples[0].row.origin,
        )
