"""What the PyTorch engine cannot split over tensor-parallel ranks."""

from typing import Any

from truestep.engines.config import EngineConfig
from truestep.errors import UserError
from truestep.models.config import ModelConfig

# Their heads are independent of each other, and their layers have the names that `sharding.py` splits.
_SPLIT_BY_HEADS = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"),
)


def check_supported(model: ModelConfig, engine: EngineConfig, architecture: Any, here: bool = True) -> None:
    ranks, text = engine.tensor_parallel, architecture.get_text_config()
    if ranks == 1:
        return
    if text.model_type not in _SPLIT_BY_HEADS:
        raise UserError(
            f"engine.tensor_parallel: {model.path} has a {text.model_type} decoder, and the torch engine splits "
            f"{', '.join(_SPLIT_BY_HEADS)}. Use engine.data_parallel, which shards any model."
        )
    for name in ("num_key_value_heads", "intermediate_size"):
        if getattr(text, name) % ranks:
            raise UserError(
                f"engine.tensor_parallel: {ranks} does not divide the {name} of {model.path}, {getattr(text, name)}. "
                "Use a number that does, or engine.data_parallel."
            )
