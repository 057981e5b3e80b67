"""A run's held-out scores, and which runs' scores measure the same thing."""

import math
from collections.abc import Sequence
from typing import Any

from truestep.algorithms.config import ESTIMATORS
from truestep.metrics.history import number
from truestep.metrics.measures import Measure
from truestep.metrics.significance import Estimate
from truestep.runs.report.reading import Run

_DECIDE_A_REWARD = ("fn", "weight", "kwargs", "model", "label", "reads", "rubric", "scale", "columns")
_ENVIRONMENT_SOURCES = ("tools", "mcp", "factory", "respond", "agent", "verl", "openenv", "verifiers.env")


def score_at(run: Run, measure: Measure, step: int) -> Estimate:
    rows = run.value_at(step, "eval_rows") or math.inf
    if measure.name == "reward":  # a row with no scored sample is not in the mean
        rows -= (run.value_at(step, "eval_unscored") or 0) // (number(run.settings.get("eval.samples")) or 1)
    return Estimate(run.lines[step][measure.held_out], run.value_at(step, measure.held_out_error), rows)


def latest_scores(run: Run, measure: Measure) -> dict[int, Estimate]:
    """By step, since the last change to the evaluation: earlier scores do not compare."""
    steps = [step for step, _ in run.points(measure.held_out)]
    same = (step for step in steps if run.value_at(step, "eval_era") == run.value_at(steps[-1], "eval_era"))
    return {step: score_at(run, measure, step) for step in same}


def what_differs(first: Run, second: Run, metric: str) -> str | None:
    """What keeps two runs' values of an `eval_` metric from being compared, to follow "scored"."""
    ours, theirs = _basis(first, metric), _basis(second, metric)
    return next((words for words in ours if ours[words] != theirs[words]), None)


def scored_alike(runs: Sequence[Run], metric: str) -> list[list[int]]:
    """The places of the runs that have the metric, in sets that may share a chart."""
    sets: dict[str, list[int]] = {}
    for index, run in enumerate(runs):
        if run.points(metric):
            sets.setdefault(repr(_basis(run, metric)) if metric.startswith("eval_") else "", []).append(index)
    return list(sets.values())


def _basis(run: Run, metric: str) -> dict[str, Any]:
    basis: dict[str, Any] = {"on other rows": [run.facts.get("fingerprints.data.eval"), run.values("eval_rows")[-1:]]}
    basis["in other environments"] = [_source(run, f"environment.{key}") for key in _ENVIRONMENT_SOURCES]
    if metric.startswith("eval_reward"):
        basis["by other rewards"] = [
            [run.facts.get(f"fingerprints.rewards.{index}.{key}") or one.get(key) for key in _DECIDE_A_REWARD]
            for index, one in enumerate(run.rewards)
        ]
    elif metric.startswith("eval_divergence"):
        teacher = run.facts.get("fingerprints.teacher.path") or run.settings.get("teacher.path")
        itself = [run.settings.get(f"teacher.{key}") for key in ("context", "weights")]
        basis["against other teachers"] = [teacher or run.settings.get("teacher"), *itself]
        # Evaluation reports the reverse KL for each of its estimators.
        loss = run.settings.get("algorithm.loss")
        basis["by other divergences"] = "reverse_kl" if loss in ESTIMATORS else loss
    elif metric.startswith("eval_loss"):
        basis["by other losses"] = [run.settings.get("algorithm.name"), run.settings.get("algorithm.beta")]
    return basis


def _source(run: Run, key: str) -> Any:
    """Its fingerprints if it has any, so that a moved file is the same and an edited one is not."""
    fingerprints = [value for name, value in sorted(run.facts.items()) if name.startswith(f"fingerprints.{key}")]
    below = sorted((name, value) for name, value in run.settings.items() if name.startswith(f"{key}."))
    return fingerprints or run.settings.get(key) or below or None
