"""Reads a recipe from a file, a bundled name or a dict, and writes one out."""

import io
import logging
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import BaseModel

from truestep.algorithms.config import FAMILY
from truestep.config import describe_function
from truestep.errors import UserError
from truestep.messages import did_you_mean, shown
from truestep.recipes.overrides import apply_overrides
from truestep.recipes.recipe import Recipe
from truestep.recipes.scalars import needs_quotes
from truestep.recipes.syntax import parse, read_text
from truestep.recipes.tree import Node, Origin, from_python
from truestep.recipes.validate import validate

logger = logging.getLogger(__name__)

_FIRST_KEYS = ("fn", "judge", "name")


def load_recipe(
    source: str | os.PathLike[str] | Mapping[str, Any] | Recipe, overrides: Sequence[str] | Mapping[str, Any] = ()
) -> Recipe:
    """`overrides` are `a.b=value` words, or dotted keys with Python values. Paths come back absolute."""
    written, name = _read(source)
    default_output = Node(f"runs/{name}", Origin("the default output", Path.cwd()))
    tree = apply_overrides(Node({"output": default_output} | written.value, written.origin), overrides)
    recipe = validate(tree)
    _warn_of_kept_keys(written, tree, recipe)
    return recipe


def dump_recipe(recipe: Recipe, only: Sequence[str] = ()) -> str:
    values = {key: value for key, value in recipe_values(recipe).items() if key in only or not only}
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def dump_compactly(recipe: Recipe) -> str:
    """The same YAML, with each section as one flowing line."""
    tree = _Dumper(io.StringIO(), default_flow_style=True, sort_keys=False).represent_data(recipe_values(recipe))
    tree.flow_style = False  # type: ignore[attr-defined]
    return yaml.serialize(tree, Dumper=_Dumper, allow_unicode=True, width=120)


def recipe_values(value: Any) -> Any:
    """A recipe, or a part of one, as plain data. An object that only a program can pass becomes its name."""
    if isinstance(value, BaseModel | Mapping):
        items = sorted(dict(value).items(), key=lambda item: isinstance(value, Mapping) or item[0] not in _FIRST_KEYS)
        return {name if type(name) is int else str(name): recipe_values(item) for name, item in items}
    if isinstance(value, list | tuple):
        return [recipe_values(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    return None if value is None else describe_function(value)


def bundled_names() -> list[str]:
    files = resources.files("truestep.recipes").iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def bundled_text(name: str) -> str:
    """Its first line is a comment that describes the recipe."""
    if name not in (names := bundled_names()):
        raise UserError(
            f"There is no bundled recipe '{name}'.{did_you_mean(name, names)} There are {', '.join(names)}."
        )
    return resources.files("truestep.recipes").joinpath(f"{name}.yaml").read_text(encoding="utf-8")


def _read(source: str | os.PathLike[str] | Mapping[str, Any] | Recipe) -> tuple[Node, str]:
    """The tree, and the recipe's name."""
    if isinstance(source, Recipe):
        # What an algorithm's name implies is left out, so that another name can imply something else.
        implied = dict(type(source.algorithm).model_validate({"name": source.algorithm.name})) | {"name": None}
        source = dict(source) | {"algorithm": {key: value for key, value in source.algorithm if value != implied[key]}}
    if isinstance(source, Mapping):
        return from_python(source, Origin("the recipe", Path.cwd())), "run"
    given = os.fspath(source)
    path = Path(os.path.expanduser(given))
    if given in bundled_names() and not os.path.isfile(path):
        return _parse_file(bundled_text(given), given, Path.cwd()), given
    if not os.path.exists(path):
        nearby = [str(file) for file in path.parent.glob("*.y*ml")] if os.path.isdir(path.parent) else []
        raise UserError(
            f"There is no recipe file or bundled recipe '{given}'.{did_you_mean(given, nearby + bundled_names())} "
            "`truestep recipes` lists the bundled ones."
        )
    folder = path.parent.resolve() if path.is_file() else Path.cwd()  # a pipe is in no folder
    return _parse_file(read_text(path), given, folder), path.stem


def _parse_file(text: str, label: str, folder: Path) -> Node:
    tree = parse(text, lambda line: Origin(f"{label}, line {line}", folder))
    if tree.value is not None and not isinstance(tree.value, dict):
        raise UserError(f"{label} holds {shown(tree.value)}, but a recipe is a mapping: lines such as 'steps: 100'.")
    return Node(tree.value or {}, Origin(label, folder))


def _warn_of_kept_keys(written: Node, tree: Node, recipe: Recipe) -> None:
    """`algorithm.name=dapo` over a file that spells out GRPO's values would be GRPO under another name."""
    before, after = (getattr(node.value.get("algorithm"), "value", None) for node in (written, tree))
    name = recipe.algorithm.name
    if not isinstance(before, dict) or not isinstance(after, dict):
        return
    if name == (before["name"].value if "name" in before else Recipe().algorithm.name):
        return
    kept = [
        f"{key}={getattr(recipe.algorithm, key)} ({name} has {default})"
        for key, default in FAMILY.get(name, {}).items()
        if key in before and after.get(key) is before[key] and getattr(recipe.algorithm, key) != default
    ]
    if kept:
        logger.warning(
            "algorithm.name=%s keeps the recipe's %s. For its own defaults, pass 'algorithm={name: %s}'.",
            *(name, ", ".join(kept), name),
        )


class _Dumper(yaml.SafeDumper):
    # Without the short escapes that the reader takes for a mistyped LaTeX command.
    ESCAPE_REPLACEMENTS: ClassVar[dict[str, str]] = {"\n": "n", '"': '"', "\\": "\\"}  # type: ignore[misc]

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if not text.isprintable() else "'" if needs_quotes(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _Dumper.represent_text)
