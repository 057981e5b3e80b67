"""What is reported of scored groups: metrics, and the lines of a sample file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, pstdev
from typing import Any

import torch

from truestep.environments.player import Played
from truestep.recipes.sections import LogConfig
from truestep.records import Group, Rollout, flat
from truestep.rewards.records import Scored

SampleLine = dict[str, Any]

_PER_TOKEN = ("logprobs", "support_sizes", "supports", "teacher_logprobs")


@dataclass(frozen=True)
class Report:
    metrics: dict[str, float]
    samples: list[SampleLine] = field(default_factory=list)
    fresh_gap: dict[str, float] | None = None  # where the groups may be stale: the log-prob gap of samples that are not


def token_counts(groups: Sequence[Group]) -> dict[str, float]:
    return {
        "prompt_tokens": sum(len(group[0].prompt.ids) for group in groups),
        "completion_tokens": sum(len(rollout.ids) for rollout in flat(groups)),
    }


def _given_rewards(rollouts: Sequence[Rollout]) -> dict[str, list[float]]:
    """By the suffix of their metrics: the total's is empty."""
    columns = {"": [rollout.reward for rollout in rollouts]}
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.rewards)
    columns |= {f"/{name}": [rollout.rewards.get(name) for rollout in rollouts] for name in names}
    given = {suffix: [value for value in values if value is not None] for suffix, values in columns.items()}
    return {suffix: values for suffix, values in given.items() if values}


def outcome_means(rollouts: Sequence[Rollout]) -> dict[str, float]:
    means = {f"reward_mean{suffix}": fmean(values) for suffix, values in _given_rewards(rollouts).items()}
    if episodes := [rollout.episode for rollout in rollouts if rollout.episode]:
        means["turns_mean"] = fmean(len(episode.turn_lengths) for episode in episodes)
        means["tool_calls_mean"] = fmean(episode.tool_calls for episode in episodes)
    return means | {"truncated_share": fmean(rollout.finish_reason == "length" for rollout in rollouts)}


def episode_metrics(played: Sequence[Played]) -> dict[str, float]:
    if not played:
        return {}
    calls = [attempt for one in played for attempt in one.attempts if attempt.kind in ("tool", "mistake")]
    mistakes, failures = sum(call.kind == "mistake" for call in calls), [call.failure for call in calls if call.failure]
    transcripts = [transcript for one in played if one.rollout for transcript in one.rollout.transcripts]
    return {
        "tool_error_share": (mistakes + len(failures)) / max(1, len(calls)),
        "tool_mistakes": mistakes,
        "tool_timeouts": sum(failure.kind == "timeout" for failure in failures),
        "failed_episode_share": fmean(not one.rollout or bool(one.rollout.error) for one in played),
        "environment_tokens": sum(int((~one.sampled[one.start :]).sum()) for one in transcripts),
    }


class Reporter:
    def __init__(self, config: LogConfig, tokenizer: Any, drawable_ids: int, truncates: bool) -> None:
        self._config, self._drawable_ids, self._truncates = config, drawable_ids, truncates
        self._text_of = cache(lambda token: tokenizer.decode([token]))  # or it would take a good part of a GPU's step

    def metrics(self, groups: Sequence[Group], scored: Sequence[Scored]) -> dict[str, float]:
        rollouts = flat(groups)
        metrics = outcome_means(rollouts) | token_counts(groups)
        metrics |= {f"reward_std{suffix}": pstdev(values) for suffix, values in _given_rewards(rollouts).items()}
        tokens = metrics["completion_tokens"]
        metrics["completion_length_mean"] = tokens / len(rollouts)
        metrics["entropy_mean"] = -sum(rollout.logprobs.sum().item() for rollout in rollouts) / tokens
        if rollouts[0].support or not self._truncates:  # without replay, vLLM sends none
            each = [r.support.sizes if r.support else torch.full_like(r.ids, self._drawable_ids) for r in rollouts]
            sizes = torch.cat(each)
            metrics["support_size_mean"] = sizes.double().mean().item()
            metrics["support_singleton_share"] = (sizes == 1).double().mean().item()
        if scored:
            logged = Counter(name for result in scored for name in result.metrics)
            metrics |= {name: sum(result.metrics.get(name, 0) for result in scored) / n for name, n in logged.items()}
            metrics["unscored"] = sum(rollout.reward is None for rollout in rollouts)
            metrics["reward_failures"] = sum(result.failed for result in scored)
            metrics["reward_timeouts"] = sum(result.timed_out for result in scored)
        return metrics

    def sample_lines(self, groups: Sequence[Group]) -> list[SampleLine]:
        """Whole groups, up to the limit."""
        kept = flat(groups[: self._config.max_samples // max(map(len, groups))])
        return [line for rollout in kept for line in self._in_transcripts(self._line(rollout), rollout)]

    def _in_transcripts(self, line: SampleLine, rollout: Rollout) -> Iterator[SampleLine]:
        """An episode has a line for each, in which the environment's tokens stand between the sampled ones."""
        if not (episode := rollout.episode):
            yield line
            return
        line |= {"episode": episode.number, "turns": len(episode.turn_lengths), "end_reason": episode.end_reason}
        line |= {"messages": episode.messages, "prompt_messages": episode.prompt_messages}
        per_token = {name: iter(line[name]) for name in _PER_TOKEN if name in line}
        for transcript in episode.transcripts:
            ids, trained = transcript.completion_ids.tolist(), transcript.sampled[transcript.start :].int().tolist()
            yield (
                line
                | {"prompt": transcript.prompt.text, "prompt_ids": transcript.prompt.ids[: transcript.start].tolist()}
                | {"completion_ids": ids, "tokens": list(map(self._text_of, ids)), "trained": trained}
                | {name: [next(values) if flag else None for flag in trained] for name, values in per_token.items()}
            )

    def _line(self, rollout: Rollout) -> SampleLine:
        line = {
            "group": rollout.group,
            "origin": rollout.prompt.row.origin,
            "prompt": rollout.prompt.text,
            "completion": rollout.text,
            "reward": rollout.reward,
            "rewards": rollout.rewards,
            "advantage": None if rollout.advantages is None else rollout.advantages[0].item(),
            "finish_reason": rollout.finish_reason,
            "prompt_ids": rollout.prompt.ids.tolist(),
            "completion_ids": rollout.ids.tolist(),
            "tokens": list(map(self._text_of, rollout.ids.tolist())),
            "logprobs": rollout.logprobs.tolist(),
        }
        if rollout.support:
            line["support_sizes"] = rollout.support.sizes.tolist()
            line |= {"supports": rollout.support.tolist()} if self._config.supports else {}
        if rollout.teacher:
            line["teacher_logprobs"] = rollout.teacher.logprobs.tolist()
        return line | ({"extras": rollout.extras} if rollout.extras else {})
