"""Finds the package of an engine that spreads over ranks. Each has `build_engine`, and `check.check_supported`."""

from importlib import import_module
from typing import Any

from truestep.engines.config import EngineConfig
from truestep.engines.interface import Engine, EngineSetup
from truestep.modeling.config import ModelConfig

_PACKAGES = {"torch": "fsdp", "megatron": "megatron", "mindspeed_llm": "mindspeed_llm"}


def check_supported(model: ModelConfig, engine: EngineConfig, architecture: Any) -> None:
    import_module(f"truestep.engines.{_PACKAGES[engine.name]}.check").check_supported(model, engine, architecture)


def build_sharded_engine(setup: EngineSetup) -> Engine:
    return import_module(f"truestep.engines.{_PACKAGES[setup.engine.name]}").build_engine(setup)
