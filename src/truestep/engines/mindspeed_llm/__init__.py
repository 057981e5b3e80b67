"""The MindSpeed-LLM engine, for Ascend: the Megatron engine, on a Megatron that MindSpeed-LLM has patched."""

from truestep.engines.cpu_shim import cuda_calls_redirected
from truestep.engines.megatron.settings import has_tied_head
from truestep.engines.mindspeed_llm.options import translate
from truestep.engines.mindspeed_llm.patching import patch_megatron
from truestep.engines.setup import EngineSetup
from truestep.interfaces import Engine


def build_engine(setup: EngineSetup) -> Engine:
    module = setup.like.module
    options = translate(module.config, setup.engine, setup.dtype, has_tied_head(module))
    with cuda_calls_redirected(setup.device):
        config, layer_spec = patch_megatron(options, setup.ranks)

    # Only now: these bind Megatron's names as they are imported.
    from truestep.engines.megatron.engine import MegatronEngine
    from truestep.engines.megatron.gpt import Blueprint

    return MegatronEngine(setup, Blueprint(config, layer_spec))
