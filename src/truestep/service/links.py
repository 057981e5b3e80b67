"""Links to a checkpoint's files that need no key, as the client's downloads send none. They end with the process."""

import hmac
import os
import secrets
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import time
from typing import BinaryIO

from truestep.service.refusals import Unauthorized
from truestep.service.store import CheckpointPath, CheckpointStore, Manifest

ARCHIVE = "adapter.tar"

_SECONDS = 3600
_BYTES_AT_ONCE = 2**20


class Links:
    def __init__(self, stores: Iterable[CheckpointStore]) -> None:
        self._stores, self._secret = list(stores), secrets.token_bytes(32)

    def token(self, store: CheckpointStore, address: CheckpointPath) -> tuple[str, int]:
        """And the second in which it expires. It refuses a checkpoint that this key does not have."""
        expiry = int(time()) + _SECONDS
        terms = f"{expiry}-{_version(store.manifest(address))}"
        return f"{terms}-{self._signature(store, address, terms)}", expiry

    @contextmanager
    def reading(self, token: str, address: CheckpointPath) -> Iterator[Path]:
        """The checkpoint's folder, unless another has taken its name since."""
        terms, _, signature = token.rpartition("-")
        expiry, _, version = terms.partition("-")
        for store in self._stores:
            is_signed = hmac.compare_digest(signature.encode(), self._signature(store, address, terms).encode())
            if is_signed and time() < int(expiry):
                with store.reading(address) as (folder, manifest):
                    if _version(manifest) == version:
                        yield folder
                        return
        raise Unauthorized("This link has expired, or is not the service's. Ask for a new one.")

    def _signature(self, store: CheckpointStore, address: CheckpointPath, terms: str) -> str:
        return hmac.new(self._secret, f"{store.owner} {address} {terms}".encode(), "sha256").hexdigest()


def _version(manifest: Manifest) -> str:
    return f"{manifest.time:%Y%m%d%H%M%S%f}"


def archive(files: Sequence[BinaryIO]) -> Iterator[bytes]:
    """A tar file of these, which it closes. `tarfile` would hold each one in memory, or need a copy on disk."""
    for file in files:
        with file:
            header = tarfile.TarInfo(os.path.basename(file.name))
            header.size = os.fstat(file.fileno()).st_size
            yield header.tobuf()
            yield from iter(partial(file.read, _BYTES_AT_ONCE), b"")
            yield bytes(-header.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
