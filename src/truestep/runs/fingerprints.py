"""Content hashes of the files that a recipe names, so that a moved file is no change and an edited one is."""

import hashlib
import json
import os
from pathlib import Path

from truestep.errors import UserError
from truestep.recipe import Recipe
from truestep.runs.checkpoints import Damaged, candidates_for, read_manifest

_MODEL_SUFFIXES = {".json", ".safetensors", ".bin", ".model", ".jinja", ".tiktoken", ".py"}
_WHOLE_BYTES = 32 * 2**20
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def model_paths(recipe: Recipe) -> dict[str, str]:
    """By recipe key."""
    teachers = recipe.teachers
    keys = ["teacher.path"] if len(teachers) == 1 else [f"teacher.{index}.path" for index in range(len(teachers))]
    return {"model.path": recipe.model.path} | {key: teacher.path for key, teacher in zip(keys, teachers, strict=True)}


def file_fingerprints(recipe: Recipe) -> dict[str, str]:
    """By recipe key. What cannot be read has none: the code that loads it gives the better message."""
    functions = {f"rewards.{index}.fn": reward.fn for index, reward in enumerate(recipe.rewards)}
    functions |= {f"algorithm.{name}": getattr(recipe.algorithm, name, "") for name in ("advantage", "loss")}
    found = {key: _of_function(spec) for key, spec in functions.items() if isinstance(spec, str)}
    found |= {key: _of_model(path) for key, path in model_paths(recipe).items()}
    return {key: fingerprint for key, fingerprint in found.items() if fingerprint}


def _of_function(spec: str) -> str | None:
    place, _, name = spec.rpartition(":")
    if not place.endswith(".py"):
        return None
    try:
        lines = Path(place).read_bytes().splitlines()  # git may change line ends between machines
    except OSError:
        return None
    return hashlib.sha256(b"\n".join([name.encode(), *lines])).hexdigest()


def _of_model(spec: str) -> str | None:
    try:
        if candidates := candidates_for(spec):
            files = read_manifest(candidates[0])["files"]
            # torch.distributed.checkpoint's index names the place and the moment of the save.
            parts = {name: file["xxh128"] for name, file in files.items() if name.startswith("weights/")}
            parts.pop("weights/.metadata", None)
        else:
            paths = [path for path in Path(spec).iterdir() if _belongs_to_model(path)]
            parts = {path.name: _sampled_hash(path) for path in paths}
    except (OSError, UserError, Damaged):
        return None
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _belongs_to_model(path: Path) -> bool:
    named = path.suffix in _MODEL_SUFFIXES or path.name in ("merges.txt", "vocab.txt")
    return named and not path.name.startswith(".") and path.is_file()


def _sampled_hash(path: Path) -> str:
    """Of a large file, only its size and evenly spread blocks: other weights differ nearly everywhere."""
    size = os.path.getsize(path)
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        if size <= _WHOLE_BYTES:
            digest.update(file.read())
            return digest.hexdigest()
        for sample in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
