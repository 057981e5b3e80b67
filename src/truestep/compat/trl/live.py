"""The script's own model. Training changes its weights and nothing else: a twin that shares them does the computing."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from truestep.compat.trl.config import GRPOConfig
from truestep.errors import UserError
from truestep.models.loading import auto_class, without_progress_bars
from truestep.models.nf4 import Packed, Site, put
from truestep.models.probes.fast_paths import TOLERANCE, relative_error
from truestep.plugins import import_peft

_PATCHES = ("forward", "_old_forward", "_original_forward", "_hf_hook")  # that accelerate and others put on instances
_UNPACKED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def loading_options(config: GRPOConfig) -> dict[str, Any]:
    given: Any = config.model_init_kwargs or {}
    options = {"dtype" if key == "torch_dtype" else key: value for key, value in given.items() if value is not None}
    return {"trust_remote_code": config.trust_remote_code, "dtype": "float32"} | options


def load_model(name: str, config: GRPOConfig, quantization: Any) -> Any:
    options = loading_options(config) | {"device_map": None if config.device.type == "cpu" else {"": config.device}}
    where = {key: options[key] for key in ("revision", "trust_remote_code", "token", "subfolder") if key in options}
    architecture = transformers.AutoConfig.from_pretrained(name, **where)
    if quantization and "quantization_config" in options:
        raise UserError("quantization_config is given to the trainer and in model_init_kwargs. Keep one of the two.")
    if unpacker := _UNPACKED.get(architecture.to_dict().get("quantization_config", {}).get("quant_method")):
        quantization = quantization or getattr(transformers, unpacker)(dequantize=True)
    options = ({"quantization_config": quantization} if quantization else {}) | options
    return auto_class(architecture).from_pretrained(name, **options)


def with_adapter(model: Any, peft_config: Any) -> Any:
    if is_peft(model):
        raise UserError("peft_config: the model has an adapter already. Remove peft_config, or merge that one first.")
    return import_peft().get_peft_model(model, peft_config)


def is_peft(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def base_of(model: Any) -> Any:
    """With any adapter's layers in it."""
    return model.get_base_model() if is_peft(model) else model


def check_trainable(model: Any) -> None:
    if not isinstance(base_of(model), transformers.PreTrainedModel):
        raise UserError(f"model is a {type(model).__name__}. Give a name, a model of transformers, or a PeftModel.")
    if is_peft(model) and (model.active_peft_config.is_prompt_learning or model.active_peft_config.is_adaption_prompt):
        raise UserError("model: an adapter that adds tokens to the prompt cannot be trained here. Use LoRA.")
    if getattr(model, "is_quantized", False) and not getattr(model, "is_loaded_in_4bit", False):
        raise UserError("model: of quantised models, only those in bitsandbytes' 4 bits train here. Set load_in_4bit.")
    if any(weight.is_meta for weight in model.parameters()):
        raise UserError("model: some of its weights are offloaded. Load it without device_map, or in 4 bits.")
    if not trained_weights(model):
        raise UserError("model: none of its weights is trainable. Load an adapter with is_trainable=True.")


def has_dropout(model: Any) -> bool:
    in_attention = getattr(model.config.get_text_config(), "attention_dropout", 0)
    return bool(in_attention) or any(isinstance(part, nn.Dropout) and part.p for part in model.modules())


def trained_weights(model: Any) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in base_of(model).named_parameters() if weight.requires_grad}


def load_weights(model: Any, checkpoint: str) -> None:
    """Trainer would pass over those that are saved under other names or shapes, as experts are."""
    with without_progress_bars():
        saved, report = type(model).from_pretrained(
            checkpoint, dtype=torch.promote_types(model.dtype, torch.float32), output_loading_info=True
        )
    values, weights = saved.state_dict(), trained_weights(model)
    for name, weight in weights.items():
        if name in report["missing_keys"] or name not in values or values[name].shape != weight.shape:
            raise UserError(f"{checkpoint} was saved from another model: it differs in {name}. Name another.")
    for name, weight in weights.items():
        weight.data.copy_(values[name])


