"""The loop: each step, and the hooks that time, record, evaluate, save and stop around it. Every rank runs it."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from truestep.errors import Interrupted, RunFailed, Unsavable
from truestep.metrics.gap import apart_from_staleness
from truestep.metrics.warning_signs import GapAlarm, WarningSigns
from truestep.records import Group
from truestep.rollouts.reporting import Report, summarise, token_counts
from truestep.runs.displays import Displays
from truestep.runs.folder import RunFolder
from truestep.system.devices import dtype_name
from truestep.system.signals import StopSignals
from truestep.training.components import Components
from truestep.training.evaluation import evaluate
from truestep.training.step import Hooks, on_policy_step, supervised_step

logger = logging.getLogger(__name__)

_TIMED = {
    "rendering": "render_seconds",
    "sampling": "sample_seconds",
    "scoring": "score_seconds",
    "updating": "update_seconds",
    "syncing": "sync_seconds",
}


class Timer:
    """Of one step. A phase lasts until the next begins."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float, syncing=0.0)
        self._phase, self._since = "", time.perf_counter()

    def begin(self, phase: str) -> None:
        now = time.perf_counter()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def stop(self) -> dict[str, float]:
        self.begin("")
        timed = {metric: self._seconds[phase] for phase, metric in _TIMED.items() if phase in self._seconds}
        return timed | {"step_seconds": sum(timed.values())}


class Loop(Hooks):
    def __init__(self, parts: Components, signals: StopSignals) -> None:
        self._parts, self._signals, self._checkpoints = parts, signals, parts.checkpoints
        self._folder, self._total_steps = parts.checkpoints.folder, parts.plan.total_steps
        recipe, done = self._folder.recipe, self._checkpoints.restore()
        if done == self._total_steps:
            logger.info("It has no step left to take. To train further, raise steps or epochs.")
        ignores_supports = recipe.rollout.truncates and not recipe.rollout.replay
        alarm = GapAlarm(
            dtype_name(parts.dtype), recipe.rollout.temperature, ignores_supports, bool(recipe.vllm_sampler)
        )
        signs = WarningSigns(parts.reward_weights, recipe.algorithm.learns_from_rewards)
        self._watchers, self._timer = (alarm, signs), Timer()
        self._displays = Displays(self._folder.path, recipe, self._total_steps, done, parts.ranks.is_main)
        self._unstoppable = contextlib.ExitStack()  # from a step's first update until the step is whole
        self._is_between_steps = False  # the weights are then no step's, and must not be saved

    def run(self) -> None:
        take_step = on_policy_step if self._parts.recipe.samples else supervised_step
        with self._displays.opened(), self._saving_at_a_stop():
            self._after_step(done := self._checkpoints.state.step)
            for step in range(done + 1, self._total_steps + 1):
                self._timer = Timer()
                with self._unstoppable:
                    take_step(self._parts, step, self)
                self._checkpoints.add_metrics(self._timer.stop())
                self._after_step(step)

    def phase(self, name: str) -> None:
        self._timer.begin(name)
        self._displays.progress.phase(name)

    def before_update(self) -> None:
        self._unstoppable.enter_context(self._signals.deferred())
        self._is_between_steps = True

    def after_update(self, step: int, groups: list[Group], metrics: dict[str, float]) -> None:
        self.before_update()  # a step with no gradient has had none
        parts = self._parts
        self._timer.begin("scoring" if parts.recipe.samples else "rendering")
        report = (
            parts.rollouts.report(groups, step)
            if parts.recipe.samples
            else Report(token_counts(parts.ranks.pooled(map(summarise, groups))))
        )
        line = {"step": step, "epoch": parts.data.position / len(parts.data.rows), "lr": parts.lr_at(step)}
        line |= report.metrics | apart_from_staleness(metrics, report.fresh_gap) | self._timer.stop()
        self._folder.on_main(lambda run: report.samples and run.logs.write_samples(step, report.samples))
        self._checkpoints.commit(step, line)
        self._is_between_steps = False
        self._unstoppable.close()
        for watcher in self._watchers:
            parts.ranks.locally(partial(watcher.watch, step, line))

    def _after_step(self, step: int) -> None:
        is_last, every = step == self._total_steps, self._parts.recipe.eval.every
        is_due = step == 0 or is_last or (every and step % every == 0)
        if self._parts.plan.data.eval and is_due and "eval_rows" not in self._checkpoints.state.line:
            self._evaluate(step)
        if len(line := self._checkpoints.state.line) > 1:
            self._checkpoints.record()
            self._displays.show(line)
        if is_last or (step and self._folder.on_main(lambda run: run.checkpoint_due(step))):
            self._save(step)
        self._displays.refresh()

    def _evaluate(self, step: int) -> None:
        def record(run: RunFolder, save_weights: Callable[[Path], None]) -> int:
            for name, lines in evaluation.samples.items():
                if lines:
                    run.logs.write_samples(step, lines, eval_set=name)
            run.save_if_best(step, evaluation.score, save_weights)
            return run.score_era(step)

        self.phase("evaluating")
        if step and self._parts.recipe.rewards and not self._parts.recipe.samples:  # no step has done so
            self._parts.sampler.load_weights(self._parts.engine.weights(), version=step)
        evaluation = evaluate(self._parts, step)
        with self._signals.deferred():
            era = self._folder.on_main(record, self._parts.engine.save_weights)
            self._checkpoints.add_metrics(evaluation.metrics | ({"eval_era": era} if era else {}))

    def _save(self, step: int) -> None:
        self.phase("saving")
        with self._signals.deferred():
            self._checkpoints.save(step)

    @contextlib.contextmanager
    def _saving_at_a_stop(self) -> Iterator[None]:
        try:
            yield
        except Unsavable:
            raise
        except (Interrupted, Exception) as error:
            step = self._checkpoints.state.step
            if step and not self._is_between_steps and self._parts.ranks.all_raised(error):
                with contextlib.suppress(RunFailed):  # a full disk, which is no news, or less important than the cause
                    self._save(step)
                    logger.info(f"Step {step} is saved.")
            raise
