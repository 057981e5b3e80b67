"""Loads a Hugging Face model, and makes it ready for training."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from truestep.errors import UserError
from truestep.models.attention import LayerShape
from truestep.models.config import ModelConfig, PretrainedConfig
from truestep.models.dora import start_dora
from truestep.models.hub import local_copy
from truestep.models.language_model import LanguageModel
from truestep.models.layers import decoder_layers
from truestep.models.lora import add_lora
from truestep.models.mapped import Mapped, fusing_deferred, never_rounding
from truestep.models.overrides import overridden
from truestep.models.probes.cuda import FOR_TRAINING, enable_cuda_paths
from truestep.models.probes.fast_paths import enable_fast_paths, enable_fp32_residual
from truestep.models.probes.routers import enable_route_replay
from truestep.models.quantized import is_packed, loading_format, pack, round_as_packed, saved_format, with_plain_layers
from truestep.models.routing import Routers
from truestep.models.values import add_value_head
from truestep.models.vision import tower_modules
from truestep.plugins import import_bitsandbytes
from truestep.system.devices import is_cuda, pick_device, pick_dtype
from truestep.system.memory import keep_freed_memory, release_freed_memory

_FEWEST_LAYERS = 4


def load_frozen(
    config: PretrainedConfig, tokenizer: Any, key: str = "model", cuda_paths: Collection[str] = FOR_TRAINING
) -> LanguageModel:
    model = LanguageModel(_load_on_device(config, key)[0], tokenizer)
    enable_fast_paths(model)
    return tuned_to_device(model, config, cuda_paths)


def load_trainable(config: ModelConfig, tokenizer: Any, seed: int, cuda_paths: Collection[str]) -> LanguageModel:
    module, adapter = _load_on_device(config, "model", seed)
    model = LanguageModel(module, tokenizer, adapter)
    enable_fast_paths(model)
    enable_route_replay(model)
    return tuned_to_device(model, config, cuda_paths)


def load_mapped(config: PretrainedConfig, to_run: bool = False, key: str = "model") -> Mapped:
    """In the dtype of its files, which has to be one `to_run` it."""
    with fusing_deferred() as deferred, contextlib.nullcontext() if to_run else never_rounding():
        module = _from_pretrained(config, "auto", key)
    mapped = Mapped(module, {module.get_parameter(name): read for name, read in deferred.items()})
    return with_plain_layers(mapped) if getattr(module, "is_quantized", False) else mapped


def prepare_mapped(mapped: Mapped, config: ModelConfig, seed: int) -> Any:
    """As `prepare_for_training`. What peft copies must first be itself, and no other layer's stand-in."""
    for name, part in mapped.module.named_modules():
        if config.lora and name.endswith(tuple(config.lora.modules_to_save)):
            mapped.fill(part)
    return prepare_for_training(mapped.module, config, seed)


def cast_weights(unit: torch.nn.Module, dtype: torch.dtype) -> None:
    """The frozen ones. What is trained becomes fp32 at least, and what is sharded has been cast already."""
    for parameter in unit.parameters():
        if type(parameter) is torch.nn.Parameter:
            wanted = torch.promote_types(dtype, torch.float32) if parameter.requires_grad else dtype
            parameter.data = parameter.data.to(wanted)


def starting_weights(config: ModelConfig) -> Callable[[str], torch.Tensor]:
    """By name, as precise as the files have them. Not for an adapter."""
    prepare_for_training((mapped := load_mapped(config)).module, config, seed=0)
    return lambda name: mapped.read(mapped.module.get_parameter(name))


