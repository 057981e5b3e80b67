"""Tinker's HTTP routes. Handlers are `async`, so that they change a tenant's tables one at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect
from tinker import types

from truestep.errors import UserError
from truestep.messages import shown
from truestep.service.inputs import described, read_batch
from truestep.service.links import ARCHIVE, archive
from truestep.service.operations import Reply, Service
from truestep.service.refusals import Gone, NotFound, Unauthorized
from truestep.service.sampling import read_sample_request
from truestep.service.settings import MAX_SEQUENCES
from truestep.service.store import (
    KINDS,
    PEFT_FILES,
    CheckpointPath,
    StoredCheckpoint,
    lifetime,
    tenant_name,
)
from truestep.service.tenants import Tenant

Schema = TypeVar("Schema", bound=BaseModel)

_POLL_SECONDS = 20  # the client gives a poll 45, and polls again at once
_SWEEP_SECONDS = 30
_NO_LIMIT = 2**62
_CHECKPOINT = "/training_runs/{run}/checkpoints/{kind}/{name}"
_LAST = {"weights": "last_checkpoint", "sampler_weights": "last_sampler_checkpoint"}


class _WeightsInfoRequest(BaseModel):
    tinker_path: str


class _TtlRequest(BaseModel):
    ttl_seconds: int | None


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]


async def _tenant(request: Request, service: Served) -> Tenant:
    # The table is by hash, so the time that a look-up takes says nothing about a key.
    if tenant := service.tenants.get(tenant_name(request.headers.get("x-api-key", ""))):
        return tenant
    raise Unauthorized("The key is missing or unknown. Pass one of the service's keys as api_key.")


Caller = Annotated[Tenant, Depends(_tenant)]


async def _body(request: Request, service: Served, _: Caller) -> bytes:
    service.bounds.check_totals(size=int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        service.bounds.check_totals(size=len(body))
    return bytes(body)


Body = Annotated[bytes, Depends(_body)]
Count = Annotated[int, Query(ge=0)]
router = APIRouter(prefix="/api/v1", dependencies=[Depends(_tenant)])


def build_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, lifespan=_running)
    app.state.service = service
    for kind in (UserError, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.get("/api/v1/healthz")(_health)
    app.get("/api/v1/links/{token}/{run}/{kind}/{name}/{file}")(_linked_file)
    app.include_router(router)
    app.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])(_unsupported)
    return app


@contextlib.asynccontextmanager
async def _running(app: FastAPI) -> AsyncIterator[None]:
    service: Service = app.state.service

    async def sweep() -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for tenant in service.tenants.values():
                tenant.end_silent_sessions(service.settings.service.session_minutes * 60)
                tenant.futures.file_results()

    for scheduler in service.schedulers:
        scheduler.start()
    sweeper = asyncio.create_task(sweep())
    yield
    sweeper.cancel()
    await asyncio.gather(*(run_in_threadpool(scheduler.stop) for scheduler in service.schedulers))


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = UserError(f"{first['loc'][-1]} is not valid. {first['msg']}.")
    return JSONResponse({"detail": str(error)}, getattr(error, "status", 400))


async def _health() -> Reply:
    return {"status": "ok"}


def _linked_file(token: str, run: str, kind: str, name: str, file: str, service: Served) -> Response:
    with service.links.reading(token, _address(run, kind, name)) as folder:
        if file != ARCHIVE:
            return _file(folder, file)
        files = [(folder / one).open("rb") for one in PEFT_FILES]
        return StreamingResponse(archive(files), media_type="application/x-tar")


async def _unsupported(request: Request, path: str, _: Caller) -> None:
    raise NotFound(
        f"{request.method} {shown('/' + path)} is not supported. This service trains and samples LoRA adapters, and "
        "saves, lists and deletes their checkpoints."
    )


def _parsed(schema: type[Schema], body: bytes) -> Schema:
    try:
        return schema.model_validate_json(body)
    except ValidationError as failure:
        raise described(failure, "The request") from None


def _add_plain_route(operation: Callable[..., Reply], schema: type[BaseModel]) -> None:
    @router.post(f"/{operation.__name__}")
    async def route(service: Served, tenant: Caller, body: Body) -> Reply:
        return operation(service, tenant, _parsed(schema, body))


_add_plain_route(Service.create_model, types.CreateModelRequest)
_add_plain_route(Service.load_weights, types.LoadWeightsRequest)
_add_plain_route(Service.get_info, types.GetInfoRequest)
_add_plain_route(Service.optim_step, types.OptimStepRequest)
_add_plain_route(Service.save_weights, types.SaveWeightsRequest)
_add_plain_route(Service.save_weights_external, types.SaveWeightsExternalRequest)
_add_plain_route(Service.save_weights_for_sampler, types.SaveWeightsForSamplerRequest)


@router.post("/client/config")
async def client_config(service: Served) -> Reply:
    chunk = service.settings.service.chunk_bytes
    return {
        # Chunks are as large as they can be, since a call's good chunks leave a gradient when another one fails.
        "fwdbwd_max_chunk_len": MAX_SEQUENCES if chunk else _NO_LIMIT,
        "fwdbwd_max_chunk_bytes_count": chunk or _NO_LIMIT,
        "parallel_fwdbwd_chunks": False,
        "sample_max_concurrent_requests": max(1, service.settings.service.max_queue // 2),
    }


@router.post("/client/dynamic_config")
async def dynamic_config() -> Reply:
    return {}


@router.post("/telemetry")
async def telemetry() -> Reply:
    """It is not read."""
    return {"status": "accepted"}


@router.get("/get_server_capabilities")
async def capabilities(service: Served) -> Reply:
    models = [
        {"model_name": name, "max_context_length": one.bounds.context, "trainable": one is service.catalog.base}
        for one in service.catalog.models
        for name in one.names
    ]
    return {"supported_models": [model | {"sampleable": True} for model in models]}


@router.post("/create_session")
async def create_session(tenant: Caller) -> Reply:
    return {"session_id": tenant.open_session()}


@router.post("/session_heartbeat")
async def heartbeat(tenant: Caller, body: Body) -> Reply:
    try:
        tenant.hear_from(_parsed(types.SessionHeartbeatRequest, body).session_id)
    except NotFound as error:
        raise Gone(str(error)) from None
    return {}


@router.post("/sessions/{session}/finish", status_code=204)
async def finish_session(session: str, tenant: Caller) -> None:
    tenant.end_session(session)


@router.post("/forward_backward")
async def forward_backward(service: Served, tenant: Caller, body: Body) -> Reply:
    async with tenant.reading:
        return service.forward_backward(tenant, await run_in_threadpool(read_batch, body, service.bounds))


@router.post("/create_sampling_session")
async def create_sampling_session(service: Served, tenant: Caller, body: Body) -> Reply:
    sent, checkpoint = _parsed(types.CreateSamplingSessionRequest, body), None
    if sent.model_path is not None:
        address = CheckpointPath.parse(sent.model_path)
        checkpoint = (address, await run_in_threadpool(tenant.store.manifest, address))
    return service.create_sampling_session(tenant, sent, checkpoint)


@router.get("/samplers/{sampler_id}")
async def get_sampler(sampler_id: str, service: Served, tenant: Caller) -> Reply:
    snapshot, served = service.sampled_from(tenant, sampler_id)
    return {
        "sampler_id": sampler_id,
        "base_model": served.source,
        "model_path": snapshot.checkpoint and str(snapshot.checkpoint[0]),
    }


@router.post("/asample")
async def sample(service: Served, tenant: Caller, body: Body) -> Reply:
    sent = _parsed(types.SampleRequest, body)
    bounds = service.sampled_from(tenant, sent.sampling_session_id)[1].bounds
    async with tenant.reading:
        return service.sample(tenant, sent, await run_in_threadpool(read_sample_request, sent, bounds))


@router.post("/retrieve_future")
async def retrieve_future(tenant: Caller, body: Body) -> Response:
    future = tenant.futures.get(_parsed(types.FutureRetrieveRequest, body).request_id)
    try:
        result = await asyncio.wait_for(asyncio.wrap_future(future), _POLL_SECONDS)
    except (TimeoutError, asyncio.CancelledError):  # the second when the service stops
        return JSONResponse({"queue_state": "active"}, 408)
    return Response(result, media_type="application/x-protobuf") if isinstance(result, bytes) else JSONResponse(result)


# The routes below wait for the disk, so they are not `async`, and run on threads.


@router.get("/checkpoints")
def list_checkpoints(service: Served, tenant: Caller, limit: Count = 100, offset: Count = 0) -> Reply:
    return _page("checkpoints", [_checkpoint(service, one) for one in tenant.store.checkpoints()], limit, offset)


@router.get("/training_runs")
def list_training_runs(service: Served, tenant: Caller, limit: Count = 20, offset: Count = 0) -> Reply:
    runs = sorted(_training_runs(service, tenant).values(), key=lambda run: run["last_request_time"], reverse=True)
    return _page("training_runs", runs, limit, offset)


@router.get("/training_runs/{run}")
def get_training_run(run: str, service: Served, tenant: Caller) -> Reply:
    if found := _training_runs(service, tenant).get(run):
        return found
    raise _no_run(run)


@router.get("/training_runs/{run}/checkpoints")
def list_checkpoints_of_run(run: str, service: Served, tenant: Caller) -> Reply:
    if run not in tenant.runs and not tenant.store.has_run(run):
        raise _no_run(run)
    return {"checkpoints": [_checkpoint(service, one) for one in tenant.store.checkpoints() if one.address.run == run]}


@router.delete(_CHECKPOINT, status_code=204)
def delete_checkpoint(run: str, kind: str, name: str, tenant: Caller) -> None:
    tenant.store.delete(_address(run, kind, name))


@router.delete("/training_runs/{run}/checkpoints/{name}")
def delete_checkpoint_of_no_kind(name: str) -> None:
    raise UserError(
        f"{shown(name)} is no checkpoint_id. Put weights/, sampler_weights/ or external_weights/ before it."
    )


@router.put(_CHECKPOINT + "/ttl", status_code=204)
def set_ttl(run: str, kind: str, name: str, tenant: Caller, body: Body) -> None:
    ttl = lifetime(_parsed(_TtlRequest, body).ttl_seconds)
    tenant.store.set_expiry(_address(run, kind, name), datetime.now(UTC) + ttl if ttl else None)


@router.get(_CHECKPOINT + "/external_weights_urls")
def links_to_files(run: str, kind: str, name: str, request: Request, service: Served, tenant: Caller) -> Reply:
    folder, expiry = _link(request, service, tenant, _address(run, kind, name))
    return {"urls": {file: f"{folder}/{file}" for file in PEFT_FILES}, "expires": expiry}


@router.get(_CHECKPOINT + "/archive")
def link_to_archive(run: str, kind: str, name: str, request: Request, service: Served, tenant: Caller) -> Reply:
    """For tinker-cookbook's `weights.download`, which needs a client older than ours."""
    folder, expiry = _link(request, service, tenant, _address(run, kind, name))
    return {"url": f"{folder}/{ARCHIVE}", "expires": expiry}


