"""A script's layout may not apply to its model here. Another one is then taken, with a notice."""

import math
from typing import Any

from truestep.engines.config import EngineConfig
from truestep.engines.setup import check_supported
from truestep.errors import UserError
from truestep.models.config import ModelConfig
from truestep.models.loading import read_architecture
from truestep.models.sizes import expert_count
from truestep.recipes.recipe import Recipe
from truestep.runs.checkpoints import find_checkpoint, is_adapter
from truestep.runs.origin import StartingModel
from truestep.training.adapter_folder import base_of

_SPLITS = ("tensor_parallel", "context_parallel", "expert_parallel")
_ENDS = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")


def fitted(recipe: Recipe) -> tuple[Recipe, list[str]]:
    """Also the notices. It reads the model's config."""
    model = _with_a_config(recipe.model)
    architecture, engine, causes = read_architecture(model), recipe.engine, list[str]()
    while True:
        try:
            check_supported(model, engine, architecture, here=False)
            break
        except UserError as error:
            causes.append(str(error).split(". ")[0].rstrip("."))
            if not (changes := _way_out(causes[-1], engine, architecture)):
                raise
            engine = engine.model_copy(update=changes)
    if not causes:
        return recipe, []
    if isinstance(replicas := engine.data_parallel, int):
        replicas = replicas * recipe.engine.ranks_per_replica // engine.ranks_per_replica
        engine = engine.model_copy(update={"data_parallel": replicas})
    taken = ", ".join(f"engine.{key}={value}" for key, value in engine if value != getattr(recipe.engine, key))
    notice = f"{'. '.join(dict.fromkeys(causes))}. So the run takes {taken}, which may need other memory."
    return recipe.model_copy(update={"engine": engine}), [notice]


def _with_a_config(model: ModelConfig) -> ModelConfig:
    """A run or an adapter has that of the model that it started from."""
    if checkpoint := find_checkpoint(model.path):
        start = StartingModel.of(checkpoint).model
    else:
        start = base_of(model) if is_adapter(model.path) else model
    return model.model_copy(update={"path": start.path, "revision": start.revision})


def _way_out(cause: str, engine: EngineConfig, architecture: Any) -> dict[str, Any]:
    key = cause.split()[0].rstrip(":").removeprefix("engine.")
    if key == "sequence_parallel" and expert_count(architecture) and engine.sequence_parallel is False:
        return {key: "auto"}
    if key in _SPLITS and (size := getattr(engine, key)) > 1:
        return {key: max(smaller for smaller in range(1, size) if not size % smaller)}
    if key == "pipeline_parallel" and engine.name == "megatron" and (ends := _evened(engine, architecture)):
        return {"options": engine.options | ends}
    if engine.name != "torch" and key.startswith(("model.", "pipeline_parallel")):
        return {
            "name": "torch",
            "tensor_parallel": 1,
            "pipeline_parallel": 1,
            "sequence_parallel": "auto",
            "options": {},
        }
    return {"expert_parallel": 1} if key == "model.lora.targets" and engine.expert_parallel > 1 else {}


def _evened(engine: EngineConfig, architecture: Any) -> dict[str, int]:
    """Fewer layers for the stages that also have the embedding and the head, so that the others have equal shares."""
    layers, stages = architecture.get_text_config().num_hidden_layers, engine.pipeline_parallel
    rest = layers - math.ceil(layers / stages) * (stages - 2)
    is_possible = rest >= 2 and layers % stages and engine.options.keys().isdisjoint(_ENDS)
    return dict(zip(_ENDS, (rest - rest // 2, rest // 2), strict=True)) if is_possible else {}
