"""The ways in which weights reach the servers. Each is staged first, and delivered once the servers are idle."""

import contextlib
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from truestep.samplers.vllm.weights import Weights
from truestep.servers.client import Client, Refused, ServerFault
from truestep.servers.pool import Fault, ServerPool
from truestep.system import disk

Write = Callable[[Weights, Path], None]


class Transfer(Protocol):
    """Its methods are collective. A `label` names one version of the weights, and is never used again."""

    def stage(self, weights: Weights, label: str) -> None: ...

    def deliver(self, label: str) -> list[Fault]:
        """To each server in use. It is called again for servers that have restarted or slept."""

    def keep_only(self, label: str) -> None:
        return None

    def request_keys(self, label: str) -> dict[str, str]:
        """What a request needs in order to be answered with these weights."""
        return {}


class _ThroughFolder(Transfer):
    def __init__(self, pool: ServerPool, folder: Path, write: Write) -> None:
        self._pool, self.folder, self._write = pool, folder, write

    def stage(self, weights: Weights, label: str) -> None:
        def write(stream: Weights) -> None:
            with disk.writing(self.folder):
                (folder := self.folder / label).mkdir(parents=True)
                self._write(stream, folder)
                for file in folder.glob("*.safetensors"):  # written for their owner, and a server may be another's
                    file.chmod(folder.stat().st_mode & 0o666)

        consume(weights, write, self._pool, self._pool.ranks.is_main)

    def keep_only(self, label: str) -> None:
        for old in self.folder.glob("truestep-*") if self._pool.ranks.is_main else ():
            if old.name != label:
                shutil.rmtree(old, ignore_errors=True)


class FolderTransfer(_ThroughFolder):
    def deliver(self, label: str) -> list[Fault]:
        client, path = self._pool.client, self.folder / label
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}

        async def reload(url: str) -> None:
            try:
                await client.post(url, "/collective_rpc", body)
            except ServerFault as fault:
                hint = "does it see sampler.folder, and was it started as `truestep check` prints?"
                raise ServerFault(f"{fault} when it was to load {path} ({hint})") from fault
            await set_label(client, url, label)

        return self._pool.control(reload)


class AdapterTransfer(_ThroughFolder):
    """Each version has a name and a path of its own, since those are what vLLM's caches go by."""

    def deliver(self, label: str) -> list[Fault]:
        client, path = self._pool.client, self.folder / label

        async def load(url: str) -> None:
            loaded = await our_adapters(client, url, label)
            if label not in loaded:
                await load_adapter(client, url, path)
            await unload(client, url, [name for name in loaded if name != label])

        return self._pool.control(load)

    def request_keys(self, label: str) -> dict[str, str]:
        return {"model": label}


def consume(weights: Weights, use: Callable[[Weights], Any], pool: ServerPool, is_user: bool) -> list[Any]:
    """Every rank's result of `use`, or None. The stream is collective, so all read it to its end, whatever happens."""
    stream: Iterator[tuple[str, Tensor]] = iter(weights)

    def work() -> Any:
        try:
            return use(stream) if is_user else None
        finally:
            deque(stream, maxlen=0)

    return pool.ranks.each(work)


async def set_label(client: Client, url: str, label: str) -> None:
    """Replies then say which weights drew them."""
    with contextlib.suppress(Refused):  # an old server has no labels
        await client.post(url, "/update_weight_version", {"new_version": label})


async def our_adapters(client: Client, url: str, label: str) -> list[str]:
    """Those of the run that `label` belongs to."""
    names = [card["id"] for card in (await client.get(url, "/v1/models"))["data"]]
    return [name for name in names if name.rpartition("-")[0] == label.rpartition("-")[0]]


async def load_adapter(client: Client, url: str, folder: Path) -> None:
    """The folder's name is its label."""
    await client.post(url, "/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})


async def unload(client: Client, url: str, names: list[str]) -> None:
    for name in names:
        await client.post(url, "/v1/unload_lora_adapter", {"lora_name": name})
