"""Saves a run's state in its folder, and takes it up again."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from truestep.data.order import DataIterator
from truestep.errors import UserError
from truestep.interfaces import Engine, Sampler
from truestep.runs.folder import RunFolder
from truestep.runs.shared import SharedFolder


@dataclass(frozen=True)
class LoopState:
    """The last whole step. With the engine's state, it is all that an exact resume needs. A manifest stores it."""

    step: int = 0
    rows_taken: int = 0
    line: dict[str, Any] = field(default_factory=lambda: {"step": 0})  # of metrics, perhaps still to be recorded
    tokens_per_pass: int | None = None  # if running out of memory has lowered it
    loss_scale: tuple[float, int] | None = None  # in fp16: its value, and the updates at that value


class Checkpoints:
    def __init__(self, folder: SharedFolder, engine: Engine, sampler: Sampler | None, data: DataIterator) -> None:
        self.folder, self._engine, self._sampler, self._data = folder, engine, sampler, data
        self.state, self._has_resumed, self._first_budget = LoopState(), False, engine.tokens_per_pass

    def resume(self) -> int:
        """Loads the newest checkpoint. Returns its step, or 0 if there is none."""
        step = self.restore()
        self.record()
        return step

    def restore(self) -> int:
        """As `resume`, but that step's line of metrics is left to be recorded, as an evaluation may add to it."""
        state = LoopState(**self.folder.on_main(RunFolder.restore, self._engine.load) or {})
        if state.step and self._sampler:
            self._sampler.load_weights(self._engine.weights(), version=state.step)
        if state.tokens_per_pass and self.folder.recipe.engine.tokens_per_pass == "auto":
            self._engine.tokens_per_pass = min(state.tokens_per_pass, self._first_budget)
        if state.loss_scale and (scale := self._engine.loss_scale).adapts:
            scale.value, scale.clean_updates = state.loss_scale
        self.state = replace(state, rows_taken=0) if "data.train" in self.folder.changed else state
        self._data.position, self._has_resumed = self.state.rows_taken, True
        return state.step

    def commit(self, step: int, line: dict[str, Any]) -> None:
        """What later steps take from the data is then no part of this one's checkpoint."""
        budget, scale = self._engine.tokens_per_pass, self._engine.loss_scale
        lowered = budget if budget < self._first_budget else None
        in_fp16 = (scale.value, scale.clean_updates) if scale.adapts else None
        self.state = LoopState(step, self._data.position, line, lowered, in_fp16)

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        self.state = replace(self.state, line=self.state.line | metrics)

    def record(self) -> None:
        """Writes the last step's line of metrics, if it has any."""
        if len(self.state.line) > 1:
            self.folder.on_main(lambda run: run.logs.write_metrics(self.state.line))

    def save(self, step: int) -> None:
        if not self._has_resumed or step < self.state.step:
            raise UserError("Call checkpoints.resume() before the first step, and count on from the step it returns.")
        if step > self.state.step:  # in a loop of one's own
            self.commit(step, {"step": step})
        writers = self._engine.save_weights, self._engine.save_optimizer
        self.folder.on_main(lambda run, *write: run.save_checkpoint(asdict(self.state), *write), *writers)
