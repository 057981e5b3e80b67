"""A model's config, with entries of the recipe's in place of its own."""

from collections.abc import Mapping
from typing import Any

from truestep.errors import UserError
from truestep.messages import did_you_mean

_RENAMED = {"rope_scaling": "rope_parameters"}
_NOT_OF_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_DECIDE_LAYER_TYPES = ("use_sliding_window", "max_window_layers", "full_attention_interval")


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
        if name in _DECIDE_LAYER_TYPES and value != before and "layer_types" in values.keys() - entries.keys():
            raise UserError(f"{key}.{given}: the model's layer_types overrule it. Give those as well.")
        if name == "rope_parameters" and before:
            value = _rope(before, value, f"{key}.{given}")
        elif isinstance(value, Mapping) and hasattr(inner, "to_dict"):
            value = before | changed_entries(inner, value, key)
        elif isinstance(value, Mapping) and isinstance(before, dict):
            value = before | dict(value)
        changed[name] = value
    return changed


def _rope(before: dict[str, Any], given: Any, key: str) -> Any:
    """Null removes the scaling alone. Some models have an entry for each type of layer."""
    if not (given is None or isinstance(given, Mapping)):
        raise UserError(f"{key} is {given!r}. Give its entries, such as {{rope_type: yarn, factor: 4}}, or null.")
    if any(isinstance(entry, dict) for entry in before.values()):
        if given is None or given.keys() - before.keys():
            raise UserError(
                f"{key}: this model has one for each type of layer. Write rope_parameters: {{{min(before)}: {{...}}}}."
            )
        return before | {kind: _rope(before[kind] or {}, entry, key) for kind, entry in given.items()}
    if given is None:
        return {"rope_type": "default"} | {name: before[name] for name in _NOT_OF_SCALING if name in before}
    return before | {("rope_type" if name == "type" else name): entry for name, entry in given.items()}
