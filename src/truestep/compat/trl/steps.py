"""What truestep does within one call of `train` or `evaluate`: it samples, scores, differentiates and measures."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

from transformers import TrainerState

from truestep.compat.trl.config import GRPOConfig
from truestep.compat.trl.order import Example, Order, micro_batches
from truestep.compat.trl.replica import Replica
from truestep.compat.trl.rounds import Round, Rounds, Table
from truestep.compat.trl.update import MicroBatch, Outputs, Updater
from truestep.metrics.gap import gap_metrics
from truestep.metrics.warning_signs import GapAlarm, WarningSigns
from truestep.models.packing import by_group
from truestep.recipes.recipe import Recipe
from truestep.records import Group, Rollout
from truestep.rollouts.reporting import Report, Reporter, SampleLine, episode_metrics, outcome_means, summarise
from truestep.system.devices import dtype_name
from truestep.system.ranks import Ranks
from truestep.training.loop import Timer
from truestep.training.update import BadUpdates

_EVALUATION = 0  # in seeds, where training counts from 1


class Means:
    """Of TRL's metrics since the last log."""

    def __init__(self) -> None:
        self._values: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def add(self, metrics: dict[str, float], weight: float = 1) -> None:
        for name, value in metrics.items():
            self._values[name] += [] if math.isnan(value) else [(value, weight)]

    def take(self) -> dict[str, Any]:
        values, self._values = self._values, defaultdict(list)
        return {name: fmean(*zip(*its, strict=True)) if its else None for name, its in values.items()}


class Steps:
    def __init__(
        self,
        replica: Replica,
        rounds: Rounds,
        reward_weights: Mapping[str, float],
        recipe: Recipe,
        config: GRPOConfig,
        ranks: Ranks,
    ) -> None:
        self.replica, self._config, self._ranks, sampling = replica, config, ranks, recipe.rollout
        self._rounds = rounds
        self._updater, self._bad_updates = Updater(replica, recipe, config, ranks), BadUpdates("learning_rate")
        vocabulary = replica.model.vocabulary
        drawable = vocabulary.size - len(vocabulary.banned)
        self._reporter = Reporter(recipe.log, replica.renderer.tokenizer, drawable, sampling.truncates, ranks)
        ignores_supports = sampling.truncates and not sampling.replay
        alarm = GapAlarm(dtype_name(replica.model.dtype), sampling.temperature, ignores_supports)
        self._watchers = alarm, WarningSigns(reward_weights)
        self._batches: list[MicroBatch] = []  # of the round that is being trained on
        self.means, self.table = Means(), Table()

    def train(self, order: Order, places: Sequence[int], state: TrainerState, timer: Timer, attempt: int) -> Report:
        """Leaves one optimizer step's gradient on the live weights. `places` are its micro-steps within the epoch."""
        config, per_round, epoch = self._config, order.micro_steps_per_round, int(state.epoch or 0)
        needs_old = config.gradient_accumulation_steps % per_round != 0
        self.replica.refresh(state.global_step)
        batches, rounds, at_start = list[MicroBatch](), list[Round](), dict[Rollout, Any]()
        for place in places:
            if place % per_round == 0 or not self._batches:  # also after a resume in the middle of a round
                timer.begin("sampling")
                rows, seed = order.rows(epoch, place // per_round), (config.seed, 1 + attempt, state.global_step, place)
                played = self._rounds.play(rows, config.num_generations, seed, state, timer.begin)
                timer.begin("updating")
                rollouts = [replace(one, group=one.group + len(rounds) * len(rows)) for one in played.rollouts]
                rollouts, outputs = self._updater.with_fixed_logprobs(rollouts, needs_old)
                self._batches, at_start = self._cut(rollouts, place - place % per_round), at_start | dict(outputs)
                rounds.append(replace(played, rollouts=rollouts))
            batches.append(self._batches[place % len(self._batches)])
        timer.begin("updating")
        update = self._updater.backward(batches)
        self._bad_updates.watch(update.grad_norm)

        timer.begin("scoring")
        for metrics in (*(one.metrics for one in rounds), *self._updater.measures(batches, update.outputs)):
            self.means.add(metrics)
        state.num_input_tokens_seen += sum(one.tokens for one in rounds)
        is_finite = math.isfinite(update.grad_norm)
        line = {"loss": update.loss, "grad_norm": update.grad_norm, "updates": int(is_finite)}
        report = self._report(rounds, at_start if needs_old else update.outputs) if rounds else Report({})
        report.metrics.update(line | {"skipped_updates": int(not is_finite)})
        for watcher in self._watchers if rounds else ():
            watcher.watch(state.global_step + 1, report.metrics)
        timer.begin("updating")  # the optimizer's turn
        return report

    def evaluate(
        self, name: str, dataset: Iterable[Example], state: TrainerState
    ) -> tuple[dict[str, Any], Table, Report]:
        """TRL's metrics, its last table, and truestep's report. A round weighs by its rows."""
        config, means, own_means, lines, rows = self._config, Means(), Means(), list[SampleLine](), 0
        table: Table = {}
        samples = config.num_generations_eval or config.num_generations
        size = max(config.generation_batch_size or 1, config.per_device_eval_batch_size * self._ranks.size) // samples
        self.replica.refresh(state.global_step)
        for examples in _batched(((f"{name}[{at}]", one) for at, one in enumerate(dataset)), max(1, size)):
            played = self._rounds.play(examples, samples, (config.seed, _EVALUATION, rows), state)
            rollouts, _ = self._updater.with_fixed_logprobs(played.rollouts, old=False)
            tokens = self._ranks.total(sum(int(one.trained.sum()) for one in rollouts))
            update = self._updater.forward(batch := MicroBatch(rollouts, max(1, tokens) / self._ranks.size))
            (measures,) = self._updater.measures([batch], update.outputs)
            means.add({"loss": update.loss} | played.metrics | measures, len(examples))
            own_means.add(outcome_means(self._ranks.pooled(summarise(rollouts))), len(examples))
            lines = lines or self._reporter.sample_lines(_groups(rollouts))
            rows, table = rows + len(examples), played.table
        return means.take(), table, Report(own_means.take() | {"rows": rows}, lines)

    def _cut(self, rollouts: list[Rollout], first: int) -> list[MicroBatch]:
        tokens = max(1, self._ranks.total(sum(int(rollout.trained.sum()) for rollout in rollouts)))
        batches = micro_batches(rollouts, first, self._config)
        return [MicroBatch(batch, tokens / len(batches) / self._ranks.size) for batch in batches]

    def _report(self, rounds: Sequence[Round], at_start: Outputs) -> Report:
        ranks, self.table = self._ranks, rounds[-1].table
        rollouts = [rollout for one in rounds for rollout in one.rollouts]
        signals = ranks.pooled(
            (r.group, r.advantages is not None and bool(r.advantages[r.trained].any())) for r in rollouts
        )
        metrics = self._reporter.metrics(groups := _groups(rollouts), [])
        metrics["unscored"] = ranks.total(sum(rollout.reward is None for rollout in rollouts))
        metrics["no_signal_share"] = 1 - len({group for group, has in signals if has}) / len(dict(signals))
        metrics |= episode_metrics([played for one in rounds for played in one.played], ranks)
        metrics |= gap_metrics(list(at_start), [output.logprobs for output in at_start.values()], ranks)
        return Report(metrics, self._reporter.sample_lines(groups))


def _groups(rollouts: Sequence[Rollout]) -> list[Group]:
    return [[rollouts[index] for index in group] for group in by_group(rollouts)]


def _batched(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(items, size)), [])
