"""Hashes what a function from Python reads beside its arguments: globals, helpers, and its object's settings.

Left out is the state that it changes itself, such as a counter or a cache. Its bytecode shows most of that, and a
look before and after its calls shows the rest. What may be another's state, or new at each start, is doubtful.
"""

import argparse
import dataclasses
import hashlib
import inspect
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cache, cached_property, partial
from numbers import Number
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from truestep.rewards.bytecode import computed_names, names_in, spelled_code
from truestep.user_files import is_library

DOUBTFUL = "?"  # starts the hash of such a value
_MOST_ITEMS, _DEEPEST = 10_000, 12
_CLOCK_TIMES = (1.5e9, 4e9)
_seen_to_change: set[str] = set()

Route = tuple[str, ...]
"""The names that lead from the function to a value."""


def dependencies(function: Callable[..., Any]) -> dict[str, str]:
    """By a name such as `SCALE`, `helper()` or `helper.LIMIT`."""
    used: set[str] = {"__call__", "forward"}
    while (walk := _Walk(function, used)).used != used:  # an attribute counts once any code names it
        used = walk.used
    hashes = {}
    for route, (spelled, looks_typed) in walk.found.items():
        if walk.changed.isdisjoint(route) and (name := _name_of(route)) not in _seen_to_change:
            mark = "" if looks_typed and walk.doubted.isdisjoint(route) else DOUBTFUL
            hashes[name] = mark + hashlib.sha256(ascii(spelled).encode()).hexdigest()
    return hashes


@contextmanager
def noting_state(functions: Sequence[Callable[..., Any]]) -> Iterator[None]:
    """What changes in this block, in which they are called, is their own state from then on."""
    before = [dependencies(function) for function in functions]
    try:
        yield
    finally:
        for old, new in zip(before, map(dependencies, functions), strict=True):
            _seen_to_change.update(name for name, _ in old.items() ^ new.items())


