"""Servers on other nodes of a Ray cluster, or across several. They listen on the cluster's network."""

import contextlib
import json
import os
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from truestep.errors import RunFailed, UserError
from truestep.servers.command import Command
from truestep.servers.processes import ServerProcess
from truestep.system.network import free_port

HOSTS = "TRUESTEP_HOSTS"  # tells the ranks of the nodes that the launcher holds for the run
_OF_ONE_NODE = ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME")

Commands = Callable[[], list[Command]]
Ask = Callable[..., Any]  # calls a method of one node's `ServerHost`


class ServerHost:
    """Starts and stops servers on its node, for a rank that may be on another."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._servers: dict[str, ServerProcess] = {}  # by their logs

    def plan(self, commands: Commands, logs: str) -> list[tuple[str, int]]:
        """Commands are made here, for this node's devices and programs. Gives each one's log, and its nodes."""
        planned = []
        for number, command in enumerate(commands()):
            if command.nodes > 1:
                shared = {name: value for name, value in command.environment.items() if name not in _OF_ONE_NODE}
                command = replace(command, environment=shared | {"VLLM_HOST_IP": self._address})
            log = f"{logs}-server-{number}.log"
            self._servers[log] = ServerProcess(command, Path(log))
            planned.append((log, command.nodes))
        return planned

    def meeting_place(self) -> list[str]:
        return [f"--master-addr={self._address}", f"--master-port={free_port(self._address)}"]

    def start_server(self, log: str, words: Sequence[str]) -> str:
        self._servers[log].start(self._address, words)
        return self._servers[log].url

    def ask_server(self, log: str, name: str) -> Any:
        return found() if callable(found := getattr(self._servers[log], name)) else found

    def stop_servers(self) -> None:
        for server in self._servers.values():
            server.ask_to_stop()
        for server in self._servers.values():
            server.stop()


class RemoteServer:
    """As a `ServerProcess`. Of its parts, the first answers requests."""

    def __init__(self, parts: Sequence[tuple[Ask, str]]) -> None:
        self._parts, self.log, self.url = parts, Path(parts[0][1]), ""

    @property
    def is_running(self) -> bool:
        return all(self._each("is_running"))

    def start(self) -> None:
        self.stop()
        urls, count = [], len(self._parts)
        place = self._parts[0][0]("meeting_place") if count > 1 else []
        for number, (ask, log) in enumerate(self._parts):
            across = ["--distributed-executor-backend=mp", f"--nnodes={count}", f"--node-rank={number}", *place]
            urls.append(ask("start_server", log, across + ["--headless"] * (number > 0) if place else []))
        self.url = urls[0]

    def ask_to_stop(self) -> None:
        with contextlib.suppress(RunFailed):  # its node is lost, and so is it
            self._each("ask_to_stop")

    def stop(self) -> None:
        with contextlib.suppress(RunFailed):
            self._each("stop")

    def log_tail(self) -> str:
        return "\n".join(self._each("log_tail"))

    def _each(self, name: str) -> list[Any]:
        return [ask("ask_server", log, name) for ask, log in self._parts]


def remote_servers(key: str, hosts: Sequence[Ask], commands: Commands, logs: Path) -> list[RemoteServer]:
    planned = [
        [(ask, log, nodes) for log, nodes in ask("plan", commands, str(logs.absolute() / f"node-{number}"))]
        for number, ask in enumerate(hosts)
    ]
    parts, span = [(ask, log) for of_node in planned for ask, log, _ in of_node], planned[0][0][2]
    if len(parts) % span:
        raise UserError(
            f"{key}.tensor_parallel: a server takes {span} nodes, and there are {len(hosts)}. Change either."
        )
    return [RemoteServer(parts[first : first + span]) for first in range(0, len(parts), span)]


def hosts_on_ray(key: str, nodes: int) -> list[Ask]:
    """That many of the nodes of the `key`'s own, or else the trainer's."""
    if HOSTS not in os.environ:
        raise UserError(
            f"{key}: servers on nodes of their own or across nodes are started only by `train`, with cluster.address. "
            f"Here, start them yourself and give {key}.url, or keep them within this node."
        )
    import ray

    def ask(actor: Any, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(getattr(actor, method).remote(*arguments))
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), UserError):
                raise cause from None
            raise RunFailed(f"A node of the {key}'s servers failed. The same command resumes.\n{error}") from None

    held = json.loads(os.environ[HOSTS])
    connect_to_ray(held["address"])
    names = held[key][:nodes] if nodes else held["trainer"]
    return [partial(ask, ray.get_actor(name, held["namespace"])) for name in names]


def connect_to_ray(address: str | None) -> bool:
    """False if this process was connected already."""
    import ray

    if ray.is_initialized():
        return False
    on_stop = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise UserError(f"cluster.address: no Ray cluster answers at {address} ({error}). Start one first.") from None
    finally:
        if on_stop is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_stop)  # Ray's handler would exit before the ranks have saved
    return True
