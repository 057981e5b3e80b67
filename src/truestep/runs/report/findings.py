"""The verdict in words: whether the run learned, how sure that is, and what looks wrong."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

from truestep.metrics.gap import GAP_ALARM
from truestep.metrics.measures import MEASURES, Measure
from truestep.metrics.warning_signs import recent_warnings
from truestep.runs.report.reading import Run, number

Tone = Literal["good", "bad", "neutral", "warning"]

_ERRORS_IN_MARGIN = 2  # About 95%.
_ERRORS_BELOW_BEST = 3  # The best of many evaluations is partly luck.
_FEWEST_ROWS = 20  # With fewer, a standard error is itself too uncertain to judge by.
_FEWEST_STEPS = 5  # In a window whose mean is compared with another's.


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
    means = {metric: fmean(_late(run.values(metric))) for metric in run.series}
    uses_reward = run.settings.get("algorithm.name") != "distill" or bool(run.settings.get("algorithm.reward_coef"))
    warnings = [*recent_warnings(means, uses_reward), *_entropy_collapse(run), *_logprob_gap(run), *_lost_work(run)]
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
        margin = "" if error is None else f" ± {_text(_ERRORS_IN_MARGIN * error)} (95%)"
        yield Finding(
            "neutral", f"{subject} is {_text(after)}{margin} at step {last:,}, the only such evaluation so far."
        )
        return
    span = f"from {_text(before)} at step {first:,} to {_text(after)} at step {last:,}"
    rows = run.value_at(last, "eval_rows")
    if rows is not None and rows < _FEWEST_ROWS:
        yield Finding("neutral", f"{subject} went {span}, on {rows:g} rows: too few to tell a change from noise.")
        return
    span += "" if rows is None else f", on {rows:,.0f} rows"
    yield _judge(subject, span, after - before, _error_of_change(run, measure, first, last), measure)
    best_step, best = (max if measure.higher_is_better else min)(points, key=lambda point: point[1])
    error = _error_of_change(run, measure, best_step, last)
    if best_step != first and error is not None and abs(best - after) > _ERRORS_BELOW_BEST * error:
        text = f"{subject} was better at step {best_step:,} ({_text(best)}) than at the last evaluation."
        yield Finding("warning", f"{text} Use the best checkpoint, or a lower optimizer.lr.")


def _error_of_change(run: Run, measure: Measure, first: int, last: int) -> float | None:
    """Treats the evaluations as independent. They share their rows, so this usually overstates the noise."""
    before, after = (run.value_at(step, measure.held_out_error) for step in (first, last))
    return None if before is None or after is None else math.hypot(before, after)


def _training_trend(run: Run) -> Finding:
    # A policy-gradient loss says nothing about progress, so the loss is the last resort.
    measure = next((measure for measure in MEASURES if run.points(measure.metric)), MEASURES[0])
    values = run.values(measure.metric)
    if len(values) < 2 * _FEWEST_STEPS:
        return Finding("neutral", "There are too few steps, and no two evaluations, to tell whether the run learns.")
    early, late = _early(values), _late(values)
    span = f"from {_text(fmean(early))} in the first {len(early)} steps to {_text(fmean(late))} in the last {len(late)}"
    error = math.hypot(stdev(early), stdev(late)) / math.sqrt(len(early))
    trend = _judge(f"Training {measure.name}", span, fmean(late) - fmean(early), error, measure)
    evaluated = run.settings.get("data.eval") is not None or any(key.startswith("data.eval.") for key in run.settings)
    return Finding(trend.tone, trend.text if evaluated else f"{trend.text} Set data.eval to measure on held-out rows.")


def _judge(subject: str, span: str, change: float, error: float | None, measure: Measure) -> Finding:
    if error is None:
        return Finding("neutral", f"{subject} went {span}; without a standard error, this may be noise.")
    margin = _ERRORS_IN_MARGIN * error
    size = f"a change of {'+' if change > 0 else ''}{_text(change)} ± {_text(margin)} (95%)"
    if abs(change) <= margin:
        return Finding("neutral", f"{subject} shows no clear change: {span}, {size} is within noise.")
    tone: Tone = "good" if (change > 0) == measure.higher_is_better else "bad"
    return Finding(tone, f"{subject} {'rose' if change > 0 else 'fell'} {span}: {size}, beyond noise.")


def _entropy_collapse(run: Run) -> Iterator[str]:
    values = run.values("entropy_mean")
    if len(values) < 2 * _FEWEST_STEPS:
        return
    early, late = fmean(_early(values)), fmean(_late(values))
    if late < early / 5:
        yield (
            f"Entropy collapsed from {_text(early)} to {_text(late)}: the model has almost stopped exploring. Unless "
            "the task is solved, lower optimizer.lr or set algorithm.entropy_coef."
        )


def _logprob_gap(run: Run) -> Iterator[str]:
    points = run.points("logp_diff_choice_abs_mean") or run.points("logp_diff_abs_mean")
    dtype = str(run.facts.get("dtype"))
    if not points or dtype not in GAP_ALARM:
        return
    limit, values = GAP_ALARM[dtype], [value for _, value in points]
    early, late = fmean(_early(values)), fmean(_late(values))
    over = [step for step, value in points if value > limit]
    if over and _gap_is_expected(run):
        yield (
            f"The log-prob gap between trainer and sampler is {late:.1e}. That is expected, as rollout.replay is false "
            "and sampling is truncated, and it biases the gradient."
        )
    elif over:
        yield (
            f"The log-prob gap between trainer and sampler was above {limit:g}, the limit for {dtype}, {_when(over)}, "
            f"and reached {max(values):.1e}. The sampler's weights or arithmetic differ from the trainer's."
        )
    elif late > max(5 * early, limit / 5):
        yield f"The log-prob gap is growing, from {early:.1e} to {late:.1e}. The limit for {dtype} is {limit:g}."


def _gap_is_expected(run: Run) -> bool:
    when_off = {"rollout.top_k": 0, "rollout.top_p": 1, "rollout.min_p": 0}
    truncated = any(run.settings.get(key, off) != off for key, off in when_off.items())
    return truncated and run.settings.get("rollout.replay") is False


def _lost_work(run: Run) -> Iterator[str]:
    def steps_with(metric: str) -> list[int]:
        return [step for step, count in run.points(metric) if count]

    if steps := steps_with("skipped_updates"):
        yield f"Updates were skipped for non-finite gradients {_when(steps)}. If it goes on, lower optimizer.lr."
    if steps := [step for step, line in run.lines.items() if number(line.get("loss", 0)) is None]:
        yield f"The loss was not finite {_when(steps)}."
    if steps := steps_with("reward_failures"):
        yield f"A reward function failed or timed out {_when(steps)}."
    if steps := steps_with("unscored"):
        yield f"Some samples got no reward {_when(steps)}."
    if steps := steps_with("eval_unscored"):
        yield f"Evaluation left out samples that got no reward {_when(steps)}, which may bias its mean."


def _when(steps: Sequence[int]) -> str:
    return f"at step {steps[0]:,}" if len(steps) == 1 else f"in {len(steps):,} steps (first at step {steps[0]:,})"


def _window(values: Sequence[float]) -> int:
    return min(max(len(values) // 10, _FEWEST_STEPS), 100)


def _early(values: Sequence[float]) -> Sequence[float]:
    return values[: _window(values)]


def _late(values: Sequence[float]) -> Sequence[float]:
    return values[-_window(values) :]


def _text(value: float) -> str:
    return f"{value:.3f}" if value == 0 or 0.005 <= abs(value) < 1e4 else f"{value:.2g}"
