"""Links to a checkpoint's files that need no key, as the client's downloads send none. They end with the process."""

import hmac
import secrets
from collections.abc import Iterable
from time import time

from truestep.service.refusals import Unauthorized
from truestep.service.store import CheckpointPath, CheckpointStore

_SECONDS = 3600


class Links:
    def __init__(self, stores: Iterable[CheckpointStore]) -> None:
        self._stores, self._secret = list(stores), secrets.token_bytes(32)

    def token(self, store: CheckpointStore, address: CheckpointPath) -> tuple[str, int]:
        """And the second in which it expires."""
        expiry = int(time()) + _SECONDS
        return f"{expiry}-{self._signature(store, address, str(expiry))}", expiry

    def store_of(self, token: str, address: CheckpointPath) -> CheckpointStore:
        expiry, _, signature = token.partition("-")
        for store in self._stores:
            is_signed = hmac.compare_digest(signature.encode(), self._signature(store, address, expiry).encode())
            if is_signed and time() < int(expiry):
                return store
        raise Unauthorized("This link has expired, or is not the service's. Ask for a new one.")

    def _signature(self, store: CheckpointStore, address: CheckpointPath, expiry: str) -> str:
        return hmac.new(self._secret, f"{store.owner} {address} {expiry}".encode(), "sha256").hexdigest()
