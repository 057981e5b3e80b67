"""Adds a new LoRA adapter to a model, and tells what that leaves as it is."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch

from truestep.errors import UserError
from truestep.models.attention import at_least_fp32
from truestep.models.config import LoraConfig
from truestep.models.layers import decoder_layers
from truestep.plugins import import_peft

logger = logging.getLogger(__name__)

# Mamba reads the weights of `out_proj` and `dt_proj` and would pass an adapter by, so peft refuses the first on these.
_MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\.default(\.weight)?$")
_REMEDY = "List the linear layers to adapt, as in [q_proj, v_proj]."


def add_lora(module: Any, config: LoraConfig, frozen: list[torch.nn.Module], seed: int) -> Any:
    """Changes `module`, and returns the PeftModel around it."""
    peft = import_peft()
    excluded = [rf"{re.escape(name)}\..*" for name, part in module.named_modules() if part in frozen]
    excluded += _unfit_layers(module) if config.targets == "all-linear" else []
    named = config.targets if isinstance(config.targets, list) else []
    bare = [target for target in named if _names_only_weights(module, target)]
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha,
        target_modules=[target for target in named if target not in bare] if bare else config.targets,
        target_parameters=bare or None,
        exclude_modules="|".join(excluded) or None,
        modules_to_save=config.modules_to_save or None,
        use_dora=config.dora,
        use_rslora=config.rslora,
    )
    # Else peft would fill factors in memory for a model that has no weights.
    with torch.random.fork_rng(devices=[]), module.device if module.device.type == "meta" else nullcontext():
        torch.manual_seed(seed)
        try:
            adapter = peft.get_peft_model(module, settings)
        except (ValueError, re.error) as error:
            raise UserError(f"model.lora.targets: {str(error).rstrip('.')}. {_REMEDY}") from error
    for name, parameter in module.named_parameters():
        if FACTOR.search(name):  # peft rounds them to the base's dtype, and a run must not depend on that
            parameter.data.copy_(parameter.data.bfloat16())
    _widen_saved_modules(module, config)
    ends = module.get_input_embeddings(), module.get_output_embeddings()
    if config.dora and any(layer in ends for _, _, layer in lora_layers(module)):
        raise UserError(
            "model.lora.dora is not for the embedding or the head. Move those to model.lora.modules_to_save."
        )
    for target in named:  # peft is content if any one name matches
        if not _was_found(target, adapter):
            raise UserError(f"model.lora.targets: the model has no trainable layer '{target}'. Correct or remove it.")
    return adapter


def lora_layers(module: Any) -> Iterator[tuple[str, str | None, Any]]:
    """Each one's place in the model without adapters, and the weight that it adapts if that is no layer's own."""
    from peft.tuners.lora import LoraLayer

    for name, layer in module.named_modules():
        if isinstance(layer, LoraLayer):
            is_linear = isinstance(layer.get_base_layer(), torch.nn.Linear)
            yield name.replace(".base_layer", ""), None if is_linear else getattr(layer, "parameter_name", None), layer


def saved_modules(module: Any) -> dict[str, Any]:
    """By place, peft's wrappers of the modules that are trained whole. Each also has the original."""
    return {name: part for name, part in module.named_modules() if type(part).__name__ == "ModulesToSaveWrapper"}


