"""What each request does. It is checked at once, on the event loop; what needs the model becomes a job."""

import contextlib
import secrets
import weakref
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from tinker import types

from truestep.engines.storage import load_tensors, save_tensors
from truestep.errors import UserError
from truestep.messages import shown
from truestep.models.weight_files import write_adapter_weights
from truestep.service import training
from truestep.service.adapters import SharedBase, Trainer, load_weights
from truestep.service.catalog import Catalog, ServedModel
from truestep.service.inputs import Batch, Bounds, read_adam
from truestep.service.links import Links
from truestep.service.orders import Order
from truestep.service.rounds import LocalSampling
from truestep.service.sampling import SampleRequest
from truestep.service.scheduler import Job, Result, Scheduler
from truestep.service.settings import Settings
from truestep.service.shards import Shards
from truestep.service.store import (
    WEIGHTS,
    CheckpointPath,
    LoraSpec,
    Manifest,
    State,
    disk_errors_reported,
    lifetime,
    readable,
    tenant_name,
)
from truestep.service.tenants import Run, Snapshot, Tenant
from truestep.service.through_vllm import VllmSampling
from truestep.system import disk
from truestep.system.devices import keeping_device

Reply = dict[str, Any]
Save = types.SaveWeightsRequest | types.SaveWeightsForSamplerRequest | types.SaveWeightsExternalRequest


