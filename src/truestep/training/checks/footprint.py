"""What a run keeps on each device, from the models' configs alone."""

from collections import Counter
from dataclasses import dataclass

import torch

from truestep.engines.memory import held_by_a_rank, spare_memory
from truestep.launch.layout import Layout
from truestep.models.config import ModelConfig, PretrainedConfig
from truestep.models.loading import build_without_weights, prepare_for_training
from truestep.models.sizes import Sizes
from truestep.recipes.recipe import Recipe
from truestep.rewards.classifier import classifier_without_weights
from truestep.servers.config import ServerConfig
from truestep.system.devices import count_accelerators, pick_device, pick_dtype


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


def sizes_of(config: ModelConfig, dtype: torch.dtype, trains: bool = True) -> Sizes:
    module = build_without_weights(config).requires_grad_(trains)
    return Sizes.of(module, dtype, trains and prepare_for_training(module, config, seed=0) is not None)


def reward_model_bytes(config: PretrainedConfig, dtype: torch.dtype) -> int:
    return classifier_without_weights(config).num_parameters() * dtype.itemsize


def plan_footprint(recipe: Recipe, layout: Layout, is_sharded: bool, trains: bool, uses_reference: bool) -> Footprint:
    def sharers(device: torch.device) -> int:
        return 1 if count_accelerators(device) else layout.ranks_per_node

    device = pick_device(recipe.model.device)
    dtype = pick_dtype(recipe.model.dtype, device)
    sizes = sizes_of(recipe.model, dtype, trains)
    reference = sizes.weights if uses_reference and not recipe.model.lora else 0
    critic = [sizes_of(recipe.value_model, dtype)] if trains and recipe.value_model else []
    saved = sum(one.saved_weights for one in critic)

    whole: Counter[torch.device] = Counter()
    for teacher in (teacher for teacher in recipe.teachers if not isinstance(teacher, ServerConfig)):
        at = pick_device(teacher.device, "teacher.device")
        its_sizes = Sizes.of(build_without_weights(teacher, "teacher"), pick_dtype(teacher.dtype, at), lora=False)
        whole[at] += its_sizes.weights * sharers(at)
    for key, config in recipe.reward_models.items():
        at = pick_device(config.device, f"{key}.device")
        whole[at] += reward_model_bytes(config, pick_dtype(config.dtype, at)) * sharers(at)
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
