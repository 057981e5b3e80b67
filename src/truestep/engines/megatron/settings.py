"""A Hugging Face model and a layout in Megatron's words. Its config and its command line share these names."""

from typing import Any

import torch

from truestep.engines.config import EngineConfig
from truestep.models.sizes import expert_count


def shared_settings(architecture: Any, engine: EngineConfig, dtype: torch.dtype) -> dict[str, Any]:
    text = architecture.get_text_config()
    return {
        "num_layers": text.num_hidden_layers,
        "hidden_size": text.hidden_size,
        "ffn_hidden_size": text.intermediate_size,
        "num_attention_heads": text.num_attention_heads,
        "num_query_groups": text.num_key_value_heads,
        "kv_channels": getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
        "normalization": "RMSNorm",
        "qk_layernorm": architecture.model_type.startswith("qwen3"),
        "add_bias_linear": False,
        "add_qkv_bias": architecture.model_type == "qwen2",
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "perform_initialization": False,
        "tensor_model_parallel_size": engine.tensor_parallel,
        "pipeline_model_parallel_size": engine.pipeline_parallel,
        "sequence_parallel": engine.tensor_parallel > 1 and engine.sequence_parallel is not False,
        "calculate_per_token_loss": True,  # with no token count given, this makes Megatron sum and never average
    }


def expert_settings(architecture: Any, engine: EngineConfig) -> dict[str, Any]:
    """Megatron's own losses depend on the cut into micro-batches, so they stay off, and ours are used."""
    text = architecture.get_text_config()
    width = getattr(text, "moe_intermediate_size", text.intermediate_size)
    settings = {
        "num_moe_experts": expert_count(architecture),
        "moe_ffn_hidden_size": width,
        "moe_router_topk": text.num_experts_per_tok,
        "moe_router_pre_softmax": not normalises_top_k(architecture),
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",  # the other one needs as many tokens on every rank
        "expert_model_parallel_size": engine.expert_parallel,
        "expert_tensor_parallel_size": 1,
    }
    if architecture.model_type != "deepseek_v3":
        return settings
    return settings | {
        "moe_router_score_function": "sigmoid",
        "moe_router_topk_scaling_factor": text.routed_scaling_factor,
        "moe_router_num_groups": text.n_group if text.n_group > 1 else None,
        "moe_router_group_topk": text.topk_group if text.n_group > 1 else None,
        "moe_shared_expert_intermediate_size": text.n_shared_experts * width or None,
    }


def normalises_top_k(architecture: Any) -> bool:
    """Mixtral and Qwen3-VL always do, whatever their config says."""
    return architecture.model_type in ("mixtral", "qwen3_vl_moe") or architecture.norm_topk_prob


def latent_attention_settings(text: Any) -> dict[str, Any]:
    return {
        "q_lora_rank": text.q_lora_rank,
        "kv_lora_rank": text.kv_lora_rank,
        "qk_head_dim": text.qk_nope_head_dim,
        "qk_pos_emb_head_dim": text.qk_rope_head_dim,
        "v_head_dim": text.v_head_dim,
        "qk_layernorm": True,
        "rope_type": "yarn",  # whose table comes with a scale. Both are replaced by the model's own
    }


def padded_vocabulary(architecture: Any, engine: EngineConfig) -> int:
    """The rows that are added stay 0, and are never saved."""
    rows = architecture.get_text_config().vocab_size
    return rows + -rows % engine.tensor_parallel


def has_tied_head(module: Any) -> bool:
    """Not from the config: `transformers` leaves the two apart if a checkpoint holds two that differ."""
    return module.get_output_embeddings().weight is module.get_input_embeddings().weight
