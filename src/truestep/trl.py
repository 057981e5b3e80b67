"""TRL's `GRPOConfig` and `GRPOTrainer`, on truestep's sampler and engine."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from truestep.compat.trl.config import GRPOConfig
from truestep.compat.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]


def __getattr__(name: str) -> Any:
    """TRL's own helpers, such as `TrlParser`, which scripts import on the same line."""
    if name.startswith("_"):
        raise AttributeError(f"module 'truestep.trl' has no attribute {name!r}")
    if name.endswith("Trainer"):
        raise ImportError(f"truestep.trl has only GRPOTrainer. Import {name} from trl.")
    if not find_spec("trl"):
        raise ImportError(f"truestep.trl has only GRPOConfig and GRPOTrainer. For {name}: pip install trl")
    return getattr(import_module("trl"), name)
