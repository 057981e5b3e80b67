"""Content hashes of the files that a recipe names, so that a moved file is no change and an edited one is."""

import dis
import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from types import FunctionType
from typing import Any

from truestep.config import describe_function
from truestep.errors import UserError
from truestep.recipes.recipe import Recipe
from truestep.rewards.bytecode import spelled_code
from truestep.rewards.dependencies import dependencies
from truestep.runs.checkpoints import Damaged, candidates_for, read_manifest
from truestep.user_files import imported_files, is_library

READS = " reads "
_MODEL_SUFFIXES = {".json", ".safetensors", ".bin", ".model", ".jinja", ".tiktoken", ".py"}
_PROGRAM_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
_WHOLE_BYTES = 32 * 2**20
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def model_paths(recipe: Recipe) -> dict[str, str]:
    """By recipe key."""
    return {
        f"{key}.{'model' if key in recipe.reward_models else 'path'}": model.path
        for key, model in recipe.models.items()
    }


def file_fingerprints(recipe: Recipe) -> dict[str, str]:
    """By recipe key, and as `KEY reads NAME` for what a function depends on.

    What cannot be read has none: the code that loads it gives the better message.
    """
    functions = {f"rewards.{index}.fn": reward.spec for index, reward in recipe.reward_functions.items()}
    functions |= {f"algorithm.{name}": getattr(recipe.algorithm, name, "") for name in ("advantage", "loss")}
    functions |= recipe.environment.functions
    if openenv := recipe.environment.openenv:  # whose factory is truestep's own
        del functions["environment.factory"]
        functions |= {} if openenv.url else {"environment.openenv.server": openenv.server}
    if verifiers := recipe.environment.verifiers:
        functions["environment.verifiers.env.taskset.id"] = f"{verifiers.module}:"
    if verl := recipe.environment.verl:
        del functions["environment.factory"]
        functions |= {"environment.verl.function_tool_path": f"{path}:"} if (path := verl.function_tool_path) else {}
    found = {key: _of_function(spec) for key, spec in functions.items()}
    for key, spec in functions.items():
        read = _of_imports(spec) if isinstance(spec, str) else dependencies(spec)
        found |= {f"{key}{READS}{name}": fingerprint for name, fingerprint in read.items()}
    for index, server in enumerate(recipe.environment.mcp):
        found |= _of_command(f"environment.mcp.{index}.command", server.words, Path(server.cwd or ""))
    found |= _of_tool_config(Path(verl.tool_config_path)) if verl and verl.tool_config_path else {}
    found |= {key: model_fingerprint(path) for key, path in model_paths(recipe).items()}
    return {key: fingerprint for key, fingerprint in found.items() if fingerprint}


def _of_command(key: str, words: list[str], folder: Path) -> dict[str, str | None]:
    """Of the programs that it names. Its other files, such as a database, may be the server's to change."""
    found: dict[str, str | None] = {}
    for file in (folder / os.path.expanduser(word) for word in words if word.endswith(_PROGRAM_SUFFIXES)):
        found |= {file.name: _of_source(file)} | (_of_imports(f"{file}:") if file.suffix == ".py" else {})
    return {f"{key}{READS}{name}": fingerprint for name, fingerprint in found.items() if fingerprint}


def _of_tool_config(file: Path) -> dict[str, str | None]:
    """With the modules of its classes, where they lie in the working folder or beside it."""
    key = "environment.verl.tool_config_path"
    found: dict[str, str | None] = {}
    with suppress(OSError):
        for module in re.findall(r"class_name\W+([\w.]+)\.\w", file.read_text(errors="replace")):
            for folder in (file.parent, Path.cwd()):
                found |= _of_command(key, [f"{module.replace('.', '/')}.py"], folder)
    return found | {key: _of_source(file)}


def _of_function(spec: str | Callable[..., Any]) -> str | None:
    if not isinstance(spec, str):
        return _of_callable(spec)
    return _of_source(_file_of(spec), spec.rpartition(":")[2])


def _of_source(file: Path, name: str = "") -> str | None:
    try:
        lines = file.read_bytes().splitlines()  # git may change line ends between machines
    except OSError:
        return None
    return hashlib.sha256(b"\n".join([name.encode(), *lines])).hexdigest()


def _of_imports(spec: str) -> dict[str, str | None]:
    """Of the files beside the function's that it imports, directly or not, by their paths from there."""
    files = [_file_of(spec).resolve()]
    for file in files:
        near = dict.fromkeys(each for _, each in imported_files(file))
        files += [each for each in near if each not in files and not is_library(each)]
    return {os.path.relpath(file, files[0].parent): _of_source(file) for file in files[1:]}


def _file_of(spec: str) -> Path:
    place = spec.rpartition(":")[0]
    return Path(place if place.endswith(".py") else _own_module_file(place))


def _own_module_file(name: str) -> str:
    """Empty for an installed package, whose upgrade is no more a change than torch's."""
    try:
        file = getattr(find_spec(name), "origin", None) or ""
    except Exception:  # finding a module imports its package, which may raise anything
        return ""
    return "" if {"site-packages", "dist-packages"} & set(Path(file).parts) else file


def _of_callable(function: Callable[..., Any]) -> str | None:
    """Of a plain function's code, and of the constants that it closes over. Its place in a file does not count."""
    if isinstance(function, partial):
        inner = _of_callable(function.func) or describe_function(function.func)
        given = _constants([*function.args, *chain(*sorted(function.keywords.items()))])
        return hashlib.sha256(repr([inner, given]).encode()).hexdigest()
    if not isinstance(function, FunctionType):
        return None
    code = function.__code__
    assigned = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values += [] if name in assigned else [cell.cell_contents]
    return hashlib.sha256(repr([spelled_code(code), _constants(values)]).encode()).hexdigest()


def _constants(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, int | float | str)]


def model_fingerprint(spec: str) -> str | None:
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