def load_description(config: ModelConfig, tokenizer: Any, cuda_paths: Collection[str]) -> LanguageModel:
    """A mapped copy on the CPU, to find the vocabulary and the fast paths where no rank holds a whole model.

    It is never run afterwards, so its layers may all have one layer's experts.
    What depends on the device or the dtype is tried on a few of its layers.
    """
    model = LanguageModel(load_mapped(config, to_run=True).module.requires_grad_(False), tokenizer)
    enable_fast_paths(model)
    enable_route_replay(model)
    device = pick_device(config.device)
    dtype = pick_dtype(config.dtype, device)
    if is_cuda(device) or dtype.itemsize < 4:
        module = _first_layers(
            load_mapped(config).module, model.attention_layers if model.features.shared_prompts else [], model.routers
        )
        for parameter in module.parameters():  # its buffers stay in fp32, as `transformers` loads them
            parameter.data = parameter.data.to(dtype)
        stand_in = LanguageModel(module.to(device), tokenizer, prepare_for_training(module, config, seed=0))
        stand_in.use(model.features)
        stand_in.routers = model.routers and model.routers.among_first(len(decoder_layers(module)))
        model.features = tuned_to_device(stand_in, config, cuda_paths).features
    return model


def prepare_for_training(module: Any, config: ModelConfig, seed: int) -> Any:
    """Leaves `requires_grad` on for exactly what is trained. Returns the PeftModel, with LoRA."""
    frozen = tower_modules(module) if config.freeze_vision else []
    for part in frozen:
        part.requires_grad_(False)
    adapter = add_lora(module, config.lora, frozen, seed) if config.lora else None
    if adapter:
        adapter.active_peft_config.revision = config.revision
    if config.has_value_head:
        add_value_head(module, config)
    return adapter


def as_trained(model: LanguageModel, config: ModelConfig) -> Any:
    """Its module with the adapter. A description or a packed model gives way to one without weights."""
    if model.adapter and not is_packed(config):
        return model.module
    prepare_for_training(skeleton := build_without_weights(config), config, seed=0)
    return skeleton


def read_architecture(config: PretrainedConfig, key: str = "model") -> Any:
    """The model's `transformers` config, without its weights."""
    with _loading(config, key) as folder:
        architecture = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
        if config.override_config:
            architecture = overridden(architecture, config.override_config, f"{key}.override_config")
    vars(architecture).pop("quantization_config", None)  # the model is built plain, however its weights were saved
    if getattr(architecture, "is_encoder_decoder", False):
        raise UserError(f"{key}.path: {config.path} is an encoder-decoder model. Use a causal language model.")
    return architecture


def build_without_weights(config: PretrainedConfig, key: str = "model") -> Any:
    architecture = read_architecture(config, key)
    with _loading(config, key), torch.device("meta"):
        module = auto_class(architecture).from_config(architecture, trust_remote_code=config.trust_remote_code)
    module.name_or_path = module.config.name_or_path = config.path  # not the cache's folder, since adapters store it
    return module


def load_module(config: PretrainedConfig, dtype: torch.dtype, key: str = "model") -> Any:
    """On the CPU, with plain weights. Those that `config` quantises have the values that they are rounded to."""
    if not (config.quantize or saved_format(config)):
        return _from_pretrained(config, dtype, key)
    round_as_packed(mapped := load_mapped(config, key=key), config)
    mapped.fill(mapped.module)
    for parameter in mapped.module.parameters():
        parameter.data = parameter.data.to(dtype)
    return mapped.module


