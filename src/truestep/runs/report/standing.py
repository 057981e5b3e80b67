"""Where a run stands, in words."""

from dataclasses import dataclass

from truestep.messages import plain
from truestep.metrics.history import number
from truestep.runs.checkpoints import exported_step
from truestep.runs.report.reading import Run
from truestep.runs.status import Status

_LONGEST_REASON = 2000
_LEAST_PATIENCE_SECONDS = 600
_RESUME = "Run the same command to resume."


@dataclass(frozen=True)
class Standing:
    state: str
    label: str
    detail: str
    patience_seconds: int
    """A running run's page that is older than this may have been left behind."""


def standing(run: Run, status: Status) -> Standing:
    total, state = status.total_steps or number(run.settings.get("steps")), status.state
    if state == "unknown" and run.last_step == (total or exported_step(run.folder / "model")):
        state = "finished"  # the first release wrote no status
    step = f"step {run.last_step:,}" + (f" of {total:,}" if total else "")
    label, detail = {
        "running": (f"Running at {step}", ""),
        "finished": (f"Finished at {step}", ""),
        "stopped": (f"Stopped by {status.reason} after {step}", _RESUME),
        "failed": (f"Failed after {step}", status.reason[:_LONGEST_REASON]),
        "killed": (
            f"Killed after {step}",
            "Its process is gone and left no word, as after kill -9, a lack of memory or a power cut (or this folder "
            f"is a copy of a running run's). {_RESUME}",
        ),
        "unknown": (f"Not running, at {step}", "The run did not record how it ended."),
    }[state]
    slowest = sum(max(run.values(metric), default=0) for metric in ("step_seconds", "eval_seconds"))
    return Standing(state, plain(label), plain(detail), round(max(_LEAST_PATIENCE_SECONDS, 5 * slowest)))
