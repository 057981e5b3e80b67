"""Turns a hub id into one commit, and that into a folder of the hub's cache.

Libraries get the folder, never the id: with an id they ask the hub anew for each file, and may have it convert weights.
"""

import json
import logging
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors

from truestep.errors import UserError
from truestep.messages import summary
from truestep.models.config import PretrainedConfig
from truestep.system.deadline import within

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SECONDS_TO_ANSWER = 3
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_VOCABULARY = re.compile(r"(tokenizer|tekken|[^/]*vocab[^/]*)\.(json|txt)|[^/]*\.(model|tiktoken)")
_OF_TOKENIZER = rf"{_VOCABULARY.pattern}|tokenizer\.[^/]*|additional_chat_templates/.*"
# Asked for by name, as a mirror may not list a repository. Those that make a copy count as whole come last.
_USUAL_FILES = (
    *("adapter_config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("tokenizer.json", "vocab.json", "tokenizer.model", _INDEX, "config.json", _WEIGHTS),
)
_CHANGE_RESULTS = {"generation_config.json", "chat_template.jinja", "tokenizer_config.json"}  # silently, if absent
_OWN_MODULE = re.compile(r'"Auto(?:Config|ModelFor(?:CausalLM|ImageTextToText)|Tokenizer|\w*Processor)"\s*:([^:}]*)')
COMMIT = re.compile(r"[0-9a-f]{40}")


def find_commit(model: PretrainedConfig, weights: bool) -> str:
    """What a start asks the hub, once. `weights`: the start will load them, so a copy without them is of no use."""
    cached = whole_copy(model, weights)
    commit, names = "", list[str]()
    try:
        commit, names = promptly(partial(_look_up, model)) if cached else _look_up(model, patient=True)
        if cached and cached.name != commit:  # a hub may answer at once, and send no file
            promptly(partial(hub.hf_hub_download, model.path, "config.json", revision=commit, force_download=True))
        # A first download of weights waits until the run's checks have passed. A new commit's must prove itself here.
        _download(model, commit, names, weights and bool(cached))
    except Exception as error:  # the hub's, the network's and the disk's
        if not cached or (cached.name == commit and _CHANGE_RESULTS.intersection(names)):
            raise _refusal(model, error) from error
        logger.info(f"Using the cached {model.path}, commit {cached.name[:12]}: {explain(error)[0]}.")
        return cached.name
    return commit


def local_copy(model: PretrainedConfig, weights: bool = False) -> str:
    """A folder with the model's files. The hub is asked only for what this machine's cache lacks."""
    if Path(model.path).is_dir():
        return model.path
    if cached := whole_copy(model, weights):
        return str(cached)
    try:
        return str(_download(model, *_look_up(model, patient=True), weights))
    except Exception as error:
        raise _refusal(model, error) from error


def cached_commit(model: PretrainedConfig) -> str | None:
    return cached.name if (cached := whole_copy(model, weights=False)) else None


def promptly(ask: Callable[[], T]) -> T:
    """A request's own time-out covers neither finding the host nor a reply that trickles."""
    return within(_SECONDS_TO_ANSWER, ask)


def explain(error: BaseException) -> tuple[str, str]:
    """The cause of a failed request, and the remedy."""
    while not isinstance(error, errors.HfHubHTTPError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, UserError):
        return f"the hub's latest cannot be used ({error})", ""
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set", "Unset it for one start, or give a folder."
    if isinstance(error, errors.GatedRepoError):
        return "it is gated", "Ask for access on its page on the hub, and set HF_TOKEN to a token of that account."
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub has no such revision", "Correct `revision`, or remove it."
    if _status(error) in (401, 403, 404):
        return f"the hub does not show it ({_status(error)})", "Check the name. If it is private, set HF_TOKEN."
    if isinstance(error, OSError) and error.filename:
        return f"the cache cannot be written ({summary(error)})", "Set HF_HOME to a folder with room."
    failure = _status(error) or ("no answer in time" if isinstance(error, TimeoutError) else summary(error))
    return f"the hub cannot be reached ({failure})", "Check the connection and HF_ENDPOINT, or try again later."


def _refusal(model: PretrainedConfig, error: Exception) -> UserError:
    if isinstance(error, UserError):
        return UserError(str(error))
    if isinstance(error, errors.HFValidationError):
        return UserError(f"There is no model folder {model.path}. Give a folder, or a hub id such as owner/name.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        file = error.response.request.url.path.rpartition("/")[2]
        return UserError(f"{model.path} has no {file}. If it is an adapter, download it, and give its folder.")
    name = f"{model.path} (revision {model.revision})" if model.revision else model.path
    return UserError("The cache has no whole copy of the model {}, and {}. {}".format(name, *explain(error)))


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _repository(model: PretrainedConfig) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{model.path.replace('/', '--')}")


def whole_copy(model: PretrainedConfig, weights: bool) -> Path | None:
    config = _repository(model).is_dir() and hub.try_to_load_from_cache(model.path, "config.json", None, model.revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_vocabulary = any(_VOCABULARY.fullmatch(file.name) and file.exists() for file in folder.iterdir())
    return folder if has_vocabulary and all((folder / x).exists() for x in _needed(model, folder, weights)) else None


def _needed(model: PretrainedConfig, folder: Path, weights: bool) -> Iterator[str]:
    """The files that other files name. Each is read only after it was yielded, so that it can be fetched in between."""
    if model.trust_remote_code:
        settings = " ".join(file.read_text(encoding="utf-8") for file in folder.glob("*config.json"))
        modules = re.findall(r'"(\w+)\.\w+"', " ".join(_OWN_MODULE.findall(settings)))
        for module in modules:
            yield f"{module}.py"
            source = (folder / f"{module}.py").read_text(encoding="utf-8")
            modules += set(re.findall(r"^\s*from \.(\w+) import", source, re.MULTILINE)) - set(modules)
    if weights:
        yield (first := _named_weights(folder) or (_INDEX if _is_sharded(folder) else _WEIGHTS))
        if first.endswith(".json"):
            yield from sorted(set(json.loads((folder / first).read_bytes())["weight_map"].values()))


def _named_weights(folder: Path) -> str | None:
    return json.loads((folder / "config.json").read_bytes()).get("transformers_weights")


def _is_sharded(folder: Path) -> bool:
    return (folder / _INDEX).exists() and not (folder / _WEIGHTS).exists()


def _look_up(model: PretrainedConfig, patient: bool = False) -> tuple[str, list[str]]:
    """The commit, and those of its files that the cache lacks. Only a patient look retries."""
    timeout = constants.HF_HUB_ETAG_TIMEOUT if patient else 2 * _SECONDS_TO_ANSWER

    def commit_of(name: str, revision: str | None) -> str | None:
        url = hub.hf_hub_url(model.path, name, revision=revision)
        return hub.get_hf_file_metadata(url, timeout=timeout, retry_on_errors=patient).commit_hash

    def is_to_fetch(name: str) -> bool:
        try:
            return not (_repository(model) / "snapshots" / commit / name).exists() and bool(commit_of(name, commit))
        except errors.HfHubHTTPError as error:
            if _status(error) != 404:
                raise
            return False

    commit, names = commit_of("config.json", model.revision) or "", list(_USUAL_FILES)
    if not COMMIT.fullmatch(commit):
        raise ConnectionError("what answers is no hub")
    with suppress(Exception):  # a mirror may answer this with anything
        files = hub.HfApi().model_info(model.path, revision=commit, timeout=timeout).siblings
        listed = [file.rfilename for file in files or ()] or names
        others = re.compile(_OF_TOKENIZER + (r"|[^/]*\.(py|txt|json)" if model.trust_remote_code else ""))
        names = [x for x in listed if others.fullmatch(x) and x not in names] + [x for x in names if x in listed]
    with ThreadPoolExecutor(8) as pool:
        return commit, [name for name, fetch in zip(names, pool.map(is_to_fetch, names), strict=True) if fetch]


def _download(model: PretrainedConfig, commit: str, names: list[str], weights: bool) -> Path:
    fetch, folder = partial(hub.hf_hub_download, model.path, revision=commit), _repository(model) / "snapshots" / commit
    for name in names:
        if weights or name != _WEIGHTS:
            fetch(name)
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{model.path} holds an adapter. Download it, and give its folder.")
    has_weights = any(name in names or (folder / name).exists() for name in (_WEIGHTS, _INDEX))
    has_weights |= bool(_named_weights(folder))
    if not has_weights and not hasattr(model, "urls"):  # for a teacher, vLLM fetches other formats itself
        raise UserError(f"{model.path} has no weights in safetensors. Save it in that format, and give that folder.")
    for name in _needed(model, folder, weights and has_weights):
        fetch(name)
    # A download by commit leaves the branch's record alone. It never moves from a whole copy to part of one.
    if model.revision != commit and (weights or not whole_copy(model, weights=True)):
        record = _repository(model) / "refs" / (model.revision or "main")
        with suppress(OSError):  # a shared cache may be read-only
            record.parent.mkdir(parents=True, exist_ok=True)
            if not record.exists() or record.read_text() != commit:
                record.write_text(commit)
    return folder
