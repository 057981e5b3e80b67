"""A Hugging Face model and a layout in Megatron's words. Its config and its command line share these names."""

from typing import Any

import torch

from truestep.engines.config import EngineConfig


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


def padded_vocabulary(architecture: Any, engine: EngineConfig) -> int:
    """The rows that are added stay 0, and are never saved."""
    rows = architecture.get_text_config().vocab_size
    return rows + -rows % engine.tensor_parallel


def has_tied_head(module: Any) -> bool:
    """Not from the config: `transformers` leaves the two apart if a checkpoint holds two that differ."""
    return module.get_output_embeddings().weight is module.get_input_embeddings().weight
