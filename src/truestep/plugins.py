"""What is installed, and imports on demand: a user's function, other packages' entry points, a feature's package."""

import importlib
import inspect
import logging
import platform
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from truestep.config import IN_MEMORY
from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.user_files import check_neighbours, run_as_module, without_module_names

_TORCH_PACKAGES = ("torch", "torch_npu", "torchvision", "triton")
_PACKAGES = (
    "truestep",
    *_TORCH_PACKAGES,
    "transformers",
    "tokenizers",
    "peft",
    "bitsandbytes",
    "safetensors",
    "datasets",
    "numpy",
)


@cache
def package_versions() -> dict[str, str]:
    """Of Python, and of the installed packages that a run's numbers depend on."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


_points = cache(metadata.entry_points)  # each call reads every package's files


def installed(kind: str) -> dict[str, str]:
    """By name, the entry points of the group `truestep.KIND`, each as `package.module:name`."""
    return {point.name: f"{point.module}:{point.attr}" for point in _points().select(group=f"truestep.{kind}")}


def load_function(
    spec: str | Callable[..., Any], key: str, built_in: Mapping[str, Callable[..., Any]], offered: Iterable[str] = ()
) -> Callable[..., Any]:
    """`key` is the recipe key that holds `spec`, and `offered` other packages' names, both for messages."""
    if callable(spec):
        return spec
    if spec in built_in:
        return built_in[spec]
    if spec.startswith(IN_MEMORY):
        raise UserError(f"{key}: '{spec}' was passed from Python. Run that program again, or name it as file.py:name.")
    place, _, name = spec.rpartition(":")
    if not place:
        known = list(dict.fromkeys([*built_in, *offered]))
        raise UserError(
            f"{key}: '{spec}' is not built in.{did_you_mean(spec, known)} Use one of {', '.join(known)}, "
            "or name your own function as file.py:name or package.module:name."
        )
    if place.endswith(".py") and not Path(place).is_file():
        raise UserError(f"{key}: there is no file {place}. Correct the path.")
    try:
        module = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {without_module_names(str(error))}"
        raise UserError(f"{key}: importing {place} raised {cause}. Fix that first.") from error
    function: Any = module
    for part in name.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        names = [its for its, value in vars(module).items() if callable(value) and not its.startswith("_")]
        raise UserError(f"{key}: {place} has no function '{name}'.{did_you_mean(name, names)}")
    return function


def import_for(purpose: str, name: str) -> Any:
    """A module that only `purpose` needs, and that an install without dependencies may lack."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0].replace("_", "-")
        raise UserError(f"{purpose} needs the package {package} ({error}). Run: pip install {package}") from error


def import_extra(purpose: str, name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"{purpose} needs an extra ({error}). In a clone, run: pip install '.[{extra}]'") from error


@cache
def import_bitsandbytes(purpose: str) -> Any:
    """On some CPUs it would fetch a kernel from the hub as it is imported, for a path that is never taken here."""
    kernels, logger = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        return import_for(purpose, "bitsandbytes")
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


def import_peft() -> Any:
    """It is slow to import, and goes on to import bitsandbytes wherever that is installed."""
    import peft

    if find_spec("bitsandbytes"):
        import_bitsandbytes("peft")
    return peft


def check_takes(function: Callable[..., Any], key: str, *arguments: str) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise UserError(
            f"{key}: the function must take {len(arguments)} arguments: ({', '.join(arguments)})."
        ) from error
    except ValueError:  # a built-in without a signature
        pass


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    try:
        return run_as_module(path, path.read_bytes())
    finally:
        check_neighbours(path)
