"""What the MindSpeed-LLM engine refuses, found without importing the Ascend stack."""

import importlib.util
from typing import Any

import torch

from truestep.engines.config import EngineConfig
from truestep.engines.megatron.check import TEXT_MODEL_TYPES, check_layout, check_model, find_in_package
from truestep.engines.mindspeed_llm.options import translate
from truestep.errors import UserError
from truestep.models.config import ModelConfig


def check_supported(model: ModelConfig, engine: EngineConfig, architecture: Any, here: bool = True) -> None:
    check_model(model, engine, architecture, TEXT_MODEL_TYPES)
    for key, is_set in {"model.lora": model.lora, "engine.context_parallel": engine.context_parallel > 1}.items():
        if is_set:
            raise UserError(
                f"{key}: the mindspeed_llm engine does not support it. Remove it, or set engine.name=torch."
            )
    if model.dtype in ("fp16", "float16"):
        raise UserError("model.dtype: the mindspeed_llm engine does not support fp16. Use bf16, or engine.name=torch.")
    check_layout(engine, architecture)
    translate(architecture, engine, torch.float32, tied=False)
    if here and (missing := _missing()):
        raise UserError(
            f"engine.name: mindspeed_llm needs the Ascend stack, and lacks {'; '.join(missing)}. Put checkouts on "
            "PYTHONPATH: the packages named mindspeed and mindspeed-llm that pip finds are empty placeholders. "
            "docs/ascend.md has the steps. Without Ascend devices, set engine.name=megatron or torch."
        )


def _missing() -> list[str]:
    adaptor = find_in_package("mindspeed_llm", "tasks/megatron_adaptor_v2.py")
    present = {
        "CANN and torch_npu": importlib.util.find_spec("torch_npu"),
        "a checkout of MindSpeed-LLM 26.0.0 or later": adaptor and b"def repatch" in adaptor.read_bytes(),
        "a checkout of MindSpeed": find_in_package("mindspeed", "features_manager"),
        "a checkout of Megatron-LM at core_v0.12.1": find_in_package("megatron", "training"),
    }
    return [name for name, found in present.items() if not found]
