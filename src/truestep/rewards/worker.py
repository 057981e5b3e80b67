"""The program of a worker: a process that calls rewards, under a guard process that can always end it.

A thread could not be the guard, since a runaway regular expression or power never lets another thread run.
"""

import os
import pickle
import random
import select
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from truestep.errors import UserError
from truestep.rewards.calls import Caller
from truestep.rewards.parcels import IN_PROCESS_REMEDY, Parcel


def main(channel_fd: int, trainer: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker = os.fork()  # safe here: the interpreter is fresh, with one thread and none of the user's code
    if worker:
        os.close(channel_fd)
        os._exit(_guard(worker, trainer))
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(channel_fd, False)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(os.dup(channel_fd)))  # the original stays open, so that the channel's end means our exit


def _guard(worker: int, trainer: int) -> int:
    """Waits for a byte on standard input or for the trainer's death, then ends the worker and all that it started."""
    while os.getppid() == trainer and not select.select([0], [], [], 1.0)[0]:
        pass
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError, PermissionError):
            kill(worker, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    return status if status >= 0 else 128 - status


def _serve(channel: Connection) -> None:
    parcels: list[Parcel] = channel.recv()
    functions = []
    for parcel in parcels:
        try:
            functions.append(parcel.open())
        except UserError as error:
            channel.send(f"{parcel.label} cannot be loaded. {error}")
            return
        except (Exception, SystemExit) as error:
            cause = traceback.format_exception_only(error)[0].strip()
            channel.send(f"{parcel.label} cannot be loaded in a worker process ({cause}). {IN_PROCESS_REMEDY}")
            return
    channel.send(None)
    caller = Caller(functions)
    while message := channel.recv_bytes():
        job = pickle.loads(message)
        _seed(job[0].seed)
        caller.run(job, lambda index, outcome: channel.send((index, outcome)))
    caller.close()


def _seed(seed: int) -> None:
    """So that a reward's random draws depend on its samples, and not on which worker got them."""
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)
