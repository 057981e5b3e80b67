"""What a run shows on standard error: its progress."""

import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from truestep.messages import duration, plain, print_line
from truestep.metrics.measures import MEASURES

_STEPS_IN_ESTIMATE = 50


class Progress:
    """A live display on a terminal. Elsewhere (a pipe, a notebook), one plain line per step and per evaluation."""

    def __init__(self, total_steps: int, done_steps: int) -> None:
        self._total, self._done = total_steps, done_steps
        self._phase = self._figures = ""
        self._durations: deque[float] = deque(maxlen=_STEPS_IN_ESTIMATE)
        self._last_line_at = monotonic()
        self._seconds_left: float | None = None
        self._live: Live | None = None

    def __enter__(self) -> Self:
        console = Console(file=sys.stderr, force_jupyter=False, markup=False, highlight=False, soft_wrap=True)
        if sys.stderr.isatty() and console.is_interactive:
            self._live = Live(
                console=console,
                get_renderable=self._display,
                refresh_per_second=2,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live is None:
            return
        with suppress(OSError):
            self._live.stop()
        self._live = None
        if self._figures:
            print_line(_join(self._position(), self._figures))

    def phase(self, name: str) -> None:
        self._phase = name

    def show(self, line: Mapping[str, Any]) -> None:
        """Takes one line of metrics."""
        elapsed = monotonic() - self._last_line_at
        self._last_line_at += elapsed
        if line["step"] > self._done:
            self._done, self._figures = line["step"], _step_figures(line)
            self._durations.append(elapsed)
            self._seconds_left = (self._total - self._done) * sum(self._durations) / len(self._durations)
            if self._live is None:
                print_line(_join(self._position(), self._figures, self._time_left()))
            else:
                with suppress(OSError):
                    self._live.refresh()
        if figures := _evaluation_figures(line):
            print_line(_join(f"eval at step {line['step']}", figures))

    def _position(self) -> str:
        return f"step {self._done}/{self._total}"

    def _time_left(self) -> str:
        return f"{duration(self._seconds_left)} left" if self._seconds_left else ""

    def _display(self) -> Group:
        row = Table.grid(padding=(0, 2))
        row.add_row(
            Text(self._position(), style="bold"),
            ProgressBar(self._total, self._done, width=28, complete_style="blue"),
            Text(self._time_left()),
            Text(plain(self._phase), style="dim"),
        )
        return Group(row, Text(self._figures, no_wrap=False, overflow="fold"))


def _join(*parts: str) -> str:
    return "  ".join(part for part in parts if part)


def _figure(template: str, value: float | None) -> str:
    return "" if value is None else template.format(value)


def _step_figures(line: Mapping[str, Any]) -> str:
    # A policy-gradient loss hovers around 0 and says nothing about progress; the other methods' losses do.
    loss_matters = line.get("reward_mean") is None or line.get("divergence") is not None
    tokens, seconds = line.get("completion_tokens"), line.get("step_seconds")
    gap = line.get("logp_diff_choice_abs_mean")
    return _join(
        _figure("loss {:.4g}", line.get("loss") if loss_matters else None),
        _figure("reward {:.3f}", line.get("reward_mean")),
        _figure("spread {:.3f}", line.get("reward_std")),
        _figure("accuracy {:.0%}", line.get("preference_accuracy")),
        _figure("no signal {:.0%}", line.get("no_signal_share")),
        _figure("log-prob gap {:.1e}", line.get("logp_diff_abs_mean") if gap is None else gap),
        _figure("{:,.0f} tokens/s", tokens / seconds if tokens and seconds else None),
    )


def _evaluation_figures(line: Mapping[str, Any]) -> str:
    estimates = [
        f"{measure.name} {line[measure.held_out]:.3f}" + _figure(" +/- {:.3f}", line.get(measure.held_out_error))
        for measure in MEASURES
        if line.get(measure.held_out) is not None
    ]
    sets = [
        f"{key.removeprefix('eval_reward_mean/set/')} {value:.3f}"
        for key, value in line.items()
        if key.startswith("eval_reward_mean/set/") and value is not None
    ]
    rows, unscored = line.get("eval_rows"), line.get("eval_unscored") or None
    return _join(*estimates, *sets, _figure("{:,.0f} rows", rows), _figure("{:,.0f} unscored", unscored))
