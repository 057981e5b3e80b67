"""What a sharded engine is built from, and how its package is found."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from truestep.engines.config import BUILT_IN, EngineConfig, OptimizerConfig
from truestep.engines.options import check_model_options
from truestep.engines.splits import check_splits
from truestep.interfaces import Engine
from truestep.models.attention.flex import SHORTEST
from truestep.models.config import ModelConfig
from truestep.models.language_model import LanguageModel
from truestep.plugins import installed, load_function
from truestep.system.devices import is_cuda
from truestep.system.ranks import Ranks


@dataclass(frozen=True)
class EngineSetup:
    """The engine loads weights of its own."""

    model: ModelConfig
    engine: EngineConfig
    optimizer: OptimizerConfig
    seed: int
    like: LanguageModel  # a probed copy, for its config, vocabulary and fast paths; never trained
    device: torch.device
    dtype: torch.dtype  # of computation
    spare_memory: int  # the same on every rank
    uses_reference: bool
    ranks: Ranks

    @property
    def token_multiple(self) -> int:
        """Ranks that share a micro-batch must pad it alike, even if FlexAttention has fallen back on only one."""
        blocks = SHORTEST if is_cuda(self.device) and self.engine.ranks_per_replica > 1 else 1
        return math.lcm(blocks, self.engine.context_parallel)


def check_supported(model: ModelConfig, engine: EngineConfig, architecture: Any, here: bool = True) -> None:
    """`here`: the engine would run on this machine, and so needs its packages on it."""
    check_model_options(model, engine, here)
    if engine.name in BUILT_IN:
        check_splits(model, engine, architecture)
        import_module(f"truestep.engines.{engine.name}.check").check_supported(model, engine, architecture, here)
    else:
        engine_factory(engine.name)


def engine_factory(name: str) -> Callable[[EngineSetup], Engine]:
    spec = f"truestep.engines.{name}:build_engine" if name in BUILT_IN else installed("engines")[name]
    return load_function(spec, "engine.name", {})
