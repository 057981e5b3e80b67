"""Whether the models fit the prompts, the memory and the disk. Reads their configs, and no weights."""

import logging
import math
import shutil
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import torch

from truestep.engines.memory import held_by_a_rank, per_rank, plan_memory
from truestep.errors import UserError
from truestep.launch.layout import layout_here, needs_group, plan_layout, runs_elsewhere
from truestep.models.config import ModelConfig, PretrainedConfig
from truestep.models.loading import read_architecture
from truestep.models.sizes import context_length
from truestep.models.stacking import EARLIER_STAGES
from truestep.models.vision import IMAGE_MODEL_TYPES
from truestep.recipes.recipe import Recipe
from truestep.recipes.sections import COMPLETIONS_AT_ONCE
from truestep.runs.origin import START, is_in_run
from truestep.samplers.batch import MAX_SUPPORT_IDS
from truestep.servers.config import ServerConfig
from truestep.system.devices import count_accelerators, free_memory, pick_device, total_memory
from truestep.teachers.config import TeacherConfig
from truestep.training.checks.footprint import (
    Footprint,
    dtype_on_an_accelerator,
    frozen_models,
    plan_footprint,
    sizes_of,
)
from truestep.training.checks.one_gpu import gigabytes, on_one_gpu

logger = logging.getLogger(__name__)

_BYTES_PER_SUPPORT_ID = 12  # an int32, as drawn, as recorded, and in a micro-batch
_BYTES_PER_LOGGED_ID = 48  # a Python int in a list, and its JSON
_WORTH_A_LINE = 10**8  # bytes


def check_models_take(recipe: Recipe, longest: int, with_images: Collection[object] = ()) -> None:
    """`longest` is in tokens, a prompt and its completion together. `with_images` are the configs that get any."""
    for key, config in recipe.language_models.items():
        architecture = read_architecture(config, key)
        if Path(config.path).is_dir() and not any(Path(config.path).glob("*.safetensors")):
            raise UserError(f"{key}.path: {config.path} holds no .safetensors file. Save the weights in that format.")
        if config in with_images and architecture.model_type not in IMAGE_MODEL_TYPES:
            raise UserError(
                f"{key}.path: the data has images, and {config.path} is a {architecture.model_type} model. "
                f"Images work with {', '.join(IMAGE_MODEL_TYPES)}."
            )
        if (limit := context_length(architecture)) and longest > limit and not _spells_anew(config):
            raise UserError(
                f"{key}.path: {config.path} takes {limit} tokens here, but a sequence may reach {longest}. Lower "
                "rollout.max_new_tokens or data.max_prompt_tokens (for sft and dpo, data.max_sequence_tokens)."
            )


def shortest_context(recipe: Recipe) -> float:
    """Of the models that read the sampled ids. A teacher with another tokenizer has other lengths."""
    return min(context_of(config) for config in recipe.language_models.values() if not _spells_anew(config))


def context_of(config: PretrainedConfig) -> float:
    """A server that scores a sequence also draws one token."""
    return (context_length(read_architecture(config)) or math.inf) - isinstance(config, ServerConfig)


def _spells_anew(config: PretrainedConfig) -> bool:
    return isinstance(config, TeacherConfig) and config.align == "bytes"


