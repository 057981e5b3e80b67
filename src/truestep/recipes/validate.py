"""Turns a tree into a `Recipe`, one section at a time, so that an error names one key and where it was written."""

import os
from dataclasses import replace
from types import NoneType
from typing import Any, Literal

from pydantic import ValidationError

from truestep.config import Section
from truestep.environments.mcp.config import McpConfig, key_of_short_form
from truestep.errors import UserError
from truestep.messages import did_you_mean, shown
from truestep.recipes.paths import anchored, folder_or_hub_id
from truestep.recipes.recipe import Recipe
from truestep.recipes.refusals import refused_value, unknown_key
from truestep.recipes.scalars import check_comment, is_null, read_number, read_scalar
from truestep.recipes.schema import Form, child_forms, choices, describe, forms_of, item_forms, kinds
from truestep.recipes.tree import Key, Node, dotted, from_python
from truestep.rewards.config import JudgeConfig, RewardConfig, RewardModelConfig


def validate(tree: Node) -> Recipe:
    return _checked(Recipe, _fields(tree, Recipe, ()), tree, ())


def in_full(node: Node, forms: list[Form]) -> Node:
    """Spells out the short forms: an empty section, one item for a list, a reward's function for the reward."""
    accepted = kinds(forms)
    if Any in accepted:
        return node
    if is_null(node):
        if NoneType not in accepted and (dict in accepted or any(form.is_section for form in forms)):
            return Node({}, node.origin)
        return Node([], node.origin) if accepted == {list} else node
    if isinstance(node.value, tuple):
        return from_python(list(node.value), node.origin)
    if accepted == {list} and not isinstance(node.value, list):
        return Node([replace(node, comment="")], node.origin)
    if RewardConfig in accepted and not isinstance(node.value, dict | list):
        return Node({"fn": node}, node.origin)
    if McpConfig in accepted and not isinstance(node.value, dict):
        return Node({key_of_short_form(node.value): node}, node.origin)
    return node


def _value(node: Node, forms: list[Form], key: Key) -> Any:
    check_comment(node, key)
    node = in_full(node, forms)
    untyped = Any in kinds(forms)
    if isinstance(node.value, dict):
        if untyped:
            return {name: _value(item, forms, (*key, str(name))) for name, item in node.value.items()}
        return _mapping(node, forms, key)
    if isinstance(node.value, list):
        if not (items := forms if untyped else item_forms(forms)):
            raise _mismatch(node, forms, key)
        return [_value(item, items, (*key, str(index))) for index, item in enumerate(node.value)]
    quoted_number = isinstance(node.value, str) and float in kinds(forms) and read_number(node.value) is not None
    value = read_scalar(node, forms, key) if node.unquoted or quoted_number else node.value
    return value if untyped else _single(value, node, forms, key)


def _single(value: Any, node: Node, forms: list[Form], key: Key) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if reason := refused_value(key, value):
        raise node.origin.error(reason)
    flag_for_number = isinstance(value, bool) and bool not in kinds(forms)
    only_choices = isinstance(value, str) and choices(forms) and len(kinds(forms) - {NoneType}) == 1
    if flag_for_number or (only_choices and value not in choices(forms)):
        raise _mismatch(node, forms, key)
    return anchored(value, key, node.origin) if isinstance(value, str) else value


def _mapping(node: Node, forms: list[Form], key: Key) -> Any:
    if section := _section_for(node, forms, key):
        fields = _fields(node, section, key)
        instance = _checked(section, fields, node, key)
        return fields if len(key) == 1 else instance  # Recipe sets defaults by what its own sections leave out
    for form in forms:
        if form.kind is dict:
            held = forms_of(form.arguments[1])
            return {str(name): _value(item, held, (*key, str(name))) for name, item in node.value.items()}
    raise _mismatch(node, forms, key)


def _section_for(node: Node, forms: list[Form], key: Key) -> type[Section] | None:
    sections = [form.kind for form in forms if form.is_section]
    by_name = {name: section for section in sections for name in choices(child_forms([Form(section)], "name"))}
    if by_name:
        if "name" not in node.value:
            return sections[0]
        names = [Form(Literal, tuple(by_name))]
        name = _value(node.value["name"], names, (*key, "name"))
        if not isinstance(name, str):
            raise _mismatch(node.value["name"], names, (*key, "name"))
        return by_name[name]
    if JudgeConfig in sections and node.value.keys() & {"judge", "rubric", "model"} and "fn" not in node.value:
        return JudgeConfig if node.value.keys() & {"judge", "rubric"} else RewardModelConfig
    best = max(sections, key=lambda section: len(node.value.keys() & section.model_fields), default=None)
    return None if best and dict in kinds(forms) and node.value.keys().isdisjoint(best.model_fields) else best


def _fields(node: Node, section: type[Section], key: Key) -> dict[str, Any]:
    fields = {}
    for name, item in node.value.items():
        if name not in section.model_fields:
            algorithm = node.value["name"].value if "name" in node.value else Recipe().algorithm.name
            raise item.origin.error(unknown_key((*key, str(name)), section, algorithm))
        fields[name] = _value(item, forms_of(section.model_fields[name]), (*key, name))
        if section is RewardModelConfig and name == "model" and isinstance(fields[name], str):  # a judge's is no path
            fields[name] = folder_or_hub_id(fields[name], (*key, name), item.origin)
    if section is McpConfig and fields.get("command") and not fields.get("cwd"):
        fields["cwd"] = os.path.abspath(node.value["command"].origin.folder)
    return fields


def _checked(section: type[Section], fields: dict[str, Any], node: Node, key: Key) -> Any:
    try:
        return section.model_validate(fields)
    except ValidationError as failure:
        error = failure.errors()[0]
    reason = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        raise node.origin.error(f"{dotted(key)}: {reason}." if key else f"{reason}.")
    name = str(error["loc"][0])
    if name not in node.value:
        raise node.origin.error(f"{dotted((*key, name))} is missing. Set it.")
    if error["type"] == "value_error":
        raise node.value[name].origin.error(f"{dotted((*key, name))}: {reason}.")
    raise _mismatch(node.value[name], forms_of(section.model_fields[name]), (*key, name))


def _mismatch(node: Node, forms: list[Form], key: Key) -> UserError:
    hint = ""
    if isinstance(node.value, str):
        hint = did_you_mean(node.value.lower(), [str(choice) for choice in choices(forms)])
    elif isinstance(node.value, dict | list) and str in kinds(forms):
        hint = " If this is text, put it in single quotes."
    elif hasattr(node.value, "save_pretrained"):
        hint = " Give its name on the hub, or the folder that its save_pretrained writes."
    return node.origin.error(f"{dotted(key)} is {_as_written(node)}, but must be {describe(forms)}.{hint}")


def _as_written(node: Node) -> str:
    if isinstance(node.value, list):
        items = [*map(_as_written, node.value[:8]), *["..."] * (len(node.value) > 8)]
        return f"[{', '.join(items)}]"
    if not isinstance(node.value, str | int | float | dict | NoneType):
        return f"a {type(node.value).__name__}"
    return shown(node.value).strip("'") if node.unquoted else shown(node.value)
