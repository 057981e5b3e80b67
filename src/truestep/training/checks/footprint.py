"""What a run keeps on each device, from the models' configs alone."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from truestep.engines.config import OptimizerConfig
from truestep.engines.memory import held_by_a_rank, spare_memory
from truestep.engines.optimizer import has_small_moments
from truestep.launch.layout import Layout
from truestep.models.config import ModelConfig, PretrainedConfig
from truestep.models.loading import build_without_weights, prepare_for_training
from truestep.models.nf4 import BYTES_PER_WEIGHT
from truestep.models.quantized import to_pack
from truestep.models.sizes import Sizes
from truestep.recipes.recipe import Recipe
from truestep.rewards.classifier import classifier_without_weights
from truestep.servers.config import ServerConfig
from truestep.system.devices import count_accelerators, pick_device, pick_dtype
from truestep.teachers.config import SelfTeacherConfig


@dataclass(frozen=True)
class Footprint:
    """In bytes. A CPU's figures are for all the ranks of its node."""

    sizes: Sizes  # of the whole student
    device: torch.device  # the engine's
    sharers: int  # ranks that compute on that device
    held: Counter[torch.device]
    copies: Counter[torch.device]  # the part of `held` that is whole models beside a sharded engine
    saved_of_others: int = 0  # a critic's trained weights

    @property
    def spare(self) -> int:
        """For one rank's activations or decoding cache."""
        return spare_memory(self.device, self.held[self.device]) // self.sharers


def sizes_of(
    config: PretrainedConfig, dtype: torch.dtype, optimizer: OptimizerConfig | None, key: str = "model"
) -> Sizes:
    """Without an optimizer, it is frozen."""
    module, adapter = build_without_weights(config, key).requires_grad_(optimizer is not None), None
    if optimizer and isinstance(config, ModelConfig):
        adapter = prepare_for_training(module, config, seed=0)
    sizes, matrices = Sizes.of(module, dtype, adapter is not None), to_pack(module, config)
    by_holder = Counter[str]()
    for site in matrices:
        by_holder[site.place] += site.weight.numel()
    # One holder's matrices are unpacked at a time, and packing or adapting them takes as much again, and a half.
    packed = int(by_holder.total() * BYTES_PER_WEIGHT + 2.5 * max(by_holder.values(), default=0) * dtype.itemsize)
    trained = [(name, weight) for name, weight in module.named_parameters() if weight.requires_grad]
    in_8_bits = sum(
        weight.numel() for name, weight in trained if optimizer and has_small_moments(name, weight, optimizer)
    )
    weights = sizes.weights - by_holder.total() * dtype.itemsize + packed
    return replace(sizes, weights=weights, packed=packed, training_state=sizes.training_state - 2 * 3 * in_8_bits)


def frozen_models(recipe: Recipe, dtype_of: Callable[[PretrainedConfig, str], torch.dtype]) -> dict[str, int]:
    """The bytes of local teachers and reward models, by the keys in `recipe.models`. Each rank has them whole."""
    sizes = {key: reward_model_bytes(config, dtype_of(config, key)) for key, config in recipe.reward_models.items()}
    for key, config in recipe.language_models.items():
        if key.startswith("teacher") and not isinstance(config, ServerConfig):
            sizes[key] = sizes_of(config, dtype_of(config, key), None, key).weights
    for itself in (teacher for teacher in recipe.teachers if isinstance(teacher, SelfTeacherConfig)):
        own = sizes_of(recipe.model, dtype := dtype_of(recipe.model, "model"), recipe.optimizer)
        shares_base = recipe.model.lora and not recipe.vllm_sampler
        average = own.saved_weights if itself.weights == "ema" and dtype.itemsize < 4 and not recipe.model.lora else 0
        sizes["model"] = sizes.get("model", 0) + (own.saved_weights if shares_base else own.weights) + average
    return sizes


def dtype_here(config: PretrainedConfig, key: str = "model") -> torch.dtype:
    return pick_dtype(config.dtype, pick_device(config.device, f"{key}.device"))


def dtype_on_an_accelerator(config: PretrainedConfig, _key: str = "model") -> torch.dtype:
    return torch.bfloat16 if config.dtype == "auto" else pick_dtype(config.dtype, pick_device("cpu"))


def reward_model_bytes(config: PretrainedConfig, dtype: torch.dtype) -> int:
    return classifier_without_weights(config).num_parameters() * dtype.itemsize


def plan_footprint(recipe: Recipe, layout: Layout, is_sharded: bool, trains: bool, uses_reference: bool) -> Footprint:
    def sharers(device: torch.device) -> int:
        return 1 if count_accelerators(device) else layout.ranks_per_node

    device = pick_device(recipe.model.device)
    dtype = pick_dtype(recipe.model.dtype, device)
    sizes = sizes_of(recipe.model, dtype, recipe.optimizer if trains else None)
    reference = sizes.weights if uses_reference and not recipe.model.lora else 0
    critic = [sizes_of(recipe.value_model, dtype, recipe.optimizer)] if trains and recipe.value_model else []
    saved = sum(one.saved_weights for one in critic)

    whole: Counter[torch.device] = Counter()
    for key, size in frozen_models(recipe, dtype_here).items():
        at = pick_device(recipe.models[key].device, f"{key}.device")
        whole[at] += size * sharers(at)
    if not is_sharded:
        held = Counter({device: sum(one.weights + one.training_state for one in (sizes, *critic)) + reference}) + whole
        return Footprint(sizes, device, 1, held, Counter(), saved)

    whole[device] += sizes.weights * sharers(device) if recipe.samples_in_process else 0
    parts = [(sizes, reference), *((one, 0) for one in critic)]
    kept, offloaded = map(sum, zip(*(held_by_a_rank(x, recipe.engine, layout.ranks, y) for x, y in parts), strict=True))
    held = Counter({device: kept * sharers(device)})
    held.update(whole)
    held.update({pick_device("cpu"): offloaded * layout.ranks_per_node} if offloaded else {})
    return Footprint(sizes, device, sharers(device), held, whole, saved)
