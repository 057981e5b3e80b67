"""A server that the run starts, by default on this node's loopback address."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from truestep.servers.command import HOST, Command
from truestep.system import guardian
from truestep.system.network import free_port

# They would make vLLM's workers take themselves for ranks of the trainer.
_OF_RANKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
_LINES_OF_LOG = 12


class ServerProcess:
    def __init__(self, command: Command, log: Path) -> None:
        self._command, self.log = command, log
        self._guardian: subprocess.Popen[bytes] | None = None
        self._log_start = 0
        self.url = ""

    @property
    def is_running(self) -> bool:
        return self._guardian is not None and self._guardian.poll() is None

    def start(self, host: str = HOST, more: Sequence[str] = ()) -> None:
        self.stop()
        port = free_port(host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OF_RANKS)}
        inherited["PATH"] = os.pathsep.join([os.path.dirname(self._command.words[0]), os.environ.get("PATH", "")])
        guard = [sys.executable, "-I", "-S", guardian.__file__, str(os.getpid())]
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self._guardian = subprocess.Popen(
                [*guard, *self._command.words, *more, f"--host={host}", f"--port={port}"],
                env=inherited | self._command.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that it outlives whatever kills the trainer's process group
            )

    def ask_to_stop(self) -> None:
        if self._guardian:
            self._guardian.terminate()

    def stop(self) -> None:
        self.ask_to_stop()
        if self._guardian:
            self._guardian.wait()

    def log_tail(self) -> str:
        """vLLM ends on a traceback that only points to an earlier one, so lines that name an error come first."""
        lines = self.log.read_bytes()[self._log_start :].decode(errors="replace").splitlines()
        errors = [line for line in lines if "Error: " in line or "error: " in line]
        return "\n".join(f"  {line[:400]}" for line in (errors or lines)[-_LINES_OF_LOG:])
