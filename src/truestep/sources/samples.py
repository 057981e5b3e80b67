"""Sampled completions with their scores, and what is reported of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from truestep.data.row import Row
from truestep.records import Example, Rollout
from truestep.runs.config import LogConfig
from truestep.sources.interface import SampleLine


@dataclass(frozen=True)
class Completion:
    rollout: Rollout
    text: str
    reward: float | None
    rewards: dict[str, float | None]  # by name, unweighted
    extras: dict[str, Any]


@dataclass(frozen=True)
class ScoredGroup:
    row: Row
    completions: list[Completion]

    @property
    def rollouts(self) -> list[Rollout]:
        return [completion.rollout for completion in self.completions]

    @property
    def rewards(self) -> list[float | None]:
        return [completion.reward for completion in self.completions]


def present(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def reward_means(completions: Sequence[Completion]) -> dict[str, float]:
    columns = {"reward_mean": [completion.reward for completion in completions]}
    columns |= {f"reward_mean/{name}": [c.rewards[name] for c in completions] for name in completions[0].rewards}
    return {name: fmean(present(values)) for name, values in columns.items() if present(values)}


def rollout_metrics(groups: Sequence[ScoredGroup], vocabulary_size: int, truncates: bool) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    tokens = sum(len(rollout.ids) for rollout in rollouts)
    sizes = torch.cat([r.support.sizes if r.support else torch.full_like(r.ids, vocabulary_size) for r in rollouts])
    supports = {
        "support_size_mean": sizes.double().mean().item(),
        "support_singleton_share": (sizes == 1).double().mean().item(),
    }
    return {
        "prompt_tokens": sum(len(group.rollouts[0].prompt.ids) for group in groups),
        "completion_tokens": tokens,
        "completion_length_mean": tokens / len(rollouts),
        "truncated_share": fmean(rollout.finish_reason == "length" for rollout in rollouts),
        "entropy_mean": -sum(rollout.logprobs.sum().item() for rollout in rollouts) / tokens,
        **({} if truncates and rollouts[0].support is None else supports),  # without replay, vLLM sends none
    }


def sample_lines(
    groups: Sequence[ScoredGroup],
    examples: Sequence[Sequence[Example]],
    text_of: Callable[[int], str],
    log: LogConfig,
    first: int = 0,
) -> list[SampleLine]:
    """Whole groups, numbered from `first`, up to the limit. `examples` has an empty entry for a group not trained."""
    lines: list[SampleLine] = []
    for number, (group, its_examples) in enumerate(zip(groups, examples, strict=True), first):
        if len(lines) + len(group.completions) > log.max_samples:
            break
        for index, completion in enumerate(group.completions):
            example = its_examples[index] if its_examples else Example.from_rollout(completion.rollout)
            lines.append({"group": number, "origin": group.row.origin} | _line(completion, example, text_of, log))
    return lines


def _line(completion: Completion, example: Example, text_of: Callable[[int], str], log: LogConfig) -> SampleLine:
    rollout = completion.rollout
    line = {
        "prompt": rollout.prompt.text,
        "completion": completion.text,
        "reward": completion.reward,
        "rewards": completion.rewards,
        "advantage": None if example.advantages is None else example.advantages[0].item(),
        "finish_reason": rollout.finish_reason,
        "prompt_ids": rollout.prompt.ids.tolist(),
        "completion_ids": rollout.ids.tolist(),
        "tokens": list(map(text_of, rollout.ids.tolist())),
        "logprobs": rollout.logprobs.tolist(),
    }
    if rollout.support:
        line["support_sizes"] = rollout.support.sizes.tolist()
        line |= {"supports": rollout.support.tolist()} if log.supports else {}
    if example.teacher:
        line["teacher_logprobs"] = example.teacher.logprobs.tolist()
    return line | ({"extras": completion.extras} if completion.extras else {})
