"""The vLLM sampler: ids in, ids out, each rollout with the version of the weights that drew it."""

import asyncio
import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any

from torch import Tensor

from truestep.config import Sampling
from truestep.errors import UserError
from truestep.interfaces import Stream
from truestep.records import Request, Rollout, Turn
from truestep.samplers.spread import answering
from truestep.samplers.vllm.stream import VllmStream
from truestep.samplers.vllm.transfers import Transfer
from truestep.samplers.vllm.wire import VllmCodec, seed_of
from truestep.servers.client import Refused, ServerFault
from truestep.servers.context import Context
from truestep.servers.pool import Fault, PendingCalls, ServerCall, ServerPool
from truestep.servers.survey import ServerInfo

_SAMPLES_PER_REQUEST = 8  # a server refuses more than its --max-num-seqs
_SECONDS_TO_SLEEP_AT_A_STOP = 20  # a scheduler leaves little time between its signal and its kill


@dataclass(frozen=True)
class Colocation:
    offload_engine: Callable[[], AbstractContextManager[None]]
    forgets_weights: bool  # sleep drops them, and does not move them to the CPU


@dataclass(frozen=True)
class _Held:
    """The weights that the servers have."""

    version: int = 0
    label: str | None = None  # None: those that they started with
    request_keys: dict[str, str] = field(default_factory=dict)
    salt: str | None = None  # of the servers' caches, where there is no label


@dataclass(frozen=True)
class _Submitted:
    requests: Sequence[Request]
    calls: list[ServerCall]
    pending: PendingCalls | None


