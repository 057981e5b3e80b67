"""What is reported of scored groups: metrics, and the lines of a sample file."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from torch import Tensor

from truestep.environments.player import Played
from truestep.recipes.sections import LogConfig
from truestep.records import Group, Rollout, flat
from truestep.rewards.records import Scored
from truestep.system.ranks import Ranks

SampleLine = dict[str, Any]

_PER_TOKEN = ("logprobs", "support_sizes", "supports", "teacher_logprobs", "values", "advantages", "versions")


@dataclass(frozen=True)
class Report:
    metrics: dict[str, float]
    samples: list[SampleLine] = field(default_factory=list)
    fresh_gap: dict[str, float] | None = None  # where the groups may be stale: the log-prob gap of samples that are not


class Summary(NamedTuple):
    """What all ranks are told of a rollout."""

    reward: float | None
    rewards: Mapping[str, float | None]
    is_truncated: bool
    turns_and_calls: tuple[int, int] | None
    prompt_tokens: int
    tokens: int
    logprob: float
    supports: tuple[int, int] | None  # their ids, and how many have only one
    untaught: int | None  # tokens, where a teacher can pass some over


def summarise(group: Group) -> list[Summary]:
    def summary(r: Rollout) -> Summary:
        played = (len(r.episode.turn_lengths), r.episode.tool_calls) if r.episode else None
        supports = (len(r.support.ids), int((r.support.sizes == 1).sum())) if r.support else None
        lengths, is_truncated = (len(r.prompt.ids), len(r.ids)), r.finish_reason == "length"
        untaught = int((~r.teacher.taught).sum()) if r.teacher and r.teacher.taught is not None else None
        return Summary(r.reward, r.rewards, is_truncated, played, *lengths, r.logprobs.sum().item(), supports, untaught)

    return list(map(summary, group))


def token_counts(groups: Sequence[list[Summary]]) -> dict[str, float]:
    return {
        "prompt_tokens": sum(group[0].prompt_tokens for group in groups),
        "completion_tokens": sum(one.tokens for group in groups for one in group),
    }


def _given_rewards(rollouts: Sequence[Summary]) -> dict[str, list[float]]:
    """By the suffix of their metrics: the total's is empty."""
    columns = {"": [rollout.reward for rollout in rollouts]}
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.rewards)
    columns |= {f"/{name}": [rollout.rewards.get(name) for rollout in rollouts] for name in names}
    given = {suffix: [value for value in values if value is not None] for suffix, values in columns.items()}
    return {suffix: values for suffix, values in given.items() if values}


def outcome_means(rollouts: Sequence[Summary]) -> dict[str, float]:
    means = {f"reward_mean{suffix}": fmean(values) for suffix, values in _given_rewards(rollouts).items()}
    if episodes := [rollout.turns_and_calls for rollout in rollouts if rollout.turns_and_calls]:
        means["turns_mean"], means["tool_calls_mean"] = map(fmean, zip(*episodes, strict=True))
    return means | {"truncated_share": fmean(rollout.is_truncated for rollout in rollouts)}


def episode_metrics(played: Sequence[Played], ranks: Ranks) -> dict[str, float]:
    calls = [attempt for one in played for attempt in one.attempts if attempt.kind in ("tool", "mistake")]
    transcripts = [transcript for one in played if one.rollout for transcript in one.rollout.transcripts]
    own = Counter(
        episodes=len(played),
        failed=sum(not one.rollout or bool(one.rollout.error) for one in played),
        calls=len(calls),
        mistakes=sum(call.kind == "mistake" for call in calls),
        failures=sum(bool(call.failure) for call in calls),
        timeouts=sum(call.failure.kind == "timeout" for call in calls if call.failure),
        tokens=sum(int((~one.sampled[one.start :]).sum()) for one in transcripts),
    )
    counts = sum(ranks.pooled([own]), Counter[str]())
    if not counts["episodes"]:
        return {}
    return {
        "tool_error_share": (counts["mistakes"] + counts["failures"]) / max(1, counts["calls"]),
        "tool_mistakes": counts["mistakes"],
        "tool_timeouts": counts["timeouts"],
        "failed_episode_share": counts["failed"] / counts["episodes"],
        "environment_tokens": counts["tokens"],
    }


