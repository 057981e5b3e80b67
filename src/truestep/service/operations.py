"""What each request does. It is checked at once, on the event loop; what needs the model becomes a job."""

import contextlib
import secrets
import weakref
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from tinker import types

from truestep.engines.storage import load_tensors, save_tensors
from truestep.errors import UserError
from truestep.messages import shown
from truestep.models.weight_files import write_adapter_weights
from truestep.service import sampling, training
from truestep.service.adapters import AdapterSlot, SharedBase, Trainer, read_weights
from truestep.service.inputs import Batch, Bounds, read_adam
from truestep.service.scheduler import Job, Result, Scheduler
from truestep.service.settings import Settings
from truestep.service.store import WEIGHTS, CheckpointPath, LoraSpec, Manifest, State, disk_errors_reported, tenant_name
from truestep.service.tenants import Run, Snapshot, Tenant
from truestep.system import disk
from truestep.system.devices import device_limits

Reply = dict[str, Any]
Save = types.SaveWeightsRequest | types.SaveWeightsForSamplerRequest

_HOUR, _TEN_YEARS = 3600, 3653 * 86400


class Service:
    def __init__(self, settings: Settings, keys: list[str], state: State) -> None:
        self.settings, self._scratch = settings, state.scratch
        self.base = SharedBase(settings)
        self.bounds = Bounds.of(self.base.model, settings.service)
        self.scheduler = Scheduler(tidy=self.base.offload_idle_adapters)
        replay = settings.recipe.rollout.replay
        self.tenants = {
            tenant_name(k): Tenant(state.store_for(k), settings.service, replay, self._release) for k in keys
        }

    def create_model(self, tenant: Tenant, sent: types.CreateModelRequest) -> Reply:
        self.check_base_model(sent.base_model)
        _check_optimizer(sent.optimizer_config)
        lora, own, most = sent.lora_config, self.settings.recipe.model.lora, self.settings.service.max_rank
        if lora is None:
            raise UserError("Only LoRA training is supported. Use create_lora_training_client.")
        if not 0 < lora.rank <= most:
            raise UserError(f"The rank is {lora.rank}. Keep it between 1 and {most} (service.max_rank).")
        assert own is not None
        switches = {"attention": lora.train_attn, "mlp": lora.train_mlp, "unembedding": lora.train_unembed}
        spec = LoraSpec(rank=lora.rank, alpha=own.alpha, **switches)
        seed = secrets.randbits(64) if lora.seed is None else lora.seed % 2**64
        return self._open_run(tenant, sent, lambda: self.base.new_trainer(spec, seed))

    def load_weights(self, tenant: Tenant, sent: types.LoadWeightsRequest) -> Reply:
        self.check_base_model(sent.base_model)
        _check_optimizer(sent.optimizer_config)
        address = CheckpointPath.parse(sent.path)
        if sent.optimizer and address.kind != "weights":
            raise UserError(f"{address} has no optimizer state. Use create_training_client_from_state.")

        def load() -> Trainer:
            with tenant.store.reading(address) as (folder, manifest):
                trainer = self.base.new_trainer(manifest.shape, seed=0)
                try:
                    with _readable(address):
                        read_weights(trainer.model, folder / WEIGHTS)
                        if sent.optimizer:
                            load_tensors(trainer.engine.optimizer.state(), folder / "optimizer")
                except Exception:
                    self.base.drop(trainer)
                    raise
            return trainer

        return self._open_run(tenant, sent, load)

    def get_info(self, tenant: Tenant, sent: types.GetInfoRequest) -> Reply:
        name, rank = self.settings.name, _created(tenant.run(sent.model_id)).spec.rank
        data = {"model_name": self.settings.source, "tokenizer_id": self.settings.recipe.model.path}
        return {"model_id": sent.model_id, "model_data": data, "model_name": name, "is_lora": True, "lora_rank": rank}

    def forward_backward(self, tenant: Tenant, batch: Batch) -> Reply:
        work = partial(training.forward_backward, batch=batch, memory=tenant.memory)
        return self._in_order(tenant, batch.model_id, batch.seq_id, work, sum(datum.nbytes for datum in batch.data))

    def optim_step(self, tenant: Tenant, sent: types.OptimStepRequest) -> Reply:
        work = partial(training.optimizer_step, config=read_adam(sent.optim_params))
        return self._in_order(tenant, sent.model_id, sent.seq_id, work)

    def save_weights(self, tenant: Tenant, sent: types.SaveWeightsRequest) -> Reply:
        return self._save(tenant, sent, "weights", sent.overwrite)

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
        self.check_base_model(sent.base_model)
        tenant.hear_from(sent.session_id)
        sampler_id = f"{sent.session_id}:sample:{sent.sampling_session_seq_id}"
        tenant.add_snapshot(sampler_id, Snapshot(sent.session_id, saved[1].shape if saved else None, saved))
        return {"sampling_session_id": sampler_id}

    def sample(self, tenant: Tenant, sent: types.SampleRequest, request: sampling.SampleRequest) -> Reply:
        if sent.sampling_session_id is None:
            raise UserError("Sampling needs a sampling_session_id. Use create_sampling_client.")
        snapshot = tenant.snapshot(sent.sampling_session_id)

        def run(requests: list[sampling.SampleRequest]) -> list[Result]:
            if not tenant.is_open(snapshot.session):
                raise UserError("Its session ended before this request's turn came. Make a new ServiceClient.")
            return [*sampling.sample(self._loaded_slot(tenant, snapshot), requests, tenant.memory)]

        # Rounding depends on what is decoded together, and that on timing. So whoever gives a seed is served alone.
        seeded = sent.sampling_params.seed is not None
        batch = None if seeded else (snapshot, request.sampling.model_dump_json(), request.ignores_ends)
        rows = device_limits(self.base.model.device).decoding_rows
        limits, tokens = self.settings.service, len(request.rollouts.prompt.ids) + request.new_tokens
        share = max(
            request.rollouts.samples / rows,
            tokens / limits.max_request_tokens,
            request.new_tokens / limits.max_sampled_tokens,
        )
        request_id = _request_id(sent.sampling_session_id, sent.seq_id)
        if request_id not in tenant.futures:
            self._submit(tenant, request_id, Job(run, request, batch, share), request.nbytes, for_sampling=True)
        return {"request_id": request_id, "sample_sequence_ids": [f"{request_id}:{i}" for i in range(sent.num_samples)]}

    def check_base_model(self, name: str | None) -> None:
        path = self.settings.recipe.model.path
        if name is not None and name not in (self.settings.name, self.settings.source, path, Path(path).name):
            raise UserError(f"The base model {shown(name)} is not served here. Use {self.settings.name}.")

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

    def _submit(self, tenant: Tenant, request_id: str, job: Job, size: int = 0, for_sampling: bool = False) -> None:
        tenant.futures.check_room(size, for_sampling)
        tenant.futures.add(request_id, job.future, size)
        self.scheduler.submit(tenant, job)

    def _release(self, tenant: Tenant, run: Run) -> None:
        def work() -> Result:
            if run.trainer:
                self.base.drop(run.trainer)
            return {}

        self.scheduler.submit(tenant, Job.of(work))

    def _save(self, tenant: Tenant, sent: Save, kind: str, overwrite: bool) -> Reply:
        run = tenant.run(sent.model_id)
        address, ttl = CheckpointPath.named(sent.model_id, kind, sent.path), sent.ttl_seconds
        if ttl is not None and not _HOUR <= ttl <= _TEN_YEARS:
            raise UserError(f"ttl_seconds is {ttl}. Keep it between an hour and ten years, or leave it out.")

        def save(trainer: Trainer) -> Result:
            now = datetime.now(UTC)
            expiry = None if ttl is None else now + timedelta(seconds=ttl)
            manifest = Manifest(
                shape=trainer.spec,
                time=now,
                expires_at=expiry,
                user_metadata=sent.user_metadata,
                run_metadata=run.metadata,
            )
            with tenant.store.writing(address, manifest, overwrite) as folder:
                trainer.model.adapter.active_peft_config.save_pretrained(folder)
                write_adapter_weights(trainer.engine.weights(), folder / WEIGHTS)
                if kind == "weights":
                    save_tensors(trainer.engine.optimizer.state(), folder / "optimizer")
            return {"path": str(address)}

        return self._in_order(tenant, sent.model_id, sent.seq_id, save, len(str(sent.user_metadata)))

    def _loaded_slot(self, tenant: Tenant, snapshot: Snapshot) -> AdapterSlot:
        slot = self.base.slot(snapshot.spec)
        if snapshot.spec:
            with _weights_of(tenant, snapshot) as file:
                if slot.holds != weakref.ref(snapshot):
                    slot.holds = None
                    read_weights(slot.model, file)
                    slot.holds = weakref.ref(snapshot)
        return slot


@contextlib.contextmanager
def _weights_of(tenant: Tenant, snapshot: Snapshot) -> Iterator[Path]:
    if snapshot.checkpoint is None:
        assert snapshot.file is not None
        with _readable("This snapshot"):
            yield snapshot.file
        return
    address, as_opened = snapshot.checkpoint
    with tenant.store.reading(address) as (folder, manifest):
        if manifest != as_opened:
            raise UserError(f"{address} was replaced after this sampling client was made. Make a new one.")
        with _readable(address):
            yield folder / WEIGHTS


@contextlib.contextmanager
def _readable(subject: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError, UserError) as error:
        raise UserError(f"{subject} is damaged, or does not fit this model. Use another checkpoint.") from error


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