def estimate_resources(recipe: Recipe, longest: int, resumes: bool) -> list[str]:
    if runs_elsewhere(recipe):
        return [
            *_on_a_cluster(recipe, longest),
            "Memory and disk are checked on the cluster's nodes, when the ranks start.",
        ]
    layout = layout_here(recipe)
    footprint = plan_footprint(recipe, layout, needs_group(recipe, layout.ranks), True, recipe.algorithm.uses_reference)
    sizes = per_rank(footprint.sizes, recipe.engine)
    budget, recompute_above = plan_memory(sizes, recipe.engine, footprint.device, footprint.spare)
    tokens = max(budget, longest // recipe.engine.context_parallel)
    per_token = sizes.recomputed_activations_per_token if tokens > recompute_above else sizes.activations_per_token
    activations = tokens * per_token * footprint.sharers
    supports = _support_bytes(recipe, footprint.device, tokens, layout.ranks_per_node / layout.ranks)
    lines = [
        _check_memory(at, footprint, activations * (at == footprint.device), supports[at], recipe, longest)
        for at in footprint.held | Counter({at: size for at, size in supports.items() if size >= _WORTH_A_LINE})
    ]
    return [*lines, _check_disk(recipe, footprint, resumes)]


def _on_a_cluster(recipe: Recipe, longest: int) -> list[str]:
    """For accelerators whose memory is not known here, so for the longest sequence alone."""
    engine = recipe.engine
    if engine.data_parallel == "auto":
        return ["For an estimate of each rank's memory, set engine.data_parallel."]
    ranks, has_adapter = plan_layout(recipe, 0, recipe.cluster.nodes).ranks, bool(recipe.model.lora)
    sizes = per_rank(sizes_of(recipe.model, dtype := dtype_on_an_accelerator(recipe.model), recipe.optimizer), engine)
    held, offloaded = held_by_a_rank(
        sizes, engine, ranks, sizes.weights * (recipe.algorithm.uses_reference and not has_adapter)
    )
    if recipe.value_model:
        of_critic = held_by_a_rank(sizes_of(recipe.value_model, dtype, recipe.optimizer), engine, ranks, 0)
        held, offloaded = held + of_critic[0], offloaded + of_critic[1]
    tokens, copy = -(-longest // engine.context_parallel), sizes.weights * recipe.samples_in_process
    copy += sum(frozen_models(recipe, dtype_on_an_accelerator).values())
    return [
        f"Each of {ranks} ranks holds about {gigabytes(held + copy)} of weights and optimizer state"
        + f", {gigabytes(copy)} of it in whole copies for the built-in sampler or local teachers" * bool(copy)
        + f", and {gigabytes(offloaded)} more on its host" * bool(offloaded)
        + f". Its {tokens:,} tokens of the longest sequence take {gigabytes(tokens * sizes.activations_per_token)} of "
        f"activations, or {gigabytes(tokens * sizes.recomputed_activations_per_token)} where they are recomputed."
    ]


def _support_bytes(recipe: Recipe, device: torch.device, tokens_per_pass: int, share: float) -> Counter[torch.device]:
    """At the most, for that share of a step. Without top-k, a support can hold the whole vocabulary."""
    rollout, evaluation = recipe.rollout, recipe.eval
    if not rollout.truncates or (recipe.vllm_sampler and not rollout.replay):
        return Counter()
    vocabulary = read_architecture(recipe.model).get_text_config().vocab_size
    width = min(rollout.top_k or vocabulary, vocabulary)
    attempts = 1 + getattr(recipe.algorithm, "resample_attempts", 0)
    trained = rollout.prompts_per_step * rollout.samples_per_prompt * recipe.samples
    held_out = min(COMPLETIONS_AT_ONCE, (evaluation.max_rows or COMPLETIONS_AT_ONCE) * evaluation.samples)
    held_out *= bool(evaluation.temperature and recipe.needs_sampler)
    tokens = rollout.max_new_tokens * (recipe.environment.max_turns if recipe.environment.plays else 1)
    tokens = min(tokens, recipe.environment.room(rollout.max_new_tokens))
    of_step, of_evaluation = (min(n * tokens * width, MAX_SUPPORT_IDS) for n in (trained, held_out))
    ahead = recipe.sampler.max_staleness * of_step
    on_host = int((max(attempts * of_step, of_evaluation) + ahead) * _BYTES_PER_SUPPORT_ID * share)
    on_host += of_step * _BYTES_PER_LOGGED_ID * recipe.log.supports
    return Counter({device: 4 * min(tokens_per_pass * width, of_step)}) | Counter({pick_device("cpu"): on_host})


def _check_memory(
    device: torch.device, footprint: Footprint, activations: int, supports: int, recipe: Recipe, longest: int
) -> str:
    held, copies, remedy = footprint.held[device], footprint.copies[device], recipe.engine.memory_remedy
    if copies:
        remedy = (
            f"Of that, {gigabytes(copies)} are whole copies, which each rank keeps for the built-in sampler and local "
            f"teachers: serve those with vLLM (sampler.name=vllm, teacher.name=vllm). Or else: {remedy}"
        )

    def on_a_gpu() -> str:
        return on_one_gpu(recipe, longest, device if count_accelerators(device) else None)

    if held > total_memory(device):
        raise UserError(
            f"Weights and optimizer state need {gigabytes(held)}, and {device} has {gigabytes(total_memory(device))}. "
            f"{remedy} {on_a_gpu()}"
        )
    needed, free = held + activations + supports, free_memory(device)
    if (sampler := recipe.vllm_sampler) and sampler.colocate and sampler.urls and count_accelerators(device):
        free = total_memory(device)  # once those servers sleep
    of_copies = f", {gigabytes(copies)} of it in inference copies" if copies else ""
    of_supports = f"; up to {gigabytes(supports)} for supports" if supports >= _WORTH_A_LINE else ""
    line = (
        f"Memory on {device}: about {gigabytes(needed)} ({gigabytes(held)} for weights and optimizer state{of_copies}"
        f"{of_supports}), of {gigabytes(free)} free."
    )
    if needed > free:
        narrower = "Supports are that wide only where the model is unsure; a low rollout.top_k bounds them."
        advice = narrower if needed - supports <= free else f"{remedy} {on_a_gpu()}"
        logger.warning(f"{line} It may not fit. {advice}")
    return line


def _check_disk(recipe: Recipe, footprint: Footprint, resumes: bool) -> str:
    output, weights = Path(recipe.output).absolute(), footprint.sizes.saved_weights
    free = shutil.disk_usage(next(path for path in (output, *output.parents) if path.exists())).free
    checkpoint = 3 * (weights + footprint.saved_of_others)  # with AdamW's two moments
    # One more of each kind is staged before an old one is pruned.
    peak = (recipe.checkpoint.keep_last + 1) * checkpoint + 2 * recipe.checkpoint.keep_best * weights
    peak += _start_and_export_bytes(recipe.model, weights, 4 * footprint.sizes.parameters)
    line = f"Disk: up to {gigabytes(peak)} ({gigabytes(checkpoint)} a checkpoint), of {gigabytes(free)} free."
    if checkpoint > free:
        raise UserError(f"output: {line} Not one checkpoint fits. Free some space, or use another output.")
    if peak > free and not resumes:
        logger.warning(f"{line} It may not fit. Free some space, or lower checkpoint.keep_last.")
    return line


def _start_and_export_bytes(model: ModelConfig, trained: int, whole: int) -> int:
    """A model that was merged, or is part of another run, is copied. An adapter needs a base outside the runs."""
    is_copied = Path(model.path).name == START or is_in_run(model.path)
    copy = sum(file.stat().st_size for file in Path(model.path).rglob("*.safetensors")) if is_copied else 0
    is_adapter = model.lora and (not is_copied or Path(model.path, EARLIER_STAGES).is_dir())
    return copy + (trained if is_adapter else max(whole, trained))
