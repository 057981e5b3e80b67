"""Puts a saved peft adapter on its base, whole or not at all, and merges an adapter into the weights."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError, safe_open

from truestep.errors import UserError
from truestep.messages import summary
from truestep.models.lora import FACTOR, lora_layers
from truestep.models.vision import tower_modules
from truestep.models.weight_files import ADAPTER_WEIGHTS, peft_name
from truestep.plugins import import_peft

_REMEDY = "Check that base_model_name_or_path and target_modules in its adapter_config.json are those it was made with."


class Applied(NamedTuple):
    adapter: Any  # the PeftModel
    is_plain: bool  # it only adds products of two factors to the base's weights


def apply_adapter(module: Any, folder: Path) -> Applied:
    """Changes `module`."""
    peft = import_peft()
    before = _checksums(module)
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
            raise UserError(
                f"The adapter {folder} is of a kind that cannot be merged into weights. Use a LoRA adapter."
            )
        with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in list(file.keys())}
        host = _text_model(module) if _is_for_text_model(module, list(shapes)) else module
        _resize_embeddings(module, host, shapes, folder)
        adapter = peft.PeftModel(host, config)
        renames = getattr(host, "_checkpoint_conversion_mapping", None)
        found = adapter.load_adapter(
            str(folder), "default", torch_device="cpu", key_mapping=renames, strict_adapter_check="ignore"
        )
    except (RuntimeError, ValueError, KeyError, TypeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300] if isinstance(error, RuntimeError) else summary(error)
        raise UserError(f"The adapter {folder} does not fit {module.name_or_path} ({cause}). {_REMEDY}") from error
    _check_all_found(found, adapter, module.name_or_path, folder)
    module.set_output_embeddings(host.get_output_embeddings())
    has_variants = any(layer.lora_variant for _, _, layer in lora_layers(module))
    return Applied(adapter, not has_variants and _checksums(module) == before)


def merge_into(module: Any, adapter: Any) -> Any:
    """Leaves `module` a plain model that computes what it did with the adapter, and returns it."""
    head, embedding = module.get_output_embeddings(), module.get_input_embeddings()
    adapted = {layer for _, _, layer in lora_layers(module)}
    if head.weight is embedding.weight and adapted & {head, embedding}:
        # Merging into a tied weight would change the other layer too.
        getattr(head, "base_layer", head).weight = torch.nn.Parameter(head.weight.detach().clone())
    module.set_output_embeddings(adapter.merge_and_unload().get_output_embeddings())
    if module.get_output_embeddings().weight is not module.get_input_embeddings().weight:
        module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False
    return module


def _check_all_found(found: Any, adapter: Any, base: str, folder: Path) -> None:
    # peft saves a resized embedding a second time, under its name inside the wrapper, and reads only the first.
    places = {name.replace(".default", "") for name in adapter.state_dict()}
    if stray := sorted({name.replace(".default", "") for name in found.unexpected_keys} - places):
        raise UserError(
            f"The adapter {folder} has weights for which {base} has no place: {stray[0]} and "
            f"{len(stray) - 1} more. {_REMEDY}"
        )
    if missing := [name.replace(".default", "") for name in found.missing_keys]:
        raise UserError(
            f"The adapter {folder} lacks weights that its config calls for: {missing[0]} and {len(missing) - 1} more. "
            f"Copy or save it again. {_REMEDY}"
        )


def _is_for_text_model(module: Any, keys: list[str]) -> bool:
    """Whether it was trained on the decoder of a vision-language model, loaded as a model of its own."""
    if (
        not tower_modules(module)
        or type(module.config.get_text_config()) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        return False
    places = ["lm_head", *(f"model.{name}" for name, _ in module.get_decoder().named_children())]
    return all(key.startswith(tuple(peft_name(f"{place}.") for place in places)) for key in keys)


def _text_model(module: Any) -> Any:
    """With the very layers of `module`, under the names that `AutoModelForCausalLM` gives them."""
    with torch.device("meta"):
        text = transformers.AutoModelForCausalLM.from_config(module.config.get_text_config())
    text.model, text.lm_head = module.get_decoder(), module.get_output_embeddings()
    return text


def _resize_embeddings(module: Any, host: Any, shapes: dict[str, list[int]], folder: Path) -> None:
    """To the rows that the adapter has saved, where its training added tokens."""
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    names = [name.rpartition(".")[2] for name, part in host.named_modules() if part in (embedding, head)]
    saved = re.compile(rf"\.({'|'.join(names)})(\.token_adapter)?(\.base_layer)?\.weight$")
    rows = {match[1]: shape[0] for key, shape in shapes.items() if (match := saved.search(key))}
    if (size := max(rows.values(), default=len(head.weight))) == len(head.weight):
        return
    if head.weight is not embedding.weight and (lacking := [name for name in names if name not in rows]):
        raise UserError(
            f"The adapter {folder} has {size} tokens, but no {lacking[0]} for them, which would be random. "
            "Save it again with save_embedding_layers=True."
        )
    module.resize_token_embeddings(size, mean_resizing=False)
    host.set_output_embeddings(module.get_output_embeddings())


def _checksums(module: Any) -> list[tuple[int, float]]:
    """Of all weights but LoRA's factors. An adapter may bring others, and some initialisations change the base's."""
    weights = (p.detach() for name, p in module.named_parameters(remove_duplicate=False) if not FACTOR.search(name))
    return sorted((weight.numel(), weight.sum().item()) for weight in weights)
