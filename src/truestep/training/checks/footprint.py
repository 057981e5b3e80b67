"""What a run keeps on each device, from the models' configs alone."""

from collections import Counter
from dataclasses import dataclass

import torch

from truestep.engines.memory import held_by_a_rank, spare_memory
from truestep.launch.layout import Layout
from truestep.models.loading import build_without_weights, prepare_for_training
from truestep.models.sizes import Sizes
from truestep.recipes.recipe import Recipe
from truestep.servers.config import ServerConfig
from truestep.system.devices import count_accelerators, pick_device, pick_dtype


@dataclass(frozen=True)
class Footprint:
    """In bytes. A CPU's figures are for all the ranks of its node."""

    sizes: Sizes  # of the whole student
    parameters: int  # of the student, trained or not
    device: torch.device  # the engine's
    sharers: int  # ranks that compute on that device
    held: Counter[torch.device]
    copies: Counter[torch.device]  # the part of `held` that is whole models beside a sharded engine

    @property
    def spare(self) -> int:
        """For one rank's activations or decoding cache."""
        return spare_memory(self.device, self.held[self.device]) // self.sharers


def plan_footprint(recipe: Recipe, layout: Layout, is_sharded: bool, trains: bool, uses_reference: bool) -> Footprint:
    def sharers(device: torch.device) -> int:
        return 1 if count_accelerators(device) else layout.ranks_per_node

    device = pick_device(recipe.model.device)
    module = build_without_weights(recipe.model).requires_grad_(trains)
    has_adapter = trains and prepare_for_training(module, recipe.model, recipe.seed) is not None
    sizes = Sizes.of(module, pick_dtype(recipe.model.dtype, device), has_adapter)
    reference = sizes.weights if uses_reference and not has_adapter else 0

    whole: Counter[torch.device] = Counter()
    for teacher in (teacher for teacher in recipe.teachers if not isinstance(teacher, ServerConfig)):
        at = pick_device(teacher.device, "teacher.device")
        its_sizes = Sizes.of(build_without_weights(teacher, "teacher"), pick_dtype(teacher.dtype, at), lora=False)
        whole[at] += its_sizes.weights * sharers(at)
    if not is_sharded:
        held = Counter({device: sizes.weights + sizes.training_state + reference}) + whole
        return Footprint(sizes, module.num_parameters(), device, 1, held, Counter())

    whole[device] += sizes.weights * sharers(device) if recipe.samples_in_process else 0
    kept, offloaded = held_by_a_rank(sizes, recipe.engine, layout.ranks, reference)
    held = Counter({device: kept * sharers(device)})
    held.update(whole)
    held.update({pick_device("cpu"): offloaded * layout.ranks_per_node} if offloaded else {})
    return Footprint(sizes, module.num_parameters(), device, sharers(device), held, whole)
