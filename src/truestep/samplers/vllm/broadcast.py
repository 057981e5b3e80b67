"""Weights by NCCL: each owner of servers forms a group with their workers, and sends one chunk at a time."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor

from truestep.errors import RunFailed
from truestep.samplers.vllm.transfers import Transfer, consume, set_label
from truestep.samplers.vllm.weights import Weights
from truestep.servers.client import Client, ServerFault
from truestep.servers.pool import Fault, ServerCall, ServerPool
from truestep.servers.survey import get_label
from truestep.system.devices import dtype_name
from truestep.system.network import free_port
from truestep.system.signals import result_of

Chunks = Callable[[Weights], Iterator[dict[str, Tensor]]]

_OPEN = "-open"  # ends a server's label while an update is open, which nothing else shows


class _Failed(Exception):
    pass


class BroadcastTransfer(Transfer):
    """Nothing is kept, so `current` streams the engine's weights again for a server that has restarted."""

    def __init__(self, pool: ServerPool, chunks: Chunks, current: Callable[[], Weights], device: torch.device) -> None:
        self._pool, self._chunks, self._current, self._device = pool, chunks, current, device
        self._staged: Weights | None = None
        self._group: Any = None
        self._members: list[tuple[str, str | None]] = []  # each with the label that it was left with

    def stage(self, weights: Weights, label: str) -> None:
        self._staged = weights

    def deliver(self, label: str) -> list[Fault]:
        weights, self._staged = self._current() if self._staged is None else self._staged, None
        results = consume(weights, partial(self._try_to_send, label), self._pool, self._pool.is_owner)
        return [fault for faults in results for fault in faults or ()]

    def _try_to_send(self, label: str, weights: Weights) -> list[Fault]:
        try:
            self._send(label, weights)
        except _Failed as failure:
            self._leave_group()
            return list(failure.args)
        except BaseException:
            self._leave_group()
            raise
        return []

    def _leave_group(self) -> None:
        """Aborts a broadcast that waits for a lost peer, behind which saving a checkpoint would wait for ever."""
        group, self._group, self._members = self._group, None, []
        if group is not None:
            group.destroy()

    def _send(self, label: str, weights: Weights) -> None:
        client = self._pool.client
        if self._present() != self._members:
            _wait(self._on_each(partial(close_update, client)))
            self._form_group()
        _wait(self._on_each(partial(set_label, client, label=label + _OPEN)))
        _wait(self._on_each(lambda url: client.post(url, "/start_weight_update", {})))
        for chunk in self._chunks(weights):
            info = {
                "names": list(chunk),
                "dtype_names": [dtype_name(tensor.dtype) for tensor in chunk.values()],
                "shapes": [list(tensor.shape) for tensor in chunk.values()],
            }
            tensors = [tensor.to(self._device).contiguous() for tensor in chunk.values()]
            receiving = self._on_each(partial(client.post, route="/update_weights", body={"update_info": info}))
            for tensor in tensors:
                self._group.broadcast(tensor, src=0)
            try:
                _wait(receiving)
            except _Failed as failure:  # the group cannot always be aborted, so there is no second attempt
                raise RunFailed(f"{failure.args[0]} during a broadcast. The same command resumes the run.") from None
        _wait(self._on_each(lambda url: client.post(url, "/finish_weight_update", {})))
        _wait(self._on_each(partial(set_label, client, label=label)))
        self._members = self._present()

    def _present(self) -> list[tuple[str, str | None]]:
        return list(zip(self._pool.urls, _wait(self._on_each(partial(get_label, self._pool.client))), strict=True))

    def _form_group(self) -> None:
        self._leave_group()
        client, urls = self._pool.client, self._pool.urls

        async def count_workers(url: str) -> int:
            if not isinstance(size := (await client.get(url, "/get_world_size")).get("world_size"), int):
                raise ServerFault("does not say how many workers it has")
            return size

        sizes, host = _wait(self._on_each(count_workers)), _own_address(urls[0])
        port, size = free_port(host), 1 + sum(sizes)
        place = {"master_address": host, "master_port": port, "world_size": size}

        def join(url: str) -> Any:
            info = place | {"rank_offset": 1 + sum(sizes[: urls.index(url)])}
            return client.post(url, "/init_weight_transfer_engine", {"init_info": info})

        joining = self._on_each(join)
        try:
            self._group = open_group(host, port, size, self._device)
        finally:
            _wait(joining)  # a server's reason says more than the time-out that it caused here

    def _on_each(self, call: ServerCall) -> list[Future[Any]]:
        return [self._pool.begin(call, url) for url in self._pool.urls]


async def close_update(client: Client, url: str) -> None:
    """Ends one that was broken off, before which a server neither samples nor opens another.

    Only then, since a call that fails in several workers leaves those of vLLM 0.35 out of step.
    """
    if (label := await get_label(client, url) or "").endswith(_OPEN):
        with contextlib.suppress(ServerFault):  # it closes the update itself when a chunk fails to load
            await client.post(url, "/finish_weight_update", {})
        await set_label(client, url, f"{label}-in-part")


def open_group(host: str, port: int, size: int, device: torch.device) -> Any:
    """With vLLM's own communicator, whose way of meeting its peers is no public protocol. This end is rank 0."""
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
    from vllm.distributed.utils import StatelessProcessGroup

    group = StatelessProcessGroup.create(host=host, port=port, rank=0, world_size=size)
    communicator = PyNcclCommunicator(group, device=torch.empty(0, device=device).device)  # with its index
    if communicator.disabled:  # its broadcasts would do nothing, and say nothing
        raise RunFailed("vLLM finds no NCCL library in the trainer's process. Set sampler.transfer=folder.")
    return communicator


def _wait(futures: list[Future[Any]]) -> list[Any]:
    results = [result_of(future) for future in futures]
    if faults := [result for result in results if isinstance(result, Fault)]:
        raise _Failed(*faults)
    return results


def _own_address(url: str) -> str:
    """As the server at `url` sees this machine."""
    parts = urlsplit(url)
    with socket.create_connection((parts.hostname, parts.port or {"http": 80, "https": 443}[parts.scheme]), 10) as link:
        return link.getsockname()[0]
