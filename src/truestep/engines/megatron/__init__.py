"""The Megatron-Core engine. Megatron is imported only when one is built, so that MindSpeed can patch it first."""

import warnings

from truestep.engines.setup import EngineSetup
from truestep.errors import UserError
from truestep.interfaces import Engine
from truestep.system.devices import is_cpu, is_cuda


def build_engine(setup: EngineSetup) -> Engine:
    if not (is_cpu(setup.device) or is_cuda(setup.device)):  # it takes MindSpeed to redirect its calls to an NPU
        raise UserError(
            f"engine.name: Megatron does not run on {setup.device}. Use torch, or on Ascend devices mindspeed_llm."
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a warning for each optional library that is absent
        from truestep.engines.megatron.engine import MegatronEngine
        from truestep.engines.megatron.gpt import megatron_blueprint

        blueprint = megatron_blueprint(setup)
    return MegatronEngine(setup, blueprint)
