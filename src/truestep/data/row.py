"""One row of a data set, whatever shape it had in its file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Row:
    prompt: str | list[Message]
    """As TRL's rewards get it: a string if the row's `prompt` column is one, else messages."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Every other column, under our names."""
    origin: str = "a row"
    """Where a person finds it, such as `train.jsonl, line 12`."""
