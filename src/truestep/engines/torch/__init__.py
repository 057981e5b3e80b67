"""The PyTorch engine: on one device, or with FSDP2 between replicas and tensor parallelism within one."""

from truestep.engines.setup import EngineSetup
from truestep.interfaces import Engine


def build_engine(setup: EngineSetup) -> Engine:
    from truestep.engines.torch.fsdp import FsdpEngine  # FSDP and DTensor are slow to import

    return FsdpEngine(setup)
