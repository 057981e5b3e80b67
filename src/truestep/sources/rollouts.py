"""Examples from the model's own samples: Prompt -> Sampler -> Rollout -> rewards, teacher -> Algorithm -> Example."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import fmean

from truestep.algorithms.interface import Group
from truestep.algorithms.policy import OnPolicy
from truestep.data.row import Row
from truestep.parts import Parts
from truestep.records import Example, Request, Rollout
from truestep.rewards.records import Sample, Scored
from truestep.rewards.scorer import Scorer
from truestep.samplers.config import Sampling
from truestep.sources.interface import Batch, Cursor, HeldOut
from truestep.sources.overlap import Asked, Gauge
from truestep.sources.samples import Completion, ScoredGroup, reward_means, rollout_metrics, sample_lines

_EVALUATION_STEP = 0  # no training step has this number, and every evaluation draws the same random numbers


@dataclass
class Rollouts:
    parts: Parts
    algorithm: OnPolicy
    scorer: Scorer
    total_steps: int
    _ahead: Asked | None = None  # the next step's first attempt

    def collect(self, step: int, cursor: Cursor, phase: Callable[[str], None]) -> Batch:
        start, config = time.perf_counter(), self.parts.recipe.rollout
        sampled: list[ScoredGroup] = []
        kept: list[ScoredGroup] = []
        results, sample_seconds, gauge = [], 0.0, None
        for attempt in range(1 + self.algorithm.resample_attempts):
            phase("sampling")
            attempt_start = time.perf_counter()
            rows = cursor.take(config.prompts_per_step - len(kept))
            asked, self._ahead = (
                self._ahead or self._ask(rows, config, config.samples_per_prompt, (step, attempt)),
                None,
            )
            rollouts = self.parts.sampler.collect(asked.ticket)
            if is_last_attempt := attempt == self.algorithm.resample_attempts:
                gauge = self._look_ahead(step, cursor, asked)
            sample_seconds += time.perf_counter() - attempt_start
            phase("scoring")
            groups, result = self._score(rows, rollouts, step)
            results.append(result)
            sampled += groups
            kept += [group for group in groups if self.algorithm.keeps(group.rewards)]
            if len(kept) == config.prompts_per_step and not is_last_attempt:
                gauge = self._look_ahead(step, cursor, asked)
                break

        batch = self._batch(sampled, kept, results)
        if gauge:
            ages = [step - 1 - rollout.weight_version for group in sampled for rollout in group.rollouts]
            batch = replace(batch, fresh_gap=gauge.read(self.algorithm.needs) | {"staleness_mean": fmean(ages)})
        seconds = {"sample_seconds": sample_seconds, "score_seconds": time.perf_counter() - start - sample_seconds}
        return replace(batch, metrics=batch.metrics | seconds)

    def evaluate(self, step: int, rows: Sequence[Row], first: int) -> HeldOut:
        recipe = self.parts.recipe
        sampling = recipe.rollout.model_copy(update={"temperature": recipe.eval.temperature})
        asked = self._ask(rows, sampling, recipe.eval.samples, (_EVALUATION_STEP, 0), first)
        rollouts = self.parts.sampler.collect(asked.ticket)
        groups, _ = self._score(rows, rollouts, step)
        examples = self._with_teacher(groups, [[Example.of(r.prompt, r.ids) for r in group] for group in rollouts])

        means = defaultdict(list, self.algorithm.held_out(self.parts.engine, examples))
        for group in groups:
            means["truncated_share"].append(fmean(rollout.finish_reason == "length" for rollout in group.rollouts))
            for name, value in reward_means(group.completions).items():
                means[name].append(value)
        counts = {"unscored": sum(group.rewards.count(None) for group in groups)} if self.scorer.names else {}
        return HeldOut(dict(means), counts, sample_lines(groups, examples, self._text_of, recipe.log, first))

    @cached_property
    def _text_of(self) -> Callable[[int], str]:
        """Decoding each of a step's tokens for the sample file would take a good part of a GPU's step."""
        tokenizer = self.parts.tokenizer
        return cache(lambda token: tokenizer.decode([token]))

    def _ask(
        self, rows: Sequence[Row], sampling: Sampling, samples: int, attempt: tuple[int, int], first: int = 0
    ) -> Asked:
        seed, prompts = self.parts.recipe.seed, self.parts.ranks.locally(lambda: list(map(self.parts.prompt, rows)))
        requests = [Request(prompt, samples, (seed, *attempt, slot)) for slot, prompt in enumerate(prompts, first)]
        return Asked(requests, self.parts.sampler.submit(requests, sampling))

    def _look_ahead(self, step: int, cursor: Cursor, last: Asked) -> Gauge | None:
        """Once a step has taken its last row, the next one's are known."""
        if not self.parts.recipe.samples_ahead:
            return None
        gauge, config = Gauge(self.parts, last.requests), self.parts.recipe.rollout
        if step < self.total_steps:
            rows = replace(cursor).take(config.prompts_per_step)
            self._ahead = self._ask(rows, config, config.samples_per_prompt, (step + 1, 0))
        return gauge

    def _batch(self, sampled: list[ScoredGroup], kept: list[ScoredGroup], results: list[Scored]) -> Batch:
        examples = self.algorithm.examples([group.rollouts for group in kept], [group.rewards for group in kept])
        examples = self._with_teacher(kept, examples)
        examples_of = dict(zip(map(id, kept), examples, strict=True))
        metrics = self._metrics(sampled, results)
        metrics["no_signal_share"] = 1 - sum(map(self.algorithm.has_signal, examples)) / len(sampled)
        in_order = [examples_of.get(id(group), []) for group in sampled]
        if not examples:  # nothing is trained, but the log-prob gap is still measured
            probes = map(Example.from_rollout, sampled[0].rollouts)
            examples = [[replace(probe, trained=~probe.trained) for probe in probes]]
        return Batch(examples, metrics, sample_lines(sampled, in_order, self._text_of, self.parts.recipe.log))

    def _score(self, rows: Sequence[Row], groups: list[list[Rollout]], step: int) -> tuple[list[ScoredGroup], Scored]:
        pairs = [(row, rollout) for row, group in zip(rows, groups, strict=True) for rollout in group]
        samples = [Sample(row, self.parts.text(rollout), rollout.ids.tolist()) for row, rollout in pairs]
        config = self.parts.recipe.rollout
        scored = self.scorer.score(samples, step, self.total_steps, config.prompts_per_step * config.samples_per_prompt)
        completions = (
            Completion(
                rollout,
                samples[index].text,
                scored.totals[index],
                {name: values[index] for name, values in scored.by_reward.items()},
                scored.extras[index],
            )
            for index, (_, rollout) in enumerate(pairs)
        )
        return [ScoredGroup(row, [next(completions) for _ in g]) for row, g in zip(rows, groups, strict=True)], scored

    def _with_teacher(self, groups: list[ScoredGroup], examples: list[Group]) -> list[Group]:
        if not self.parts.teacher:
            return examples
        scores = self.parts.teacher.score([group.row for group in groups], [group.rollouts for group in groups])
        return [
            [replace(example, teacher=teacher) for example, teacher in zip(group, its_scores, strict=True)]
            for group, its_scores in zip(examples, scores, strict=True)
        ]

    def _metrics(self, groups: list[ScoredGroup], results: list[Scored]) -> dict[str, float]:
        vocabulary = self.parts.model.vocabulary
        metrics = rollout_metrics(groups, vocabulary.size - len(vocabulary.banned), self.parts.recipe.rollout.truncates)
        if not self.scorer.names:
            return metrics
        completions = [completion for group in groups for completion in group.completions]
        logged = Counter(name for result in results for name in result.metrics)
        return {
            **reward_means(completions),
            **metrics,
            **{name: sum(result.metrics.get(name, 0) for result in results) / n for name, n in logged.items()},
            "unscored": sum(completion.reward is None for completion in completions),
            "reward_failures": sum(result.failed for result in results),
            "reward_timeouts": sum(result.timed_out for result in results),
        }
