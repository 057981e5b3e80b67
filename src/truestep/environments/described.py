"""A tool that brings its own name and JSON schema, as those of servers and other libraries do."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool}
_KINDS = _SCALARS | {"number": int | float, "array": list, "object": dict, "null": type(None)}
_OF_MANY = ("properties", "patternProperties")  # keywords that hold schemas by name
_OF_ONE_OR_A_LIST = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_NOT_FOR_A_MODEL = ("$defs", "definitions", "$schema", "$id", "$comment", "$ref", "title")
_MOST_REFERENCES = 200  # in one schema, as each may hold several others


class WrongArguments(Exception):
    """The model's mistake, so the tool is not called."""


@dataclass(frozen=True)
class Description:
    name: str
    text: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)  # a JSON schema of an object

    @property
    def schema(self) -> dict[str, Any]:
        """As chat templates take it. They follow no `$ref`, and count on `properties`."""
        plain = _inlined(self.parameters, self.parameters, (), iter(range(_MOST_REFERENCES)))
        parameters = {"type": "object"} | plain | {"properties": plain.get("properties") or {}}
        function = {"name": self.name, "description": self.text, "parameters": parameters}
        return {"type": "function", "function": function}

    def checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Cast to the schema's types, as "7" for an integer. What lies deeper is for the tool to judge."""
        parameters = self.schema["function"]["parameters"]
        known = parameters["properties"]
        if missing := [name for name in parameters.get("required") or () if name not in arguments]:
            raise WrongArguments(f"missing a required argument: {missing[0]!r}")
        takes_others = parameters.get("additionalProperties") is not False or "patternProperties" in parameters
        if not takes_others and (unknown := [name for name in arguments if name not in known]):
            raise WrongArguments(f"got an unexpected argument {unknown[0]!r}")
        return {name: _cast(name, value, known.get(name, {})) for name, value in arguments.items()}


@dataclass(frozen=True)
class DescribedTool:
    """It may stand in `environment.tools`. A factory's instance lists its own in the attribute `described_tools`."""

    description: Description
    function: Callable[[dict[str, Any]], Any]  # sync or async; it may raise `WrongArguments`

    def __call__(self, /, **arguments: Any) -> Any:
        return self.function(self.description.checked(arguments))


def _inlined(schema: Any, root: Mapping[str, Any], inside: tuple[str, ...], allowance: Iterator[int]) -> dict[str, Any]:
    if not isinstance(schema, Mapping):  # true, which allows anything
        return {}
    plain: dict[str, Any] = {}
    if isinstance(reference := schema.get("$ref"), str):
        target = _pointed_at(reference, root)
        is_endless = reference in inside or next(allowance, None) is None
        shallow = {key: target[key] for key in ("type", "description") if key in target}
        plain = shallow if is_endless else _inlined(target, root, (*inside, reference), allowance)
    for key, value in schema.items():
        if key in _OF_MANY and isinstance(value, Mapping):
            plain[key] = {name: _inlined(one, root, inside, allowance) for name, one in value.items()}
        elif key in _OF_ONE_OR_A_LIST and isinstance(value, list):
            plain[key] = [_inlined(one, root, inside, allowance) for one in value]
        elif key in _OF_ONE_OR_A_LIST and isinstance(value, Mapping):
            plain[key] = _inlined(value, root, inside, allowance)
        elif key not in _NOT_FOR_A_MODEL:
            plain[key] = value
    return _with_one_type(plain)


def _with_one_type(schema: dict[str, Any]) -> dict[str, Any]:
    """An optional value as transformers writes it. Templates and parsers look for a `type`, and not into `anyOf`."""
    forms, rest = schema.get("anyOf", []), {key: value for key, value in schema.items() if key != "anyOf"}
    if len(forms) == 2 and len(others := [form for form in forms if form != {"type": "null"}]) == 1:
        return others[0] | rest | {"nullable": True}
    return schema


def _pointed_at(reference: str, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Only within the schema: nothing is fetched."""
    place, *steps = reference.split("/")
    found: Any = root if place == "#" else None
    for step in steps:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def _types_of(schema: Mapping[str, Any]) -> list[Any]:
    if forms := schema.get("anyOf") or schema.get("oneOf"):
        return [kind for form in forms for kind in _types_of(form)]
    return kind if isinstance(kind := schema.get("type"), list) else [kind]


def _cast(name: str, value: Any, schema: Mapping[str, Any]) -> Any:
    kinds = _types_of(schema)
    if value is None or any(kind not in _KINDS or isinstance(value, _KINDS[kind]) for kind in kinds):
        return value
    for kind in filter(_SCALARS.__contains__, kinds):
        try:
            return TypeAdapter(_SCALARS[kind], config=ConfigDict(coerce_numbers_to_str=True)).validate_python(value)
        except ValidationError:
            continue
    raise WrongArguments(f"argument '{name}': Input should be a valid {' or '.join(kinds)}")
