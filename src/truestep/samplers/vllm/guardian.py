"""Runs a command, and ends it with all its children once the program that asked for it is gone, however that ended.

python -I guardian.py PARENT_PID COMMAND...
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

_SECONDS_TO_END = 10


def main(parent: int, command: list[str]) -> int:
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    server = subprocess.Popen(command, process_group=0)
    while not stops and os.getppid() == parent and server.poll() is None:
        time.sleep(0.1)
    server.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(_SECONDS_TO_END)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(server.pid, signal.SIGKILL)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
