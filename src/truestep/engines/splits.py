"""What no engine can split by sequence or by experts."""

from typing import Any

from truestep.engines.config import EngineConfig
from truestep.errors import UserError
from truestep.models.config import ModelConfig
from truestep.models.language_model import LanguageModel
from truestep.models.sizes import expert_count, recurrent_layers


def check_splits(model: ModelConfig, engine: EngineConfig, architecture: Any) -> None:
    experts, ranks = expert_count(architecture), engine.expert_parallel
    if ranks > 1 and not experts:
        raise UserError(f"engine.expert_parallel: {model.path} is a dense model. Remove it.")
    if experts % ranks:
        raise UserError(f"engine.expert_parallel: {ranks} ranks cannot share {experts} experts. Use a divisor.")
    if (ranks := engine.context_parallel) == 1:
        return
    if kinds := recurrent_layers(architecture):
        raise UserError(
            f"engine.context_parallel: {model.path} has {' and '.join(kinds)} layers, which carry a state along the "
            "sequence, so it cannot be cut. Remove it; engine.gradient_checkpointing=true saves memory too."
        )
    heads = getattr(architecture.get_text_config(), "num_attention_heads", 0) // engine.tensor_parallel
    if heads % ranks:
        raise UserError(
            f"engine.context_parallel: {ranks} ranks cannot share the {heads} attention heads of a tensor-parallel "
            "rank. Use a divisor."
        )


def check_attention_is_ours(model: ModelConfig, engine: EngineConfig, probed: LanguageModel) -> None:
    if engine.context_parallel > 1 and not probed.features.shared_prompts:
        raise UserError(
            f"engine.context_parallel: the attention of {model.path} cannot be split, since "
            f"{probed.declined['shared_prompts']}. Remove it."
        )
