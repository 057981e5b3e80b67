"""Whether a recipe fits one GPU, and what would make it. From the models' configs alone, so a laptop can tell."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from rich import filesize

from truestep.engines.memory import memory_for
from truestep.models.config import PretrainedConfig
from truestep.models.quantized import is_packed
from truestep.recipes.load import load_recipe
from truestep.recipes.recipe import Recipe
from truestep.servers.config import ServerConfig
from truestep.system.devices import has_bf16_units, is_cuda, total_memory
from truestep.training.checks.footprint import dtype_here, dtype_on_an_accelerator, frozen_models, sizes_of

_SMALL_GPU = 16 * 10**9  # bytes that a card sold as 16 GB leaves to programs
_FEWEST_TOKENS = 256  # worth advising


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else filesize.decimal(int(size))


def on_one_gpu(recipe: Recipe, longest: int, gpu: torch.device | None = None) -> str:
    """With the built-in sampler, for sequences of up to `longest` tokens. On this machine's `gpu`, or a small one."""
    memory, dtype_of = (total_memory(gpu), dtype_here) if gpu else (_SMALL_GPU, dtype_on_an_accelerator)
    card, (held, per_token) = f"a GPU of {memory / 1e9:.0f} GB", _needs(recipe, dtype_of)
    assumed = " and in bf16 (for a T4 or V100, set model.dtype=fp16)" * (recipe.model.dtype == "auto" and not gpu)
    line = f"On one GPU, with the built-in sampler{assumed}, it needs about "
    line += gigabytes(memory_for(held, longest * per_token))
    if memory_for(held, longest * per_token) <= memory:
        return f"{line}, so it fits {card}."
    half = "fp16" if gpu and is_cuda(gpu) and not has_bf16_units(gpu) else "bf16"
    line, taken = f"{line}, so it does not fit {card}.", list[str]()
    for key, value in _savings(recipe, half if dtype_of(recipe.model, "model").itemsize > 2 else None):
        smaller = load_recipe(recipe, {key: value})
        if (needs := _needs(smaller, dtype_of)) >= (held, per_token):
            continue
        recipe, (held, per_token), taken = smaller, needs, [*taken, f"{key}={value}"]
        if (needed := memory_for(held, longest * per_token)) <= memory:
            return f"{line} It does with {' '.join(taken)} ({gigabytes(needed)})."
    changes = f"With {' '.join(taken)}, it" if taken else "It"
    tokens = int((memory - memory_for(held, 0)) / memory_for(0, per_token))
    if tokens >= _FEWEST_TOKENS:
        limits = "data.max_prompt_tokens and rollout.max_new_tokens" if recipe.samples else "data.max_sequence_tokens"
        return f"{line} {changes} fits sequences of {tokens:,} tokens, where these reach {longest:,}: lower {limits}."
    least = gigabytes(memory_for(held, min(longest, _FEWEST_TOKENS) * per_token))
    return f"{line} {changes} needs at least {least}: take a smaller model, or more memory."


def _needs(recipe: Recipe, dtype_of: Callable[[PretrainedConfig, str], torch.dtype]) -> tuple[int, int]:
    """In bytes: what it holds, and what each token of a sequence takes while it is trained."""
    dtype, trained = dtype_of(recipe.model, "model"), filter(None, (recipe.model, recipe.value_model))
    sizes = [sizes_of(model, dtype, recipe.optimizer) for model in trained]
    reference = sizes[0].weights if recipe.algorithm.uses_reference and not recipe.model.lora else 0
    frozen = sum(frozen_models(recipe, dtype_of).values())
    recomputes = recipe.engine.gradient_checkpointing is not False
    per_token = max(one.recomputed_activations_per_token if recomputes else one.activations_per_token for one in sizes)
    return sum(one.weights + one.training_state for one in sizes) + reference + frozen, per_token


def _savings(recipe: Recipe, narrower: str | None) -> Iterator[tuple[str, Any]]:
    """Those that cost least come first."""
    if recipe.engine.gradient_checkpointing is False:
        yield "engine.gradient_checkpointing", "auto"
    if narrower:
        yield "model.dtype", narrower
    if not recipe.model.lora:
        yield "model.lora.rank", 32
    if recipe.critic:
        yield "critic.lora", "model"
    for key, config in recipe.language_models.items():
        if key != "critic" and not isinstance(config, ServerConfig) and not is_packed(config):
            yield f"{key}.quantize", "nf4"
    yield "optimizer.name", "adamw_8bit"
    if recipe.model.lora and recipe.model.lora.modules_to_save:
        yield "model.lora.modules_to_save", []