def staleness_metrics(groups: Sequence[Group], step: int, ranks: Ranks) -> dict[str, float]:
    """Of their tokens, in steps."""
    ages = (step - 1 - rollout.token_versions for rollout in flat(groups))
    sums, counts, oldest = zip(*ranks.pooled((int(age.sum()), len(age), int(age.max())) for age in ages), strict=True)
    return {"staleness_mean": sum(sums) / sum(counts), "staleness_max": max(oldest)}


class Reporter:
    def __init__(self, config: LogConfig, tokenizer: Any, drawable_ids: int, truncates: bool, ranks: Ranks) -> None:
        self._config, self._drawable_ids, self._truncates, self._ranks = config, drawable_ids, truncates, ranks
        self._text_of = cache(lambda token: tokenizer.decode([token]))  # or it would take a good part of a GPU's step

    def metrics(self, groups: Sequence[Group], scored: Sequence[Scored]) -> dict[str, float]:
        summaries = self._ranks.pooled(map(summarise, groups))
        rollouts = [one for group in summaries for one in group]
        metrics = outcome_means(rollouts) | token_counts(summaries)
        metrics |= {f"reward_std{suffix}": pstdev(values) for suffix, values in _given_rewards(rollouts).items()}
        tokens = metrics["completion_tokens"]
        metrics["completion_length_mean"] = tokens / len(rollouts)
        metrics["entropy_mean"] = -sum(rollout.logprob for rollout in rollouts) / tokens
        if rollouts[0].supports or not self._truncates:  # without replay, vLLM sends none
            each = [one.supports or (one.tokens * self._drawable_ids, 0) for one in rollouts]
            ids, singletons = map(sum, zip(*each, strict=True))
            metrics |= {"support_size_mean": ids / tokens, "support_singleton_share": singletons / tokens}
        if untaught := [one.untaught for one in rollouts if one.untaught is not None]:
            metrics["untaught_share"] = sum(untaught) / tokens
        if scored:
            logged = Counter(name for result in scored for name in result.metrics)
            metrics |= {name: sum(result.metrics.get(name, 0) for result in scored) / n for name, n in logged.items()}
            metrics["unscored"] = sum(rollout.reward is None for rollout in rollouts)
            metrics["reward_failures"] = sum(result.failed for result in scored)
            metrics["reward_timeouts"] = sum(result.timed_out for result in scored)
        return metrics

    def sample_lines(self, groups: Sequence[Group], has_versions: bool = False) -> list[SampleLine]:
        """Whole groups, up to the limit. They are for the first rank to write."""
        sizes = dict(self._ranks.pooled((group[0].group, len(group)) for group in groups))
        numbers = set(sorted(sizes)[: self._config.max_samples // max(sizes.values())])
        kept = (rollout for rollout in flat(groups) if rollout.group in numbers)
        lines = (line for one in kept for line in self._in_transcripts(self._line(one, has_versions), one))
        return sorted(self._ranks.pooled_on_main(lines), key=lambda line: line["group"])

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

    def _line(self, rollout: Rollout, has_versions: bool) -> SampleLine:
        line = {
            "group": rollout.group,
            "origin": rollout.prompt.row.origin,
            "prompt": rollout.prompt.text,
            "completion": rollout.text,
            "reward": rollout.reward,
            "rewards": rollout.rewards,
            "advantage": None if rollout.advantages is None else _mean(rollout.advantages),
            "finish_reason": rollout.finish_reason,
            "prompt_ids": rollout.prompt.ids.tolist(),
            "completion_ids": rollout.ids.tolist(),
            "tokens": list(map(self._text_of, rollout.ids.tolist())),
            "logprobs": rollout.logprobs.tolist(),
        }
        line |= {"versions": rollout.token_versions.tolist()} if has_versions else {}
        if rollout.support:
            line["support_sizes"] = rollout.support.sizes.tolist()
            line |= {"supports": rollout.support.tolist()} if self._config.supports else {}
        if teacher := rollout.teacher:
            taught = [True] * len(rollout.ids) if teacher.taught is None else teacher.taught.tolist()
            line["teacher_logprobs"] = [
                x if is_ else None for x, is_ in zip(teacher.logprobs.tolist(), taught, strict=True)
            ]
            line |= {"teacher_context": teacher.context} if teacher.context else {}
        if rollout.values is not None and rollout.returns is not None:
            line |= {"values": rollout.values.tolist(), "advantages": (rollout.returns - rollout.values).tolist()}
        return line | ({"extras": rollout.extras} if rollout.extras else {})


def _mean(advantages: Tensor) -> float:
    """Where all are one number, that very number."""
    return (advantages[0] + (advantages - advantages[0]).mean()).item()
