"""Chooses, orders and thins the curves."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from truestep.messages import plain
from truestep.metrics.history import Point
from truestep.metrics.measures import MEASURES
from truestep.metrics.significance import margin
from truestep.runs.report.reading import Run, rounded
from truestep.runs.report.scores import score_at, scored_alike

MAX_CHARTS = 200
MAX_POINTS = 600
_LEADING_CHARTS = 8
_TREND_POINTS = 60
_FEWEST_POINTS_FOR_TREND = 80

# In order of importance: the first few that a run has are unfolded.
_TITLES = {
    "eval_reward_mean": "Held-out reward",
    "eval_divergence": "Held-out divergence",
    "eval_loss": "Held-out loss",
    "reward_mean": "Training reward",
    "divergence": "Divergence from the teacher",
    "preference_accuracy": "Preference accuracy",
    "explained_variance": "Variance that the critic explains",
    "value_loss": "Value loss",
    "reward_std": "Spread of rewards",
    "no_signal_share": "Groups with no signal",
    "logp_diff_choice_abs_mean": "Log-prob gap",
    "entropy_mean": "Entropy",
    "completion_length_mean": "Completion length",
    "turns_mean": "Turns per episode",
    "loss": "Loss",
    "tool_calls_mean": "Tool calls per episode",
    "tool_error_share": "Tool errors",
    "failed_episode_share": "Failed episodes",
    "eval_turns_mean": "Held-out turns per episode",
    "eval_tool_calls_mean": "Held-out tool calls per episode",
    "grad_norm": "Gradient norm",
    "truncated_share": "Truncated completions",
    "lr": "Learning rate",
    "step_seconds": "Seconds per step",
    "kl_mean": "KL from the starting model",
    "reward_kl_mean": "KL in the reward",
    "untaught_share": "Tokens that the teacher passed over",
    "clip_share": "Clipped tokens",
    "support_size_mean": "Support size",
    "importance_ratio_mean": "Importance ratio",
}
_HELD_OUT = {measure.held_out: measure for measure in MEASURES}


@dataclass(frozen=True)
class Curve:
    run: int
    points: list[tuple[int, float | None]]
    trend: list[tuple[float, float | None]]
    """Means over stretches of steps. Empty where the points are few enough to read."""
    margins: list[float | None]
    """Half of each point's 95% interval. Empty if the metric has none."""
    thinned: bool


@dataclass(frozen=True)
class Chart:
    metric: str
    title: str
    leading: bool
    logarithmic: bool
    is_share: bool
    only_for: str
    """The runs' names, if others that have this metric were scored differently."""
    curves: list[Curve]


def charted_metrics(runs: Sequence[Run]) -> list[str]:
    """The important ones first. Standard errors are drawn with their means."""
    present = {metric for run in runs for metric in run.series}
    present -= {measure.held_out_error for mean, measure in _HELD_OUT.items() if mean in present}
    return [metric for metric in _TITLES if metric in present] + sorted(present - _TITLES.keys())


def charts(runs: Sequence[Run]) -> list[Chart]:
    return [
        Chart(
            metric=plain(metric),
            title=_TITLES.get(metric, plain(metric)),
            leading=rank < _LEADING_CHARTS,
            logarithmic=metric.startswith("logp_diff") and "_abs_" in metric and _is_positive(runs, metric),
            is_share=metric.partition("/")[0].endswith(("_share", "preference_accuracy")),
            only_for=", ".join(runs[index].name for index in places) if len(sets) > 1 else "",
            curves=[curve for index in places for curve in _curves(index, runs[index], metric)],
        )
        for rank, metric in enumerate(charted_metrics(runs)[:MAX_CHARTS])
        for sets in [scored_alike(runs, metric)]
        for places in sets
    ]


def thin(points: Sequence[Point]) -> Sequence[Point]:
    """Keeps both ends, and the lowest and highest point of each stretch, so that no spike is hidden."""
    if len(points) <= MAX_POINTS:
        return points
    kept = {points[0], points[-1]}
    for stretch in _stretches(points, MAX_POINTS // 2 - 1):
        kept |= {min(stretch, key=lambda point: point[1]), max(stretch, key=lambda point: point[1])}
    return sorted(kept)


def _curves(index: int, run: Run, metric: str) -> Iterator[Curve]:
    """No line joins the scores before and after a change to the evaluation."""
    measure, is_held_out = _HELD_OUT.get(metric), metric.startswith("eval_")
    for _, of_era in groupby(run.points(metric), lambda point: is_held_out and run.value_at(point[0], "eval_era")):
        points = thin(every := list(of_era))
        yield Curve(
            run=index,
            points=[(step, rounded(value, 8)) for step, value in points],
            trend=_trend(every),
            margins=[rounded(margin(score_at(run, measure, step)), 3) for step, _ in points] if measure else [],
            thinned=len(points) < len(every),
        )


def _trend(points: Sequence[Point]) -> list[tuple[float, float | None]]:
    if len(points) < _FEWEST_POINTS_FOR_TREND:
        return []
    return [
        ((stretch[0][0] + stretch[-1][0]) / 2, rounded(fmean([value for _, value in stretch]), 8))
        for stretch in _stretches(points, min(_TREND_POINTS, math.isqrt(4 * len(points))))
    ]


def _stretches(points: Sequence[Point], count: int) -> list[Sequence[Point]]:
    return [points[len(points) * part // count : len(points) * (part + 1) // count] for part in range(count)]


def _is_positive(runs: Sequence[Run], metric: str) -> bool:
    return all(value > 0 for run in runs for value in run.values(metric))
