"""Many adapters on the same servers, each request with its own. It is for one process, and one thread of it."""

import asyncio
import contextlib
import shutil
from collections.abc import Sequence
from functools import partial
from typing import Any

from truestep.config import Sampling
from truestep.models.config import LoraConfig
from truestep.records import Group, Request
from truestep.samplers.vllm.sampler import VllmSampler
from truestep.samplers.vllm.transfers import AdapterTransfer, load_adapter, our_adapters, unload
from truestep.samplers.vllm.weights import Weights, write_adapter
from truestep.servers.client import Refused
from truestep.servers.pool import Fault, PendingCalls, ServerCall


class ManyAdapters:
    def __init__(self, sampler: VllmSampler) -> None:
        """The sampler's own adapter, which was for the probe, is removed."""
        assert isinstance(sampler.transfer, AdapterTransfer) and sampler.label
        self.server, self._sampler, self._pool, self._folder = (
            sampler.server,
            sampler,
            sampler.pool,
            sampler.transfer.folder,
        )
        self._loads: dict[tuple[str, str], asyncio.Future[None]] = {}  # by label and server
        self.remove(sampler.label)

    @property
    def urls(self) -> list[str]:
        """Of the servers in use, which take turns."""
        return self._pool.urls

    def add(self, weights: Weights, lora: LoraConfig) -> str:
        """Returns its label. A server loads it when it is first asked for it."""
        transfer = AdapterTransfer(self._pool, self._folder, lambda tensors, path: write_adapter(tensors, lora, path))
        transfer.stage(weights, label := self._sampler.new_label())
        return label

    def remove(self, label: str) -> None:
        """No call may be using it."""

        async def release(url: str) -> None:
            self._loads.pop((label, url), None)
            with contextlib.suppress(Refused):  # this server was never asked for it
                await unload(self._pool.client, url, [label])

        self._pool.control(release)
        shutil.rmtree(self._folder / label, ignore_errors=True)

    def post(
        self, label: str | None, request: Request, sampling: Sampling, end_ids: Sequence[int], salt: str
    ) -> PendingCalls:
        """Without a label, of the base model. Only requests with the same `salt` share the servers' caches."""
        calls = self._sampler.with_adapter(label, end_ids, salt).calls(request, sampling)
        return self._pool.post([partial(self._after_loading, label, call) if label else call for call in calls])

    def results(self, pending: PendingCalls) -> list[Group]:
        return self._pool.results(pending, self._forget_loads)

    def _forget_loads(self) -> list[Fault]:
        """After a fault, which may have been a restart."""
        self._loads = {}
        return []

    async def _after_loading(self, label: str, call: ServerCall, url: str) -> Any:
        if (label, url) not in self._loads:
            self._loads[label, url] = asyncio.ensure_future(self._load(label, url))
        loading = self._loads[label, url]
        try:
            await asyncio.shield(loading)
        except Exception:
            if self._loads.get((label, url)) is loading:  # so that the next request tries again
                del self._loads[label, url]
            raise
        return await call(url)

    async def _load(self, label: str, url: str) -> None:
        if label not in await our_adapters(self._pool.client, url, label):
            await load_adapter(self._pool.client, url, self._folder / label)
