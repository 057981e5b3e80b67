"""Checkpoints on disk: their format, their checksums, and which one a name such as `RUN@best` means."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from truestep.errors import UserError
from truestep.system import disk

logger = logging.getLogger(__name__)

FORMAT = "truestep"
FORMAT_VERSION = 1
STAMP = {"format": FORMAT, "format_version": FORMAT_VERSION}
MODEL_RECORD = "truestep.json"
MANIFEST = "manifest.json"
COMPANIONS = "companions"
OF_TRL = "grpo_config"  # in the `run.json` of `truestep.trl`, whose checkpoints are those of transformers

_FOLDER_NAME = re.compile(r"(step|best)-([0-9]{6,})")


class Damaged(Exception):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    run: Path
    folder: Path
    """The weights are in `folder / "weights"`."""
    step: int


def checkpoint_at(run: Path, kind: str, step: int) -> Checkpoint:
    """`kind` is `step` for a full checkpoint, and `best` for one with weights only."""
    return Checkpoint(run, run / "checkpoints" / f"{kind}-{step:06d}", step)


def list_checkpoints(run: Path, kind: str) -> list[Checkpoint]:
    """The newest first."""
    folders = [folder for folder in (run / "checkpoints").glob(f"{kind}-*") if _FOLDER_NAME.fullmatch(folder.name)]
    found = [Checkpoint(run, folder, int(folder.name.partition("-")[2])) for folder in folders]
    return sorted(found, key=lambda checkpoint: -checkpoint.step)


def read_record(path: Path) -> dict[str, Any] | None:
    """A `run.json` or a manifest. None if it is missing, unreadable as JSON, or another program's."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return None
    except OSError as error:  # it may well be intact, so it must not be passed over and then removed
        raise UserError(f"{path} cannot be read: {error.strerror}. Put that right, and try again.") from None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        return None
    if not isinstance(version := record.get("format_version"), int):
        return None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade truestep."
        )
    return record


def exported_step(model: Path) -> int | None:
    """Of a run's `model/`."""
    return (read_record(model / MODEL_RECORD) or {}).get("step")


def is_run(folder: Path) -> bool:
    if not os.path.isdir(folder):
        return False
    manifests = (checkpoint.folder / MANIFEST for checkpoint in list_checkpoints(folder, "step"))
    return bool(read_record(folder / "run.json")) or any(map(read_record, manifests))


def is_of_trl(run: Path) -> bool:
    return OF_TRL in (read_record(run / "run.json") or {})


def write_checkpoint(
    checkpoint: Checkpoint, facts: Mapping[str, Any], parts: Mapping[str, Callable[[Path], None]]
) -> None:
    """`parts` fill one subfolder each, and `facts` go into the manifest."""
    with disk.staged_folder(checkpoint.folder) as staging:
        for name, write in parts.items():
            (staging / name).mkdir(parents=True)
            write(staging / name)
        paths = sorted(path for path in staging.rglob("*") if path.is_file())
        files = {path.relative_to(staging).as_posix(): _describe_file(path) for path in paths}
        body = STAMP | {"step": checkpoint.step, **facts, "files": files}
        (staging / MANIFEST).write_text(_with_checksum(body), encoding="utf-8")
    disk.sync(checkpoint.folder.parent)
    disk.sync(checkpoint.run)


def update_manifest(checkpoint: Checkpoint, **facts: Any) -> None:
    disk.write_durably(checkpoint.folder / MANIFEST, _with_checksum(read_manifest(checkpoint) | facts))


def read_manifest(checkpoint: Checkpoint) -> dict[str, Any]:
    body = read_record(checkpoint.folder / MANIFEST)
    if body is None:
        raise Damaged(f"{MANIFEST} is missing or unreadable")
    if body.pop("checksum", None) != _checksum(body) or body["step"] != checkpoint.step:
        raise Damaged(f"{MANIFEST} does not match its checksum or its folder")
    return body