@contextlib.contextmanager
def widened(model: Any) -> Iterator[None]:
    """Meanwhile its trained weights are in fp32. At RL's learning rates, bf16 would round every update away."""
    narrow = {weight: weight.dtype for weight in trained_weights(model).values() if weight.dtype.itemsize < 4}
    stated = model.config.dtype  # which saving changes
    for weight in narrow:
        weight.data = weight.data.float()
    with contextlib.ExitStack() as hooks:
        if any(weight.is_floating_point() and weight.dtype.itemsize < 4 for weight in model.parameters()):
            for part in base_of(model).modules():  # so that a callback can still generate
                if dtype := next(filter(None, map(narrow.get, part.parameters(recurse=False))), None):
                    hooks.enter_context(part.register_forward_pre_hook(_Casting(torch.float32)))
                    hooks.enter_context(part.register_forward_hook(_Casting(dtype)))
        try:
            yield
        finally:
            model.zero_grad()
            model.config.dtype = stated
            for weight, dtype in narrow.items():
                weight.data = weight.data.to(dtype)


@dataclass(frozen=True)
class _Casting:
    """A hook, on a module's inputs or its output."""

    dtype: torch.dtype

    def __call__(self, *arguments: Any) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(self.dtype) if x.is_floating_point() else x, arguments[-1])


def twin_of(live: Any, device: torch.device, dtype: torch.dtype, frozen_at: Mapping[str, Tensor] | None = None) -> Any:
    """It has the same memory for each weight that is there in that dtype already. LoRA's factors stay in fp32.

    `frozen_at` are values in place of the trained weights, and nothing is then trained.
    """
    shared: dict[int, Any] = {}
    for name, weight in base_of(live).named_parameters():
        if not weight.is_floating_point() or hasattr(weight, "quant_state"):
            shared[id(weight)] = weight
            continue
        values, is_factor = (frozen_at or {}).get(name, weight.data), "lora_" in name
        values = values.to(device, torch.promote_types(dtype, torch.float32) if is_factor else dtype)
        shared[id(weight)] = nn.Parameter(values, weight.requires_grad and frozen_at is None)
    patches = [vars(part)[name] for part in live.modules() for name in _PATCHES if name in vars(part)]
    states = [part.quant_state for part in live.modules() if hasattr(part, "quant_state")]
    twin = copy.deepcopy(live, shared | {id(thing): thing for thing in (*patches, *states)}).eval()
    for part in twin.modules():
        for name in _PATCHES:
            vars(part).pop(name, None)
        for hooks in (part._forward_pre_hooks, part._forward_hooks):
            for key in [key for key, hook in hooks.items() if isinstance(hook, _Casting)]:
                del hooks[key]
    base_of(twin).disable_input_require_grads()
    _take_over_4_bits(base_of(twin), device, dtype)
    twin.to(device)
    if any("forward" in vars(part) and "_hf_hook" not in vars(part) for part in live.modules()) and frozen_at is None:
        _check_alike(live, twin, dtype)
    return twin


def _take_over_4_bits(module: Any, device: torch.device, dtype: torch.dtype) -> None:
    """The same codes, in layers that give the sampler and the trainer the same product."""
    for place, layer in list(module.named_modules()):
        if state := getattr(dict(layer.named_parameters(recurse=False)).get("weight"), "quant_state", None):
            plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.bias = layer.bias
            module.set_submodule(place, plain)
            put(Site(place, plain, "weight", plain), Packed(layer.weight.data, state, state.shape).to(device, dtype))


@torch.no_grad()
def _check_alike(live: Any, twin: Any, dtype: torch.dtype) -> None:
    """Wrappers that change no result, as another trainer leaves them, are the usual case."""
    ids, was_training = torch.arange(8, 24)[None], live.training
    own, ours = (model.eval()(input_ids=ids.to(model.device), use_cache=False).logits for model in (live, twin))
    live.train(was_training)
    if not relative_error(ours.float().cpu(), own.float().cpu()) <= max(TOLERANCE[dtype], TOLERANCE[torch.bfloat16]):
        raise UserError(
            "model: the `forward` of some of its modules was replaced, and computes something else than their "
            "classes do. Make that change in a subclass, or load the model without it."
        )
