"""`log_completions`: the last round's completions, in the terminal, in a Parquet file and in the trackers' tables."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from truestep.compat.trl.config import GRPOConfig
from truestep.data.messages import text_of
from truestep.messages import plain

_TRACKERS = ("wandb", "trackio")


def log_completions(parts: Sequence[Mapping[str, list[Any]]], name: str, step: int, config: GRPOConfig) -> None:
    """`parts` are the processes' columns."""
    import pandas as pd

    frame = pd.concat([pd.DataFrame(part) for part in parts], ignore_index=True).map(_cell)
    frame = frame.rename(columns={"step": "logged_step"})
    frame.insert(0, "step", step)
    (folder := Path(str(config.output_dir), "completions")).mkdir(exist_ok=True)
    frame.astype({column: str for column, kind in frame.dtypes.items() if kind.kind == "O"}).to_parquet(
        folder / f"{name}_{step:05d}.parquet"
    )
    if len(shown := frame.drop(columns="step")[: config.num_completions_to_print]):
        table = Table(
            *(Column(Text(plain(str(column)))) for column in shown.columns), title=f"Step {step}", show_lines=True
        )
        for row in shown.itertuples(index=False):
            table.add_row(*(Text(f"{cell:.3g}" if isinstance(cell, float) else plain(str(cell))) for cell in row))
        Console().print(table)
    if config.log_unique_prompts or config.wandb_log_unique_prompts:
        frame = frame.drop_duplicates("prompt")
    for package in _TRACKERS:
        tracker: Any = sys.modules.get(package)  # which its callback has imported
        if package in (config.report_to or ()) and tracker and getattr(tracker, "run", True):
            tracker.log({name: tracker.Table(dataframe=frame)})


def _cell(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(message, dict) and "role" in message for message in value):
        return "\n".join(map(_line, value))
    return value


def _line(message: dict[str, Any]) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False, default=str) if message.get("tool_calls") else ""
    parts = message.get("content") or ""
    parts = parts if isinstance(parts, str) else [{"text": part.get("text") or "<image>"} for part in parts]
    return f"{message['role']}: {text_of({'content': parts})}{calls}"
