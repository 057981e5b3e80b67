"""MindSpeed-LLM's options, from a model's config and a recipe.

They are named as in its parsed arguments, and never pass through command-line flags, where a false one would be true.
"""

import re
from typing import Any

import torch

from truestep.engines.config import EngineConfig
from truestep.engines.megatron.settings import padded_vocabulary, shared_settings
from truestep.errors import UserError

_DEFAULTS = {
    "spec": ["mindspeed_llm.tasks.models.spec.qwen3_spec", "layer_spec"],  # without q/k norms, also Llama's and Qwen2's
    "transformer_impl": "transformer_engine",  # MindSpeed's own classes of that name
    "use_fused_rmsnorm": True,
    "use_fused_swiglu": True,
    "use_fused_rotary_pos_emb": True,
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "bias_dropout_fusion": False,
    "apply_rope_fusion": False,
    "enable_one_logger": False,
}

# Options that MindSpeed-LLM knows, and that would have no effect here, or a wrong one.
_REFUSED = {
    r"lr|min_lr|lr_.*|adam_.*|weight_decay|clip_grad": "use the optimizer section",
    r".*recompute.*|swap_attention": "use engine.gradient_checkpointing",
    r"context_parallel.*|.*expert.*|moe_.*|.*virtual.*|schedules_method|tp_2d|noop_layers|use_\w*fsdp2?": (
        "only tensor, sequence, pipeline and data parallelism are supported"
    ),
    r"fp16|fp8.*": "use model.dtype",
    r"lora_.*": "LoRA needs engine.name=torch",
    r".*optimizer.*|reuse_fp32_param|overlap_(grad|param).*": "the engine sets up the distributed optimizer itself",
    r"use_flash_attn|reset_(attention_mask|position_ids)|attention_mask_type|shape_order|sliding_window": (
        "the engine packs each micro-batch and brings its own attention"
    ),
    r"layernorm_epsilon|rotary_.*|rope_scaling.*": "it comes from the model's config",
}


def translate(architecture: Any, engine: EngineConfig, dtype: torch.dtype, tied: bool) -> dict[str, Any]:
    derived = shared_settings(architecture, engine, dtype) | {
        "norm_epsilon": architecture.rms_norm_eps,  # `layernorm_epsilon` is accepted, and dropped
        "untie_embeddings_and_output_weights": not tied,
        "group_query_attention": True,
        "swiglu": True,
        "position_embedding_type": "rope",
        "max_position_embeddings": architecture.max_position_embeddings,
        "padded_vocab_size": padded_vocabulary(architecture, engine),
        "use_distributed_optimizer": True,
        # Micro-batches are cut by tokens, but validation insists on these two.
        "seq_length": architecture.max_position_embeddings,
        "micro_batch_size": 1,
    }
    for name in engine.options:
        reasons = [reason for pattern, reason in _REFUSED.items() if re.fullmatch(pattern, name)]
        if name in derived or reasons:
            reason = "it follows from the model's config and the recipe" if name in derived else reasons[0]
            raise UserError(f"engine.options.{name} cannot be set: {reason}. Remove it.")
    return _DEFAULTS | derived | engine.options
