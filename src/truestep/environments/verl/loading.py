"""In a worker: imports what verl's tools need of verl, and builds them."""

import importlib
import io
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import cache
from importlib.util import find_spec, module_from_spec
from typing import Any

import yaml
from pydantic import ValidationError

from truestep.rewards.results import WrongResult

_INSTALL = "Run `pip install --no-deps verl==0.9.1`, since its dependencies would replace truestep's transformers"


@cache
def load_tools(tool_config_path: str | None, function_tool_path: str | None) -> dict[str, Any]:
    """By name. They are built once in a process, as in one of verl's workers."""
    files = list(filter(None, (tool_config_path, function_tool_path)))
    if missing := [file for file in files if not os.path.isfile(file)]:
        raise WrongResult(f"names {missing[0]}, which is no file. Correct the path")
    sys.path[:0] = [os.getcwd()]  # as `python -m` has it, for a tool's `class_name`
    sys.path += map(os.path.dirname, files)
    load_all_tools = _import_loader()
    if tool_config_path:
        _check_classes(tool_config_path)
    with redirect_stdout(io.StringIO()):  # each tool prints its schema
        tools = load_all_tools(tool_config_path, function_tool_path)
    if not tools:
        raise WrongResult(f"finds no tool in {' or '.join(files)}. List them under `tools`, or add @function_tool")
    return {tool.name: tool for tool in tools}


def _import_loader() -> Callable[..., list[Any]]:
    if not ("verl" in sys.modules or find_spec("verl")):
        raise WrongResult(f"needs the package verl. {_INSTALL}")
    for package in ("verl", "verl.utils"):
        _import_lazily(package)
    if not find_spec("verl.tools") or not find_spec("verl.tools.function_tool"):
        raise WrongResult(f"needs a later release of verl. {_INSTALL}")
    if not find_spec("ray"):
        raise WrongResult("needs the package ray, which verl's tools import. In a clone, run: pip install '.[ray]'")
    return importlib.import_module("verl.tools.tool_registry").load_all_tools


def _import_lazily(name: str) -> None:
    """These packages import verl's whole trainer, which is only done once something asks them for a name of theirs."""
    if name in sys.modules or not (spec := find_spec(name)) or not (loader := spec.loader):
        return
    package = sys.modules[name] = module_from_spec(spec)

    def look_up(attribute: str) -> Any:
        if attribute.isidentifier() and not attribute.startswith("__") and find_spec(f"{name}.{attribute}"):
            return importlib.import_module(f"{name}.{attribute}")
        if attribute.startswith("__") and attribute != "__version__":
            raise AttributeError(attribute)
        del package.__dict__["__getattr__"]
        loader.exec_module(package)
        return getattr(package, attribute)

    package.__dict__["__getattr__"] = look_up


def _check_classes(path: str) -> None:
    """verl's own errors for these name neither the file nor the class."""
    from omegaconf import OmegaConf
    from omegaconf.errors import InterpolationResolutionError

    try:
        written = entry_of(OmegaConf.load(path), "tools")
        entries = OmegaConf.to_container(written, resolve=True) if OmegaConf.is_list(written) else [None]
    except InterpolationResolutionError as error:
        raise WrongResult(f"cannot fill in a value of {path} ({str(error).splitlines()[0]}). Set it") from None
    except (yaml.YAMLError, ValueError, OSError) as error:
        raise WrongResult(f"cannot read {path} ({' '.join(str(error).split())}). Save it as YAML in UTF-8") from None
    for tool in entries or ():
        module = (name := str(entry_of(tool, "class_name"))).rpartition(".")[0]
        if not module or entry_of(entry_of(tool, "config"), "type") != "native":
            raise WrongResult(
                f"cannot use {path}. Write `tools: [{{class_name: module.Class, config: {{type: native}}}}]`; "
                "an MCP server goes in environment.mcp"
            )
        try:
            is_found = module in sys.modules or bool(find_spec(module))
        except ImportError:
            is_found = False
        if not is_found:
            raise WrongResult(f"cannot import {name}, of {path}. Run from the folder that holds it, or set PYTHONPATH")
        _check_schema(entry_of(tool, "tool_schema"), f"{name}, of {path}")


def _check_schema(schema: Any, owner: str) -> None:
    from verl.tools.schemas import OpenAIFunctionToolSchema

    try:
        if schema is not None:
            OpenAIFunctionToolSchema.model_validate(schema)
    except ValidationError as error:
        place = ".".join(["tool_schema", *map(str, error.errors()[0]["loc"])])
        raise WrongResult(f"cannot use {owner} ({place}: {error.errors()[0]['msg']}). Correct it") from None


def entry_of(mapping: Any, name: str) -> Any:
    """Parquet gives null for what only other rows have."""
    return mapping.get(name) if isinstance(mapping, Mapping) else None
