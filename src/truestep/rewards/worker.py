"""The program of a worker: a process that calls the user's code, under a guard process that can always end it.

A thread could not be the guard, since a runaway regular expression or power never lets another thread run.
"""

import ctypes
import os
import pickle
import pkgutil
import random
import select
import signal
import sys
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

import psutil

from truestep.errors import UserError
from truestep.rewards.calls import Caller
from truestep.rewards.pickling import IN_PROCESS_REMEDY, PickledReward, let_pools_take_script_functions
from truestep.rewards.results import Outcome
from truestep.system.guardian import exit_status, kill_group, wait_for_parent

_PR_SET_CHILD_SUBREAPER = 36


def main(channel_fd: int, trainer: int, program: str) -> None:
    """`program` is `module:function`, which is given the channel."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # the worker's orphans then become the guard's children, where it finds them
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    worker = os.fork()  # safe here: the interpreter is fresh, with one thread and none of the user's code
    if worker:
        os.close(channel_fd)
        os._exit(_guard(worker, trainer))
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(channel_fd, False)
    channel = Connection(os.dup(channel_fd))  # the original stays open, so that the channel's end means our exit

    def leave_channel() -> None:
        if not channel.closed:
            channel.close()
            os.close(channel_fd)

    os.register_at_fork(after_in_child=leave_channel)
    let_pools_take_script_functions()
    with suppress(EOFError, ConnectionError):
        pkgutil.resolve_name(program)(channel)


def _guard(worker: int, trainer: int) -> int:
    """Waits for the end of the worker or the trainer, or a byte that says stop. Returns the worker's exit status."""
    endings: list[int] = []

    def is_over() -> bool:
        is_asked = bool(select.select([0], [], [], 1.0)[0])
        while not endings and (ended := os.waitpid(-1, os.WNOHANG))[0]:  # orphans too, or they pile up as zombies
            endings.extend([ended[1]] if ended[0] == worker else [])
        return is_asked or bool(endings)

    wait_for_parent(trainer, is_over, pause=0)
    killed: set[psutil.Process] = set()
    while found := set(psutil.Process().children(recursive=True)) - killed:  # again, for any that forked meanwhile
        killed |= found
        for process in found:
            with suppress(psutil.Error):
                process.kill()
    kill_group(worker)
    return exit_status(os.waitstatus_to_exitcode(endings[0] if endings else os.waitpid(worker, 0)[1]))


def serve(channel: Connection) -> None:
    pickled: dict[int, PickledReward] = channel.recv()
    functions = {}
    for index, reward in pickled.items():
        try:
            functions[index] = reward.load()
        except UserError as error:
            channel.send(f"{reward.label} cannot be loaded. {error}")
            return
        except (Exception, SystemExit) as error:
            cause = traceback.format_exception_only(error)[0].strip()
            channel.send(f"{reward.label} cannot be loaded in a worker process ({cause}). {IN_PROCESS_REMEDY}")
            return
    channel.send(None)
    caller = Caller(functions)
    while message := channel.recv_bytes():
        job, batch = pickle.loads(message)
        seed_everything(batch[0].seed)
        caller.run(batch, partial(_reply, channel, job))
    caller.close()


def _reply(channel: Connection, job: int, index: int, outcome: Outcome) -> None:
    channel.send((job, index, outcome))


def seed_everything(seed: int) -> None:
    """So that a call's random draws depend on its samples, and not on which worker got them."""
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)
