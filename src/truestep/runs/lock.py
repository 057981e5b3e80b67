"""One process to a run folder. The kernel frees the lock when that process ends, however it ends."""

import errno
import fcntl
import logging
import os
import time
from io import FileIO
from pathlib import Path
from weakref import WeakSet

from truestep.errors import UserError

logger = logging.getLogger(__name__)

LOCK_FILE = ".truestep-lock"
_ATTEMPTS = 10  # a `check` in another process holds the lock for an instant

_held: WeakSet[FileIO] = WeakSet()


def acquire(run: Path) -> FileIO:
    """The lock is held until the returned file is closed."""
    file = FileIO(run / LOCK_FILE, "a")
    _held.add(file)
    try:
        if not _lock(file, fcntl.LOCK_EX, run):
            logger.warning("%s is on a file system without locks. Start only one process on it.", run)
    except BaseException:
        file.close()
        raise
    return file


def check_free(run: Path) -> None:
    if os.access(run / LOCK_FILE, os.R_OK):
        with FileIO(run / LOCK_FILE, "r") as file:
            _lock(file, fcntl.LOCK_SH, run)


def _lock(file: FileIO, kind: int, run: Path) -> bool:
    """False where the file system has no locks."""
    for _ in range(_ATTEMPTS):
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            time.sleep(0.02)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                raise
            return False
        else:
            return True
    raise UserError(f"output: {run} is in use by another process. Stop that one, or use a new output.")


def _release_in_child() -> None:
    """A forked worker would otherwise keep the folder locked after its parent was killed."""
    for file in list(_held):
        file.close()


os.register_at_fork(after_in_child=_release_in_child)
