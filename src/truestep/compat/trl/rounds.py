"""A round of sampling: from a data set's rows to rollouts with rewards and advantages, and TRL's metrics of them."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from truestep.compat.trl import objective
from truestep.compat.trl.config import GRPOConfig
from truestep.compat.trl.order import Example
from truestep.compat.trl.replica import Replica
from truestep.compat.trl.rewards import Completion, Rewards, Scores
from truestep.data.columns import Columns
from truestep.data.images import open_image
from truestep.data.messages import IMAGE_MARKER, text_of
from truestep.environments.dialect import Dialect
from truestep.environments.environment import Environment
from truestep.environments.player import Played, Player
from truestep.errors import RunFailed, UserError
from truestep.models.sizes import context_length
from truestep.recipes.recipe import Recipe
from truestep.records import Message, Prompt, Request, Rollout, Row, flat
from truestep.system.ranks import ONE_RANK, Ranks

logger = logging.getLogger(__name__)

_MAKE_THE_PROMPT = ("prompt", "image", "images")
Table = dict[str, list[Any]]  # of completions, by column


@dataclass(frozen=True)
class Round:
    rollouts: list[Rollout]  # this process's
    played: list[Played]
    metrics: dict[str, float]  # of all processes' rollouts, under TRL's names
    table: Table  # of this process's
    tokens: int  # of all prompts and completions


class Rounds:
    def __init__(
        self,
        replica: Replica,
        rewards: Rewards,
        environment: Environment,
        recipe: Recipe,
        config: GRPOConfig,
        ranks: Ranks,
    ) -> None:
        self._replica, self._rewards, self._environment, self._ranks = replica, rewards, environment, ranks
        self._sampling, self._config, self._tokenizer = recipe.rollout, config, replica.renderer.tokenizer
        self._columns = Columns(recipe.data, need_prompts=not recipe.environment.factory)
        self._context = context_length(replica.model.module.config) or math.inf
        self._player, self._warn_once = None, cache(logger.warning)
        if recipe.environment.plays:
            dialect = Dialect(replica.renderer, replica.model.vocabulary.end_ids)
            if environment.tool_names:
                dialect.check_reads_calls()
            self._player = Player(environment, dialect, replica.sampler, self._context, ONE_RANK)

    def play(
        self,
        examples: Sequence[tuple[str, Example]],
        samples: int,
        seed: tuple[int, ...],
        state: Any,
        phase: Callable[[str], object] = str,
    ) -> Round:
        """Collective. As in TRL, each process takes a stretch of the completions, which may cut through a group."""
        ranks, total = self._ranks, len(examples) * samples
        size = math.gcd(samples, total // ranks.size) if total % ranks.size == 0 else samples
        runs = total // size
        starts = [run * size for run in range(runs * ranks.rank // ranks.size, runs * (ranks.rank + 1) // ranks.size)]
        rows = {slot: self._row(*examples[slot]) for slot in dict.fromkeys(start // samples for start in starts)}
        seeded = [(rows[start // samples], (*seed, start)) for start in starts]
        played = self._episodes(self._player, seeded, size) if self._player else []
        drawn = [one.rollout for one in played if one.rollout] if self._player else self._completions(seeded, size)

        phase("scoring")
        slots = [start // samples for start in starts for _ in range(size)]
        instances = self._environment.take_back([one.serial for one in played]) or [None] * len(drawn)
        shown = [self._shown(r, examples[at][1], its) for r, at, its in zip(drawn, slots, instances, strict=True)]
        scores = self._rewards.score(shown, state)
        values = torch.cat(ranks.gather(scores.values))
        weights = self._rewards.weights
        advantages, spreads = objective.advantages(values.unflatten(0, (-1, samples)), weights, self._config)
        own = advantages.flatten()[starts[0] if starts else 0 :][: len(drawn)].tolist()

        totals = objective.weighted_sum(scores.values, weights).tolist()
        by_name = [dict(zip(self._rewards.names, map(_or_none, its), strict=True)) for its in scores.values.tolist()]
        rollouts = [
            replace(self._with_advantage(rollout, advantage), group=slot, reward=_or_none(reward), rewards=named)
            for rollout, advantage, slot, reward, named in zip(drawn, own, slots, totals, by_name, strict=True)
        ]
        table = {"prompt": [one.prompt for one in shown], "completion": [one.completion for one in shown]}
        table |= dict(zip(self._rewards.names, scores.values.T.tolist(), strict=True)) | {"advantage": own}
        table |= {name: its for name, its in scores.columns.items() if len(its) == len(drawn)}
        sizes = ranks.pooled((len(r.prompt.ids), len(r.ids), r.finish_reason == "length") for r in drawn)
        metrics = _length_metrics(sizes) | self._reward_metrics(values, scores) | self._tool_metrics(played, total)
        metrics["frac_reward_zero_std"] = (spreads <= 1e-8).double().mean().item()
        return Round(rollouts, played, metrics, table, sum(prompt + own for prompt, own, _ in sizes))

    def _row(self, origin: str, example: Example) -> Row:
        """Other columns mean nothing to truestep here, and reach the environment as they are."""
        if self._columns.need_prompts and "prompt" not in example:
            raise UserError(f"{origin} has no column 'prompt', only {list(example)}. Add it, with `map` for instance.")
        try:
            row = self._columns.to_row({k: example[k] for k in _MAKE_THE_PROMPT if k in example}, origin, Path(), True)
        except UserError as error:
            raise UserError(f"{origin}: {error}") from error
        return replace(row, columns={name: value for name, value in example.items() if name not in _MAKE_THE_PROMPT})

    def _completions(self, seeded: Sequence[tuple[Row, tuple[int, ...]]], samples: int) -> list[Rollout]:
        prompts = {origin: self._prompt(row) for origin, row in {id(row): row for row, _ in seeded}.items()}
        requests, sampler = [Request(prompts[id(row)], samples, seed) for row, seed in seeded], self._replica.sampler
        return flat(sampler.collect(sampler.submit(requests, self._sampling)))

    def _prompt(self, row: Row) -> Prompt:
        prompt, most = self._replica.renderer.prompt(row), self._config.max_prompt_length
        if isinstance(row.prompt, list) and row.prompt[-1]["role"] == "assistant":
            self._warn_once("A prompt ends in the assistant's message, which is continued. TRL 1.20 begins a new one.")
        if most and len(prompt.ids) > most and not row.images:
            prompt = replace(prompt, ids=prompt.ids[-most:], text=self._tokenizer.decode(prompt.ids[-most:]))
        if len(prompt.ids) >= self._context:
            raise UserError(
                f"{row.origin} has {len(prompt.ids)} tokens, and the model takes {self._context}. Filter such rows "
                "out, or set max_prompt_length."
            )
        return prompt

    def _episodes(self, player: Player, seeded: Sequence[tuple[Row, tuple[int, ...]]], samples: int) -> list[Played]:
        played = [one for group in player.play(seeded, self._sampling, samples, lambda _: []) for one in group]
        failures = [attempt for one in played for attempt in one.attempts if attempt.failure]
        for one in played:
            if (not one.rollout or one.rollout.error) and (failure := one.attempts[-1].failure):
                raise RunFailed(f"{one.attempts[-1]}\n{failure.traceback}".rstrip())
        calls = sum(attempt.kind == "tool" for one in played for attempt in one.attempts)
        if len(failures) == calls > 0 and (failure := failures[0].failure):
            self._warn_once(f"All calls of tools in a round failed. {failures[0].label} {failure.summary}.")
        return played

    def _shown(self, rollout: Rollout, example: Example, instance: Any) -> Completion:
        ids = [token for transcript in rollout.transcripts for token in transcript.completion_ids.tolist()]
        if episode := rollout.episode:
            messages, first = copy.deepcopy(episode.messages), episode.prompt_messages
            return Completion(example, messages[:first], messages[first:], ids, instance)
        text, prompt = self._tokenizer.decode(ids, skip_special_tokens=True), copy.deepcopy(example["prompt"])
        if isinstance(prompt, str):
            return Completion(example, prompt, text, ids)
        if rollout.prompt.row.images:
            prompt = self._with_images(rollout.prompt.row)
        message = {"role": "assistant", "content": text}
        if getattr(self._tokenizer, "response_template", None):
            with suppress(ValueError, TypeError, AttributeError):  # a reply that breaks the format stays plain text
                parsed = self._tokenizer.parse_response(ids, prefix=rollout.prompt.ids.tolist())
                message = parsed | {"content": (parsed.get("content") or "").removesuffix(self._tokenizer.eos_token)}
        return Completion(example, prompt, [message], ids)

    def _with_images(self, row: Row) -> list[Message]:
        """Each message's content is a list of parts, and each image stands in its own."""
        images, messages = map(open_image, row.images), []
        for message in self._replica.renderer.template.messages(row):
            first, *later = text_of(message).split(IMAGE_MARKER)
            parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
            for text in later:
                parts += [{"type": "image", "image": next(images)}, {"type": "text", "text": text}]
            messages.append(message | {"content": [part for part in parts if part.get("text") != ""]})
        return messages

    def _with_advantage(self, rollout: Rollout, advantage: float) -> Rollout:
        is_masked = self._config.mask_truncated_completions and rollout.finish_reason == "length"
        return replace(
            rollout,
            advantages=torch.full_like(rollout.logprobs, advantage),
            trained=rollout.trained & (not is_masked),
            text=self._tokenizer.decode(rollout.ids[-rollout.turn_lengths[-1] :], skip_special_tokens=True),
        )

    def _reward_metrics(self, values: torch.Tensor, scores: Scores) -> dict[str, float]:
        totals = objective.weighted_sum(values, self._rewards.weights)
        metrics, logged = dict[str, torch.Tensor](), defaultdict[str, list[float]](list)
        for name, column in zip(self._rewards.names, values.T, strict=True):
            metrics |= {f"rewards/{name}/mean": column.nanmean(), f"rewards/{name}/std": objective.spread(column, 0)}
        metrics |= {"reward": totals.nanmean(), "reward_std": objective.spread(totals, 0)}
        for name, its in self._ranks.pooled(scores.metrics.items()):
            logged[name] += its
        return {name: value.item() for name, value in metrics.items()} | {k: fmean(its) for k, its in logged.items()}

    def _tool_metrics(self, played: Sequence[Played], episodes: int) -> dict[str, float]:
        if not self._environment.tool_names:
            return {}
        calls = (attempt for one in played for attempt in one.attempts if attempt.kind in ("tool", "mistake"))
        failed = self._ranks.pooled(call.kind == "mistake" or bool(call.failure) for call in calls)
        return {"tools/call_frequency": len(failed) / episodes, "tools/failure_frequency": fmean(failed or [0])}


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value


def _length_metrics(sizes: Sequence[tuple[int, int, bool]]) -> dict[str, float]:
    metrics = {"completions/clipped_ratio": fmean(is_cut for *_, is_cut in sizes)}
    kinds = {"": [own for _, own, _ in sizes], "terminated_": [own for _, own, is_cut in sizes if not is_cut] or [0]}
    for kind, lengths in kinds.items():
        summary = {"mean": fmean(lengths), "min": min(lengths), "max": max(lengths)}
        metrics |= {f"completions/{name}_{kind}length": float(value) for name, value in summary.items()}
    return metrics
