"""Applies `key=value` words, or dotted keys with Python values, to a recipe's tree."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.data.config import HubSource, TaskSource
from truestep.messages import shown
from truestep.recipes.recipe import Recipe
from truestep.recipes.scalars import is_null
from truestep.recipes.schema import Form, child_forms, forms_at, forms_of, item_forms, kinds, takes_only_text
from truestep.recipes.syntax import parse
from truestep.recipes.tree import MAX_DEPTH, Key, Node, Origin, dotted, from_python
from truestep.recipes.validate import in_full
from truestep.rewards.config import RewardConfig
from truestep.teachers.config import TeacherConfig

_QUOTED = re.compile(r"'([^']|'')*'" + r'|"([^"\\]|\\.)*"', re.DOTALL)
_OTHER_LENGTH = {"steps": "epochs", "epochs": "steps"}
_NAMING_KEYS = {RewardConfig: "fn", HubSource: "hub", TaskSource: "task"}


def apply_overrides(tree: Node, overrides: Sequence[str] | Mapping[str, Any]) -> Node:
    if isinstance(overrides, Mapping):
        changes = [_from_item(name, value) for name, value in overrides.items()]
    else:
        changes = [_from_word(word) for word in ([overrides] if isinstance(overrides, str) else overrides)]
    replaced = {_OTHER_LENGTH.get(dotted(key)) for key, node in changes if not is_null(node)}
    tree = Node({name: node for name, node in tree.value.items() if name not in replaced}, tree.origin)
    names = {id(fields["revision"]): name for fields, name in _with_revision(tree)}
    for key, node in changes:
        tree = _set(tree, forms_of(Recipe), key, 0, node)
    for fields, name in _with_revision(tree):
        if names.get(id(fields["revision"]), name) != name:
            del fields["revision"]  # it was written for what an override replaced
    return tree


def _with_revision(node: Node) -> list[tuple[dict[str, Node], Any]]:
    """The models and data sets that have one, each with its name."""
    if not isinstance(fields := node.value, dict):
        return [found for item in fields for found in _with_revision(item)] if isinstance(fields, list) else []
    if "revision" in fields and (name := fields.get("path") or fields.get("hub") or fields.get("model")):
        return [(fields, name.value)]
    return [found for key, item in fields.items() if "kwargs" not in str(key) for found in _with_revision(item)]


def _from_item(name: str, value: Any) -> tuple[Key, Node]:
    origin = Origin(f"override {shown(name)}", Path.cwd())
    return _split_key(str(name), origin), from_python(value, origin)


def _from_word(word: str) -> tuple[Key, Node]:
    origin = Origin(f"override {shown(word)}", Path.cwd())
    name, equals, text = word.partition("=")
    if not equals:
        raise origin.error("write it as key=value, such as optimizer.lr=1e-5, in quotes if the value has spaces.")
    if re.search(r"[\ud800-\udfff]", word):
        raise origin.error("this is not UTF-8 text. Set the terminal to UTF-8, or write the value in the recipe.")
    key = _split_key(name, origin)
    return key, _parse_value(text, forms_at(Recipe, key), origin)


def _split_key(name: str, origin: Origin) -> Key:
    key = tuple(re.sub(r"\[([0-9]+)\]", r".\1", name.strip()).split("."))
    if not all(key) or len(key) > MAX_DEPTH or len(name) > 1000:
        raise origin.error("this is no key. Write its parts with single dots between them, such as optimizer.lr.")
    return key


def _parse_value(text: str, forms: list[Form], origin: Origin) -> Node:
    """As YAML, but where text is welcome, a colon or a # in it is only a character."""
    start = text.lstrip()[:1]
    takes_text = not forms or kinds(forms + item_forms(forms)) & {str, Any}
    if not takes_text or (start in ("{", "[") and not takes_only_text(forms)):
        return parse(text, lambda _: origin)
    if _QUOTED.fullmatch(text.strip()):
        return parse(text, lambda _: origin)
    return Node(text, origin, unquoted=True)


def _set(old: Node | None, forms: list[Form], key: Key, depth: int, new: Node) -> Node:
    """`old` stands at `key[:depth]`. Returns it with `new` at `key`."""
    if depth == len(key):
        return _merge(old, new, forms, key)
    held = in_full(old, forms).value if old and not is_null(old) else None
    origin = old.origin if old and isinstance(held, dict | list) else new.origin
    part = key[depth]
    if part.isdecimal() and (isinstance(held, list) or item_forms(forms)):
        items = held if isinstance(held, list) else [old] if old and held is not None else []
        return Node(_set_item(items, child_forms(forms, part), key, depth, new), origin)
    if isinstance(held, list) or kinds(forms) == {list}:
        if len(held or []) > 1:
            indexed = dotted((*key[:depth], "0", *key[depth:]))
            raise new.origin.error(f"{dotted(key[:depth])} is a list. Say which item, as in {indexed}.")
        return _set(old, forms, (*key[:depth], "0", *key[depth:]), depth, new) if forms else new
    fields = held if isinstance(held, dict) and not _changes_kind(held, {part: new}, forms) else {}
    return Node(fields | {part: _set(fields.get(part), child_forms(forms, part), key, depth + 1, new)}, origin)


def _set_item(items: list[Node], forms: list[Form], key: Key, depth: int, new: Node) -> list[Node]:
    index = int(key[depth])
    if index > len(items):
        raise new.origin.error(
            f"{dotted(key[:depth])} has {len(items)} written items, counted from 0. "
            f"Use {len(items)} to add one, or give the whole list."
        )
    item = _set(items[index] if index < len(items) else None, forms, key, depth + 1, new)
    return [*items[:index], item, *items[index + 1 :]]


def _merge(old: Node | None, new: Node, forms: list[Form], key: Key) -> Node:
    held = in_full(old, forms).value if old else None
    if not isinstance(held, dict) or not isinstance(new.value, dict):
        return new
    if _changes_name(held, new.value, forms, key) or _changes_kind(held, new.value, forms):
        return new
    merged = {
        name: _merge(held.get(name), node, child_forms(forms, str(name)), (*key, str(name)))
        for name, node in new.value.items()
    }
    return Node(held | merged, new.origin)


def _changes_name(old: dict[str, Node], new: dict[str, Node], forms: list[Form], key: Key) -> bool:
    unnamed = TeacherConfig(path="") if TeacherConfig in kinds(forms) else getattr(Recipe(), dotted(key), None)
    if default := getattr(unnamed, "name", None):
        return "name" in new and new["name"].value != (old["name"].value if "name" in old else default)
    names = [name for section, name in _NAMING_KEYS.items() if section in kinds(forms)]
    return any(name in old and name in new and old[name].value != new[name].value for name in names)


def _changes_kind(old: dict[str, Node], new: dict[str, Node], forms: list[Form]) -> bool:
    """A hub data set, a task and named sets are all mappings, and share no key."""

    def source(fields: dict[str, Node]) -> list[type]:
        return [kind for kind in (HubSource, TaskSource) if fields.keys() & kind.model_fields]

    return HubSource in kinds(forms) and source(old) != source(new) and bool(source(new) or dict in kinds(forms))
