"""Samples on vLLM's servers, which batch all tenants' adapters themselves. It has a thread, so training goes on."""

import contextlib
import weakref
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from truestep.config import RolloutConfig
from truestep.errors import RunFailed, UserError
from truestep.records import ForwardOptions, Group, flat
from truestep.samplers.config import Served
from truestep.samplers.vllm.adapters import ManyAdapters
from truestep.samplers.vllm.start import Student, start_sampler
from truestep.servers.pool import PendingCalls
from truestep.service import targets
from truestep.service.adapters import SharedBase
from truestep.service.catalog import ServedModel
from truestep.service.orders import Order
from truestep.service.scheduler import Job, Result, Scheduler, Turn
from truestep.service.settings import Settings
from truestep.service.shards import Shards, with_widest_adapter
from truestep.service.tenants import Snapshot
from truestep.system.devices import pick_device, pick_dtype
from truestep.system.ranks import ONE_RANK

_ROWS = 2048  # that the servers are given at once. The rest wait here, where tenants take turns
_SECONDS_BETWEEN_LOOKS = 0.01  # for new jobs
_COLDEST, _HOTTEST = 0.01, 2  # vLLM raises a lower temperature to the first, and refuses one above the second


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
        self._labels: dict[weakref.ref[Snapshot], str] = {}  # the one that has gone unused longest first
        self.scheduler = Scheduler(tidy=partial(self._keep_few, {}))
        served.bounds = replace(served.bounds, sampled=min(served.bounds.sampled, self._adapters.server.context))

    def lacks(self, order: Order) -> str | None:
        """Why the servers cannot answer it, with the remedy. The built-in sampler then does, where there is one."""
        request, server = order.request, self._adapters.server
        sampling, is_greedy = request.own.sampling, not request.own.sampling.temperature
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
        if spec.rank > self._limits.max_rank:
            raise UserError(f"The adapter's rank is {spec.rank}. Start the service with service.max_rank={spec.rank}.")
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


def _start(
    settings: Settings, served: ServedModel, base: SharedBase, folder: Path, closing: contextlib.ExitStack
) -> ManyAdapters:
    """As `train` does for the widest adapter, which finds a server that has another model or drops some layers."""
    recipe, limits, config = with_widest_adapter(settings), settings.service, settings.recipe.vllm_sampler
    assert config
    if not config.urls:
        config = config.model_copy(update={"args": [f"--max-loras={limits.adapters_on_device}", *config.args]})
    # Masks are off unless they are asked for: without truncation, each would be the whole vocabulary.
    needs = Served(
        recipe.model, RolloutConfig(replay_routes=False), served.bounds.sampled, recipe.reserved_accelerators
    )
    device, trainer = pick_device(recipe.model.device), base.new_trainer(targets.widest(limits.max_rank), seed=0)
    dtype = pick_dtype(recipe.model.dtype, device)
    student = Student(needs, served.model, served.renderer, trainer.engine, device, dtype, trains=True)
    sampler = start_sampler(config, student, ONE_RANK, folder, closing)
    base.drop(trainer)
    return ManyAdapters(sampler)
