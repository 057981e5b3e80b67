"""Ends a process and all its children once its parent is gone, however that ended. It needs only the standard library.

As a program, it does that for any command: python -I guardian.py PARENT_PID COMMAND...
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

_SECONDS_TO_END = 10


def wait_for_parent(parent: int, is_over: Callable[[], object] = lambda: False, pause: float = 0.1) -> None:
    while os.getppid() == parent and not is_over():
        time.sleep(pause)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def exit_status(code: int) -> int:
    return code if code >= 0 else 128 - code


def end_with_parent(parent: int) -> None:
    """For this process, by a thread."""

    def watch() -> None:
        wait_for_parent(parent)
        kill_group(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(parent: int, command: list[str]) -> int:
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    child = subprocess.Popen(command, process_group=0)
    wait_for_parent(parent, lambda: stops or child.poll() is not None)
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_TO_END)
    kill_group(child.pid)
    return exit_status(child.wait())


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
