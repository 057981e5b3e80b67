"""What a function's code tells: the names that it reads, those that it changes, and those that its file computes."""

import ast
import dis
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any

_CHANGING_METHODS = {
    *("append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse"),
    *("add", "discard", "update", "setdefault", "popitem"),
}


@dataclass(frozen=True)
class Names:
    globals: frozenset[str]
    used: frozenset[str]
    """Globals and attributes."""
    changed: frozenset[str]
    """Those that it assigns, or whose container it alters."""


def spelled_code(value: Any) -> Any:
    """The same in every process, which the repr of code and the order of a set are not."""
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, *map(spelled_code, value.co_consts)]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


@cache
def names_in(code: CodeType) -> Names:
    read, changed = set(), set()
    # The instructions of `self.cache[key] = 1` or `LOG.append(1)` all start at one place in the source.
    last_name_at: dict[tuple[int | None, int | None], str] = {}
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for step in dis.get_instructions(code):
        at = (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if re.fullmatch("(STORE|DELETE)_(GLOBAL|DEREF|ATTR)", step.opname):
            changed.add(step.argval)
        elif re.fullmatch("(STORE|DELETE)_(SUBSCR|SLICE)", step.opname) or (
            is_attribute and step.argval in _CHANGING_METHODS
        ):
            changed.add(last_name_at.get(at, ""))
        elif is_attribute or step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or step.argval in arguments:
            last_name_at[at] = step.argval
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not step.argval.startswith("__"):
            read.add(step.argval)
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return Names(
        frozenset(read.union(*(each.globals for each in inner))),
        frozenset(code.co_names).union(*(each.used for each in inner)),
        frozenset(changed.union(*(each.changed for each in inner)) - {"", *code.co_cellvars}),
    )


@cache
def computed_names(source: str) -> set[str]:
    """Those that may get another value with no edit: from a call, by `+=`, through an index, or as `global`."""
    names: set[str] = set()
    with suppress(SyntaxError, ValueError):  # a notebook's cell need not be Python
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Global):
                names.update(node.names)
            elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
                parts = list(ast.walk(node))
                if any(isinstance(part, ast.Call | ast.AugAssign | ast.Subscript) for part in parts):
                    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                    names.update(part.id for each in targets for part in ast.walk(each) if isinstance(part, ast.Name))
    return names
