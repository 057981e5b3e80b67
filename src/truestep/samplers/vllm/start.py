"""Starts or reaches the sampler's servers, gives them the run's first weights, and probes them."""

import contextlib
import hashlib
import logging
import secrets
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from truestep.data.render import Renderer
from truestep.interfaces import Engine
from truestep.models.language_model import LanguageModel
from truestep.samplers.config import Served, VllmSamplerConfig
from truestep.samplers.vllm import probe
from truestep.samplers.vllm.broadcast import BroadcastTransfer, close_update
from truestep.samplers.vllm.command import sampler_commands
from truestep.samplers.vllm.sampler import Colocation, VllmSampler
from truestep.samplers.vllm.transfers import AdapterTransfer, FolderTransfer, Transfer, our_adapters, unload
from truestep.samplers.vllm.weights import checkpoint_chunks, write_adapter, write_model
from truestep.samplers.vllm.wire import VllmCodec
from truestep.servers.client import Client, Refused
from truestep.servers.pool import ServerPool
from truestep.servers.survey import answers, is_ours, survey, text_prompt
from truestep.system.ranks import Ranks

logger = logging.getLogger(__name__)

_SECONDS_TO_END_LOADING = 60
_SECONDS_TO_TIDY = 10


@dataclass(frozen=True)
class Student:
    """What the servers stand in for."""

    served: Served
    model: LanguageModel  # for its names, its vocabulary and its frozen weights
    renderer: Renderer
    engine: Engine
    device: torch.device
    dtype: torch.dtype
    trains: bool
    other_engines: Sequence[Engine] = ()  # on the same devices

    @contextlib.contextmanager
    def offloaded(self) -> Iterator[None]:
        with contextlib.ExitStack() as away:
            for engine in (self.engine, *self.other_engines):
                away.enter_context(engine.offloaded())
            yield

    @property
    def has_adapter(self) -> bool:
        return self.trains and self.served.model.lora is not None


def free_shared_devices(config: VllmSamplerConfig, ranks: Ranks) -> None:
    """Colocated servers at `url` hold their share of the devices until they sleep, and the engine is built first."""

    async def put_to_sleep(url: str) -> None:
        await _wake(pool.client, url)  # one that is half awake would not go to sleep
        await pool.client.post(url, "/sleep?level=1")

    if config.colocate and config.urls:
        with contextlib.closing(ServerPool(config, "sampler", list, Path(), ranks)) as pool:
            pool.start()
            answers(pool, put_to_sleep)


def start_sampler(
    config: VllmSamplerConfig, student: Student, ranks: Ranks, place: Path, closing: contextlib.ExitStack
) -> VllmSampler:
    """`place` is a folder for logs, and for weights unless the config names another. `closing` ends it all."""
    served, model = student.served, student.model
    commands = partial(sampler_commands, served, config, ranks.local_size, student.trains)
    pool = ServerPool(config, "sampler", commands, place, ranks)
    closing.callback(pool.close)
    kind, run = f"truestep-{_digest(_shapes(model.module))}-", ranks.gather(secrets.token_hex(4))[0]
    folder = ranks.gather(Path(config.folder, f"weights-{_digest(place)}") if config.folder else place / "weights")[0]
    if ranks.is_main:
        closing.callback(_tidy, pool, config, folder, f"{kind}{run}-" if student.trains else None)

    text = text_prompt(model.tokenizer)
    forgets = not config.urls and not student.has_adapter  # a server of the user's must be left with weights
    colocation = Colocation(student.offloaded, forgets) if config.colocate else None
    with student.offloaded() if colocation else contextlib.nullcontext():
        pool.start()
        if config.urls:
            answers(pool, partial(_wake, pool.client))
        infos = survey(pool, text.ids.tolist())
        server = ranks.locally(lambda: probe.common_info(infos, served.rollout if student.trains else None))
        if student.has_adapter or not student.trains:
            ranks.locally(lambda: probe.check_untouched(infos, served.model.path))
        codec = VllmCodec(model.vocabulary, model.module.get_output_embeddings().weight.shape[0], model.routers)
        transfer = _transfer(config, student, pool, folder)
        sampler = VllmSampler(pool, transfer, codec, model.tokenizer, server, kind + run, colocation)
        if colocation:
            sampler.sleep()

    prober = probe.Probe(sampler, pool, student.engine, server.has_masks, student.dtype, served.rollout.records_routes)
    check_model = partial(prober.check_model, infos=infos, path=served.model.path)
    if student.trains:
        # Weights of another shape would wreck a server, while an earlier run's are simply replaced.
        if config.urls and not all(its.model == served.model.path or is_ours(its, kind) for its in infos.values()):
            check_model(text)
        sampler.load_weights(student.engine.weights(), version=0)
    gap = check_model(text)
    image = probe.image_prompt(student.renderer, model.module)
    if image := image if image and prober.takes(image) else None:
        gap = max(gap, check_model(image))
    if student.trains and served.model.lora:
        prober.check_adapter(model.module, served.model.lora, text, image)
    logger.info(f"Sampling with vLLM, whose log-probs differ from the trainer's by {gap:.1g} on a probe.")
    return sampler


def _transfer(config: VllmSamplerConfig, student: Student, pool: ServerPool, folder: Path) -> Transfer:
    if lora := student.served.model.lora:
        return AdapterTransfer(pool, folder, lambda weights, path: write_adapter(weights, lora, path))
    chunks = partial(checkpoint_chunks, module=student.model.module, dtype=student.dtype)
    if config.transfer == "broadcast":
        return BroadcastTransfer(pool, chunks, student.engine.weights, student.device)
    return FolderTransfer(pool, folder, lambda weights, path: write_model(chunks(weights), path))


async def _wake(client: Client, url: str) -> None:
    """An earlier run may have left it asleep, paused or in an update, and it would then answer no request."""
    with contextlib.suppress(Refused):
        if (await client.get(url, "/is_sleeping")).get("is_sleeping"):
            await client.post(url, "/wake_up")
    await _resume(client, url)


async def _resume(client: Client, url: str) -> None:
    await close_update(client, url)
    with contextlib.suppress(Refused):
        await client.post(url, "/resume")


def _tidy(pool: ServerPool, config: VllmSamplerConfig, folder: Path, label: str | None) -> None:
    """A server at `url` outlives the run, so it must not lose files that it is loading, nor stay paused."""

    async def release(label: str, url: str) -> None:
        await _resume(pool.client, url)
        await unload(pool.client, url, await our_adapters(pool.client, url, label))

    if config.urls and label:
        if not pool.wait_for_answers(_SECONDS_TO_END_LOADING):
            logger.warning(f"A server may still be loading from {folder}, which is left. Remove it later.")
            return
        wait([pool.begin(partial(release, label), url) for url in pool.urls], _SECONDS_TO_TIDY)
    shutil.rmtree(folder, ignore_errors=True)


def _shapes(module: Any) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, tuple(parameter.shape)) for name, parameter in module.named_parameters()]


def _digest(value: Any) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:8]
