"""Runs of `truestep.trl`. Their checkpoints are those of transformers: plain models or adapters, with more files."""

import os
import shutil
from pathlib import Path

from truestep.errors import UserError
from truestep.runs.checkpoints import holds_model, is_of_trl, read_record

STATE = "trainer_state.json"  # which is written last
_OF_A_MODEL = ("*.safetensors*", "*config.json", "*token*", "vocab.*", "merges.txt", "*.jinja", "*.py", "README.md")


def last_checkpoint(run: Path) -> Path | None:
    """An earlier training in the same folder may have left higher numbers than the last one has saved."""
    whole = {file.parent.name.partition("-")[2]: file.parent for file in run.glob(f"checkpoint-*/{STATE}")}
    recorded = str((read_record(run / "run.json") or {}).get("saved_step"))
    return whole.get(recorded) or whole.get(max(filter(str.isdecimal, whole), key=int, default=""))


def saved_model(spec: str) -> Path | None:
    """What `RUN`, `RUN@last`, `RUN@best` or `RUN@340` means. None if `spec` names no such run."""
    place, at, pick = spec.rpartition("@")
    run, pick = (Path(place), pick) if at and not os.path.exists(spec) else (Path(spec), "")
    if not (os.path.isdir(run) and is_of_trl(run)):
        return None
    if not pick and holds_model(run):
        return run
    record = read_record(run / "run.json") or {}
    step = record.get({"": "saved_step", "last": "saved_step", "best": "best_step"}.get(pick, ""), pick)
    if not (saved := run / f"checkpoint-{step}").joinpath(STATE).is_file():
        raise UserError(f"There is no checkpoint {spec}. Name one of its checkpoint-STEP folders, or call save_model.")
    return saved


def copy_model(saved: Path, folder: Path) -> None:
    """Without the trainer's files, and without those of the run that it may lie in."""
    folder.mkdir(exist_ok=True)
    for file in saved.iterdir():
        if file.is_file() and any(map(file.match, _OF_A_MODEL)):
            shutil.copyfile(file, folder / file.name)
