"""Tiny random models and a byte-level tokenizer, saved as Hugging Face folders."""

import torch
import transformers

from truestep.selftest.models import CHATML, SPECIALS, make_tokenizer

__all__ = ["CHATML", "SPECIALS", "make_tokenizer"]

PAD, EOS, START, BOS, END_OF_TEXT = range(5)
WINDOW = 6

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": _SIZES,
    "qwen2": _SIZES | {"tie_word_embeddings": True},
    "qwen3": _SIZES,
    "qwen3_moe": _SIZES | EXPERTS,
    "mixtral": _SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {key: size for key, size in _SIZES.items() if key != "head_dim"}
    | {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
    | {"v_head_dim": 6, "num_hidden_layers": 3, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "n_shared_experts": 1},
    "gemma2": _SIZES | {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048},
    "qwen3_5_text": _SIZES
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def make_model(family="llama", vocab_size=262, seed=0, **config):
    settings = {"initializer_range": 0.2, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    settings |= FAMILIES.get(family, _SIZES) | config
    torch.manual_seed(seed)
    model_config = transformers.AutoConfig.for_model(family, vocab_size=vocab_size, **settings)
    return transformers.AutoModelForCausalLM.from_config(model_config, attn_implementation="eager").eval()


def save_model(folder, family="llama", tokenizer=None, edit=None, **config):
    """`edit(model)` may change the weights or the generation config before they are saved."""
    tokenizer = tokenizer or make_tokenizer()
    model = make_model(family, **({"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id} | config))
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_classifier(folder, labels=("only",), template=CHATML, **config):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    settings = make_model(vocab_size=len(tokenizer), **config).config
    settings.id2label = dict(enumerate(labels))
    transformers.AutoModelForSequenceClassification.from_config(settings).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
