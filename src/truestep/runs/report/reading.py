"""Reads run folders, which may be in the middle of being written."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from truestep.errors import UserError
from truestep.messages import plain
from truestep.metrics.history import History, number
from truestep.runs.logs import read_lines


@dataclass(frozen=True)
class Run(History):
    name: str
    folder: Path
    settings: Mapping[str, Any]
    """`recipe.yaml`, under dotted keys."""
    facts: Mapping[str, Any]
    """`run.json`, under dotted keys."""

    @property
    def rewards(self) -> list[Mapping[str, Any]]:
        listed = self.settings.get("rewards")
        return [one if isinstance(one, dict) else {"fn": one} for one in listed] if isinstance(listed, list) else []

    @property
    def reward_weights(self) -> dict[str, Any]:
        """By name. The first release recorded none, so of its runs only the weightless are listed."""
        prefix = "reward_weights."
        recorded = {key.removeprefix(prefix): weight for key, weight in self.facts.items() if key.startswith(prefix)}
        weightless = (one for one in self.rewards if one.get("weight") == 0)
        names = (one.get("name") or re.split("[: ]", str(one.get("fn")))[-1].strip("<>") for one in weightless)
        return recorded or dict.fromkeys(map(str, names), 0)


def rounded(value: Any, digits: int) -> float | None:
    """Significant digits are enough to draw with, and keep the page small."""
    return None if number(value) is None else float(f"{value:.{digits}g}")


def read_runs(folders: Sequence[Path]) -> list[Run]:
    for folder in folders:
        if not any(os.path.isfile(folder / name) for name in ("run.json", "metrics.jsonl")):
            raise UserError(f"{folder} is not a run: it has no run.json or metrics.jsonl; name a run's `output` folder")
    distinct = list(dict.fromkeys(folder.resolve() for folder in folders))
    return [_read_run(folder, name) for folder, name in zip(distinct, _shortest_names(distinct), strict=True)]


def _shortest_names(folders: Sequence[Path]) -> list[str]:
    """As many trailing parts of the paths as it takes to tell them apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [plain(Path(*folder.parts[-depth:]).as_posix()) for folder in folders]


def _read_run(folder: Path, name: str) -> Run:
    by_step = {line["step"]: line for line in read_lines(folder / "metrics.jsonl") if type(line.get("step")) is int}
    settings = _read_mapping(folder / "recipe.yaml", yaml.safe_load)
    return Run(dict(sorted(by_step.items())), name, folder, settings, _read_mapping(folder / "run.json", json.loads))


def _read_mapping(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        content = parse(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no mapping")
        return dict(_flatten(content))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"cannot read {path}: {error}; restore the file that the run wrote") from error


def _flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
