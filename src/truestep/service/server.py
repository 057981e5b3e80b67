"""Starts the service: the quick checks first, then the model."""

from __future__ import annotations

import contextlib
import gc
import ipaddress
import logging
import os
import signal
import socket
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn

from truestep.errors import UserError
from truestep.launch.layout import is_started_as_rank, layout_here, needs_group
from truestep.messages import show_logs
from truestep.models.config import ModelConfig
from truestep.recipes.recipe import Recipe
from truestep.runs.checkpoints import find_checkpoint, is_adapter
from truestep.service.settings import KEYS_VARIABLE, Settings, read_keys
from truestep.service.store import State
from truestep.system.ranks import ONE_RANK, Ranks
from truestep.system.signals import StopSignals, stop_signals
from truestep.training.revisions import with_commits
from truestep.training.run import is_in_group

if TYPE_CHECKING:
    from truestep.service.operations import Service
    from truestep.service.shards import Shards

logger = logging.getLogger(__name__)


def serve(settings: Settings, keys: list[str], folder: Path, host: str, port: int) -> None:
    """Returns after a stop signal."""
    recipe = settings.recipe
    for key, model in recipe.language_models.items():
        _check_is_whole_model(model.path, "MODEL" if key == "model" else f"{key}.path")
    if is_started_as_rank() or not needs_group(recipe, layout_here(recipe).ranks):
        return _serve_here(settings, keys, folder, host, port)
    from truestep.launch.supervisor import launch

    with StopSignals():
        launch(partial(_serve_here, settings, keys, folder, host, port), recipe)


def _serve_here(settings: Settings, keys: list[str], folder: Path, host: str, port: int) -> None:
    """The whole service on one device, or one rank's part in it."""
    with show_logs(), contextlib.ExitStack() as closing, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*tie_word_embeddings")  # about merging, which is not done here
        ranks, opened = _join_ranks(settings.recipe), list[tuple[socket.socket, State]]()

        def open_here() -> Recipe:
            listener = closing.enter_context(bind(host, port))
            opened.append((listener, state := closing.enter_context(contextlib.closing(State(folder)))))
            return _settled(settings.recipe, state)

        settings = replace(settings, recipe=ranks.on_main(open_here))
        shards = _shards(settings, ranks)
        if shards and not ranks.is_main:
            for number in stop_signals():  # the first rank says when to stop
                signal.signal(number, signal.SIG_IGN)
            return shards.follow()
        if shards:
            closing.callback(shards.release)
        _listen(settings, keys, *opened[0], shards)


def _join_ranks(recipe: Recipe) -> Ranks:
    if not is_in_group(recipe):
        return ONE_RANK
    from truestep.launch.group import join_ranks  # imports torch

    ranks = join_ranks(recipe)
    if not ranks.is_main:
        logging.getLogger("truestep").setLevel(logging.ERROR)
    return ranks


def _settled(recipe: Recipe, state: State) -> Recipe:
    """With the commits of its hub models, and once the state folder is known to be for its base."""
    model = recipe.model
    recipe = with_commits(recipe.with_revisions({"model": model.revision or state.revision_of(model.path)}))
    _check_is_not_packed(recipe.model)
    state.open_for(model.path, recipe.model.revision)
    return recipe


def _shards(settings: Settings, ranks: Ranks) -> Shards | None:
    from truestep.service.shards import Shards
    from truestep.training.assembly import leave_reserved_accelerators

    if ranks.group is not None:
        return Shards(settings, ranks)
    leave_reserved_accelerators(settings.recipe)
    return None


def _listen(settings: Settings, keys: list[str], listener: socket.socket, state: State, shards: Shards | None) -> None:
    from truestep.service.operations import Service

    own_keys = [] if keys else read_keys(state.own_key())
    with contextlib.closing(Service(settings, keys or own_keys, state, shards)) as service:
        server = server_for(service)
        if shards:
            shards.on_failure = partial(setattr, server, "should_exit", True)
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
        is_running = any(scheduler.is_running for scheduler in service.schedulers)
    if is_running:  # an orderly exit would pull the interpreter from under that thread
        logger.warning("A request was still running, and is dropped.")
        os._exit(0)
    if shards and shards.failure:
        raise shards.failure


def _check_is_whole_model(path: str, key: str) -> None:
    """A run's latest or best weights change, and the stored adapters would then stand on another base."""
    if find_checkpoint(path) or is_adapter(path):
        raise UserError(
            f"{key}: {path} is a run or an adapter, and the service needs a whole model that stays as it is. "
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