@router.get(_CHECKPOINT + "/{file}")
def download(run: str, kind: str, name: str, file: str, tenant: Caller) -> Response:
    with tenant.store.reading(_address(run, kind, name)) as (folder, _):
        return _file(folder, file)


@router.post("/weights_info")
def weights_info(service: Served, tenant: Caller, body: Body) -> Reply:
    shape = tenant.store.manifest(CheckpointPath.parse(_parsed(_WeightsInfoRequest, body).tinker_path)).shape
    switches = {"train_attn": shape.attention, "train_mlp": shape.mlp, "train_unembed": shape.unembedding}
    return {"base_model": service.name, "is_lora": True, "lora_rank": shape.rank} | switches


def _address(run: str, kind: str, name: str) -> CheckpointPath:
    return CheckpointPath.parse(f"tinker://{run}/{kind}/{name}")


def _link(request: Request, service: Service, tenant: Tenant, address: CheckpointPath) -> tuple[str, datetime]:
    token, expiry = service.links.token(tenant.store, address)
    folder = f"{request.base_url}api/v1/links/{token}/{address.run}/{address.kind}/{address.name}"
    return folder, datetime.fromtimestamp(expiry, UTC)


def _file(folder: Path, file: str) -> Response:
    if file not in PEFT_FILES:
        raise NotFound(f"Fetching {shown(file)} is not supported. A checkpoint has {' and '.join(PEFT_FILES)}.")
    return FileResponse(folder / file)


