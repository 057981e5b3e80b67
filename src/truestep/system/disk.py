"""Writing that a kill or a full disk cannot leave half done: a thing has its final name only while it is whole."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truestep.errors import Interrupted, RunFailed, UserError

STAGING = ".staging-"
_DISCARDED = f"{STAGING}old-"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FAILING = (errno.EIO, errno.EROFS, errno.EACCES, errno.ESTALE)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the disk's refusal, however a library wraps it, into `RunFailed`."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Interrupted | RunFailed | KeyboardInterrupt):
            raise
        for cause in _causes(error, set()):
            if isinstance(cause, Interrupted):
                raise cause from None
            if reason := _disk_problem(cause):
                raise RunFailed(
                    f"{path} could not be written: {reason}. Earlier checkpoints are intact. "
                    "Put that right, then run the same command again to resume."
                ) from error
        raise


@contextmanager
def staged(path: Path, writer: str = "") -> Iterator[Path]:
    """Yields a place for a file or folder, which then replaces `path`. `writer` keeps unlocked writers apart."""
    staging = path.parent / f"{STAGING}{writer}{path.name}"
    with writing(path):
        try:
            path.parent.mkdir(exist_ok=True)
            _delete(staging)
            yield staging
            if path.is_dir() and staging.is_dir():
                _replace_folder(staging, path)
            else:
                os.replace(staging, path)
        except BaseException:
            with suppress(OSError):
                _delete(staging)
            raise


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """As `staged`, with an empty folder, whose files are on the disk before it takes its name."""
    with staged(path) as staging:
        staging.mkdir()
        yield staging
        for written in [*staging.rglob("*"), staging]:
            sync(written)


@contextmanager
def staged_in_new_folder(folder: Path) -> Iterator[Path]:
    """As `staged`, for a folder that a user names: what is there already is never replaced."""
    folder = folder.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(not p.name.startswith(STAGING) for p in folder.iterdir())):
        raise UserError(f"{folder} exists already, and is left as it is. Give a new or empty folder.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{folder} cannot be made: {error.strerror}. Give another folder.") from error
    if not folder.exists():
        with staged(folder) as staging:
            yield staging
        return
    # The folder itself has to stay: it may be the working directory, or a mount point.
    remove_leftovers(folder)
    with staged(whole := folder / f"{STAGING}whole") as staging:
        yield staging
    with writing(folder):
        for path in list(whole.iterdir()):
            path.rename(folder / path.name)
        whole.rmdir()


def write_durably(path: Path, text: str) -> None:
    with staged(path) as staging:
        staging.write_text(text, encoding="utf-8")
        sync(staging)
    sync(path.parent)


def sync(path: Path) -> None:
    with writing(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)


def discard(folder: Path) -> None:
    with writing(folder):
        _delete(_set_aside(folder))


def remove_leftovers(folder: Path) -> None:
    for path in folder.glob(f"{STAGING}*"):
        _delete(path)


def finish_replacing(parent: Path) -> None:
    """Replacing a folder takes two renames. A kill between them leaves the new one whole, under its staging name."""
    for staging in parent.glob(f"{STAGING}*"):
        name = staging.name.removeprefix(STAGING)
        if (parent / f"{_DISCARDED}{name}").exists() and not (parent / name).exists():
            os.replace(staging, parent / name)


def _replace_folder(new: Path, folder: Path) -> None:
    old = _set_aside(folder)
    try:
        os.replace(new, folder)
    except BaseException:
        if not folder.exists():
            os.replace(old, folder)
        raise
    sync(folder.parent)
    _delete(old)


def _set_aside(folder: Path) -> Path:
    aside = folder.with_name(_DISCARDED + folder.name)
    _delete(aside)
    os.replace(folder, aside)
    return aside


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)  # on NFS, a file that a reader holds open stays for a while
    else:
        path.unlink(missing_ok=True)


def _causes(error: BaseException, seen: set[int]) -> Iterator[BaseException]:
    if id(error) in seen:
        return
    seen.add(id(error))
    yield error
    # torch.distributed.checkpoint keeps (exception, traceback) by rank. A signal that was already being
    # handled when the write began is only its context, and no cause.
    failures = getattr(error, "failures", None)
    ranks = (
        [held[0] if isinstance(held, tuple) else held for held in failures.values()]
        if isinstance(failures, dict)
        else []
    )
    context = None if isinstance(error.__context__, Interrupted) else error.__context__
    for inner in (*ranks, error.__cause__, context):
        if isinstance(inner, BaseException):
            yield from _causes(inner, seen)


def _disk_problem(error: BaseException) -> str | None:
    number = error.errno if isinstance(error, OSError) else None
    for full in _FULL:
        if number == full or os.strerror(full).removesuffix(" on device") in str(error):
            return f"the disk is full ({os.strerror(full)})"
    return os.strerror(number) if number in _FAILING else None
