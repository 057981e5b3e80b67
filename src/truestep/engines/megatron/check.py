"""What the Megatron engine refuses, found without importing Megatron."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from truestep.engines.config import EngineConfig
from truestep.engines.megatron.settings import normalises_top_k
from truestep.errors import UserError
from truestep.models.config import ModelConfig
from truestep.models.layers import decoder_layers
from truestep.models.loading import build_without_weights, prepare_for_training
from truestep.models.lora import linear_targets, lora_layers
from truestep.models.sizes import expert_count
from truestep.models.vision import tower_modules

TEXT_MODEL_TYPES = ("llama", "qwen2", "qwen3")
MODEL_TYPES = (*TEXT_MODEL_TYPES, "qwen3_vl", "qwen3_moe", "qwen3_vl_moe", "mixtral", "deepseek_v3")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with the length of a micro-batch


class Options(BaseModel):
    """The fields of Megatron's `TransformerConfig` that leave the model and its gradient as they are."""

    model_config = ConfigDict(extra="forbid", strict=True)

    transformer_impl: Literal["local", "transformer_engine"] | None = None
    bias_activation_fusion: bool = False
    apply_rope_fusion: bool = False
    gradient_accumulation_fusion: bool = False
    num_layers_in_first_pipeline_stage: PositiveInt | None = None
    num_layers_in_last_pipeline_stage: PositiveInt | None = None


def check_supported(model: ModelConfig, engine: EngineConfig, architecture: Any, here: bool = True) -> None:
    check_model(model, engine, architecture, MODEL_TYPES)
    options = read_options(engine)
    if architecture.model_type == "deepseek_v3":
        _check_deepseek(architecture)
    if getattr(architecture.get_text_config(), "num_experts_per_tok", 0) == 1 and normalises_top_k(architecture):
        raise UserError("model.path: Megatron refuses one expert per token at a weight of 1. Set engine.name=torch.")
    if model.lora:
        _check_adapter(model, engine)
    if options.transformer_impl == "transformer_engine" and (model.lora or architecture.model_type == "deepseek_v3"):
        raise UserError("engine.options.transformer_impl: LoRA and DeepSeek's attention need local. Remove it.")
    ends = [options.num_layers_in_first_pipeline_stage, options.num_layers_in_last_pipeline_stage]
    check_layout(engine, architecture, [count for count in ends if count])
    if here and not find_in_package("megatron", "core"):
        raise UserError("engine.name: megatron needs megatron-core. In a clone, run: pip install '.[megatron]'")


def read_options(engine: EngineConfig) -> Options:
    try:
        return Options(**engine.options)
    except ValidationError as error:
        first = error.errors()[0]
        cause = "the megatron engine has no such option" if first["type"] == "extra_forbidden" else first["msg"]
        raise UserError(
            f"engine.options.{first['loc'][0]}: {cause}. Its options are {', '.join(Options.model_fields)}."
        ) from None


def check_model(model: ModelConfig, engine: EngineConfig, architecture: Any, model_types: Sequence[str]) -> None:
    def refuse(key: str, what: str, remedy: str = "") -> UserError:
        return UserError(f"{key}: the {engine.name} engine does not support {what}. Set engine.name=torch{remedy}.")

    if architecture.model_type not in model_types:
        what = f"models of type {architecture.model_type}"
        raise refuse("model.path", what, f", or use one of type {', '.join(model_types)}")
    if model.dtype in ("fp64", "float64"):
        raise refuse("model.dtype", "fp64", ", or use fp32 or bf16")
    if engine.offload:
        raise refuse("engine.offload", "offloading", ", or add ranks, which share the optimizer state")
    if engine.pipeline_parallel > 1 and hasattr(architecture, "vision_config"):
        raise UserError(
            f"engine.pipeline_parallel: models of type {architecture.model_type} cannot be cut into stages. "
            "Use engine.tensor_parallel and engine.data_parallel."
        )
    text = architecture.get_text_config()
    for name in ("attention_bias", "mlp_bias"):
        if getattr(text, name, False):
            raise refuse("model.path", f"a model with {name}")
    if text.hidden_act != "silu":
        raise refuse("model.path", f"the activation {text.hidden_act}")
    if (rope := text.rope_parameters["rope_type"]) not in _FIXED_ROPE_TYPES:
        raise refuse("model.path", f"the rope type {rope}")


