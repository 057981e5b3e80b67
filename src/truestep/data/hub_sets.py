"""Turns a data set of the hub into one commit, and loads that, from the cache where it can."""

import json
import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

from truestep.data.config import HubSource
from truestep.errors import UserError
from truestep.models.hub import explain, promptly
from truestep.plugins import import_for

logger = logging.getLogger(__name__)


def at_commit(source: HubSource, key: str) -> HubSource:
    """Unchanged where neither the hub nor the cache tells a commit: loading has the retries, and the message."""
    datasets = import_for(f"{key}: a data set from the hub", "datasets")
    if os.path.isdir(source.hub) or _exact_copy(datasets, source):
        return source
    cached = _latest_copy(datasets, source)
    try:
        found = source.model_copy(update={"revision": promptly(partial(_ask, datasets, source))})
        if cached:  # a new commit replaces the copy only once it is whole
            _prepared(datasets, found)
        return found
    except Exception as error:  # the hub's, the network's and those of each format's reader
        if not cached or isinstance(error, ValueError):  # such as a config that has to be named
            return source
        config, _, commit = cached.parts[-3:]
        logger.info(f"Using the cached {source.hub}, config {config}, commit {commit[:12]}: {explain(error)[0]}.")
        return source.model_copy(update={"config": config, "revision": commit})


def load_hub_set(source: HubSource, key: str) -> Any:
    datasets, source = import_for(f"{key}: a data set from the hub", "datasets"), at_commit(source, key)
    try:
        if os.path.isdir(source.hub):
            return datasets.load_dataset(source.hub, source.config, split=source.split)
        return _prepared(datasets, source).as_dataset(source.split)
    except Exception as error:
        cause, remedy = f"{error}".rstrip("."), "Check hub, config and split."
        try:
            if not os.path.isdir(source.hub) and not _exact_copy(datasets, source):
                promptly(partial(_ask, datasets, source))  # the library's errors hide the hub's
        except errors.HFValidationError:
            remedy = "Give a folder, or a hub id such as owner/name."
        except Exception as failure:
            cause, remedy = explain(failure)
        raise UserError(f"{key}: the data set {source.hub} cannot be loaded: {cause}. {remedy}") from error


def _ask(datasets: Any, source: HubSource) -> str | None:
    if datasets.config.HF_HUB_OFFLINE:
        raise ConnectionError("HF_DATASETS_OFFLINE is set")
    url = hf_hub_url(source.hub, ".gitattributes", repo_type="dataset", revision=source.revision)
    try:
        return get_hf_file_metadata(url).commit_hash or source.revision
    except errors.RemoteEntryNotFoundError as error:
        return error.response.headers.get("X-Repo-Commit", source.revision)


def _prepared(datasets: Any, source: HubSource) -> Any:
    from datasets.packaged_modules.cache.cache import Cache

    if copy := _exact_copy(datasets, source):
        config, version, commit = copy.parts[-3:]
        name = source.hub.rpartition("/")[2]
        return Cache(repo_id=source.hub, dataset_name=name, config_name=config, version=version, hash=commit)
    builder = datasets.load_dataset_builder(source.hub, source.config, revision=source.revision)
    if isinstance(builder, Cache):  # after a failure, the library takes its latest copy, of whatever commit
        raise ConnectionError("the download failed")
    builder.download_and_prepare()
    return builder


def _exact_copy(datasets: Any, source: HubSource) -> Path | None:
    """Only the hub knows which config is the default, unless it has that name."""
    copy = _latest_copy(datasets, source.model_copy(update={"config": source.config or "default"}))
    return copy if copy and copy.name == source.revision else None


def _latest_copy(datasets: Any, source: HubSource) -> Path | None:
    """`CONFIG/VERSION/COMMIT` in the library's cache, which keeps no record of branches."""
    *owner, name = source.hub.split("/")
    root = Path(datasets.config.HF_DATASETS_CACHE, "___".join([*owner, datasets.naming.camelcase_to_snakecase(name)]))
    copies = [
        info.parent
        for info in root.glob("*/*/*/dataset_info.json")
        if not info.parent.suffix  # `.incomplete`
        and source.revision in (None, "main", info.parent.name)
        and source.config in (None, info.parts[-4])
        and json.loads(info.read_bytes())["config_name"] == info.parts[-4]  # else it was made from some of the files
    ]
    return max(copies, key=os.path.getmtime) if len({copy.parts[-3] for copy in copies}) == 1 else None