class _Walk:
    def __init__(self, function: Callable[..., Any], used: set[str]) -> None:
        self.found: dict[Route, tuple[Any, bool]] = {}
        self.used, self.changed, self.doubted = set(used), set[str](), set[str]()
        self._attributes, self._items = sorted(used), 0
        self._visited: dict[int, Any] = {}  # holds each object, so that no other gets its id
        self._environment = set(os.environ.values())
        self._note((), function)

    def _note(self, route: Route, value: Any) -> None:
        outer, self._items = self._items, 0
        if (spelled := self._spelled(route, value)) is not ... and self._items <= _MOST_ITEMS:
            self.found[route] = spelled, _looks_typed(value)
        self._items = outer

    def _spelled(self, route: Route, value: Any) -> Any:
        """Plain data, or `...` for anything else, whose parts are noted under names of their own."""
        self._items += 1
        kind = type(value)
        if self._items > _MOST_ITEMS or len(route) > _DEEPEST or _belongs_to_this_start(value, self._environment):
            return ...
        if issubclass(kind, Enum):
            return value.name
        if kind is int and value.bit_length() > 64:  # Python refuses to print the longest in decimal
            return hex(value)
        if value is None or issubclass(kind, str | bytes | Number | range):
            return value
        if kind is re.Pattern:
            return value.pattern, value.flags
        if kind.__module__ == "numpy" and kind.__name__ == "ndarray" and value.size <= _MOST_ITEMS:
            return self._spelled(route, value.tolist())
        if kind in (dict, list, set, frozenset) or issubclass(kind, tuple):
            return self._container(route, value) if len(value) <= _MOST_ITEMS else ...
        if id(value) not in self._visited:
            self._visited[id(value)] = value
            for name, part in self._parts(route, value):
                self._note((*route, name) if name else route, part)
        return ...

    def _container(self, route: Route, value: Any) -> list[Any]:
        if isinstance(value, set | frozenset):
            return sorted(ascii(self._spelled((*route, "[]"), item)) for item in value if not callable(item))
        if isinstance(value, dict):
            keys = [(ascii(self._spelled((*route, "[]"), key)), item) for key, item in list(value.items())]
            return sorted(ascii((key, self._spelled((*route, f"[{key:.40}]"), item))) for key, item in keys)
        return [self._spelled((*route, f"[{index}]"), item) for index, item in enumerate(value)]

    def _parts(self, route: Route, value: Any) -> list[tuple[str, Any]]:
        """With their names. One without a name is the thing itself, unwrapped."""
        kind = type(value)
        if kind is FunctionType:
            return self._function(route, value)
        if kind is partial:
            return [("", value.func), ("args", value.args), *value.keywords.items()]
        if kind is MethodType:
            return [("", value.__func__), ("self", value.__self__)]
        if kind in (staticmethod, classmethod):
            return [("", value.__func__)]
        if kind in (property, cached_property):
            return [("", value.fget if kind is property else value.func)]
        return self._object(value)

    def _function(self, route: Route, function: FunctionType) -> list[tuple[str, Any]]:
        code, names = function.__code__, names_in(function.__code__)
        self.changed |= names.changed
        parts = []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                parts += [] if name == "__class__" else [(name, cell.cell_contents)]
        if _is_own(function.__globals__.get("__name__")):
            self.found[*route, "()"] = spelled_code(code), True
            self.doubted |= computed_names("".join(linecache.getlines(code.co_filename)))
            self.used |= names.used
            parts += zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
            parts += (function.__kwdefaults__ or {}).items()
            parts += [
                (name, function.__globals__[name]) for name in sorted(names.globals & function.__globals__.keys())
            ]
        return parts

    def _object(self, value: Any) -> list[tuple[str, Any]]:
        """Runs none of its code, since a lazy module or a property may do anything."""
        own: dict[str, Any] = {}
        with suppress(Exception):  # a proxy may raise anything
            own = dict(object.__getattribute__(value, "__dict__"))
        kind, is_class = type(value), issubclass(type(value), type)
        if "__wrapped__" in own:
            return [("", own["__wrapped__"])]
        if issubclass(kind, ModuleType):
            return [(name, own[name]) for name in self._attributes if name in own and _is_own(own.get("__name__"))]
        self.doubted.update(() if is_class else own)  # whoever holds an object may change it
        classes = [each for each in inspect.getmro(value if is_class else kind) if _is_own(each.__module__)]
        if not (classes or kind in (SimpleNamespace, argparse.Namespace) or dataclasses.is_dataclass(kind)):
            is_only_settings = callable(value) and all(isinstance(each, str | Number | None) for each in own.values())
            return list(own.items()) if is_only_settings and not is_class else []
        parts = [] if is_class else [(name, own[name]) for name in self._attributes if name in own]
        for name in [*self._attributes, *(["__init__"] if is_class else [])]:
            inherited = [vars(each)[name] for each in classes if name in vars(each) and (is_class or name not in own)]
            for depth, part in enumerate(inherited):
                with suppress(AttributeError):  # an empty slot
                    in_slot = type(part) is MemberDescriptorType and not is_class
                    self.doubted.update([name] if in_slot else ())
                    parts.append(("super()." * depth + name, part.__get__(value) if in_slot else part))
        return parts


def _looks_typed(value: Any, depth: int = 0) -> bool:
    """As a setting is. A list may be a log, an empty dict a cache, and a long number or `run-7f3a` generated."""
    if isinstance(value, dict | tuple):
        items = list(value.values() if isinstance(value, dict) else value)
        return bool(items) and depth < _DEEPEST and all(_looks_typed(item, depth + 1) for item in items)
    if isinstance(value, int | float):
        return abs(value) < 10_000 and float(f"{value:.4g}") == value
    return not re.search(r"\d", value) if isinstance(value, str) else value is None or isinstance(value, Enum)


def _name_of(route: Route) -> str:
    return "its own code" if route == ("()",) else re.sub(r"\.(?=[\[(])", "", ".".join(route))


def _is_own(module: str | None) -> bool:
    if module == "__main__":
        return True
    package = str(module).partition(".")[0]
    files = [vars(sys.modules[name]).get("__file__") for name in (module, package) if name in sys.modules]
    file = next(filter(None, files), None)
    return not (_is_library_file(file) if file else package in sys.stdlib_module_names)


_is_library_file = cache(is_library)


def _belongs_to_this_start(value: Any, environment: set[str]) -> bool:
    """A temporary folder, a key or an address from the environment, the time at which the program began."""
    if type(value) is str:
        return len(value) >= 8 and (re.fullmatch(r"/\S+", value) is not None or value in environment)
    return type(value) is float and _CLOCK_TIMES[0] < value < _CLOCK_TIMES[1]
