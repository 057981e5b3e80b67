"""One process to a run folder. The kernel frees the lock when that process ends, however it ends."""

import errno
import fcntl
import logging
from pathlib import Path

from filelock import FileLock, Timeout

from truestep.errors import UserError

logger = logging.getLogger(__name__)

LOCK_FILE = ".truestep-lock"
_WAIT_SECONDS = 0.2  # a `check` or a `report` in another process holds the lock for an instant


def acquire(run: Path) -> FileLock:
    # A soft lock, which is the file's mere existence, would outlast a kill.
    lock = FileLock(run / LOCK_FILE, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(_WAIT_SECONDS)
    except Timeout:
        raise UserError(
            f"output: {run} is in use by another process. Stop that one (if it is a loop of your own, call "
            "`parts.close()`), or use a new output."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise
        logger.warning("%s is on a file system without locks. Start only one process on it.", run)
    return lock


def is_held(run: Path) -> bool | None:
    """None where the file system cannot tell. Unlike `acquire`, it needs no right to write, and changes nothing."""
    try:
        with (run / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False
