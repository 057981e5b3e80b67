"""What every section of a recipe is built from. Configs import no torch, so that a recipe's errors come at once."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainSerializer

IN_MEMORY = "<in memory>"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def describe_function(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        return function
    return f"{IN_MEMORY} {getattr(function, '__name__', type(function).__name__)}"


Function = Annotated[str | Callable[..., Any], PlainSerializer(describe_function, when_used="json")]
"""A built-in name, `file.py:name`, `package.module:name`, or (from Python) the callable itself."""


def named(default: str) -> Callable[[Any], Any]:
    """Tells the members of a union of sections apart."""
    return lambda value: value.get("name", default) if isinstance(value, dict) else getattr(value, "name", None)