def _widen_saved_modules(module: Any, config: LoraConfig) -> None:
    """Like the factors, they are trained in fp32, whatever the layers around them compute in."""

    def widened(saved: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        dtype = next(saved.parameters()).dtype
        return tuple(x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in inputs)

    def narrowed(wrapper: Any, _inputs: Any, output: Any) -> Any:
        return (
            output.to(next(wrapper.original_module.parameters()).dtype) if isinstance(output, torch.Tensor) else output
        )

    wrappers = saved_modules(module)
    for name in config.modules_to_save:
        found = [wrapper for place, wrapper in wrappers.items() if place.endswith(name)]
        if not found or not all(list(wrapper.parameters()) for wrapper in found):
            raise UserError(
                f"model.lora.modules_to_save: the model has no weights under '{name}'. Correct or remove it."
            )
    for wrapper in wrappers.values():
        for parameter in (saved := wrapper.modules_to_save["default"]).parameters():
            parameter.data = at_least_fp32(parameter.data)
        saved.register_forward_pre_hook(widened)
        wrapper.register_forward_hook(narrowed)


def adapted_names(module: Any) -> list[str]:
    """As `model.lora.targets` takes them."""
    paths = (f"{place}.{weight}" if weight else f"{place}.weight" for place, weight, _ in lora_layers(module))
    return list(dict.fromkeys(_target_name(module, path) for path in paths))


def linear_targets(module: Any) -> str:
    """An override that adapts the decoder's attention alone, for where other adapters are refused."""
    parts = (pair for layer in decoder_layers(module) for pair in layer.named_modules())
    names = (name.removesuffix(".base_layer") for name, part in parts if isinstance(part, torch.nn.Linear))
    kept = dict.fromkeys(name.rpartition(".")[2] for name in names if "attn" in name and "lora_" not in name)
    return f"model.lora.targets=[{', '.join(kept)}]"


def report_coverage(module: Any, config: LoraConfig, offers_experts: bool = True) -> None:
    """Names the decoder's matrices that have no adapter. That is a warning where the default leaves most of them."""
    adapted = {f"{place}.{weight or 'weight'}" for place, weight, _ in lora_layers(module)}
    in_decoder = {parameter for layer in decoder_layers(module) for parameter in layer.parameters()}
    matrices = {
        name.replace(".base_layer", ""): parameter
        for name, parameter in module.named_parameters()
        if parameter in in_decoder
        and parameter.ndim > 1
        and not parameter.requires_grad
        and not re.search("bias|original_module", name)
    }
    left: Counter[str] = Counter()
    for name in (name for name in matrices if name not in adapted):
        left[_target_name(module, name)] += matrices[name].numel()
    if not left:
        return
    share = left.total() / sum(parameter.numel() for parameter in matrices.values())
    names, experts = adapted_names(module), [name for name in left if name.startswith("experts.")]
    remedy = f" For the experts too, set model.lora.targets=[{', '.join(names + experts)}]."
    logger.log(
        logging.WARNING if share > 0.5 and config.targets == "all-linear" else logging.INFO,
        f"LoRA adapts {', '.join(names)}. Not adapted: {', '.join(left)}, with {share:.1%} of the weights in the "
        f"decoder's layers.{remedy if experts and offers_experts else ''}",
    )


def _unfit_layers(module: Any) -> list[str]:
    """Patterns for the linear layers that cannot take an adapter. Some routers are such a layer, but return a tuple."""
    read_directly = ("out_proj", "dt_proj") if module.config.model_type in _MAMBA_TYPES else ()
    linear = {name: part for name, part in module.named_modules() if isinstance(part, torch.nn.Linear)}
    unfit = (name for name, part in linear.items() if name.endswith(read_directly) or "Router" in type(part).__name__)
    return sorted({rf".*\.{name.rpartition('.')[2]}" for name in unfit})


def _target_name(module: Any, path: str) -> str:
    """Of a weight: its layer's last name, or for one that is no linear layer's, its own with its holder's."""
    place, _, weight = path.rpartition(".")
    holder, layer = place.rpartition(".")[2], module.get_submodule(place)
    is_bare = weight != "weight" or getattr(layer, "parameter_name", None) or not hasattr(layer, "weight")
    return f"{holder}.{weight}" if is_bare else holder


def _ends_with(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _names_only_weights(module: Any, target: str) -> bool:
    """As those of fused experts, which have no layer of their own."""
    is_matrix = any(_ends_with(name, target) and weight.ndim > 1 for name, weight in module.named_parameters())
    return is_matrix and not any(_ends_with(name, target) for name, _ in module.named_modules())


def _was_found(target: str, adapter: Any) -> bool:
    layers, weights = adapter.base_model.targeted_module_names, adapter.base_model.targeted_parameter_names
    # peft takes `gate_proj` and the like for the fused weights that have replaced those layers, and drops the name.
    is_renamed = not any(_ends_with(target, kept) for kept in adapter.active_peft_config.target_modules)
    return any(_ends_with(name, target) for name in layers + weights) or (is_renamed and bool(weights))
