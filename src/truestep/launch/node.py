"""The ranks of one machine, as child processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from truestep.launch.layout import Layout
from truestep.launch.worker import INIT_METHOD
from truestep.system.guardian import kill_group
from truestep.system.network import LOOPBACK_INTERFACE, free_port


@dataclass(frozen=True)
class ExitStatus:
    """How a rank ended."""

    rank: int
    kind: str  # `done`, `died`, `bug`, `lost contact`, or the name of one of our errors
    message: str = ""


class Node:
    """A rank ends by itself when this object's process does."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="truestep-")
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._exits: list[ExitStatus] = []

    def init_method(self, address: str | None = None) -> str:
        """For ranks on this machine alone, a file, so that nothing listens for them. Else a free port on `address`."""
        if address is None:
            return Path(self._folder.name, "rendezvous").as_uri()
        return f"tcp://{f'[{address}]' if ':' in address else address}:{free_port(address)}"

    def start(self, entrypoint: bytes, layout: Layout, first_rank: int, init_method: str) -> None:
        Path(self._folder.name, "entrypoint").write_bytes(entrypoint)
        defaults = {"OMP_NUM_THREADS": str(max(1, _usable_cores() // layout.ranks_per_node))}
        if layout.ranks == layout.ranks_per_node:
            defaults["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
        environment = defaults | os.environ | {INIT_METHOD: init_method}
        for local_rank, rank in enumerate(range(first_rank, first_rank + layout.ranks_per_node)):
            place = {"RANK": rank, "WORLD_SIZE": layout.ranks, "LOCAL_RANK": local_rank}
            place |= {"LOCAL_WORLD_SIZE": layout.ranks_per_node}
            self._running[rank] = subprocess.Popen(
                [sys.executable, "-P", "-m", "truestep.launch.worker", self._folder.name, str(os.getpid())],
                stdin=subprocess.DEVNULL,
                env=environment | {name: str(value) for name, value in place.items()},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C, and easy to end with its children
            )

    def exits(self) -> list[ExitStatus]:
        for rank, process in list(self._running.items()):
            if process.poll() is not None:
                kill_group(self._running.pop(rank).pid)
                self._exits.append(self._exit_status(rank, process.returncode))
        return list(self._exits)

    def ask_to_stop(self) -> None:
        for process in self._running.values():
            process.send_signal(signal.SIGTERM)

    def close(self) -> None:
        while self._running:
            process = self._running.popitem()[1]
            kill_group(process.pid)
            process.wait()
        self._folder.cleanup()

    def _exit_status(self, rank: int, code: int) -> ExitStatus:
        with contextlib.suppress(OSError, ValueError):
            return ExitStatus(rank, **json.loads(Path(self._folder.name, f"status-{rank}").read_text()))
        how = f"exited with status {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
        hint = ", which is often the kernel's answer to a lack of memory" if code == -signal.SIGKILL else ""
        return ExitStatus(rank, "died", f"on {socket.gethostname()} {how}{hint}")


def _usable_cores() -> int:
    """Slurm, a container or `taskset` may allow fewer than the machine has."""
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
