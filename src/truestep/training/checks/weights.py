"""Whether quantised weights and 8-bit moments go with the rest of a recipe."""

from truestep.engines.options import check_trainable
from truestep.errors import UserError
from truestep.models.loading import build_without_weights
from truestep.models.nf4 import BYTES_PER_WEIGHT
from truestep.models.quantized import is_packed, loading_format, saved_format, to_pack
from truestep.plugins import import_bitsandbytes
from truestep.recipes.recipe import Recipe
from truestep.servers.config import ServerConfig


def check_weights(recipe: Recipe, is_sharded: bool, here: bool = True) -> None:
    for model in filter(None, (recipe.model, recipe.value_model)):
        check_trainable(model, recipe.optimizer, is_sharded, here)
    check_served_weights(recipe)
    for key, config in recipe.language_models.items():
        if not isinstance(config, ServerConfig):
            loading_format(config, key)
            if is_packed(config) and here:
                import_bitsandbytes(f"{key}: a model in 4 bits")
            if config.quantize and not to_pack(build_without_weights(config, key), config):
                raise UserError(f"{key}.quantize: {config.path} has no plain linear layer to quantise. Remove it.")


def check_served_weights(recipe: Recipe) -> None:
    sampler, model = recipe.vllm_sampler, recipe.model
    if sampler and (model.quantize or saved_format(model)) and (sampler.urls or sampler.nodes):
        raise UserError(
            "sampler: a quantised model's servers must start from the rounded weights that the run writes for them. "
            "Remove sampler.url and sampler.nodes, or set sampler.name=builtin."
        )


def describe_weights(recipe: Recipe) -> list[str]:
    lines = []
    for key, config in recipe.language_models.items():
        if isinstance(config, ServerConfig):
            continue
        if is_packed(config):
            module = build_without_weights(config, key)
            share = sum(site.weight.numel() for site in to_pack(module, config)) / module.num_parameters()
            lines.append(
                f"{key}: {share:.0%} of its weights are kept in 4 bits, at {BYTES_PER_WEIGHT / 2:.0%} of bf16's size."
            )
        elif saved_format(config):
            lines.append(
                f"{key}: its quantised weights are unpacked as they load. To keep them small, set {key}.quantize."
            )
    if recipe.vllm_sampler and (recipe.model.quantize or saved_format(recipe.model)):
        lines.append("vLLM is started on an unpacked copy of those weights, in the run folder, and saves no memory.")
    return lines
