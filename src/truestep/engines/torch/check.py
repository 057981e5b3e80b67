"""What the PyTorch engine cannot split between ranks."""

from importlib.util import find_spec
from typing import Any

from truestep.engines.config import EngineConfig
from truestep.errors import UserError
from truestep.models.config import ModelConfig
from truestep.models.loading import build_without_weights, prepare_for_training
from truestep.models.lora import linear_targets

# Their heads are independent of each other, and their layers have the names that `sharding.py` splits.
_SPLIT_BY_HEADS = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"),
)


def check_supported(model: ModelConfig, engine: EngineConfig, architecture: Any, here: bool = True) -> None:
    if engine.expert_parallel > 1:
        _check_experts(model)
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


def _check_experts(model: ModelConfig) -> None:
    from truestep.engines.torch.experts import BY_EXPERT, DISPATCH, expert_plan  # DTensor is slow to import

    remedy = "Without engine.expert_parallel, engine.data_parallel still shards the experts' weights."
    if not find_spec("transformers.distributed.expert_parallel"):
        raise UserError(f"engine.expert_parallel: this transformers has no dispatch. Install 5.27 or later. {remedy}")
    plan = expert_plan(module := build_without_weights(model))
    holders = [name for name, style in plan.items() if style == DISPATCH]
    weights = [f"{holder}.{name}" for holder in holders for name, _ in module.get_submodule(holder).named_parameters()]
    if not holders or plan != dict.fromkeys(holders, DISPATCH) | dict.fromkeys(weights, BY_EXPERT):
        raise UserError(f"engine.expert_parallel: transformers has no plain plan for {model.path}'s experts. {remedy}")
    prepare_for_training(module, model, seed=0)
    if expert_plan(module) != plan:
        raise UserError(
            "model.lora.targets reaches fused experts, whose adapters engine.expert_parallel cannot split. "
            f"Set {linear_targets(module)}. {remedy}"
        )