def _training_runs(service: Service, tenant: Tenant) -> dict[str, Reply]:
    """Once its session has ended, a run is known by its checkpoints."""
    runs: dict[str, Reply] = {}

    def note(run: str, rank: int, time: datetime, metadata: dict[str, str] | None) -> Reply:
        fixed = {"training_run_id": run, "base_model": service.name, "model_owner": tenant.store.owner, "is_lora": True}
        known = runs.setdefault(run, fixed | dict.fromkeys(_LAST.values()))
        known.update(lora_rank=rank, last_request_time=time, user_metadata=metadata)
        return known

    for saved in reversed(tenant.store.checkpoints()):
        known = note(saved.address.run, saved.manifest.shape.rank, saved.manifest.time, saved.manifest.run_metadata)
        if saved.address.kind in _LAST:
            known[_LAST[saved.address.kind]] = _checkpoint(service, saved)
    for run, live in list(tenant.runs.items()):
        if live.trainer:
            note(run, live.trainer.spec.rank, live.last_request, live.metadata)
    return runs


def _page(name: str, found: list[Reply], limit: int, offset: int) -> Reply:
    return {
        name: found[offset : offset + limit],
        "cursor": {"offset": offset, "limit": limit, "total_count": len(found)},
    }


def _no_run(run: str) -> NotFound:
    return NotFound(f"There is no training run {shown(run)}. `list_user_checkpoints` shows all of this key's.")


def _checkpoint(service: Service, listed: StoredCheckpoint) -> dict[str, Any]:
    address = listed.address
    return listed.manifest.model_dump(mode="json", include={"time", "expires_at", "user_metadata"}) | {
        "checkpoint_id": f"{address.kind}/{address.name}",
        "checkpoint_type": KINDS[address.kind],
        "tinker_path": str(address),
        "size_bytes": listed.size,
        "base_model": service.name,
    }