def first_intact(candidates: Iterable[Checkpoint], part: str = "") -> tuple[Checkpoint | None, list[str]]:
    """Also what is wrong with those before it. Only files under `part` are verified."""
    problems = []
    for checkpoint in candidates:
        try:
            for name, expected in read_manifest(checkpoint)["files"].items():
                if name.startswith(part):
                    _verify_file(checkpoint.folder, name, expected)
        except Damaged as damage:
            problems.append(f"{checkpoint.folder} is damaged: {damage}.")
        else:
            return checkpoint, problems
    return None, problems


def best_ranks(run: Path) -> dict[Checkpoint, tuple[int, float, int]]:
    """The best first. Scores compare only within an era, and ties go to the earlier step."""
    ranks = {}
    for checkpoint in list_checkpoints(run, "best"):
        try:
            manifest = read_manifest(checkpoint)
        except Damaged:
            ranks[checkpoint] = (-1, 0.0, 0)
        else:
            ranks[checkpoint] = (manifest["score_era"], manifest["score"], -checkpoint.step)
    return dict(sorted(ranks.items(), key=lambda item: item[1], reverse=True))


def find_checkpoint(spec: str) -> Checkpoint | None:
    """`RUN`, `RUN@last`, `RUN@best`, `RUN@340` or a checkpoint's folder. None if `spec` names no run."""
    if (candidates := candidates_for(spec)) is None:
        return None
    checkpoint, problems = first_intact(candidates, "weights/")
    if checkpoint is None:
        raise UserError(f"{' '.join(problems)} {_what_exists(candidates[0].run)}")
    for problem in problems:
        logger.warning("%s Using %s instead.", problem, checkpoint.folder.name)
    return checkpoint


def is_adapter(spec: str) -> bool:
    return Path(spec, "adapter_config.json").is_file()


def holds_model(folder: Path) -> bool:
    return is_adapter(str(folder)) or (folder / "config.json").is_file()


def candidates_for(spec: str) -> list[Checkpoint] | None:
    """What `spec` may mean, the first choice first, not yet verified."""
    path = Path(os.path.abspath(os.path.expanduser(spec)))
    if _FOLDER_NAME.fullmatch(path.name) and path.parent.name == "checkpoints" and is_run(run := path.parent.parent):
        found = [saved for saved in list_checkpoints(run, path.name[:4]) if saved.folder == path]
    else:
        place, at, pick = str(path).rpartition("@")
        run, pick = (Path(place), pick) if at and not os.path.exists(path) else (path, "last")
        if not is_run(run):
            return None
        if is_of_trl(run):
            if run == path and holds_model(run):
                return None
            raise UserError(f"{run} is a run of truestep.trl, which saves plain models. Name {run}/checkpoint-STEP.")
        full, best = list_checkpoints(run, "step"), list(best_ranks(run))
        by_step = [saved for saved in full + best if pick.isdecimal() and saved.step == int(pick)]
        found = {"last": full, "best": best}.get(pick, by_step)
    if not found:
        raise UserError(f"There is no checkpoint {spec}. {_what_exists(run)}")
    return found


def _what_exists(run: Path) -> str:
    full, best = list_checkpoints(run, "step"), list_checkpoints(run, "best")
    picks = ["@last"] * bool(full) + ["@best"] * bool(best)
    picks += [f"@{step}" for step in sorted({checkpoint.step for checkpoint in full + best})]
    return f"{run} has {', '.join(picks)}. Name one of them." if picks else f"{run} has none yet. Let it train longer."


def _describe_file(path: Path) -> dict[str, Any]:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
        return {"bytes": file.tell(), "xxh128": digest.hexdigest()}


def _verify_file(folder: Path, name: str, expected: Mapping[str, Any]) -> None:
    path = folder / name
    try:
        if not path.is_file():
            raise Damaged(f"{name} is missing")
        if path.stat().st_size != expected["bytes"] or _describe_file(path) != expected:
            raise Damaged(f"{name} does not match its checksum")
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}. Put that right, or move {folder} away to use the one before."
        ) from None


def _checksum(body: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(body, sort_keys=True).encode())


def _with_checksum(body: Mapping[str, Any]) -> str:
    as_read = json.loads(json.dumps(body))
    return json.dumps(as_read | {"checksum": _checksum(as_read)}, indent=1) + "\n"
