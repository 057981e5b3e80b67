"""Any value as plain data that strict JSON can hold."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

_MAX_DEPTH = 16


def native(value: Any) -> Any:
    """Python's own numbers and lists for those of numpy and torch."""
    return value.tolist() if hasattr(value, "tolist") else value


def json_safe(value: Any, depth: int = 0) -> Any:
    """Null for a non-finite number, lists for arrays, and text for any other object."""
    value = native(value)
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if depth == _MAX_DEPTH:
        return reprlib.repr(value)
    if isinstance(value, Mapping):
        return {str(key): json_safe(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item, depth + 1) for item in value]
    return f"{value}"
