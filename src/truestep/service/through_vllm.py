"""Samples on vLLM's servers, which batch all tenants' adapters themselves. It has a thread, so training goes on."""

import contextlib
import logging
import weakref
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from truestep.config import RolloutConfig, Sampling
from truestep.errors import RunFailed, UserError
from truestep.models.language_model import LanguageModel
from truestep.records import ForwardOptions, Group, Request, flat
from truestep.samplers.config import Served
from truestep.samplers.vllm.adapters import ManyAdapters
from truestep.samplers.vllm.start import Student, start_sampler
from truestep.servers.pool import Fault, PendingCalls
from truestep.servers.survey import text_prompt
from truestep.service import targets
from truestep.service.adapters import SharedBase
from truestep.service.catalog import ServedModel
from truestep.service.orders import Order
from truestep.service.scheduler import Job, Result, Scheduler, Turn
from truestep.service.settings import Settings
from truestep.service.shards import Shards, with_widest_adapter
from truestep.service.store import LoraSpec
from truestep.service.tenants import Snapshot
from truestep.system.devices import pick_device, pick_dtype
from truestep.system.ranks import ONE_RANK

logger = logging.getLogger(__name__)

_ROWS = 2048  # that the servers are given at once. The rest wait here, where tenants take turns
_SECONDS_BETWEEN_LOOKS = 0.01  # for new jobs
_COLDEST, _HOTTEST = 0.01, 2  # vLLM raises a lower temperature to the first, and refuses one above the second
_NO_HEAD = (
    "vLLM does not adapt this model's head, or was started without --enable-lora-embedding-modules. Create training "
    "clients with train_unembed=False."
)


class VllmSampling:
    def __init__(
        self,
        settings: Settings,
        served: ServedModel,
        base: SharedBase,
        shards: Shards | None,
        engine_jobs: Scheduler,
        folder: Path,
        closing: contextlib.ExitStack,
    ) -> None:
        """`folder` is for the servers' logs, and for adapters on their way."""
        self._served, self._shards, self._engine_jobs = served, shards, engine_jobs
        self._limits, self._replays = settings.service, settings.recipe.rollout.replay
        self._adapters = _start(settings, served, base, folder, closing)
        self._adapts_head = _adapts_head(self._adapters, served.model)
        if not self._adapts_head:
            logger.warning(
                f"{_NO_HEAD} Other adapters are {'sampled from without vLLM' if served.is_whole else 'refused'}."
            )
        self._labels: dict[weakref.ref[Snapshot], str] = {}  # the one that has gone unused longest first
        self.scheduler = Scheduler(tidy=partial(self._keep_few, {}))
        served.bounds = replace(served.bounds, sampled=min(served.bounds.sampled, self._adapters.server.context))

    def check_can_sample(self, spec: LoraSpec) -> None:
        if spec.unembedding and not (self._adapts_head or self._served.is_whole):
            raise UserError(_NO_HEAD)

    def lacks(self, order: Order) -> str | None:
        """Why the servers cannot answer it, with the remedy. The built-in sampler then does, where there is one."""
        request, server = order.request, self._adapters.server
        sampling, is_greedy = request.own.sampling, not request.own.sampling.temperature
        if order.snapshot.spec and order.snapshot.spec.unembedding and not self._adapts_head:
            return _NO_HEAD
        if request.prompt_top_k or request.sample_top_k:
            return "Top-k log-probs need the whole model on one device. Remove them."
        if request.prompt_logprobs is not None and self._served.is_whole:
            return "The model that is at hand scores prompts."
        if not is_greedy and not _COLDEST <= sampling.temperature <= _HOTTEST:
            return f"vLLM takes a temperature of 0, or from {_COLDEST} to {_HOTTEST}. Change it."
        if not is_greedy and server.has_raw_logprobs and (sampling.truncates or sampling.temperature != 1):
            return "This vLLM gives raw log-probs. Sample at temperature 1, without top_k and top_p."
        if not is_greedy and sampling.truncates and self._replays and not server.has_masks:
            return (
                "To replay top_k and top_p, vLLM must return masks. Remove them, or start the service with "
                "sampler.args=[--return-sampling-mask]."
            )
        return None

    def job(self, order: Order) -> Job:
        share = order.request.new_tokens / self._limits.max_sampled_tokens
        return Job(self._run, order, "vllm", share, order.request.own.samples / _ROWS)

    def _run(self, turn: Turn) -> None:
        running, waiting = dict[Job, tuple[str | None, PendingCalls]](), turn.jobs
        while turn.jobs:
            for job in waiting:
                with _failing_alone(turn, job):
                    running[job] = self._post(job.request)
            self._keep_few(running)
            futures = [future for _, pending in running.values() for future in pending.futures]
            wait([future for future in futures if not future.done()], _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED)
            for job, (_, pending) in list(running.items()):
                if all(future.done() for future in pending.futures):
                    with _failing_alone(turn, job):
                        turn.finish(job, self._answer(job.request, self._collect(job.request, pending)))
                    del running[job]
            waiting = turn.more()

    def _post(self, order: Order) -> tuple[str | None, PendingCalls]:
        order.check_is_wanted()
        label, own = self._label(order), order.request.own
        return label, self._adapters.post(label, own, own.sampling, own.end_ids, salt=order.tenant.store.owner)

    def _label(self, order: Order) -> str | None:
        if not (spec := order.snapshot.spec):
            return None
        self._limits.check_rank(spec.rank)
        with order.weights_file():  # which finds a checkpoint that was replaced
            label = self._labels.pop(key := weakref.ref(order.snapshot), None)
            self._labels |= {key: label} if label else {}
        if not label:
            lora = targets.lora_config(self._served.model.module, spec)
            label = self._labels[key] = self._adapters.add(self._weights(order).items(), lora)
        return label

    def _weights(self, order: Order) -> dict[str, Tensor]:
        if not (spec := order.snapshot.spec):
            return {}
        with order.weights_file() as file:
            return targets.read_weights(file, targets.weight_shapes(self._served.model.module, spec))

    def _keep_few(self, running: dict[Job, tuple[str | None, PendingCalls]]) -> None:
        in_use = {label for label, _ in running.values()}
        for key, label in list(self._labels.items()):
            if label not in in_use and (key() is None or len(self._labels) > self._limits.adapters_on_device):
                self._adapters.remove(self._labels.pop(key))

    def _collect(self, order: Order, pending: PendingCalls) -> Group:
        try:
            drawn = flat(self._adapters.results(pending))
        except UserError as error:  # its text is for whoever runs the servers
            raise RunFailed(str(error)) from error
        return [replace(rollout, prompt=order.request.own.prompt) for rollout in drawn]

    def _answer(self, order: Order, group: Group) -> Result | Future[Result]:
        if order.request.prompt_logprobs is None:
            return order.answer(group)

        def score() -> Result:
            assert self._shards
            scored = [order.request.scored(ids)] if len(ids := order.request.scored_ids) else []
            outputs = self._shards.forward(self._weights(order), order.snapshot.spec, scored, ForwardOptions())
            return order.answer(group, {"logprobs": outputs[0].logprobs if outputs else ids.float()})

        self._engine_jobs.submit(order.tenant, job := Job.of(score))
        return job.future