def _check_deepseek(config: Any) -> None:
    """Megatron ranks a group of experts by another number of its best than the model's two, unless they agree."""
    ranks_groups_alike = config.n_group == 1 or config.num_experts_per_tok // config.topk_group == 2
    if not (ranks_groups_alike and config.norm_topk_prob and config.rope_interleave and config.num_experts_per_tok > 1):
        raise UserError(
            "model.path: the megatron engine needs DeepSeek-V3's own norm_topk_prob and rope_interleave, and two "
            "experts for each chosen group. Set engine.name=torch."
        )


def _check_adapter(model: ModelConfig, engine: EngineConfig) -> None:
    prepare_for_training(module := build_without_weights(model), model, seed=0)
    inside = {part for holder in (*decoder_layers(module), *tower_modules(module)) for part in holder.modules()}
    inside |= set() if model.has_value_head else {module.get_output_embeddings()}
    for place, weight, layer in lora_layers(module):
        if weight or layer not in inside:
            raise UserError(
                f"model.lora.targets reaches {place}, and the megatron engine adapts only the head, and linear "
                f"layers inside the decoder's layers and the vision tower. Set {linear_targets(module)}, or "
                "engine.name=torch."
            )
    if engine.pipeline_parallel > 1 and not all(any(lora_layers(layer)) for layer in decoder_layers(module)):
        raise UserError(
            "model.lora.targets leaves out whole layers, so a pipeline stage may have nothing to train. "
            f"Set {linear_targets(module)}, or engine.pipeline_parallel=1."
        )


def check_layout(engine: EngineConfig, architecture: Any, layers_in_end_stages: Sequence[int] = ()) -> None:
    text, ranks = architecture.get_text_config(), engine.tensor_parallel
    sizes = {"key-value heads": text.num_key_value_heads, "feed-forward units": text.intermediate_size}
    if shared := getattr(text, "n_shared_experts", 0):
        sizes["units of shared experts"] = shared * text.moe_intermediate_size
    if expert_count(architecture) and ranks > 1 and engine.sequence_parallel is False:
        raise UserError("engine.sequence_parallel: experts beside tensor parallelism need it. Set it to auto.")
    for what, size in sizes.items():
        if size % ranks:
            fitting = [str(n) for n in range(1, min(sizes.values()) + 1) if not any(s % n for s in sizes.values())]
            raise UserError(
                f"engine.tensor_parallel: {ranks} ranks cannot share the model's {size} {what}. "
                f"Use {' or '.join(fitting)}."
            )
    if engine.sequence_parallel is True and ranks == 1:
        raise UserError("engine.sequence_parallel needs engine.tensor_parallel above 1. Raise that, or remove it.")
    if layers_in_end_stages and engine.pipeline_parallel == 1:
        raise UserError("engine.options: layers per stage need engine.pipeline_parallel above 1. Remove them.")
    layers = text.num_hidden_layers - sum(layers_in_end_stages)
    stages = engine.pipeline_parallel - len(layers_in_end_stages)
    if (layers < stages or layers % stages) if stages else layers:
        given = f", with {' and '.join(map(str, layers_in_end_stages))} at the ends" if layers_in_end_stages else ""
        raise UserError(
            f"engine.pipeline_parallel: the model's {text.num_hidden_layers} layers cannot be dealt evenly to "
            f"{engine.pipeline_parallel} stages{given}. Use a number of stages that divides them."
        )


def find_in_package(package: str, path: str) -> Path | None:
    """A file or folder of an importable package, which is not imported."""
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations or [] if spec else []
    return next((found for folder in folders if (found := Path(folder, path)).exists()), None)
