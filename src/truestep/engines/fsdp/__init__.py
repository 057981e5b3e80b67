"""The PyTorch engine across ranks: FSDP2 between replicas, and tensor parallelism within one."""

from truestep.engines.interface import Engine, EngineSetup


def build_engine(setup: EngineSetup) -> Engine:
    from truestep.engines.fsdp.engine import FsdpEngine  # FSDP and DTensor are slow to import

    return FsdpEngine(setup)
