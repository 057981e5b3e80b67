"""Loads a data set from the hub, or at once from the cache where the hub does not answer."""

import logging
import os
from contextlib import suppress
from functools import partial
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

from truestep.data.config import HubSource
from truestep.errors import UserError
from truestep.models.hub import explain, promptly
from truestep.plugins import import_for

logger = logging.getLogger(__name__)


def load_hub_set(source: HubSource, key: str) -> Any:
    datasets = import_for(f"{key}: a data set from the hub", "datasets")
    if failure := None if os.path.isdir(source.hub) else _failure_to_reach(source.hub):
        with suppress(FileNotFoundError, ConnectionError, ValueError):  # the cache lacks it, its config or its split
            dataset = _from_cache(datasets, source)
            logger.info(f"Using the cached {source.hub}, config {dataset.config_name}: {explain(failure)[0]}.")
            return dataset
    try:
        return datasets.load_dataset(source.hub, source.config, split=source.split)
    except Exception as error:  # the library passes on the errors of the network and of each format's reader
        failure = failure and _failure_to_reach(source.hub)  # the hub may have come back
        cause, remedy = explain(failure) if failure else (f"{error}".rstrip("."), "Check hub, config and split.")
        raise UserError(f"{key}: the data set {source.hub} cannot be loaded: {cause}. {remedy}") from error


def _failure_to_reach(name: str) -> Exception | None:
    try:
        promptly(partial(get_hf_file_metadata, hf_hub_url(name, "README.md", repo_type="dataset")))
    except Exception as error:
        return None if isinstance(error, errors.RemoteEntryNotFoundError) else error
    return None


def _from_cache(datasets: Any, source: HubSource) -> Any:
    """`load_dataset` has no argument for this, and would warn twice."""
    was_offline, verbosity = datasets.config.HF_HUB_OFFLINE, datasets.logging.get_verbosity()
    datasets.config.HF_HUB_OFFLINE = True
    datasets.logging.set_verbosity_error()
    try:
        return datasets.load_dataset(source.hub, source.config, split=source.split)
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
        datasets.logging.set_verbosity(verbosity)
