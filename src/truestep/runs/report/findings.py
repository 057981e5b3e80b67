"""The verdict in words: whether the run learned, how sure that is, what looks wrong, and how runs compare."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from truestep.algorithms.config import config_class
from truestep.messages import figure, plain
from truestep.metrics.history import FEWEST_STEPS, first_and_last
from truestep.metrics.measures import MEASURES, Measure
from truestep.metrics.no_signal import ConstantRewards, Constants, named, never_applied, why_no_signal
from truestep.metrics.significance import FEWEST_ROWS, Estimate, margin
from truestep.metrics.warning_signs import run_warnings
from truestep.runs.report.reading import Run
from truestep.runs.report.samples import unvaried_rewards
from truestep.runs.report.scores import latest_scores, what_differs

Tone = Literal["good", "bad", "neutral", "warning"]

_MARGINS_BELOW_BEST = 1.5  # The best of many evaluations is partly luck.


@dataclass(frozen=True)
class Finding:
    tone: Tone
    text: str


def findings(run: Run) -> list[Finding]:
    """The outcome first, then the warnings."""
    evaluated = [measure for measure in MEASURES if run.points(measure.held_out)]
    outcome = [_evaluations(run, measure) for measure in evaluated]
    if run.last_step == 0:
        return [*outcome, Finding("neutral", "No step has finished yet.")]
    distills = config_class({"name": run.settings.get("algorithm.name")}).uses_teacher
    uses_reward = not distills or bool(run.settings.get("algorithm.reward_coef"))
    constants, all_constant = _constant_rewards(run) if uses_reward else ({}, False)
    is_idle = not distills and (all_constant or set(run.values("no_signal_share")) == {1})
    if is_idle:
        what = "learned from the rewards" if any(run.values("updates")) else "changed the model"
        outcome.insert(0, Finding("bad", f"No step {what}: {why_no_signal(run.means, constants, all_constant)}"))
    elif all(len(latest_scores(run, measure)) < 2 for measure in evaluated):
        outcome.append(_training_trend(run))
    if constants and not is_idle:
        aside = f"A constant teaches nothing, and {named(constants)}."
        outcome[0] = replace(outcome[0], text=f"{outcome[0].text} {aside}")
    # A reward that gives all samples the same credit would give it to longer ones too.
    is_given_away = all_constant and max(constants.values()) > 0
    needs_room = not (is_idle and (is_given_away or "rollout.max_new_tokens" in outcome[0].text))
    dtype = str(run.facts.get("dtype"))
    warnings = run_warnings(run, dtype, uses_reward and not is_idle, _ignores_supports(run), needs_room)
    peaks = [text for measure in evaluated[:1] for text in _better_earlier(run, measure)]
    every = outcome + [Finding("warning", text) for text in (*_silent_rewards(run), *peaks, *warnings)]
    return [replace(finding, text=plain(finding.text)) for finding in every]


def comparisons(runs: Sequence[Run]) -> list[Finding]:
    """Each run against the first, by their last evaluations."""
    return [finding for run in runs[1:] for finding in _compare(runs[0], run)]


def _constant_rewards(run: Run) -> tuple[Constants, bool]:
    """Of the rewards that are trained on. Also whether there is no other."""
    tracker = ConstantRewards()
    for line in run.lines.values():
        tracker.add(line)
    names = {name for name in tracker.names if run.reward_weights.get(name, 1)}
    constants = {name: score for name, score in tracker.constants.items() if name in names}
    if constants and len(run.points("reward_std")) < len(run.points("reward_mean")):  # steps of the first release
        unvaried = unvaried_rewards(run)
        constants = {name: score for name, score in constants.items() if name in unvaried}
    return constants, bool(constants) and names == constants.keys()


def _silent_rewards(run: Run) -> list[str]:
    """Beside others that did score. For `sft` and `dpo`, only evaluations have rewards."""
    total = next((metric for metric in ("reward_mean", "eval_reward_mean") if run.points(metric)), None)
    if total is None or run.last_step < FEWEST_STEPS:
        return []
    counted = (name for name, weight in run.reward_weights.items() if weight)
    return [never_applied(name, "of the run") for name in counted if not run.points(f"{total}/{name}")]


def _evaluations(run: Run, measure: Measure) -> Finding:
    scores, subject = latest_scores(run, measure), f"Held-out {measure.name}"
    first, last = min(scores), max(scores)
    before, after = scores[first], scores[last]
    earlier = len(scores) < len(run.points(measure.held_out))
    aside = " Earlier scores do not compare, as the evaluation was changed." if earlier else ""
    if first == last:
        interval = "" if (half := margin(after)) is None else f" ± {figure(half)} (95%)"
        text = f"{subject} is {figure(after.mean)}{interval} at step {last:,}, the only such evaluation so far."
        return Finding("neutral", text + aside)
    span = f"from {figure(before.mean)} at step {first:,} to {figure(after.mean)} at step {last:,}{_rows(run, last)}"
    if min(before.count, after.count) < FEWEST_ROWS:
        return Finding("neutral", f"{subject} went {span}: too few to tell a change from noise.{aside}")
    judged = _judge(subject, span, before, after, measure)
    return replace(judged, text=judged.text + aside)


def _rows(run: Run, step: int) -> str:
    rows = run.value_at(step, "eval_rows")
    return "" if rows is None else f", on {rows:,.0f} row{'' if rows == 1 else 's'}"


def _better_earlier(run: Run, measure: Measure) -> Iterator[str]:
    scores = latest_scores(run, measure)
    step = (max if measure.higher_is_better else min)(scores, key=lambda step: scores[step].mean)
    best, last = scores[step], scores[max(scores)]
    half = margin(best, last) if step != min(scores) and last.count >= FEWEST_ROWS else None
    if half is not None and abs(best.mean - last.mean) > _MARGINS_BELOW_BEST * half:
        yield (
            f"Held-out {measure.name} was better at step {step:,} ({figure(best.mean)}) than at the last evaluation. "
            "Use the best checkpoint, or a lower optimizer.lr."
        )


def _training_trend(run: Run) -> Finding:
    # A policy-gradient loss says nothing about progress, so the loss is the last resort.
    measure = next((measure for measure in MEASURES if run.points(measure.metric)), MEASURES[0])
    values = run.values(measure.metric)
    if len(values) < 2 * FEWEST_STEPS:
        return Finding("neutral", "There are too few steps, and no two evaluations, to tell whether the run learns.")
    before, after = map(Estimate.of, first_and_last(values))
    span = (
        f"from {figure(before.mean)} in the first {before.count} steps to {figure(after.mean)} in the last "
        f"{after.count}"
    )
    trend = _judge(f"Training {measure.name}", span, before, after, measure)
    evaluated = run.settings.get("data.eval") is not None or any(key.startswith("data.eval.") for key in run.settings)
    return Finding(trend.tone, trend.text if evaluated else f"{trend.text} Set data.eval to measure on held-out rows.")


def _judge(subject: str, span: str, before: Estimate, after: Estimate, measure: Measure) -> Finding:
    if (half := margin(before, after)) is None:
        return Finding("neutral", f"{subject} went {span}; without a standard error, this may be noise.")
    change = after.mean - before.mean
    size = f"a change of {_signed(change, half)}"
    if abs(change) <= half:
        return Finding("neutral", f"{subject} shows no clear change: {span}, {size} is within noise.")
    tone: Tone = "good" if (change > 0) == measure.higher_is_better else "bad"
    return Finding(tone, f"{subject} {'rose' if change > 0 else 'fell'} {span}: {size}, beyond noise.")


def _compare(first: Run, second: Run) -> Iterator[Finding]:
    pair = f"{second.name} and {first.name}"
    shared = [one for one in MEASURES if first.points(one.held_out) and second.points(one.held_out)]
    if not shared:
        yield Finding("neutral", f"{pair} have no held-out score in common, so they are not compared.")
    for measure in shared:
        if differs := what_differs(first, second, measure.held_out):
            text = f"{pair} were scored {differs}, so their held-out {measure.name} does not compare."
            yield Finding("warning", f"{text} Each has its own chart.")
            continue
        (base_step, base), (step, score) = (latest_scores(run, measure).popitem() for run in (first, second))
        text = (
            f"Held-out {measure.name} is {figure(score.mean)} for {second.name} at step {step:,}, and "
            f"{figure(base.mean)} for {first.name} at step {base_step:,}{_rows(second, step)}"
        )
        if (half := margin(base, score)) is None or min(base.count, score.count) < FEWEST_ROWS:
            yield Finding("neutral", f"{text}: too few to tell a difference from noise.")
            continue
        change = score.mean - base.mean
        better = second if (change > 0) == measure.higher_is_better else first
        judged = "within noise." if abs(change) <= half else f"beyond noise. The better is {better.name}."
        yield Finding("neutral", f"{text}: a difference of {_signed(change, half)}, {judged}")


def _signed(change: float, half: float) -> str:
    return f"{'+' if change > 0 else ''}{figure(change)} ± {figure(half)} (95%)"


def _ignores_supports(run: Run) -> bool:
    when_off = {"rollout.top_k": 0, "rollout.top_p": 1, "rollout.min_p": 0}
    truncated = any(run.settings.get(key, off) != off for key, off in when_off.items())
    return truncated and run.settings.get("rollout.replay") is False
