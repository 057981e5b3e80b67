"""Keeps verifiers on this machine, but for what the recipe itself names.

Its defaults are hosted: every model's and judge's endpoint, and every role's sandbox, which brings a tunnel. Before it
runs a script, it also downloads uv and the script's packages.
"""

import hashlib
import re
import sys
import tomllib
from collections.abc import Iterator, Mapping
from copy import deepcopy
from importlib import metadata
from typing import Any

import httpx
from packaging.requirements import Requirement
from pydantic import BaseModel
from verifiers.v1 import runtimes
from verifiers.v1.clients import base as clients
from verifiers.v1.clients import eval as relays
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import BaseClientConfig
from verifiers.v1.utils.loaders import harness_class, resolve_env_config

from truestep.environments.verifiers.config import KEY
from truestep.errors import UserError
from truestep.system.addresses import bypass_proxies_on_loopback, is_loopback

_ENV = f"{KEY}.env"
_SCRIPT_BLOCK = re.compile(r"^# /// script\s*?\n(.*?)^# ///", re.M | re.S)
_their_client, _their_runtime = clients.build_async_httpx, runtimes._runtime_cls
_named: set[str] = set()  # the URLs and the kinds of runtime that the recipe has

own_clients: dict[str, httpx.AsyncClient] = {}
"""By URL. verifiers would build one for each key, and keep it open to the end."""


def local_config(given: Mapping[str, Any]) -> Any:
    """The recipe's `env` block as verifiers' config. From here on, code too reaches only what that block names."""
    _named.clear()
    _named.update(value for key, value in _leaves(given) if key in ("base_url", "url", "type"))
    clients.build_async_httpx = relays.build_async_httpx = _guarded_client
    runtimes._runtime_cls = _guarded_runtime
    runtimes.SubprocessRuntime.prepare_uv_script = _script_on_this_python
    bypass_proxies_on_loopback()  # where its programs and servers talk

    config = resolve_env_config(_with_local_roles(given))
    for key, value in _sections(config, _ENV):
        _refuse_unnamed(key, value)
    _check_roles(config, given)
    return config


def _with_local_roles(given: Mapping[str, Any]) -> dict[str, Any]:
    """The default harness is a shell for the model, which without a sandbox would be this machine's."""
    block, config = deepcopy(dict(given)), resolve_env_config(deepcopy(dict(given)))
    harnesses = config.agent_harnesses()
    for name, role in agent_config_fields(config).items():
        own = block[name] = block.get(name) or {}
        if "runtime" not in own and role.runtime.type == "prime":
            own["runtime"] = {"type": "subprocess"}
        is_here = (own.get("runtime") or {}).get("type") == "subprocess" or role.runtime.type == "subprocess"
        if is_here and role.harness is None and harnesses[name].id == "bash":
            own["harness"] = {"id": "null"}
    return block


def _refuse_unnamed(key: str, section: BaseModel) -> None:
    url = section.base_url if isinstance(section, BaseClientConfig) else getattr(section, "url", None)
    if isinstance(url, str) and "://" in url and not (is_loopback(url) or url in _named):
        name = "base_url" if isinstance(section, BaseClientConfig) else "url"
        raise UserError(f"{key} would reach {url}, which the recipe does not name. Set {key}.{name}.")
    kind = getattr(section, "type", None)
    if type(section).__module__.startswith(runtimes.__name__) and kind not in (None, "subprocess", *_named):
        raise UserError(
            f"{key} is {kind}, which would reach other hosts, and which the recipe does not name. "
            f"Set {key}.type to subprocess, or to {kind} if you mean that."
        )


def _check_roles(config: Any, given: Mapping[str, Any]) -> None:
    roles = agent_config_fields(config)
    if len(ours := [name for name, role in roles.items() if role.client is None]) != 1:
        raise UserError(
            f"{_ENV}: the model plays one role, but {len(ours)} of {', '.join(roles)} have no endpoint of their own. "
            "Give each of the others a `model` and a `client: {base_url: ...}`."
        )
    if any(retries.max_retries or retries.rules for retries in (config.retries, roles[ours[0]].retries)):
        raise UserError(f"{_ENV}: with `retries`, an abandoned attempt would be trained on. Set its max_retries to 0.")
    for name, harness in config.agent_harnesses().items():
        runtime, key = roles[name].runtime, f"{_ENV}.{name}.runtime.type"
        is_chosen = "runtime" in (given.get(name) or {})
        if runtime.type == "subprocess" and harness_class(harness.id).EXECUTES_CODE and not is_chosen:
            raise UserError(
                f"{_ENV}.{name}: the harness '{harness.id}' runs what the model writes. Set {key} to docker, or to "
                "subprocess if that may happen on this machine, with your rights."
            )
        if not runtimes.runtime_is_local(runtime) and "interception" not in given:
            raise UserError(
                f"{key} is {runtime.type}, which reaches the model through a public tunnel. Choose one in "
                f"{_ENV}.interception: {{type: elastic}} takes Prime Intellect's."
            )


def _guarded_client(config: BaseClientConfig) -> httpx.AsyncClient:
    if config.base_url in own_clients:
        return own_clients[config.base_url]
    if not (is_loopback(config.base_url) or config.base_url in _named):
        raise PermissionError(f"the environment's code asks {config.base_url}, which {_ENV} does not name")
    return _their_client(config)


def _guarded_runtime(config: Any) -> type:
    if config.type not in ("subprocess", *_named):
        raise PermissionError(f"the environment's code asks for {config.type}, which {_ENV} does not name")
    return _their_runtime(config)


async def _script_on_this_python(runtime: Any, script: str | bytes, *_: Any, **__: Any) -> list[str]:
    text = script if isinstance(script, str) else script.decode()
    block = _SCRIPT_BLOCK.search(text)
    needs = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1] if block else "")).get("dependencies", ())
    if missing := [need for need in needs if not _is_installed(Requirement(need))]:
        raise ModuleNotFoundError(f"a script needs {', '.join(missing)}. Install that beside truestep")
    path = runtime.workdir / f".script-{hashlib.sha256(text.encode()).hexdigest()[:16]}.py"
    if not path.exists():
        path.write_text(text, encoding="utf-8")
    return [sys.executable, "-P", str(path)]  # -P: a file that the model writes there is never imported


def _is_installed(requirement: Requirement) -> bool:
    if requirement.marker and not requirement.marker.evaluate():
        return True
    try:
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, key)
    elif isinstance(value, str):
        yield key, value


def _sections(value: Any, key: str) -> Iterator[tuple[str, BaseModel]]:
    if isinstance(value, BaseModel):
        yield key, value
    children = dict(value) if isinstance(value, BaseModel | dict) else {}
    for name, child in enumerate(value) if isinstance(value, list | tuple) else children.items():
        yield from _sections(child, f"{key}.{name}")
