"""Examples from the model's own samples: Prompt -> Sampler -> Rollout -> rewards, teacher -> Algorithm -> Example."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from truestep.algorithms.interface import Group
from truestep.algorithms.policy import OnPolicy
from truestep.data.row import Row
from truestep.parts import Parts
from truestep.records import Example, Request, Rollout
from truestep.rewards.scorer import Sample, Scored, Scorer
from truestep.samplers.config import Sampling
from truestep.sources.interface import Batch, Cursor, HeldOut
from truestep.sources.samples import Completion, ScoredGroup, reward_means, rollout_metrics, sample_lines

_EVALUATION_STEP = 0  # no training step has this number, and every evaluation draws the same random numbers


@dataclass(frozen=True)
class Rollouts:
    parts: Parts
    algorithm: OnPolicy
    scorer: Scorer
    total_steps: int

    def collect(self, step: int, cursor: Cursor, phase: Callable[[str], None]) -> Batch:
        start, config = time.perf_counter(), self.parts.recipe.rollout
        sampled: list[ScoredGroup] = []
        kept: list[ScoredGroup] = []
        results, sample_seconds = [], 0.0
        for attempt in range(1 + self.algorithm.resample_attempts):
            phase("sampling")
            attempt_start = time.perf_counter()
            rows = cursor.take(config.prompts_per_step - len(kept))
            rollouts = self._sample(rows, config, config.samples_per_prompt, (step, attempt))
            sample_seconds += time.perf_counter() - attempt_start
            phase("scoring")
            groups, result = self._score(rows, rollouts, step)
            results.append(result)
            sampled += groups
            kept += [group for group in groups if self.algorithm.keeps(group.rewards)]
            if len(kept) == config.prompts_per_step:
                break

        examples = self.algorithm.examples([group.rollouts for group in kept], [group.rewards for group in kept])
        examples = self._with_teacher(kept, examples)
        examples_of = dict(zip(map(id, kept), examples, strict=True))
        metrics = self._metrics(sampled, results) | {
            "no_signal_share": 1 - sum(map(self.algorithm.has_signal, examples)) / len(sampled),
            "sample_seconds": sample_seconds,
            "score_seconds": time.perf_counter() - start - sample_seconds,
        }
        in_order = [examples_of.get(id(group), []) for group in sampled]
        if not examples:  # nothing is trained, but the log-prob gap is still measured
            probes = map(Example.from_rollout, sampled[0].rollouts)
            examples = [[replace(probe, trained=~probe.trained) for probe in probes]]
        return Batch(examples, metrics, sample_lines(sampled, in_order, self.parts.tokenizer, self.parts.recipe.log))

    def evaluate(self, step: int, rows: Sequence[Row], first: int) -> HeldOut:
        recipe = self.parts.recipe
        sampling = recipe.rollout.model_copy(update={"temperature": recipe.eval.temperature})
        rollouts = self._sample(rows, sampling, recipe.eval.samples, (_EVALUATION_STEP, 0), first)
        groups, _ = self._score(rows, rollouts, step)
        examples = self._with_teacher(groups, [[Example.of(r.prompt, r.ids) for r in group] for group in rollouts])

        means = defaultdict(list, self.algorithm.held_out(self.parts.engine, examples))
        for group in groups:
            means["truncated_share"].append(fmean(rollout.finish_reason == "length" for rollout in group.rollouts))
            for name, value in reward_means(group.completions).items():
                means[name].append(value)
        counts = {"unscored": sum(group.rewards.count(None) for group in groups)} if self.scorer.names else {}
        return HeldOut(dict(means), counts, sample_lines(groups, examples, self.parts.tokenizer, recipe.log, first))

    def _sample(
        self, rows: Sequence[Row], sampling: Sampling, samples: int, attempt: tuple[int, int], first: int = 0
    ) -> list[list[Rollout]]:
        sampler, seed = self.parts.sampler, self.parts.recipe.seed
        prompts = self.parts.ranks.locally(lambda: list(map(self.parts.renderer.prompt, rows)))
        requests = [Request(prompt, samples, (seed, *attempt, slot)) for slot, prompt in enumerate(prompts, first)]
        return sampler.collect(sampler.submit(requests, sampling))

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
        metrics = rollout_metrics(groups, vocabulary.size - len(vocabulary.banned))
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