class Service:
    def __init__(self, settings: Settings, keys: list[str], state: State, shards: Shards | None = None) -> None:
        self.settings, self._scratch = settings, state.scratch
        self.catalog = Catalog(settings, shards)
        self.base = SharedBase(settings, self.catalog, shards)
        self.scheduler = Scheduler(self.base.offload_idle_adapters, setup=keeping_device(settings.recipe.model.device))
        self._local, self._vllm = LocalSampling(settings, self.base), None
        replay = settings.recipe.rollout.replay
        self.tenants = {
            tenant_name(k): Tenant(state.store_for(k), settings.service, replay, self._release) for k in keys
        }
        self.links = Links(tenant.store for tenant in self.tenants.values())
        with contextlib.ExitStack() as starting:
            if settings.recipe.vllm_sampler:
                parts = self.catalog.base, self.base, shards, self.scheduler
                self._vllm = VllmSampling(settings, *parts, state.servers, starting)
            self.close = starting.pop_all().close

    @property
    def bounds(self) -> Bounds:
        return self.catalog.base.bounds

    @property
    def name(self) -> str:
        """The base model's, as replies give it."""
        return self.catalog.base.names[0]

    @property
    def schedulers(self) -> list[Scheduler]:
        return [self.scheduler, *([self._vllm.scheduler] if self._vllm else [])]

    def create_model(self, tenant: Tenant, sent: types.CreateModelRequest) -> Reply:
        self.catalog.check_is_base(sent.base_model)
        _check_optimizer(sent.optimizer_config)
        lora, own, most = sent.lora_config, self.settings.recipe.model.lora, self.settings.service.max_rank
        if lora is None:
            raise UserError("Only LoRA training is supported. Use create_lora_training_client.")
        if not 0 < lora.rank <= most:
            raise UserError(f"The rank is {lora.rank}. Keep it between 1 and {most} (service.max_rank).")
        assert own is not None
        switches = {"attention": lora.train_attn, "mlp": lora.train_mlp, "unembedding": lora.train_unembed}
        spec = LoraSpec(rank=lora.rank, alpha=own.alpha, **switches)
        if self._vllm:
            self._vllm.check_can_sample(spec)
        seed = secrets.randbits(64) if lora.seed is None else lora.seed % 2**64
        return self._open_run(tenant, sent, lambda: self.base.new_trainer(spec, seed))

    def load_weights(self, tenant: Tenant, sent: types.LoadWeightsRequest) -> Reply:
        self.catalog.check_is_base(sent.base_model)
        _check_optimizer(sent.optimizer_config)
        address = CheckpointPath.parse(sent.path)
        if sent.optimizer and address.kind != "weights":
            raise UserError(f"{address} has no optimizer state. Use create_training_client_from_state.")

        def load() -> Trainer:
            with tenant.store.reading(address) as (folder, manifest):
                trainer = self.base.new_trainer(manifest.shape, seed=0)
                try:
                    with readable(address):
                        load_weights(trainer.model, folder / WEIGHTS)
                        if sent.optimizer:
                            load_tensors(trainer.engine.optimizer.state(), folder / "optimizer")
                except Exception:
                    self.base.drop(trainer)
                    raise
            return trainer

        return self._open_run(tenant, sent, load)

    def get_info(self, tenant: Tenant, sent: types.GetInfoRequest) -> Reply:
        base, name, rank = self.catalog.base, self.name, _created(tenant.run(sent.model_id)).spec.rank
        data = {"model_name": name if base.names[1:] else base.source, "tokenizer_id": base.config.path}
        return {"model_id": sent.model_id, "model_data": data, "model_name": name, "is_lora": True, "lora_rank": rank}

    def forward_backward(self, tenant: Tenant, batch: Batch) -> Reply:
        work = partial(training.forward_backward, batch=batch, memory=tenant.memory)
        return self._in_order(tenant, batch.model_id, batch.seq_id, work, sum(datum.nbytes for datum in batch.data))

    def optim_step(self, tenant: Tenant, sent: types.OptimStepRequest) -> Reply:
        work = partial(training.optimizer_step, config=read_adam(sent.optim_params))
        return self._in_order(tenant, sent.model_id, sent.seq_id, work)

    def save_weights(self, tenant: Tenant, sent: types.SaveWeightsRequest) -> Reply:
        return self._save(tenant, sent, "weights", sent.overwrite)

    def save_weights_external(self, tenant: Tenant, sent: types.SaveWeightsExternalRequest) -> Reply:
        if sent.age_encryption_recipients:
            raise UserError("Encrypting weights is not supported. Remove age_encryption_recipients.")
        return self._save(tenant, sent, "external_weights", overwrite=False)

    def save_weights_for_sampler(self, tenant: Tenant, sent: types.SaveWeightsForSamplerRequest) -> Reply:
        if sent.kind != "snapshot":
            raise UserError("Samplers that follow later saves are not supported. Take a new snapshot after each step.")
        if sent.path is not None:
            return self._save(tenant, sent, "sampler_weights", overwrite=False)
        run, file = tenant.run(sent.model_id), self._scratch / f"{secrets.token_hex(12)}.safetensors"
        sampler_id = f"{sent.model_id}:snapshot:{sent.seq_id}"
        snapshot = Snapshot(run.session, _created(run).spec, file=file)
        weakref.finalize(snapshot, file.unlink, missing_ok=True)  # when no table and no waiting job holds it

        def save(trainer: Trainer) -> Result:
            assert snapshot.file is not None
            with disk_errors_reported(), disk.staged(snapshot.file) as staging:
                write_adapter_weights(trainer.engine.weights(), staging)
            return {"sampling_session_id": sampler_id}

        is_new = _request_id(sent.model_id, sent.seq_id) not in tenant.futures
        reply = self._in_order(tenant, sent.model_id, sent.seq_id, save)
        if is_new:
            tenant.add_snapshot(sampler_id, snapshot)
        return reply

    def create_sampling_session(
        self, tenant: Tenant, sent: types.CreateSamplingSessionRequest, saved: tuple[CheckpointPath, Manifest] | None
    ) -> Reply:
        if saved:
            self.catalog.check_is_base(sent.base_model)
        teacher = None if (served := self.catalog.find(sent.base_model)) is self.catalog.base else served
        tenant.hear_from(sent.session_id)
        sampler_id, spec = f"{sent.session_id}:sample:{sent.sampling_session_seq_id}", saved[1].shape if saved else None
        tenant.add_snapshot(sampler_id, Snapshot(sent.session_id, spec, saved, teacher=teacher))
        return {"sampling_session_id": sampler_id}

    def sampled_from(self, tenant: Tenant, sampler_id: str | None) -> tuple[Snapshot, ServedModel]:
        if sampler_id is None:
            raise UserError("Sampling needs a sampling_session_id. Use create_sampling_client.")
        snapshot = tenant.snapshot(sampler_id)
        return snapshot, snapshot.teacher or self.catalog.base

    def sample(self, tenant: Tenant, sent: types.SampleRequest, request: SampleRequest) -> Reply:
        order = Order(tenant, *self.sampled_from(tenant, sent.sampling_session_id), request)
        request_id = _request_id(str(sent.sampling_session_id), sent.seq_id)
        if request_id not in tenant.futures:
            job, scheduler = self._sampling_job(order)
            self._submit(tenant, request_id, job, request.nbytes, scheduler)
        return {"request_id": request_id, "sample_sequence_ids": [f"{request_id}:{i}" for i in range(sent.num_samples)]}

    def _sampling_job(self, order: Order) -> tuple[Job, Scheduler]:
        if self._vllm and not order.snapshot.teacher:
            if not (lacking := self._vllm.lacks(order)):
                return self._vllm.job(order), self._vllm.scheduler
            if not order.served.is_whole:
                raise UserError(lacking)
        return self._local.job(order), self.scheduler

    def _open_run(
        self, tenant: Tenant, sent: types.CreateModelRequest | types.LoadWeightsRequest, create: Callable[[], Trainer]
    ) -> Reply:
        tenant.hear_from(sent.session_id)
        if not 0 <= sent.model_seq_id < 2**63:
            raise UserError(f"model_seq_id is {sent.model_seq_id}. Count a session's models from 0.")
        metadata = sent.user_metadata and {name: str(value) for name, value in sent.user_metadata.items()}
        model_id, run = f"{sent.session_id}:train:{sent.model_seq_id}", Run(sent.session_id, metadata)

        def work() -> Result:
            try:
                run.trainer = create()
            finally:
                run.failed = run.trainer is None
            return {"model_id": model_id}

        if model_id not in tenant.futures and model_id not in tenant.runs:
            tenant.futures.check_room(0)
            tenant.add_run(model_id, run)
            self._submit(tenant, model_id, Job.of(work))
        return {"request_id": model_id, "model_id": model_id}

    def _in_order(
        self, tenant: Tenant, model_id: str, seq_id: int | None, work: Callable[[Trainer], Result], size: int = 0
    ) -> Reply:
        run, request_id = tenant.run(model_id), _request_id(model_id, seq_id)
        if request_id not in tenant.futures:
            assert seq_id is not None
            if seq_id <= run.last_seq_id:
                raise UserError(
                    f"Request {seq_id} came after request {run.last_seq_id} of this model, and is not run: it has run "
                    "already, or would run out of order. Send a model's requests in the order of their seq_id."
                )
            self._submit(tenant, request_id, Job.of(lambda: work(self.base.use(_created(run)))), size)
            run.last_seq_id = seq_id
        return {"request_id": request_id, "model_id": model_id}

    def _submit(
        self, tenant: Tenant, request_id: str, job: Job, size: int = 0, scheduler: Scheduler | None = None
    ) -> None:
        tenant.futures.check_room(size, for_sampling=isinstance(job.request, Order))
        tenant.futures.add(request_id, job.future, size)
        (scheduler or self.scheduler).submit(tenant, job)

    def _release(self, tenant: Tenant, run: Run) -> None:
        def work() -> Result:
            if run.trainer:
                self.base.drop(run.trainer)
            return {}

        self.scheduler.submit(tenant, Job.of(work))

    def _save(self, tenant: Tenant, sent: Save, kind: str, overwrite: bool) -> Reply:
        run = tenant.run(sent.model_id)
        address, ttl = CheckpointPath.named(sent.model_id, kind, sent.path), lifetime(sent.ttl_seconds)
        metadata = getattr(sent, "user_metadata", None)

        def save(trainer: Trainer) -> Result:
            now = datetime.now(UTC)
            manifest = Manifest(
                shape=trainer.spec,
                time=now,
                expires_at=now + ttl if ttl else None,
                user_metadata=metadata,
                run_metadata=run.metadata,
            )
            with tenant.store.writing(address, manifest, overwrite) as folder:
                trainer.model.adapter.active_peft_config.save_pretrained(folder)
                write_adapter_weights(trainer.engine.weights(), folder / WEIGHTS)
                if kind == "weights":
                    save_tensors(trainer.engine.optimizer.state(), folder / "optimizer")
            return {"path": str(address)}

        return self._in_order(tenant, sent.model_id, sent.seq_id, save, len(str(metadata)))


def _created(run: Run) -> Trainer:
    if run.trainer is None:
        raise UserError("This model has not been created. Wait for the result of creating it.")
    return run.trainer


def _request_id(owner: str, seq_id: int | None) -> str:
    """The same for a retry, which is so applied once."""
    if seq_id is None:
        raise UserError("The request has no seq_id, so a retry could not be told from it. Use the Tinker client 0.43.")
    return f"{owner}:{seq_id}"


def _check_optimizer(config: Any) -> None:
    if config is not None and config.type != "adamw":
        raise UserError(f"The optimizer {shown(config.type)} is not supported. Leave it out, for Adam.")
