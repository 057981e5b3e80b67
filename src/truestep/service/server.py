"""Starts the service: the quick checks first, then the model."""

from __future__ import annotations

import contextlib
import gc
import ipaddress
import logging
import os
import signal
import socket
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn

from truestep.errors import UserError
from truestep.models.config import ModelConfig
from truestep.runs.checkpoints import find_checkpoint, is_adapter
from truestep.service.settings import KEYS_VARIABLE, Settings, read_keys
from truestep.service.store import State
from truestep.system.signals import stop_signals
from truestep.training.revisions import with_commits

if TYPE_CHECKING:
    from truestep.service.operations import Service

logger = logging.getLogger(__name__)


def serve(settings: Settings, keys: list[str], folder: Path, host: str, port: int) -> None:
    """Returns after a stop signal."""
    _check_is_whole_model(settings.recipe.model.path)
    with bind(host, port) as listener, contextlib.closing(State(folder)) as state:
        model = settings.recipe.model
        recipe = with_commits(
            settings.recipe.with_revisions({"model": model.revision or state.revision_of(model.path)})
        )
        settings = replace(settings, recipe=recipe)
        _check_is_not_packed(recipe.model)
        state.open_for(model.path, recipe.model.revision)
        own_keys = [] if keys else read_keys(state.own_key())
        from truestep.service.operations import Service

        service = Service(settings, keys or own_keys, state)
        server = server_for(service)
        gc.freeze()  # an adapter that leaves the device collects garbage, which need not search the libraries

        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            logger.warning("Other machines can reach the service, and keys travel unencrypted. Put TLS in front of it.")
        for key in own_keys:
            print(f"{KEYS_VARIABLE} is not set, so the key is {key}")
        for number in stop_signals():  # uvicorn raises its own again once it has stopped
            signal.signal(number, server.handle_exit)
        listener.listen()
        print(f"Serving {settings.name} at http://{f'[{address}]' if ':' in address else address}:{port}", flush=True)
        server.run([listener])
        if service.scheduler.is_running:  # an orderly exit would pull the interpreter from under that thread
            logger.warning("A request was still running, and is dropped.")
            os._exit(0)


def _check_is_whole_model(path: str) -> None:
    """A run's latest or best weights change, and the stored adapters would then stand on another base."""
    if find_checkpoint(path) or is_adapter(path):
        raise UserError(
            f"MODEL: {path} is a run or an adapter, and the service needs a whole model that stays as it is. "
            "Write one with `truestep export --merge`, and serve that."
        )


def _check_is_not_packed(model: ModelConfig) -> None:
    from truestep.models.quantized import is_packed  # imports torch

    if is_packed(model):
        raise UserError(
            f"MODEL: {model.path} is in 4 bits, which the service does not take. Give the unquantised model."
        )


def bind(host: str, port: int) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
            family, kind, protocol, _, address = found[0]
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port.") from error
        on_failure.pop_all()
    return listener


def server_for(service: Service) -> uvicorn.Server:
    from truestep.service.routes import build_app

    # Connections outlast the client's own idle limit, so that it never writes to one that is being closed.
    config = uvicorn.Config(
        build_app(service),
        log_config=None,
        access_log=False,
        lifespan="on",
        ws="none",
        timeout_keep_alive=120,
        timeout_graceful_shutdown=2,
    )
    return uvicorn.Server(config)
