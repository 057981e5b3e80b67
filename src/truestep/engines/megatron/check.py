"""What the Megatron engine refuses, found without importing Megatron."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from truestep.engines.config import EngineConfig
from truestep.errors import UserError
from truestep.models.config import ModelConfig

TEXT_MODEL_TYPES = ("llama", "qwen2", "qwen3")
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
    options = read_options(engine)
    check_model(model, engine, architecture, (*TEXT_MODEL_TYPES, "qwen3_vl"))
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
    if model.lora:
        raise refuse("model.lora", "LoRA", ", or model.lora=null")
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


def check_layout(engine: EngineConfig, architecture: Any, layers_in_end_stages: Sequence[int] = ()) -> None:
    text, ranks = architecture.get_text_config(), engine.tensor_parallel
    sizes = {"key-value heads": text.num_key_value_heads, "feed-forward units": text.intermediate_size}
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