@contextlib.contextmanager
def _failing_alone(turn: Turn, job: Job) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        turn.fail(job, error)


def _adapts_head(adapters: ManyAdapters, model: LanguageModel) -> bool:
    """With an adapter that makes one of two ids by far the likeliest, whichever sign its input has."""
    spec = LoraSpec(rank=1, alpha=1, attention=False, mlp=False, unembedding=True)
    random, shapes = torch.Generator().manual_seed(0), targets.weight_shapes(model.module, spec)
    down, up = (torch.zeros(shape) for shape in shapes.values())
    down.normal_(std=down.numel() ** -0.5, generator=random)
    chosen = sorted(set(range(model.vocabulary.size)) - set(model.vocabulary.banned))[-2:]
    up[chosen, 0] = torch.tensor([1e3, -1e3])
    label = adapters.add(zip(shapes, (down, up), strict=True), targets.lora_config(model.module, spec))
    request, greedy = Request(text_prompt(model.tokenizer), 1, (0,)), Sampling(max_new_tokens=7, temperature=0)
    try:
        answers = [adapters.post(label, request, greedy, (), label).futures[0].result() for _ in adapters.urls]
    except UserError:  # it may refuse the adapter, fail on it, or drop it
        return False
    finally:
        adapters.remove(label)
    return all(not isinstance(one, Fault) and sum(id_ in chosen for id_ in one[0].ids.tolist()) > 3 for one in answers)


def _start(
    settings: Settings, served: ServedModel, base: SharedBase, folder: Path, closing: contextlib.ExitStack
) -> ManyAdapters:
    """As `train` does for the widest adapter, but for the head. That finds a server with another model."""
    recipe, limits, config = with_widest_adapter(settings), settings.service, settings.recipe.vllm_sampler
    assert config
    if not config.urls:
        config = config.model_copy(update={"args": [f"--max-loras={limits.adapters_on_device}", *config.args]})
    # Masks are off unless they are asked for: without truncation, each would be the whole vocabulary.
    needs = Served(
        recipe.model, RolloutConfig(replay_routes=False), served.bounds.sampled, recipe.reserved_accelerators
    )
    in_layers = targets.widest(limits.max_rank).model_copy(update={"unembedding": False})
    device, trainer = pick_device(recipe.model.device), base.new_trainer(in_layers, seed=0)
    dtype = pick_dtype(recipe.model.dtype, device)
    student = Student(needs, served.model, served.renderer, trainer.engine, device, dtype, trains=True)
    sampler = start_sampler(config, student, ONE_RANK, folder, closing)
    base.drop(trainer)
    return ManyAdapters(sampler)
