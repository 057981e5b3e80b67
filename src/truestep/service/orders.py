"""A sampling request on its way: whose it is, which weights it asks for, and its answer."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from truestep.errors import UserError
from truestep.records import Group
from truestep.service import sampling
from truestep.service.catalog import ServedModel
from truestep.service.store import WEIGHTS, readable
from truestep.service.tenants import Snapshot, Tenant


@dataclass(frozen=True)
class Order:
    tenant: Tenant
    snapshot: Snapshot
    served: ServedModel
    request: sampling.SampleRequest

    def check_is_wanted(self) -> None:
        if not self.tenant.is_open(self.snapshot.session):
            raise UserError("Its session ended before this request's turn came. Make a new ServiceClient.")

    @contextlib.contextmanager
    def weights_file(self) -> Iterator[Path]:
        """Without an adapter, it is no file."""
        if self.snapshot.checkpoint is None:
            with readable("This snapshot"):
                yield self.snapshot.file or Path()
            return
        address, as_opened = self.snapshot.checkpoint
        with self.tenant.store.reading(address) as (folder, manifest):
            if manifest.time != as_opened.time:
                raise UserError(f"{address} was replaced after this sampling client was made. Make a new one.")
            with readable(address):
                yield folder / WEIGHTS

    def answer(
        self, group: Group, of_prompt: sampling.Scores | None = None, of_samples: Sequence[sampling.Scores] = ()
    ) -> bytes:
        response = sampling.response(self.request, group, of_prompt, of_samples)
        if self.tenant.memory is not None and not self.snapshot.teacher:  # whose supports are not the student's
            for rollout in group:
                self.tenant.memory.remember(rollout, self.request.temperature)
        return response
