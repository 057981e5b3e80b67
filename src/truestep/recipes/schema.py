"""What each key of a recipe accepts, read from the annotations of the config classes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from truestep.config import Section
from truestep.recipes.tree import Key

_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_NOUNS = {int: "a whole number", float: "a number", str: "text", bool: "true or false", NoneType: "null"}


@dataclass(frozen=True)
class Form:
    """One member of a union."""

    kind: Any
    """`int`, `list`, `Literal`, `Any`, a config class..."""
    arguments: tuple[Any, ...] = ()
    constraints: tuple[Any, ...] = ()

    @property
    def is_section(self) -> bool:
        return isinstance(self.kind, type) and issubclass(self.kind, Section)


def forms_of(annotation: Any, constraints: tuple[Any, ...] = ()) -> list[Form]:
    if isinstance(annotation, FieldInfo):
        return forms_of(annotation.annotation, tuple(annotation.metadata))
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        nested = [rule for extra in arguments[1:] for rule in getattr(extra, "metadata", [extra])]
        return forms_of(arguments[0], (*constraints, *nested))
    if origin in (Union, UnionType):
        return [form for member in arguments for form in forms_of(member, constraints)]
    return [Form(origin or annotation, arguments, constraints)]


def kinds(forms: list[Form]) -> set[Any]:
    return {form.kind for form in forms}


def choices(forms: list[Form]) -> list[Any]:
    return [choice for form in forms if form.kind is Literal for choice in form.arguments]


def item_forms(forms: list[Form]) -> list[Form]:
    return [item for form in forms if form.kind in (list, tuple) for item in forms_of(form.arguments[0])]


def child_forms(forms: list[Form], name: str) -> list[Form]:
    """What may stand under `name`, in any of `forms`."""
    if Any in kinds(forms):
        return forms
    if name.isdecimal() and item_forms(forms):
        return item_forms(forms)
    sections = [form.kind for form in forms + item_forms(forms) if form.is_section]
    fields = [section.model_fields[name] for section in sections if name in section.model_fields]
    return [child for held in fields or [f.arguments[1] for f in forms if f.kind is dict] for child in forms_of(held)]


def forms_at(section: type[Section], key: Iterable[str]) -> list[Form]:
    return reduce(child_forms, key, forms_of(section))


def takes_only_text(forms: list[Form]) -> bool:
    return str in kinds(forms) and kinds(forms) <= {str, bool, NoneType, Callable, Literal}


def all_keys(section: type[Section], prefix: Key = ()) -> Iterator[Key]:
    """The keys of a section and of those under it, without list positions. A key may come more than once."""
    for name, field in section.model_fields.items():
        yield (*prefix, name)
        forms = forms_of(field)
        for form in forms + item_forms(forms):
            if form.is_section:
                yield from all_keys(form.kind, (*prefix, name))


def describe(forms: list[Form]) -> str:
    phrases = list(dict.fromkeys(filter(None, map(_describe_one, forms))))
    return ", or ".join(phrases)


def _describe_one(form: Form) -> str:
    if form.is_section:
        fields = form.kind.model_fields
        first = next(name for name in ("fn", "name", *fields) if name in fields)
        return f"a mapping such as {{{first}: ...}}"
    if form.kind is Literal:
        return ("one of " if len(form.arguments) > 1 else "") + ", ".join(map(str, form.arguments))
    if form.kind in (list, tuple):
        size = f" of {len(form.arguments)}" if form.kind is tuple else ""
        items = item_forms([form])[:1] if form.kind is tuple else item_forms([form])
        return f"a list{size} (each {describe(items)})" if len(items) == 1 else "a list"
    if form.kind is dict:
        return "a mapping of names to values"
    bounds = [
        f"{words} {getattr(rule, name)}"
        for name, words in _BOUNDS.items()
        for rule in form.constraints
        if getattr(rule, name, None) is not None
    ]
    return " ".join(filter(None, [_NOUNS.get(form.kind, ""), " and ".join(bounds)]))
