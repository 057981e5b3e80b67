"""The verdict in words: whether the run learned, how sure that is, and what looks wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

from truestep.algorithms.config import config_class
from truestep.messages import figure
from truestep.metrics.history import FEWEST_STEPS, first_and_last
from truestep.metrics.measures import MEASURES, Measure
from truestep.metrics.warning_signs import run_warnings
from truestep.runs.report.reading import Run

Tone = Literal["good", "bad", "neutral", "warning"]

_ERRORS_IN_MARGIN = 2  # About 95%.
_ERRORS_BELOW_BEST = 3  # The best of many evaluations is partly luck.
_FEWEST_ROWS = 20  # With fewer, a standard error is itself too uncertain to judge by.


@dataclass(frozen=True)
class Finding:
    tone: Tone
    text: str


def findings(run: Run) -> list[Finding]:
    """The outcome first, then the warnings."""
    outcome = [finding for measure in MEASURES for finding in _evaluations(run, measure)]
    if run.last_step == 0:
        return [*outcome, Finding("neutral", "No step has finished yet.")]
    if all(len(run.points(measure.held_out)) < 2 for measure in MEASURES):
        outcome.append(_training_trend(run))
    distills = config_class({"name": run.settings.get("algorithm.name")}).uses_teacher
    uses_reward = not distills or bool(run.settings.get("algorithm.reward_coef"))
    warnings = run_warnings(run, str(run.facts.get("dtype")), uses_reward, _ignores_supports(run))
    return outcome + [Finding("warning", text) for text in warnings]


def _evaluations(run: Run, measure: Measure) -> Iterator[Finding]:
    points, subject = run.points(measure.held_out), f"Held-out {measure.name}"
    if not points:
        return
    era = run.value_at(points[-1][0], "eval_era")  # scores from before a change to the evaluation do not compare
    points = [point for point in points if run.value_at(point[0], "eval_era") == era]
    (first, before), (last, after) = points[0], points[-1]
    if first == last:
        error = run.value_at(last, measure.held_out_error)
        margin = "" if error is None else f" ± {figure(_ERRORS_IN_MARGIN * error)} (95%)"
        yield Finding(
            "neutral", f"{subject} is {figure(after)}{margin} at step {last:,}, the only such evaluation so far."
        )
        return
    span = f"from {figure(before)} at step {first:,} to {figure(after)} at step {last:,}"
    rows = run.value_at(last, "eval_rows")
    if rows is not None and rows < _FEWEST_ROWS:
        yield Finding("neutral", f"{subject} went {span}, on {rows:g} rows: too few to tell a change from noise.")
        return
    span += "" if rows is None else f", on {rows:,.0f} rows"
    yield _judge(subject, span, after - before, _error_of_change(run, measure, first, last), measure)
    best_step, best = (max if measure.higher_is_better else min)(points, key=lambda point: point[1])
    error = _error_of_change(run, measure, best_step, last)
    if best_step != first and error is not None and abs(best - after) > _ERRORS_BELOW_BEST * error:
        text = f"{subject} was better at step {best_step:,} ({figure(best)}) than at the last evaluation."
        yield Finding("warning", f"{text} Use the best checkpoint, or a lower optimizer.lr.")


def _error_of_change(run: Run, measure: Measure, first: int, last: int) -> float | None:
    """Treats the evaluations as independent. They share their rows, so this usually overstates the noise."""
    before, after = (run.value_at(step, measure.held_out_error) for step in (first, last))
    return None if before is None or after is None else math.hypot(before, after)


def _training_trend(run: Run) -> Finding:
    # A policy-gradient loss says nothing about progress, so the loss is the last resort.
    measure = next((measure for measure in MEASURES if run.points(measure.metric)), MEASURES[0])
    values = run.values(measure.metric)
    if len(values) < 2 * FEWEST_STEPS:
        return Finding("neutral", "There are too few steps, and no two evaluations, to tell whether the run learns.")
    early, late = first_and_last(values)
    before, after = fmean(early), fmean(late)
    span = f"from {figure(before)} in the first {len(early)} steps to {figure(after)} in the last {len(late)}"
    error = math.hypot(stdev(early), stdev(late)) / math.sqrt(len(early))
    trend = _judge(f"Training {measure.name}", span, after - before, error, measure)
    evaluated = run.settings.get("data.eval") is not None or any(key.startswith("data.eval.") for key in run.settings)
    return Finding(trend.tone, trend.text if evaluated else f"{trend.text} Set data.eval to measure on held-out rows.")


def _judge(subject: str, span: str, change: float, error: float | None, measure: Measure) -> Finding:
    if error is None:
        return Finding("neutral", f"{subject} went {span}; without a standard error, this may be noise.")
    margin = _ERRORS_IN_MARGIN * error
    size = f"a change of {'+' if change > 0 else ''}{figure(change)} ± {figure(margin)} (95%)"
    if abs(change) <= margin:
        return Finding("neutral", f"{subject} shows no clear change: {span}, {size} is within noise.")
    tone: Tone = "good" if (change > 0) == measure.higher_is_better else "bad"
    return Finding(tone, f"{subject} {'rose' if change > 0 else 'fell'} {span}: {size}, beyond noise.")


def _ignores_supports(run: Run) -> bool:
    when_off = {"rollout.top_k": 0, "rollout.top_p": 1, "rollout.min_p": 0}
    truncated = any(run.settings.get(key, off) != off for key, off in when_off.items())
    return truncated and run.settings.get("rollout.replay") is False
