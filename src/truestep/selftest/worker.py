"""A process that runs checks one by one. After a failure it is replaced, as a device's error can outlast its check."""

import faulthandler
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from truestep.errors import UserError
from truestep.system.guardian import end_with_parent

SECONDS = 900  # for one check, which may compile on a slow host
_LOG_TAIL = 3000


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    seconds: float = 0.0


@dataclass(frozen=True)
class Task:
    name: str
    function: str  # module:name. It takes a `Setting` and returns what it measured
    device: str
    dtype: str


@dataclass(frozen=True)
class Setting:
    device: str
    dtype: str
    folder: Path  # empty, and the check's own
    facts: dict[str, str] = field(default_factory=dict)  # a check may add some, for the caller


class Skipped(Exception):
    """The check does not apply to this device or dtype."""


class Failed(Exception):
    """A number is wrong. The message says which, so no traceback is needed."""


class Worker:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self._process: Any = None
        self._lock, self._is_closed = threading.Lock(), False

    def run(self, task: Task) -> tuple[Check, dict[str, str]]:
        start = time.perf_counter()
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the self-test was stopped")
            if self._process is None:
                self._start()
            process = self._process
        self._log.write_bytes(b"")
        try:
            self._channel.send(task)
            if self._channel.poll(SECONDS):
                status, detail, facts = self._channel.recv()
            else:
                status, detail, facts = "failed", f"It did not end in {SECONDS} s.\n{self._log_tail()}", {}
        except (EOFError, ConnectionError):
            process.join(5)
            status, detail, facts = "failed", f"Its process ended ({process.exitcode}).\n{self._log_tail()}", {}
        if self._is_closed:  # which ended its process, through no fault of the check
            raise RuntimeError("the self-test was stopped")
        if status == "failed":
            self._end()
        return Check(task.name, status, detail.strip(), round(time.perf_counter() - start, 1)), facts

    def close(self) -> None:
        self._is_closed = True
        self._end()
        self._folder.cleanup()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._channel, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._log, os.getpid()))
        self._process.start()
        theirs.close()

    def _end(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            process.kill()
            process.join(30)

    def _log_tail(self) -> str:
        return self._log.read_text(errors="replace")[-_LOG_TAIL:] if self._log.exists() else ""


def _serve(channel: Connection, log: Path, caller: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller ends its workers
    end_with_parent(caller)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    faulthandler.enable(sys.stderr, all_threads=False)
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "2" if (os.cpu_count() or 1) >= 4 else "1")  # workers run side by side
    with suppress(EOFError, ConnectionError):
        while task := channel.recv():
            with tempfile.TemporaryDirectory(dir=log.parent, ignore_cleanup_errors=True) as folder:
                setting = Setting(task.device, task.dtype, Path(folder))
                channel.send((*_outcome(task.function, setting), setting.facts))


def _outcome(function: str, setting: Setting) -> tuple[str, str]:
    try:
        return "ok", pkgutil.resolve_name(function)(setting)
    except Skipped as reason:
        return "skipped", str(reason)
    except (Failed, UserError) as error:
        return "failed", str(error)
    except Exception:
        return "failed", traceback.format_exc()[-_LOG_TAIL:]
