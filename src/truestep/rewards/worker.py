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
from truestep.rewards.pickling import IN_PROCESS_REMEDY, PickledReward
from truestep.system.guardian import exit_status, kill_group, wait_for_parent


def main(channel_fd: int, trainer: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker = os.fork()  # safe here: the interpreter is fresh, with one thread and none of the user's code
    if worker:
        os.close(channel_fd)
        wait_for_parent(trainer, lambda: select.select([0], [], [], 1.0)[0], pause=0)  # or for a byte that says stop
        os.kill(worker, signal.SIGKILL)  # it may have no group of its own yet
        kill_group(worker)
        os._exit(exit_status(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])))
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(channel_fd, False)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(os.dup(channel_fd)))  # the original stays open, so that the channel's end means our exit


def _serve(channel: Connection) -> None:
    pickled: list[PickledReward] = channel.recv()
    functions = []
    for reward in pickled:
        try:
            functions.append(reward.load())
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
        batch = pickle.loads(message)
        _seed(batch[0].seed)
        caller.run(batch, lambda index, outcome: channel.send((index, outcome)))
    caller.close()


def _seed(seed: int) -> None:
    """So that a reward's random draws depend on its samples, and not on which worker got them."""
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)
