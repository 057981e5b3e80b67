"""Scores the held-out sets, a bounded number of rows at a time."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import fmean, stdev

from truestep.metrics.measures import MEASURES
from truestep.recipes.sections import COMPLETIONS_AT_ONCE
from truestep.records import Row, flat
from truestep.rollouts.reporting import SampleLine, outcome_means, summarise
from truestep.training.components import Components


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    samples: dict[str, list[SampleLine]]  # by set

    @property
    def score(self) -> float:
        """Higher is better."""
        for measure in MEASURES:
            if measure.held_out in self.metrics:
                return self.metrics[measure.held_out] * (1 if measure.higher_is_better else -1)
        return math.nan


def evaluate(parts: Components, step: int, always_samples: bool = False) -> Evaluation:
    """Every row counts once, whatever its set and however many samples or tokens it has."""
    recipe, sets, ranks = parts.recipe, parts.plan.data.eval, parts.ranks
    is_sampled = recipe.needs_sampler or always_samples
    start, size = time.perf_counter(), max(1, COMPLETIONS_AT_ONCE // recipe.eval.samples)
    values: dict[str, list[float]] = defaultdict(list)
    counts: Counter[str] = Counter()
    samples: dict[str, list[SampleLine]] = {}
    for name, rows in sets.items():
        samples[name], suffixes = [], ("",) if name == "eval" and len(sets) == 1 else ("", f"/set/{name}")
        chunks = math.ceil(len(rows) / size)  # of equal size, so that one failed reward is never a large share
        for first, end in pairwise(len(rows) * chunk // chunks for chunk in range(chunks + 1)):
            chunk = rows.dealt(partial(range, first, end), ranks)
            means, unscored, lines = _sampled(parts, step, chunk, first) if is_sampled else ({}, {}, [])
            if not recipe.samples and (taught := parts.plan.with_replies[name][first:end]):
                means = {
                    **means,
                    **parts.algorithm.held_out(
                        parts.engine, parts.render(taught.dealt(partial(range, len(taught)), ranks))
                    ),
                }
            by_rank = ranks.pooled([means])
            for suffix in suffixes:
                counts.update({f"{key}{suffix}": n for key, n in {"rows": end - first, **unscored}.items()})
                for key, its_values in (item for its_means in by_rank for item in its_means.items()):
                    values[key + suffix] += its_values
            samples[name] += [line for line in lines if line["group"] < recipe.log.max_samples // recipe.eval.samples]

    metrics = {key: fmean(its_values) for key, its_values in values.items() if its_values}
    metrics |= {**counts, "seconds": time.perf_counter() - start}
    metrics = {f"eval_{key}": value for key, value in metrics.items()}
    for measure in MEASURES:
        if len(of_rows := values[measure.metric]) > 1 and math.isfinite(metrics[measure.held_out]):
            metrics[measure.held_out_error] = stdev(of_rows) / math.sqrt(len(of_rows))
    return Evaluation(metrics, samples)


def _sampled(
    parts: Components, step: int, rows: Sequence[Row], first: int
) -> tuple[dict[str, list[float]], dict[str, int], list[SampleLine]]:
    """By metric, a value for each row that has one."""
    groups = parts.rollouts.held_out(rows, parts.recipe.eval.temperature, parts.recipe.eval.samples, first, step)
    groups = parts.rollouts.score(groups, step)
    groups = parts.teacher.score(groups) if parts.teacher else groups
    means = defaultdict(list, parts.algorithm.held_out(parts.engine, groups) if parts.recipe.samples else {})
    for name, value in (item for group in groups for item in outcome_means(summarise(group)).items()):
        means[name].append(value)
    scored = sum(rollout.reward is not None for rollout in flat(groups))
    lacking = parts.ranks.total(len(rows) * parts.recipe.eval.samples - scored)
    unscored = {"unscored": lacking} if parts.rollouts.scorer.scores else {}
    return means, unscored, parts.rollouts.reporter.sample_lines(groups)
