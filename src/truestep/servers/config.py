"""The keys that a vLLM sampler and a vLLM teacher share."""

import os
import shutil
import sys
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from truestep.config import Section

_FOR_OWN_SERVERS = ("nodes", "devices", "tensor_parallel", "memory_share", "install", "args")


def vllm_at_hand() -> str | None:
    """The `vllm` program of this environment, or else the one on PATH."""
    return shutil.which("vllm", path=os.path.dirname(sys.executable)) or shutil.which("vllm")


class ServerConfig(Section):
    url: str | list[str] | None = None
    """Of running servers, such as `http://node1:8000`. Null: the run starts and stops its own."""
    nodes: NonNegativeInt = 0
    """Of the Ray cluster, that its servers get beside the trainer's. Teachers share theirs. 0: the trainer's nodes."""
    devices: list[NonNegativeInt] = Field(default_factory=list)
    """The accelerators of the run's own servers, by index, on each node. On a CPU: none, for one server."""
    tensor_parallel: PositiveInt = 1
    """Devices per server. With more than a node has, Ray starts each across several nodes."""
    memory_share: float | None = Field(default=None, gt=0, le=1)
    """Of each device, for vLLM's weights and cache. Null: vLLM's default, or 0.5 with `colocate`."""
    install: str | None = None
    """The virtual environment that holds vLLM, or its `vllm` program. Null: this environment, or else `PATH`."""
    args: list[str] = Field(default_factory=list)
    """More words for `vllm serve`, such as `[--enforce-eager, --max-num-seqs=512]`."""
    timeout: PositiveFloat = 1800
    """Seconds that a server may take to start, or go without answering a request or computing a token."""

    @property
    def urls(self) -> list[str]:
        return list(map(_root, _as_list(self.url)))

    @property
    def needs_ray(self) -> bool:
        return bool(self.nodes) or self.tensor_parallel > len(self.devices) > 0

    @field_validator("url")
    @classmethod
    def _check_urls(cls, value: Any) -> Any:
        urls = _as_list(value)
        if value == []:
            raise ValueError("the list is empty; name a server, or use null for the run to start its own")
        for url in urls:
            if not _is_http(url):
                raise ValueError(f"{url!r} is not a server's address; write it as http://HOST:PORT")
        if len(set(map(_root, urls))) < len(urls):
            raise ValueError("a server is listed twice; list each once")
        return value

    @model_validator(mode="after")
    def _check_devices(self) -> Self:
        given = [key for key in _FOR_OWN_SERVERS if self.url and getattr(self, key) != getattr(ServerConfig(), key)]
        if given:
            raise ValueError(f"{given[0]} is for servers that the run starts, and url names running ones; remove one")
        if len(set(self.devices)) < len(self.devices):
            raise ValueError("devices lists an index twice; list each once")
        if len(self.devices) % self.tensor_parallel and self.tensor_parallel % len(self.devices):
            raise ValueError(
                f"{len(self.devices)} devices cannot be dealt to servers of {self.tensor_parallel} (tensor_parallel); "
                "list a multiple of that"
            )
        if self.nodes and self.devices and self.nodes * len(self.devices) % self.tensor_parallel:
            raise ValueError(
                f"nodes x devices cannot be dealt to servers of {self.tensor_parallel}; change one of them"
            )
        return self


def _as_list(url: str | list[str] | None) -> list[str]:
    return [url] if isinstance(url, str) else url or []


def _root(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        plain = url.isprintable() and " " not in url and not parts.query and not parts.fragment
        return plain and parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
