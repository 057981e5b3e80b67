"""Imports a user's `.py` file by its path, under a name by which a new interpreter can import it too.

A `spawn` pool finds a function by its module's name alone. So the name spells out the path, and starts with this
module's, which acts as a package. The file's folders are packages in it, which makes relative imports work.
"""

import ast
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from itertools import product
from pathlib import Path
from types import ModuleType

__path__: list[str] = []
_CONTENT = "__"  # between a file's name and its hash; no escaped name has it
_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parent)
_folders_in_use: set[Path] = set()


def run_as_module(path: Path, source: bytes) -> ModuleType:
    """Once for each content of the file."""
    root = _root(path)
    parts = [_escaped(str(root)), *(_escaped(f"/{part}") for part in path.relative_to(root).parts)]
    name = f"{__name__}.{'.'.join(parts)}{_CONTENT}{hashlib.sha256(source).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    _folders_in_use.update(_import_folders(path))
    sys.path += [str(folder) for folder in _import_folders(path) if str(folder) not in sys.path]
    module = sys.modules[name] = module_from_spec(_spec(name, path))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def check_neighbours(path: Path) -> None:
    """Python has one module of each name, so of two folders' `utils.py` the first would stand in for the second."""
    for name, file in imported_files(path):
        module = sys.modules.get(name or "")
        taken = Path(getattr(module, "__file__", None) or file)
        folder = taken.parent.parent if taken.name == "__init__.py" else taken.parent
        is_anothers = folder in _folders_in_use and folder not in _import_folders(path) and file != path
        if is_anothers and taken.is_file() and taken.read_bytes() != file.read_bytes():
            raise ImportError(
                f"'{name}' is {taken} already, and cannot also be {file}. Import it relatively, as in "
                f"`from . import {name}`, or rename one of the two"
            )


def without_module_names(text: str) -> str:
    """For a message: the names that this module gives are unreadable."""
    return re.sub(rf"{re.escape(__name__)}(\._2f\w*)+\.?", "", text)


def is_library(file: str | Path) -> bool:
    """Whether it is Python's, truestep's or an installed package's."""
    path = Path(file).resolve()
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, _LIBRARY_FOLDERS))


def imported_files(path: Path) -> Iterator[tuple[str | None, Path]]:
    """The files near `path` that its import statements name, each with its module's name if the import is absolute."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # importing it gives the better message
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            level, names = 0, [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            level, names = node.level, [f"{node.module or ''}.{each.name}".lstrip(".") for each in node.names]
        else:
            continue
        first = 0 if level else 1  # a relative import also runs its folder's __init__.py
        modules = [parts[:end] for parts in (name.split(".") for name in names) for end in range(first, len(parts) + 1)]
        for folder, parts in product(path.parents[level - 1 : level] if level else _import_folders(path), modules):
            place = folder.joinpath(*parts)
            files = [place / "__init__.py", *([Path(f"{place}.py")] if parts else [])]
            yield from ((None if level else ".".join(parts), file) for file in files if file.is_file())


def _root(path: Path) -> Path:
    """The folder above the file's outermost package, or above its own folder."""
    folder = path.parent
    while folder != folder.parent and (folder.parent / "__init__.py").is_file():
        folder = folder.parent
    return folder.parent


def _import_folders(path: Path) -> list[Path]:
    """A file imports its neighbours as a script does, and its package by that package's name."""
    return [path.parent, *([_root(path)] if path.with_name("__init__.py").is_file() else [])]


def _escaped(text: str) -> str:
    return re.sub(rb"[^A-Za-z0-9]", lambda byte: b"_%02x" % ord(byte[0]), os.fsencode(text)).decode()


def _unescaped(name: str) -> str:
    return os.fsdecode(re.sub(rb"_(..)", lambda code: bytes([int(code[1], 16)]), name.encode()))


def _spec(name: str, path: Path) -> ModuleSpec:
    file = path / "__init__.py" if path.is_dir() else path
    if (file == path or file.is_file()) and (spec := spec_from_file_location(name, file)):
        return spec
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(path)]
    return spec


class _Finder:
    """For the escaped names. Python's own finders know the modules that relative imports name."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parts = name.removeprefix(f"{__name__}.").split(".")
        if not name.startswith(f"{__name__}.") or not parts[-1].startswith(_escaped("/")):
            return None
        return _spec(name, Path(_unescaped("".join(parts).partition(_CONTENT)[0])))


sys.meta_path.append(_Finder)
