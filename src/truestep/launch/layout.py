"""How many ranks a recipe asks for, and which accelerators they get."""

import math
import os
from dataclasses import dataclass

from truestep.errors import UserError
from truestep.recipes.recipe import Recipe


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    ranks_per_node: int = 1


def is_started_as_rank() -> bool:
    """By torchrun, or by our own launcher, which sets the same variables."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))


def runs_elsewhere(recipe: Recipe) -> bool:
    """If so, this machine's devices and packages say nothing about the run."""
    return bool(recipe.cluster.address) and not is_started_as_rank()


def needs_group(recipe: Recipe, ranks: int) -> bool:
    return ranks > 1 or recipe.engine.needs_group


def layout_here(recipe: Recipe) -> Layout:
    """Of the ranks that this process is one of, or else of those that it would start on this machine."""
    if not is_started_as_rank():
        return plan_layout(recipe, accelerators_here(recipe), nodes=1)
    ranks, engine = int(os.environ["WORLD_SIZE"]), recipe.engine
    if ranks % engine.ranks_per_replica or engine.data_parallel not in ("auto", ranks // engine.ranks_per_replica):
        raise UserError(
            f"{ranks} ranks were started, but the recipe asks for {_sizes(recipe)}. Start as many as their product, or "
            "change them (engine.data_parallel=auto takes up the rest)."
        )
    return _checked(recipe, Layout(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", 1))), accelerators_here(recipe))


def plan_layout(recipe: Recipe, accelerators: int, nodes: int) -> Layout:
    """`accelerators` are those of one node; with 0 the ranks compute on CPUs."""
    per_replica, replicas = recipe.engine.ranks_per_replica, recipe.engine.data_parallel
    if replicas == "auto":
        fewest = math.lcm(nodes, recipe.engine.rank_multiple)  # ranks that fill whole replicas, and all nodes alike
        usable = 0 if _numbered_device(recipe) else nodes * len(trainer_accelerators(recipe, accelerators))
        replicas = max(1, usable // fewest) * fewest // per_replica
    if replicas * per_replica % nodes:
        raise UserError(
            f"cluster.nodes: {nodes} nodes cannot have equal shares of {_sizes(recipe)}. Change one of them."
        )
    return _checked(recipe, Layout(replicas * per_replica, replicas * per_replica // nodes), accelerators)


def trainer_accelerators(recipe: Recipe, accelerators: int) -> list[int]:
    """The indices on a node that ranks take, in the order of the ranks."""
    return [index for index in range(accelerators) if index not in recipe.reserved_accelerators]


def accelerators_here(recipe: Recipe) -> int:
    if recipe.model.device == "cpu":
        return 0
    from truestep.system.devices import count_accelerators, pick_device  # imports torch

    return count_accelerators(pick_device(recipe.model.device))


def _checked(recipe: Recipe, layout: Layout, accelerators: int) -> Layout:
    if layout.ranks % recipe.engine.rank_multiple:
        stage = layout.ranks // recipe.engine.pipeline_parallel
        raise UserError(
            f"engine.expert_parallel: {recipe.engine.expert_parallel} does not divide the {stage} ranks that hold each "
            f"layer ({_sizes(recipe)}). It adds no ranks: lower it, or raise engine.data_parallel."
        )
    if layout.ranks > 1 and (key := _numbered_device(recipe)):
        raise UserError(f"{key} names one device, but each of {layout.ranks} ranks needs its own. Set it to auto.")
    if accelerators and layout.ranks_per_node > (free := len(trainer_accelerators(recipe, accelerators))):
        raise UserError(
            f"engine: {layout.ranks_per_node} ranks on a node need an accelerator each, and it has {free} for training "
            f"({_sizes(recipe)}). Lower those, or use more nodes."
        )
    return layout


def _numbered_device(recipe: Recipe) -> str | None:
    """The key of a device such as `cuda:1`."""
    return next((f"{key}.device" for key, model in recipe.models.items() if ":" in model.device), None)


def _sizes(recipe: Recipe) -> str:
    names: tuple[str, ...] = ("data_parallel", "tensor_parallel", "pipeline_parallel")
    names += ("context_parallel",) * (recipe.engine.context_parallel > 1)
    return " x ".join(f"engine.{name} {getattr(recipe.engine, name)}" for name in names)
