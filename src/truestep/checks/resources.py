"""Whether the models fit the prompts, the memory and the disk. Reads their configs, and no weights."""

import logging
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from truestep.errors import UserError
from truestep.launch.devices import free_memory, pick_device, pick_dtype, total_memory
from truestep.modeling.loading import build_without_weights, prepare_for_training, read_architecture
from truestep.modeling.sizes import Sizes, plan_memory, spare_memory
from truestep.modeling.vision import IMAGE_MODEL_TYPES
from truestep.recipe import Recipe

logger = logging.getLogger(__name__)


def check_models_take(recipe: Recipe, longest: int, has_images: bool) -> None:
    """`longest` is in tokens, a prompt and its completion together."""
    for key, config in [("model", recipe.model), *(("teacher", teacher) for teacher in recipe.teachers)]:
        architecture = read_architecture(config, key)
        if Path(config.path).is_dir() and not any(Path(config.path).glob("*.safetensors")):
            raise UserError(f"{key}.path: {config.path} holds no .safetensors file. Save the weights in that format.")
        if has_images and architecture.model_type not in IMAGE_MODEL_TYPES:
            raise UserError(
                f"{key}.path: the data has images, and {config.path} is a {architecture.model_type} model. "
                f"Images work with {', '.join(IMAGE_MODEL_TYPES)}."
            )
        if (limit := _context_length(architecture.get_text_config())) and longest > limit:
            raise UserError(
                f"{key}.path: {config.path} takes {limit} tokens here, but a sequence may reach {longest}. Lower "
                "rollout.max_new_tokens or data.max_prompt_tokens (for sft and dpo, data.max_sequence_tokens)."
            )


def estimate_resources(recipe: Recipe, uses_reference: bool, longest: int, resumes: bool) -> list[str]:
    device = pick_device(recipe.model.device)
    dtype = pick_dtype(recipe.model.dtype, device)
    module = build_without_weights(recipe.model)
    prepare_for_training(module, recipe.model, recipe.seed)
    sizes = Sizes.of(module, dtype, lora=recipe.model.lora is not None)

    held: Counter[torch.device] = Counter({device: sizes.weights + sizes.training_state})
    held[device] += sizes.weights if uses_reference and not recipe.model.lora else 0
    for teacher in recipe.teachers:
        its_device = pick_device(teacher.device, "teacher.device")
        its_module = build_without_weights(teacher, "teacher")
        held[its_device] += Sizes.of(its_module, pick_dtype(teacher.dtype, its_device), lora=False).weights

    budget, recompute_above = plan_memory(sizes, recipe.engine, device, spare_memory(device, held[device]))
    tokens = max(budget, longest)
    per_token = sizes.recomputed_activations_per_token if tokens > recompute_above else sizes.activations_per_token
    lines = [_check_memory(at, size, tokens * per_token if at == device else 0) for at, size in held.items()]
    return [*lines, _check_disk(recipe, sizes.saved_weights, resumes)]


def _check_memory(device: torch.device, held: int, activations: int) -> str:
    remedy = "Train an adapter (model.lora.rank=32), use model.dtype=bf16, or take a smaller model."
    if held > total_memory(device):
        raise UserError(
            f"Weights and optimizer state need {_gb(held)}, and {device} has {_gb(total_memory(device))}. {remedy}"
        )
    line = (
        f"Memory on {device}: about {_gb(held + activations)} ({_gb(held)} for weights and optimizer state), "
        f"of {_gb(free_memory(device))} free."
    )
    if held + activations > free_memory(device):
        logger.warning(f"{line} It may not fit. {remedy}")
    return line


def _check_disk(recipe: Recipe, weights: int, resumes: bool) -> str:
    output = Path(recipe.output).absolute()
    free = shutil.disk_usage(next(path for path in (output, *output.parents) if path.exists())).free
    checkpoint = 3 * weights  # with AdamW's two moments
    # One more of each kind is staged before an old one is pruned.
    peak = (recipe.checkpoint.keep_last + 1) * checkpoint + (2 * recipe.checkpoint.keep_best + 1) * weights
    line = f"Disk: up to {_gb(peak)} ({_gb(checkpoint)} a checkpoint), of {_gb(free)} free."
    if checkpoint > free:
        raise UserError(f"output: {line} Not one checkpoint fits. Free some space, or use another output.")
    if peak > free and not resumes:
        logger.warning(f"{line} It may not fit. Free some space, or lower checkpoint.keep_last.")
    return line


def _context_length(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    stated = getattr(config, "max_position_embeddings", None)
    # Past their original length, `longrope` and `dynamic` choose frequencies by the longest sequence of a call, so a
    # sequence would change its neighbours. The other scaled kinds may state their length before scaling.
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings", stated)
    return stated if rope.get("rope_type", "default") in ("default", "llama3", "dynamic") else None


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
