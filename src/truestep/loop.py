"""The loop: sample, score, learn, record. Every rank runs it."""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from truestep.data.row import Row
from truestep.errors import Interrupted, RunFailed, Unsavable
from truestep.evaluation import evaluate
from truestep.exactness import GapAlarm, apart_from_staleness
from truestep.launch.devices import dtype_name
from truestep.launch.signals import StopSignals
from truestep.learning import Learner
from truestep.parts import Parts
from truestep.runs.displays import Displays, NoDisplays
from truestep.runs.shared import SharedFolder
from truestep.sources.interface import Cursor, Source
from truestep.warning_signs import WarningSigns

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Position:
    """The last whole step. With the engine's state, it is all that an exact resume needs."""

    step: int = 0
    rows_taken: int = 0
    line: dict[str, Any] = field(default_factory=lambda: {"step": 0})  # of metrics, perhaps still to be recorded
    tokens_per_pass: int | None = None  # if running out of memory has lowered it
    loss_scale: tuple[float, int] | None = None  # in fp16: its value, and the updates at that value


class Loop:
    def __init__(
        self,
        parts: Parts,
        source: Source,
        train_rows: Sequence[Row],
        eval_sets: Mapping[str, Sequence[Row]],
        folder: SharedFolder,
        signals: StopSignals,
        total_steps: int,
    ) -> None:
        self._engine, self._sampler, self._source, self._ranks = parts.engine, parts.sampler, source, parts.ranks
        self._train_rows, self._eval_sets, self._total_steps = train_rows, eval_sets, total_steps
        self._recipe, self._folder, self._signals = folder.recipe, folder, signals
        rollout = self._recipe.rollout
        dtype = dtype_name(parts.dtype)
        self._learner = Learner(parts.engine, parts.algorithm, self._recipe.algorithm, parts.ranks)
        ignores_supports, is_served = rollout.truncates and not rollout.replay, bool(self._recipe.vllm_sampler)
        self._watchers = GapAlarm(dtype, rollout.temperature, ignores_supports, is_served), WarningSigns()
        self._first_budget = parts.engine.tokens_per_pass
        self._weights_are_between_steps = False
        self._position = self._restore()
        done = self._position.step
        self._displays = Displays(folder.path, self._recipe, total_steps, done) if parts.ranks.leads else NoDisplays()

    def run(self) -> None:
        with self._displays:
            try:
                self._record()
                while self._position.step < self._total_steps:
                    self._step(self._position.step + 1)
                    self._record()
            except Unsavable:
                raise
            except (Interrupted, Exception) as error:
                if self._ranks.all_raised(error):
                    self._keep_last_whole_step()
                raise

    def _step(self, step: int) -> None:
        start, lr = time.perf_counter(), self._recipe.optimizer.lr_at(step)
        cursor = Cursor(self._train_rows, self._recipe.seed, self._recipe.data.shuffle, self._position.rows_taken)
        batch = self._source.collect(step, cursor, self._displays.phase)

        self._displays.phase("updating")
        collected = time.perf_counter()
        with contextlib.ExitStack() as to_the_end_of_the_step:

            def before_update() -> None:
                to_the_end_of_the_step.enter_context(self._signals.deferred())
                self._weights_are_between_steps = True

            learned = self._learner.learn(batch.groups, lr, before_update)
            before_update()
            end = time.perf_counter()

            line = {
                "step": step,
                "epoch": cursor.position / len(self._train_rows),
                "lr": lr,
                **batch.metrics,
                **apart_from_staleness(learned, batch.fresh_gap),
            }
            line |= {"update_seconds": end - collected, "sync_seconds": 0.0, "step_seconds": end - start}
            if batch.samples:
                self._folder.write_samples(step, batch.samples)
            self._position = Position(step, cursor.position, line, *self._engine_state())
            self._weights_are_between_steps = False
        for watcher in self._watchers:
            self._ranks.locally(partial(watcher.watch, step, line))
        if self._recipe.samples:
            self._update_sampler()

    def _engine_state(self) -> tuple[int | None, tuple[float, int] | None]:
        budget, scale = self._engine.tokens_per_pass, self._engine.loss_scale
        lowered = budget if budget < self._first_budget else None
        return lowered, (scale.value, scale.clean_updates) if scale.adapts else None

    def _update_sampler(self) -> None:
        """After the step is whole, so that a server's failure, or a stop during the wait for it, loses nothing."""
        start, line = time.perf_counter(), self._position.line
        self._sampler.load_weights(self._engine.weights(), version=self._position.step)
        seconds = time.perf_counter() - start
        timings = {"sync_seconds": seconds, "step_seconds": line["step_seconds"] + seconds}
        self._position = replace(self._position, line=line | timings)

    def _record(self) -> None:
        step = self._position.step
        is_last, every = step == self._total_steps, self._recipe.eval.every
        is_due = step == 0 or is_last or (every and step % every == 0)
        if self._eval_sets and is_due and "eval_rows" not in self._position.line:
            self._evaluate(step)
        if len(self._position.line) > 1:
            self._folder.write_metrics(self._position.line)
            self._displays.show(self._position.line)
        if is_last or (step and self._folder.checkpoint_due(step)):
            self._save()
        self._displays.refresh()

    def _evaluate(self, step: int) -> None:
        self._displays.phase("evaluating")
        evaluation = evaluate(self._source, self._eval_sets, step, self._recipe)
        era = {"eval_era": number} if (number := self._folder.score_era(step)) else {}
        with self._signals.deferred():
            for name, lines in evaluation.samples.items():
                if lines:
                    self._folder.write_samples(step, lines, eval_set=name)
            self._folder.save_if_best(step, evaluation.score, self._engine.save_weights)
            self._position = replace(self._position, line=self._position.line | evaluation.metrics | era)

    def _save(self) -> None:
        self._displays.phase("saving")
        with self._signals.deferred():
            self._folder.save_checkpoint(asdict(self._position), self._engine.save_weights, self._engine.save_optimizer)

    def _keep_last_whole_step(self) -> None:
        if self._position.step and not self._weights_are_between_steps:
            with contextlib.suppress(RunFailed):  # a full disk, which is no news, or less important than the cause
                self._save()
                logger.info(f"Step {self._position.step} is saved.")

    def _restore(self) -> Position:
        position = Position(**self._folder.restore(self._engine.load) or {})
        if position.step and self._recipe.samples:
            self._sampler.load_weights(self._engine.weights(), version=position.step)
        if position.step == self._total_steps:
            logger.info("It has no step left to take. To train further, raise steps or epochs.")
        if position.tokens_per_pass and self._recipe.engine.tokens_per_pass == "auto":
            self._engine.tokens_per_pass = min(position.tokens_per_pass, self._first_budget)
        if position.loss_scale and (scale := self._engine.loss_scale).adapts:
            scale.value, scale.clean_updates = position.loss_scale
        return replace(position, rows_taken=0) if "data.train" in self._folder.changed else position
