"""Which engines and layouts take a packed base and LoRA's options."""

from truestep.engines.config import EngineConfig, OptimizerConfig
from truestep.errors import UserError
from truestep.models.config import ModelConfig
from truestep.models.quantized import is_packed, loading_format
from truestep.plugins import import_bitsandbytes


def check_model_options(model: ModelConfig, engine: EngineConfig, here: bool) -> None:
    loading_format(model, "model")
    what = "model.quantize" if model.quantize else f"model.path: the 4-bit checkpoint {model.path}"
    if not (packs := is_packed(model)):
        what = f"model.lora.{model.lora.extra}" if model.lora and model.lora.extra else ""
    if what and (engine.name != "torch" or engine.tensor_parallel > 1 or engine.expert_parallel > 1):
        raise UserError(
            f"{what} needs layers that are whole. Use engine.name=torch, without tensor or expert parallelism."
        )
    if packs and model.dtype in ("fp64", "float64"):
        raise UserError(f"{what} has no kernels for fp64. Set model.dtype=fp32.")
    if packs and here:
        import_bitsandbytes(what)


def check_trainable(model: ModelConfig, optimizer: OptimizerConfig, is_sharded: bool, here: bool = True) -> None:
    if is_packed(model) and not model.lora:
        key = "critic" if model.has_value_head else "model"
        raise UserError(
            f"{key}.path: weights in 4 bits cannot be trained. Train an adapter on them: {key}.lora.rank=32."
        )
    if optimizer.name == "adamw_8bit" and (is_sharded or model.dtype in ("fp64", "float64")):
        raise UserError(
            "optimizer.name: adamw_8bit is for fp32 weights on one device, since its blocks would tie a checkpoint to "
            "one layout. Set it to adamw, whose state ranks share, or use engine.data_parallel=1 without offload."
        )
    if optimizer.name == "adamw_8bit" and here:
        import_bitsandbytes("optimizer.name: adamw_8bit")
