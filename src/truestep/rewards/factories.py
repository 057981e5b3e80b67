"""Tells a reward from what makes one out of its settings: a class, or a function such as TRL's `get_..._reward`."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from truestep.errors import UserError
from truestep.messages import did_you_mean


def made_by(
    function: Callable[..., Any], settings: Mapping[str, Any], key: str, supplied: Collection[str]
) -> Callable[..., Any] | None:
    """The reward that `function` makes, or None if it is one itself. `supplied` are the arguments that rewards get."""
    inner = without_partial(function)
    is_class = inspect.isclass(inner)
    if is_class and not any("__call__" in vars(base) for base in inspect.getmro(inner)):  # type: ignore[arg-type]
        raise UserError(f"{key}: {inner.__name__} is a class without __call__. Add that method, or name a function.")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    preset = {*settings, *(function.keywords if isinstance(function, partial) else ())}
    left = [each for each in signature.parameters.values() if each.name not in preset]
    if not is_class and (inspect.iscoroutinefunction(inner) or any(each.name in supplied for each in left)):
        return None
    if is_class or "Callable" in str(signature.return_annotation):
        return _make(function, signature, settings, key)
    if any(each.default is each.empty for each in left):  # it takes a column, or whatever it is offered
        return None
    try:  # it could not see a completion, and only its result tells what it is
        made = function(**settings)
    except Exception:  # as a reward it raises the same again, and that is shown with its traceback
        return None
    return made if callable(made) else None


def without_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    return without_partial(function.func) if isinstance(function, partial) else function


def _make(
    factory: Callable[..., Any], signature: inspect.Signature, settings: Mapping[str, Any], key: str
) -> Callable[..., Any]:
    try:
        signature.bind(**settings)
    except TypeError as error:
        names = list(signature.parameters)
        hint = "".join(did_you_mean(setting, names) for setting in settings if setting not in names)
        raise UserError(
            f"{key}.kwargs: the reward is made from the settings ({', '.join(names)}), but: {error}.{hint} "
            "Give them under kwargs."
        ) from None
    try:
        made = factory(**settings)
    except Exception as error:
        raise UserError(
            f"{key}: making the reward raised {type(error).__name__}: {error}. Check its kwargs."
        ) from error
    if not callable(made):
        raise UserError(f"{key}: it should make a reward, but returned {made!r:.60}. Return the reward function.")
    return made
