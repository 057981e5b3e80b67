"""Whether what a recipe asks of a mixture of experts' routers can be had."""

import logging
from typing import Any

import torch

from truestep.engines.config import BUILT_IN
from truestep.errors import UserError
from truestep.interfaces import Sampler
from truestep.models.language_model import LanguageModel
from truestep.models.sizes import expert_count
from truestep.recipes.recipe import Recipe
from truestep.samplers.vllm.limits import ROUTES_FLAG
from truestep.samplers.vllm.sampler import VllmSampler

logger = logging.getLogger(__name__)


def check_has_experts(recipe: Recipe, architecture: Any) -> None:
    asked = {
        "rollout.replay_routes": recipe.rollout.replay_routes is True,
        "algorithm.router_aux_coef": recipe.algorithm.router_aux_coef,
        "algorithm.router_z_coef": recipe.algorithm.router_z_coef,
    }
    for key in () if expert_count(architecture) else filter(asked.get, asked):
        raise UserError(f"{key} is for a mixture of experts, and {recipe.model.path} is a dense model. Remove it.")


def check_routers(recipe: Recipe, model: LanguageModel, sampler: Sampler, dtype: torch.dtype) -> None:
    """Once the model has been probed, and the sampler has started."""
    check_has_experts(recipe, model.module.config)
    if not expert_count(model.module.config):
        return
    if (why := _why_not_watched(recipe, model)) and recipe.algorithm.has_router_losses:
        raise UserError(f"algorithm: the routers' losses cannot be computed, since {why}. Set their coefs to 0.")
    if not (recipe.samples and recipe.rollout.records_routes):
        return
    if not (why := why or _why_not_recorded(recipe, model, sampler)):
        logger.info("The trainer replays the sampler's choices of experts.")
    elif recipe.rollout.replay_routes is True:
        raise UserError(f"rollout.replay_routes: routes cannot be replayed, since {why}. Mend that, or set it to auto.")
    elif dtype.itemsize < 4:
        logger.warning(
            f"Routes are not replayed, since {why}. In half precision the trainer then gives some tokens other experts "
            "than those that drew them. Watch logp_diff_abs_max, and consider algorithm.importance_weights=token."
        )


def _why_not_watched(recipe: Recipe, model: LanguageModel) -> str | None:
    if not model.routers:
        return f"the model's routers failed their probe ({model.declined.get('route_replay')})"
    return None if recipe.engine.name in BUILT_IN else f"the engine {recipe.engine.name} is another package's"


def _why_not_recorded(recipe: Recipe, model: LanguageModel, sampler: Sampler) -> str | None:
    if isinstance(sampler, VllmSampler):
        return None if sampler.has_routes else f"vLLM was started without {ROUTES_FLAG}"
    if recipe.sampler.name != "builtin":
        return f"the sampler {recipe.sampler.name} is another package's"
    return None if model.features.shared_prompts or model.features.cached_decoding else "it decodes without a cache"
