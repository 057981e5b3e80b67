"""Post-train language and vision-language models on their own samples.

What `__all__` lists here and in `truestep.rewards` is public. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from truestep.errors import Interrupted, RunFailed, UserError

if TYPE_CHECKING:
    from truestep.records import Observation, Request
    from truestep.training.api import build, evaluate, train

__all__ = ["Interrupted", "Observation", "Request", "RunFailed", "UserError", "build", "evaluate", "train"]

_HOMES = dict.fromkeys(("build", "evaluate", "train"), "training.api") | {
    "Observation": "records",
    "Request": "records",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line and reward workers start without torch."""
    if name == "rewards":
        return import_module("truestep.rewards")
    if name not in _HOMES:
        raise AttributeError(f"module 'truestep' has no attribute {name!r}")
    return getattr(import_module(f"truestep.{_HOMES[name]}"), name)
