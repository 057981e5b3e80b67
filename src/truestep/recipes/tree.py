"""A recipe as it was written: a tree whose nodes remember where they came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from truestep.errors import UserError

MAX_DEPTH = 20

Key = tuple[str, ...]


@dataclass(frozen=True)
class Origin:
    label: str
    """For messages, such as `recipe.yaml, line 7`."""
    folder: Path
    """What a relative path written there starts from."""

    def error(self, message: str) -> UserError:
        return UserError(f"{self.label}: {message}")


@dataclass(frozen=True)
class Node:
    value: Any
    """A dict of nodes, a list of nodes, or a single value."""
    origin: Origin
    unquoted: bool = False
    """The value is bare YAML text: whether `007` or `no` is a number, a flag or a word depends on its key."""
    comment: str = ""
    """The comment that ended an unquoted value, with the spaces before it."""


def from_python(value: Any, origin: Origin, depth: int = 0) -> Node:
    if depth > MAX_DEPTH:
        raise origin.error(f"values are nested more than {MAX_DEPTH} deep. Flatten them.")
    if isinstance(value, Mapping | BaseModel):
        return Node({name: from_python(item, origin, depth + 1) for name, item in dict(value).items()}, origin)
    if isinstance(value, list):
        return Node([from_python(item, origin, depth + 1) for item in value], origin)
    return Node(value, origin)


def dotted(key: Key) -> str:
    return ".".join(key) or "the recipe"