def _from_pretrained(config: PretrainedConfig, dtype: torch.dtype | str, key: str) -> Any:
    architecture = read_architecture(config, key)
    architecture.dtype = None  # so that "auto" means the files' dtype, which a config may misstate
    # Grouped kernels for experts lack fp64.
    options = {"experts_implementation": "eager"} if dtype == torch.float64 else {}
    if getattr(architecture.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # in transformers 5.17, the default ignores the cap
    local_copy(config, weights=True)  # whose names tell more of the format
    if saved := loading_format(config, key):
        architecture.quantization_config, options["device_map"] = saved, "cpu"
        if not saved.get("dequantize"):
            import_bitsandbytes(f"{key}.path: {config.path}")
    with _loading(config, key, weights=True) as folder, without_progress_bars():
        module, report = auto_class(architecture).from_pretrained(
            folder,
            config=architecture,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=config.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=bool(config.override_config),
            **options,
        )
    module.name_or_path = module.config.name_or_path = config.path
    if getattr(module, "peft_config", None):  # `transformers` has put it on, and is content if no weight matches
        raise UserError(f"{key}.path: {config.path} holds an adapter. Download it, and give its folder.")
    for name, *_ in sorted(report["mismatched_keys"]):
        raise UserError(
            f"{key}.override_config changes the shape of {name}, which would be random. Take that entry out."
        )
    if missing := sorted(set(report["missing_keys"]) - ({"lm_head.weight"} if config.has_value_head else set())):
        raise UserError(
            f"{key}.path: {config.path} has no weights for {missing[0]} and {len(missing) - 1} more, which would be "
            "random. Use a complete causal language model."
        )
    return module


def save_model(module: Any, folder: Path, weights: dict[str, torch.Tensor] | None = None) -> None:
    """On whichever rank calls it, where `transformers` would write only on the first."""
    module.should_save_on_this_rank = lambda _: True
    # `save_pretrained` refuses generation configs that `from_pretrained` accepts, and many models have one.
    generation, module.generation_config = module.generation_config, transformers.GenerationConfig()
    with without_progress_bars():
        module.save_pretrained(folder, state_dict=weights)
    module.generation_config = generation


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    """Those of `transformers` itself. A download keeps its bar, and the user's own setting stays as it is."""
    before = transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(before)


def _load_on_device(config: PretrainedConfig, key: str, seed: int | None = None) -> tuple[Any, Any]:
    """The module, and the PeftModel around it. Without a seed, all of it is frozen."""
    device = pick_device(config.device, f"{key}.device")
    dtype, packs = pick_dtype(config.dtype, device), is_packed(config)
    keep_freed_memory(device)
    mapped = load_mapped(config, key=key) if packs else Mapped(load_module(config, dtype, key).to(device), {})
    module, adapter = mapped.module.requires_grad_(seed is not None), None
    if seed is not None and isinstance(config, ModelConfig):
        adapter = prepare_mapped(mapped, config, seed)
    if packs:
        pack(mapped, config, device, dtype)
        mapped.fill(module)
        cast_weights(module, dtype)
        for parameter in module.parameters():  # copies, as one that stayed mapped would keep its whole file so
            parameter.data = parameter.data.to(device, copy=True)
        module.to(device)
        del mapped
        release_freed_memory()
    if adapter:
        start_dora(module)
    return module, adapter


def tuned_to_device(model: LanguageModel, config: PretrainedConfig, cuda_paths: Collection[str]) -> LanguageModel:
    enable_fp32_residual(model)
    if is_cuda(model.device) and config.compile:
        enable_cuda_paths(model, cuda_paths)
    return model


def _first_layers(module: Any, shapes: Sequence[LayerShape], routers: Routers | None) -> Any:
    """Cuts the decoder after a few layers, among which is one of each shape, and one with experts."""
    layers = decoder_layers(module)
    kept = max(
        [_FEWEST_LAYERS, *(shapes.index(shape) + 1 for shape in shapes), routers.layers[0] + 1 if routers else 0]
    )
    for part in list(module.modules()):
        if isinstance(part, torch.nn.ModuleList) and list(part) == layers:
            del part[kept:]
    return module


def auto_class(architecture: Any) -> Any:
    sees = architecture.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and hasattr(
        architecture, "vision_config"
    )
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


@contextlib.contextmanager
def _loading(config: PretrainedConfig, key: str, weights: bool = False) -> Iterator[str]:
    folder = local_copy(config, weights)
    try:
        yield folder
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0].replace(folder, config.path)
        raise UserError(
            f"{key}.path: cannot load {config.path}: {cause} Give a hub id or a folder with config.json and "
            f"safetensors weights; a model with code of its own needs {key}.trust_remote_code=true."
        ) from error
