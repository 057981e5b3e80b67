"""Settles which commit of each model and data set of the hub a start uses."""

import os
from functools import cache
from pathlib import Path

from truestep.data.config import HubSource
from truestep.models.config import PretrainedConfig
from truestep.recipes.recipe import Recipe
from truestep.runs.checkpoints import is_adapter, list_checkpoints
from truestep.runs.origin import START
from truestep.system.ranks import ONE_RANK, Ranks


def with_commits(recipe: Recipe, ranks: Ranks = ONE_RANK, weights: bool = True) -> Recipe:
    """Rank 0 asks the hub, so that all ranks load the same. `weights` is false for a start that loads none."""

    def commits() -> list[str | None]:
        run, model, once = Path(recipe.output), recipe.model, cache(commit_of)
        has_own_copy = os.path.isabs(model.path) and (run / START).is_dir() and list_checkpoints(run, "step")
        return [
            config.revision
            if config is model and has_own_copy
            else once(config.path, config.revision, config.trust_remote_code, weights and not _is_served(config))
            for config in recipe.models
        ]

    return recipe.with_revisions(ranks.gather(ranks.locally(lambda: commits() if ranks.is_main else []))[0])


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


def _is_served(config: PretrainedConfig) -> bool:
    return bool(getattr(config, "urls", None))


def commit_of(path: str, revision: str | None, trust_remote_code: bool, weights: bool) -> str | None:
    """Of an adapter, its base's. A folder has none."""
    from truestep.models.hub import find_commit

    model = PretrainedConfig(path=path, revision=revision, trust_remote_code=trust_remote_code)
    if is_adapter(path):
        from truestep.training.adapter_folder import base_of, naming_base_of

        base = base_of(model)
        with naming_base_of(path):
            return commit_of(base.path, base.revision, trust_remote_code, weights=True)  # it is merged at once
    return None if os.path.isabs(path) else find_commit(model, weights)
