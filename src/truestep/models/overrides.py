"""A model's config, with entries of the recipe's in place of its own."""

from collections.abc import Mapping
from typing import Any

from truestep.errors import UserError
from truestep.messages import did_you_mean

_RENAMED = {"rope_scaling": "rope_parameters"}


def overridden(architecture: Any, entries: Mapping[str, Any], key: str) -> Any:
    values = architecture.to_dict() | changed_entries(architecture, entries, key)
    try:
        return type(architecture).from_dict(values)
    except Exception as error:  # a config's own checks may raise anything
        raise UserError(
            f"{key}: the model's config refuses it ({' '.join(str(error).split())}). Correct it."
        ) from error


def changed_entries(architecture: Any, entries: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The entries of `config.json` that change, each whole. One that only the decoder has is meant for that."""
    values, changed = architecture.to_dict(), dict[str, Any]()
    for given, value in entries.items():
        name = _RENAMED.get(given, architecture.attribute_map.get(given, given))
        if name not in values and "text_config" in values:
            name, value = "text_config", {given: value}
        if name == "rope_theta" and name not in values:
            name, value = "rope_parameters", {name: value}
        if name not in values:
            raise UserError(
                f"{key}.{given}: the model's config has no such entry.{did_you_mean(given, list(values))} Correct it."
            )
        before, inner = changed.get(name, values[name]), getattr(architecture, name)
        if isinstance(value, Mapping) and hasattr(inner, "to_dict"):
            value = before | changed_entries(inner, value, key)
        elif isinstance(value, Mapping) and isinstance(before, dict):
            value = before | {("rope_type" if part == "type" else part): x for part, x in value.items()}
        changed[name] = value
    return changed