class VllmSampler:
    """But for `submit`, its methods are collective."""

    def __init__(
        self,
        pool: ServerPool,
        transfer: Transfer,
        codec: VllmCodec,
        tokenizer: Any,
        server: ServerInfo,
        run_label: str,
        colocation: Colocation | None,
    ) -> None:
        self.pool, self.transfer, self._codec, self._tokenizer = pool, transfer, codec, tokenizer
        self.server, self._colocation = server, colocation
        self._labels = (f"{run_label}-{serial}" for serial in count())
        self._held = _Held()
        self._tickets = count()
        self._submitted: dict[int, _Submitted] = {}
        self._streams: list[VllmStream] = []

    @property
    def has_routes(self) -> bool:
        return self.server.has_routes

    @property
    def label(self) -> str | None:
        return self._held.label

    def new_label(self) -> str:
        return next(self._labels)

    def with_adapter(self, label: str | None, end_ids: Sequence[int], salt: str) -> "VllmSampler":
        """Its `calls` ask for that adapter, which the servers must have, or else for the base model."""
        other = copy.copy(self)
        other._held, other._codec = (
            _Held(0, label, {"model": label} if label else {}, salt),
            self._codec.ending_at(end_ids),
        )
        return other

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> int:
        calls = [call for request in requests for call in self.calls(request, sampling)]
        ticket = next(self._tickets)
        self._submitted[ticket] = _Submitted(requests, calls, None if self._colocation else self.pool.post(calls))
        return ticket

    def collect(self, ticket: int) -> list[list[Rollout]]:
        submitted = self._submitted.pop(ticket)
        with self.awake():
            results = self.pool.results(submitted.pending or self.pool.post(submitted.calls), self._sync_weights)
        drawn = (one for result in results for one in result)
        return answering(submitted.requests, [list(islice(drawn, r.samples)) for r in submitted.requests])

    @contextlib.contextmanager
    def stream(self, sampling: Sampling) -> Iterator[Stream]:
        def call(turn: Turn) -> ServerCall:
            terms = sampling.model_copy(update={"max_new_tokens": turn.max_new_tokens})
            return self.calls(turn, terms, lambda: stream.is_breaking_off)[0]

        stream = VllmStream(self.pool, call, self._sync_weights, self.server.context, can_abort=not sampling.stop)
        self._streams.append(stream)
        try:
            with self.awake(), contextlib.closing(stream):
                yield stream
        finally:
            self._streams.remove(stream)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """A stream's turns are broken off. Other requests end on the weights that they began with."""
        label = self.new_label()
        self.transfer.stage(weights, label)
        with contextlib.ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(stream.lock)
                stream.break_off()
            self.pool.settle()
            self._held = _Held(version, label, self.transfer.request_keys(label))
            if not self._colocation:
                self.pool.renew(self._sync_weights)
        self.transfer.keep_only(label)

    def calls(self, request: Request, sampling: Sampling, is_broken_off: Callable[[], bool] = bool) -> list[ServerCall]:
        """Each gives some of the request's samples."""
        draw = partial(self._draw, Context.of(request.prompt, self._tokenizer), sampling, is_broken_off)
        seed = seed_of(request.seed)
        return [
            partial(draw, seed + first, min(_SAMPLES_PER_REQUEST, request.samples - first))
            for first in range(0, request.samples, _SAMPLES_PER_REQUEST)
        ]

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """With `colocate`, the servers have the devices inside this block, and the engine has them outside it."""
        if not self._colocation:
            yield
            return
        with self._colocation.offload_engine():
            try:
                self.pool.renew(self._sync_weights)
                yield
            except BaseException as error:
                if self.pool.ranks.all_raised(error):  # the engine needs its memory back, to save a checkpoint
                    self.sleep(_SECONDS_TO_SLEEP_AT_A_STOP)
                raise
            self.sleep()

    def sleep(self, seconds: float | None = None) -> None:
        level = 2 if self._colocation and self._colocation.forgets_weights and self._held.label else 1

        async def put_to_sleep(url: str) -> None:
            try:
                await asyncio.wait_for(self.pool.client.post(url, f"/sleep?level={level}"), seconds)
            except TimeoutError:
                raise ServerFault(f"did not go to sleep within {seconds:g} s") from None

        self.pool.stop_own(self.pool.control(put_to_sleep, interruptible=False))

    def _sync_weights(self) -> list[Fault]:
        """Both pausing and sleeping clear the caches of prefixes and of images, which loading weights does not."""
        if self._colocation:
            before, after = "/wake_up?tags=weights", "/wake_up?tags=kv_cache"
        elif self._held.label:
            before, after = "/pause?mode=abort&clear_cache=true", "/resume"
        else:
            return []
        post = self.pool.client.post
        faults = self.pool.control(partial(post, route=before))
        if not faults and self._held.label:
            faults = self.transfer.deliver(self._held.label)
        return faults or self.pool.control(partial(post, route=after))

    async def _draw(
        self, context: Context, sampling: Sampling, is_broken_off: Callable[[], bool], seed: int, samples: int, url: str
    ) -> list[Rollout]:
        held, tokens = self._held, len(context.expanded) + sampling.max_new_tokens
        if tokens > self.server.context:  # the server would stop early, and call that `length`
            raise UserError(
                f"A prompt and its completion may reach {tokens} tokens, and the vLLM server takes "
                f"{self.server.context}. Raise its --max-model-len, or lower rollout.max_new_tokens."
            )
        parameters = self._codec.parameters(sampling, self.server.has_masks) | {"n": samples, "seed": seed}
        body = await context.body() | held.request_keys | {"sampling_params": parameters}
        body["cache_salt"] = held.label or held.salt
        try:
            reply = await self.pool.client.generate(url, body, is_broken_off)
        except Refused as refusal:
            if refusal.status == 404 and held.request_keys:
                raise ServerFault("has lost the adapter, as after a restart") from refusal
            raise
        drawn = self._codec.read(reply, samples, sampling, held.version, is_broken_off())
        context.check_expansion(reply, "model", url)
        labels = {span["version"] for choice in reply["choices"] for span in choice.get("weight_versions") or ()}
        if held.label and not held.request_keys and labels - {held.label}:
            raise ServerFault("sampled with other weights than it was sent, as after a restart")
        if self.server.has_masks and sampling.truncates and any(one.support is None for one in drawn):
            raise ServerFault("no longer sends sampling masks")
        is_whole = all(choice["finish_reason"] != "abort" for choice in reply["choices"])  # its rest brings all routes
        if self.has_routes and sampling.records_routes and is_whole:
            return self._codec.with_routes(drawn, reply, len(context.expanded))
        return drawn
