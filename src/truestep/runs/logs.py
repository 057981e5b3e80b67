"""A run's `metrics.jsonl` and sample files: writing them, and cutting them back to a checkpoint."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from truestep.errors import UserError
from truestep.system import disk
from truestep.system.safe_json import json_safe

SAMPLE_FILE = re.compile(r"(step|eval)-([0-9]{6,})(?:-(.+))?\.jsonl", re.DOTALL)  # its kind, step and set
_UNSAFE_IN_A_LINE = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Logs:
    def __init__(self, run: Path) -> None:
        self._metrics = run / "metrics.jsonl"
        self._samples = run / "samples"
        self._unsynced: set[Path] = set()

    def write_metrics(self, line: Mapping[str, Any]) -> None:
        with disk.writing(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(json_line(line))
        self._unsynced.add(self._metrics)

    def write_samples(self, step: int, lines: Sequence[Mapping[str, Any]], eval_set: str | None = None) -> None:
        kind = "step" if eval_set is None else "eval"
        name = "" if eval_set in (None, "eval") else "-" + re.sub(r"[^\w .-]", _escaped, str(eval_set))
        path = self._samples / f"{kind}-{step:06d}{name}.jsonl"
        with disk.staged(path) as staging, staging.open("w", encoding="utf-8") as file:
            file.writelines(map(json_line, lines))
        self._unsynced |= {path, self._samples}

    def sync(self) -> None:
        for path in self._unsynced:
            if path.exists():
                disk.sync(path)
        self._unsynced.clear()

    def has_steps(self) -> bool:
        return any(step > 0 for step, _ in self._recorded())

    def cut(self, step: int) -> None:
        """Leaves the metrics before `step`, and the samples up to it."""
        size = 0
        for recorded, end in self._recorded():
            if recorded >= step:
                break
            size = end
        if self._metrics.exists():
            os.truncate(self._metrics, size)
            self._unsynced.add(self._metrics)
        for path in self._samples.glob("*.jsonl"):
            if (match := SAMPLE_FILE.fullmatch(path.name)) and int(match[2]) > step:
                path.unlink()
        disk.remove_leftovers(self._samples)

    def _recorded(self) -> Iterator[tuple[int, int]]:
        """The step of each whole line, and the offset at which it ends."""
        if not self._metrics.exists():
            return
        with self._metrics.open("rb") as file:
            for line in file:
                try:
                    step = int(json.loads(line)["step"])
                except (ValueError, KeyError, TypeError):
                    continue
                if line.endswith(b"\n"):
                    yield step, file.tell()


def json_line(value: Mapping[str, Any]) -> str:
    """Strict JSON, readable in any script, without characters that some readers take for a line end."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, TypeError):
        text = json.dumps(json_safe(value), ensure_ascii=False)
    return _UNSAFE_IN_A_LINE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The objects of a JSONL file, if there is one. A torn line is passed over."""
    try:
        with path.open("rb") as file:
            for text in file:
                try:
                    line = json.loads(text)
                except (ValueError, RecursionError):
                    continue
                if isinstance(line, dict):
                    yield line
    except FileNotFoundError:
        return
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; make it a readable file") from error


def _escaped(match: re.Match[str]) -> str:
    return quote(match[0], safe="", errors="backslashreplace")
