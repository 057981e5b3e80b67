"""Samples with the built-in sampler. A round decodes the jobs of one turn together, and answers each as it ends."""

import weakref
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import replace

import torch
import torch.nn.functional as F

from truestep.errors import Diverged, UserError
from truestep.models.language_model import LanguageModel
from truestep.records import Rollout
from truestep.samplers.config import SamplerConfig
from truestep.samplers.mixed import MixedBatch, first_tokens, mixed_batch
from truestep.service import sampling, targets
from truestep.service.adapters import SharedBase, Slots, load_weights
from truestep.service.catalog import ServedModel
from truestep.service.orders import Order
from truestep.service.scheduler import Job, Turn
from truestep.service.settings import Settings
from truestep.system.devices import device_limits


class LocalSampling:
    def __init__(self, settings: Settings, base: SharedBase) -> None:
        config = settings.recipe.sampler
        self._max_rows = config.max_rows if isinstance(config, SamplerConfig) else "auto"
        self._base, self._limits = base, settings.service

    def job(self, order: Order) -> Job:
        request, limits = order.request, self._limits
        tokens = len(request.own.prompt.ids) + request.new_tokens
        share = max(tokens / limits.max_request_tokens, request.new_tokens / limits.max_sampled_tokens)
        rows = request.own.samples / max(
            self._rows(order.served), device_limits(order.served.model.device).decoding_rows
        )
        return Job(self._run, order, self._batch(order), share, rows)

    def _batch(self, order: Order) -> Hashable:
        # Rounding depends on what is decoded together, and that on timing. So whoever gives a seed is served alone.
        if order.request.is_seeded and not self._limits.batch_seeded:
            return None
        spec = order.snapshot.spec
        return order.served if spec is None or self._base.is_for_bank(spec) else order.snapshot

    def _rows(self, served: ServedModel) -> int:
        return device_limits(served.model.device).decoding_rows if self._max_rows == "auto" else self._max_rows

    def _run(self, turn: Turn) -> None:
        first: Order = turn.jobs[0].request
        served, spec = first.served, first.snapshot.spec
        slots = self._base.slots(spec) if served.model is self._base.model else None
        model, bank = (slots.model, slots.bank) if slots else (served.model, None)
        spare = self._base.spare_for_sampling(model, spec)
        try:
            with mixed_batch(model, bank, self._rows(served), served.bounds.context + 1, spare) as (batch, model):
                _Round(turn, batch, model, slots).run()
        except Diverged:
            raise UserError(sampling.NOT_FINITE) from None


class _Round:
    def __init__(self, turn: Turn, batch: MixedBatch, model: LanguageModel, slots: Slots | None) -> None:
        self._turn, self._batch, self._model, self._slots = turn, batch, model, slots
        self._running: dict[Job, tuple[int, list[Future[Rollout]]]] = {}  # each one's slot and samples

    def run(self) -> None:
        waiting = self._turn.jobs
        while self._turn.jobs:
            waiting = [job for job in waiting if not self._start(job)]
            self._batch.work()
            for job, (slot, samples) in list(self._running.items()):
                if all(sample.done() for sample in samples):
                    del self._running[job]
                    self._answer(job, slot, [sample.result() for sample in samples])
            waiting = waiting or self._turn.more()  # or newcomers would keep every slot busy

    def _start(self, job: Job) -> bool:
        """False while no slot is free for it."""
        order: Order = job.request
        try:
            order.check_is_wanted()
            if (slot := self._slot_with(order)) is None:
                return False
            if order.request.only_scores:
                self._turn.finish(job, self._scored(order, slot))
                return True
        except UserError as error:
            self._turn.fail(job, error)
            return True
        self._running[job] = slot, self._batch.queue(replace(order.request.own, slot=slot))
        return True

    def _answer(self, job: Job, slot: int, group: list[Rollout]) -> None:
        order: Order = job.request
        self._batch.hand_out(group)
        with self._batch.only(slot):
            scores = sampling.prompt_scores(self._model, order.request)
            response = order.answer(group, scores, sampling.sample_scores(self._model, order.request, group))
        self._turn.finish(job, response)

    @torch.no_grad()
    def _scored(self, order: Order, slot: int) -> bytes:
        """As `compute_logprobs` asks: the one pass that scores the prompt also gives the token after it."""
        request = order.request
        with self._batch.only(slot):
            hidden = sampling.states_of(self._model, request.scored(F.pad(request.scored_ids, (0, 1))))
            group = first_tokens(self._model, request.own, hidden[-1])
            scores = sampling.prompt_scores(self._model, request, hidden[:-1])
            return order.answer(group, scores, sampling.sample_scores(self._model, request, group))

    def _slot_with(self, order: Order) -> int | None:
        if not (slots := self._slots):
            return 0
        spec, busy = order.snapshot.spec, {slot for slot, _ in self._running.values()}
        held, owner = (order.snapshot, order.tenant) if spec else (order.served, order.served)
        if (place := slots.find(held, owner, busy)) is None:
            return None
        slot = slots.slots[place]
        with order.weights_file() as file:
            if slot.holds != weakref.ref(held):
                slot.holds = None
                if not slots.bank:
                    load_weights(slots.model, file)
                elif spec:
                    weights = targets.read_weights(file, targets.weight_shapes(slots.model.module, spec))
                    slots.bank.load(place, targets.as_factors(weights, spec))
                else:
                    slots.bank.load(place, {})
                slot.holds, slot.owner = weakref.ref(held), owner
        return place
