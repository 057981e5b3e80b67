"""Copies of the metrics for TensorBoard and Weights & Biases. A tracker's failure never ends a run."""

import json
import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from truestep.system import disk
from truestep.system.deadline import within

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 60.0
"""A tracker that takes longer to start, to log one line or to close is given up."""


class _TensorBoard:
    def __init__(self, folder: Path, config: Mapping[str, Any], done_steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard", purge_step=done_steps)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """W&B cannot forget steps, so a file remembers the run's id and how far it got, and nothing is sent twice."""

    def __init__(self, folder: Path, config: Mapping[str, Any], done_steps: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._path = folder / "wandb" / "position.json"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        position = json.loads(self._path.read_text()) if self._path.exists() else {}
        self._id: str = position.get("id") or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        self._remember(position.get("step", -1), position.get("keys", []))
        settings = wandb.Settings(console="off", silent=True, login_timeout=PATIENCE_SECONDS / 2)
        if hasattr(settings, "finish_timeout"):  # before 0.27, only our own deadline ends a slow upload
            settings.finish_timeout = PATIENCE_SECONDS
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "truestep"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            id=self._id,
            dir=folder,
            config=dict(config),
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        self._run.define_metric("*", step_metric="step")
        if not self._run.offline and self._run.url:
            logger.info("Weights & Biases: %s", self._run.url)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if step < self._step:
            return
        # A step that comes again may have gained an evaluation.
        sent = self._keys if step == self._step else []
        if new := {key: value for key, value in values.items() if key not in sent}:
            self._run.log({"step": step} | new)
            self._remember(step, [*sent, *new])

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

    def _remember(self, step: int, keys: list[str]) -> None:
        self._step, self._keys = step, keys
        disk.write_durably(self._path, json.dumps({"id": self._id, "step": step, "keys": keys}))


_Tracker = _TensorBoard | _WeightsAndBiases

# Each name is also that of the module to import and of the extra that installs it.
_KINDS: dict[str, Callable[[Path, Mapping[str, Any], int], _Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
}


def missing_trackers(names: Sequence[str]) -> list[str]:
    """One message for each tracker that is not installed."""
    return [
        f"log.trackers names {name}, which is not installed; {_how_to_install(name)}"
        for name in dict.fromkeys(names)
        if not _is_installed(name)
    ]


class Trackers:
    """The trackers of one run. One that fails or hangs is dropped, with one warning."""

    def __init__(self, names: Sequence[str], folder: Path, config: Mapping[str, Any], done_steps: int) -> None:
        self._starters = {name: partial(_KINDS[name], folder, config, done_steps) for name in names}
        self._active: dict[str, _Tracker] = {}

    def __enter__(self) -> Self:
        for name, start in self._starters.items():
            try:
                self._active[name] = within(PATIENCE_SECONDS, start)
            except Exception as error:
                _warn(name, "start", error)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        while self._active:
            name, tracker = self._active.popitem()
            try:
                within(PATIENCE_SECONDS, partial(tracker.close, kind is not None))
            except Exception as error:
                _warn(name, "close", error)

    def log(self, line: Mapping[str, Any]) -> None:
        values = {key: value for key, value in line.items() if key != "step" and isinstance(value, int | float)}
        for name, tracker in list(self._active.items()):
            try:
                within(PATIENCE_SECONDS, partial(tracker.log, line["step"], values))
            except Exception as error:
                _warn(name, f"log step {line['step']}", error)
                del self._active[name]
                with suppress(Exception):
                    within(PATIENCE_SECONDS, partial(tracker.close, True))


def _is_installed(name: str) -> bool:
    # A folder called `wandb` in the working directory is found too, as a namespace package with no origin.
    spec = find_spec(name)
    return spec is not None and spec.origin is not None


def _how_to_install(name: str) -> str:
    return f'run `pip install ".[{name}]"` in a clone of truestep, or `pip install {name}`'


def _warn(name: str, action: str, error: Exception) -> None:
    remedy = f"; {_how_to_install(name)}" if isinstance(error, ImportError) else ""
    cause = f"{type(error).__name__}: {error}"
    logger.warning("The %s tracker failed to %s (%s)%s. metrics.jsonl is not affected.", name, action, cause, remedy)
