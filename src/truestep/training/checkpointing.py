"""Saves a run's state in its folder, and takes it up again."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from truestep.data.order import DataIterator
from truestep.engines.state import EngineState
from truestep.errors import UserError
from truestep.interfaces import Companion, Engine, Sampler
from truestep.runs.checkpoints import COMPANIONS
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
    companions: dict[str, Any] = field(default_factory=dict)  # the state of each, by name


class Checkpoints:
    def __init__(
        self,
        folder: SharedFolder,
        engine: Engine,
        sampler: Sampler | None,
        data: DataIterator,
        companions: Mapping[str, Companion],
    ) -> None:
        self.folder, self._engine, self._sampler, self._data = folder, engine, sampler, data
        self._companions, self._settings = companions, EngineState(engine, folder.recipe.engine)
        self.state, self._has_resumed = LoopState(), False

    def resume(self) -> int:
        """Loads the newest checkpoint. Returns its step, or 0 if there is none."""
        step = self.restore()
        self.record()
        return step

    def restore(self) -> int:
        """As `resume`, but that step's line of metrics is left to be recorded, as an evaluation may add to it."""
        state = LoopState(**self.folder.on_main(RunFolder.restore, self._load) or {})
        if state.step and self._sampler:
            self._sampler.load_weights(self._engine.weights(), version=state.step)
        self._settings.restore(state.tokens_per_pass, state.loss_scale)
        for name in self._companions.keys() & state.companions:
            self._companions[name].restore(state.companions[name])
        self.state = replace(state, rows_taken=0) if "data.train" in self.folder.changed else state
        self._data.position, self._has_resumed = self.state.rows_taken, True
        return state.step

    def commit(self, step: int, line: dict[str, Any]) -> None:
        """What later steps take from the data is then no part of this one's checkpoint."""
        companions = {name: companion.state() for name, companion in self._companions.items()}
        self.state = LoopState(step, self._data.position, line, *self._settings.state(), companions)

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
        writers = [self._engine.save_weights, self._engine.save_optimizer]
        writers += [self._save_companions] if self._companions else []
        self.folder.on_main(lambda run, *write: run.save_checkpoint(asdict(self.state), *write), *writers)

    def _save_companions(self, folder: Path) -> None:
        for name, companion in self._companions.items():
            companion.save(folder / name)

    def _load(self, checkpoint: Path) -> None:
        """A companion that the recipe has gained since then starts afresh."""
        with ExitStack() as loading:  # each one's turn comes on every rank, even where an earlier one has failed
            for name, companion in self._companions.items():
                if (folder := checkpoint / COMPANIONS / name).is_dir():
                    loading.callback(companion.load, folder)
            self._engine.load(checkpoint)
