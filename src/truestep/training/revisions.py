"""Settles which commit of each model and data set of the hub a start uses."""

import logging
import os
from pathlib import Path

from truestep.data.config import HubSource
from truestep.models.config import PretrainedConfig
from truestep.recipes.recipe import Recipe
from truestep.runs.checkpoints import is_adapter, list_checkpoints
from truestep.runs.origin import START
from truestep.system.ranks import ONE_RANK, Ranks

logger = logging.getLogger(__name__)


def with_commits(recipe: Recipe, ranks: Ranks = ONE_RANK, weights: bool = True) -> Recipe:
    """Rank 0 asks the hub, so that all ranks load the same. `weights` is false for a start that loads none."""

    found: dict[tuple[object, ...], str | None] = {}

    def settled(model: PretrainedConfig) -> str | None:
        run, is_served = Path(recipe.output), bool(getattr(model, "urls", None))
        if (
            model is recipe.model
            and os.path.isabs(model.path)
            and (run / START).is_dir()
            and list_checkpoints(run, "step")
        ):
            return model.revision  # the run has its own copy
        if (name := (model.path, model.revision, model.trust_remote_code, is_served)) not in found:
            found[name] = commit_of(model, weights and not is_served)
        return found[name]

    models = recipe.models if ranks.is_main else {}
    commits = ranks.locally(lambda: {key: settled(model) for key, model in models.items()})
    return recipe.with_revisions(ranks.gather(commits)[0])


def with_set_commits(recipe: Recipe, ranks: Ranks, reads_train: bool, reads_eval: bool) -> Recipe:
    """Rows from Python take the place of a source, which is then not asked for."""
    found: dict[tuple[str | None, ...], HubSource] = {}

    def settled(source: HubSource, key: str) -> HubSource:
        from truestep.data.hub_sets import at_commit

        if not (reads_train if key.startswith("data.train") else reads_eval):
            return source
        if (name := (source.hub, source.config, source.revision)) not in found:
            found[name] = at_commit(source, key)
        return found[name].model_copy(update={"split": source.split})

    data = ranks.gather(ranks.locally(lambda: recipe.data.with_hub_sources(settled) if ranks.is_main else None))[0]
    return recipe.model_copy(update={"data": data})


def commit_of(model: PretrainedConfig, weights: bool) -> str | None:
    """Of an adapter, its base's. A folder has none."""
    from truestep.models.hub import find_commit

    if is_adapter(model.path):
        from truestep.training.adapter_folder import base_of, naming_base_of

        base = base_of(model)
        with naming_base_of(model.path):
            return commit_of(base, weights=True)  # it is merged at once
    if os.path.isabs(model.path) and model.revision:
        logger.warning(f"{model.path} is no hub id, so its revision {model.revision} has no effect. Remove that.")
    return None if os.path.isabs(model.path) else find_commit(model, weights)
