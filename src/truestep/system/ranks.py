"""The processes of a run, and how they agree. A run on one device is the case of one rank, and needs no group."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any, TypeVar

from truestep.errors import Interrupted, RunFailed, UserError

T = TypeVar("T")
Item = TypeVar("Item")

_EXPECTED = (UserError, RunFailed, Interrupted, OSError)  # the others are bugs, and end the rank with a traceback


@dataclass(frozen=True)
class Ranks:
    """Its methods are collective: every rank calls them, in the same order, from the main thread."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this node
    local_size: int = 1
    group: Any = None  # over gloo, so that records never pass through an accelerator
    timeout: timedelta = timedelta(minutes=30)  # for a collective, also in the groups that an engine forms
    working_alone: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext  # around `locally`'s work
    holds_all: bool = True  # of a step's rollouts, as a loop of one's own expects. Else each rank holds its share
    _shared_errors: list[BaseException] = field(default_factory=list, repr=False, compare=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def add_up(self, tensor: Any) -> None:
        """In place, on the CPU."""
        if self.size > 1:
            import torch.distributed as dist

            dist.all_reduce(tensor, group=self.group)

    def exchange(self, parcels: Sequence[T]) -> list[T]:
        """Parcel i goes to rank i alone. Returns what each rank has sent to this one."""
        if self.size == 1:
            return list(parcels)
        from truestep.system.parcels import exchange  # imports torch

        return exchange(parcels, self.rank, self.group)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. An error on one is raised on all, unless a collective in `work` awaits it."""
        if self.size == 1:
            return [work()]
        return [self._unwrap(outcome) for outcome in self.gather(_outcome(work))]

    def together(self, work: Callable[[], T]) -> T:
        """As `each`, but a rank gets only its own result."""
        results: list[T] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def locally(self, work: Callable[[], T]) -> T:
        """As `together`, and a stop signal may break in."""

        def alone() -> T:
            with self.working_alone():
                return work()

        return self.together(alone)

    def once(self, work: Callable[[], T]) -> T:
        """As `locally`, for work with the same result everywhere. Where ranks hold shares, only the first does it."""
        if self.holds_all:
            return self.locally(work)
        results = self.locally(lambda: [work()] if self.is_main else [])
        copies = self.gather(results)[0]
        return (results or copies)[0]

    def held(self, items: Sequence[Item]) -> Sequence[Item]:
        """Of a whole step's, those that this rank holds. No collective."""
        return items if self.holds_all else items[self.rank :: self.size]

    def places(self, first: int = 0) -> Iterator[int]:
        """Of the items that it holds, among all of them. No collective."""
        return count(first) if self.holds_all else count(first + self.rank, self.size)

    def pooled(self, held: Iterable[T]) -> list[T]:
        """Of the whole step, rank after rank. For counts and rewards, and nothing that grows with tokens."""
        return list(held) if self.holds_all else [item for its in self.gather(list(held)) for item in its]

    def total(self, held: int) -> int:
        return sum(self.pooled([held]))

    def pooled_on_main(self, held: Iterable[T]) -> list[T]:
        """As `pooled`, but ranks that hold a share get nothing, unless they are the first."""
        if self.holds_all:
            return list(held)
        return [item for its in self.exchange([list(held), *([] for _ in range(1, self.size))]) for item in its]

    def share_of(self, held: Sequence[Item]) -> Sequence[Item]:
        """Those that this rank works on. No collective."""
        return held[self.rank :: self.size] if self.holds_all else held

    def joined(self, results_of_share: Callable[[], Sequence[T]]) -> list[T]:
        """Undoes `share_of`: the results of all that it holds, in order. A stop signal may break in."""
        if not self.holds_all:
            return list(self.locally(results_of_share))
        shares = self.gather(self.locally(results_of_share))
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def on_main(self, work: Callable[..., T], *collectives: Callable[[Any], None]) -> T:
        """Runs `work(*collectives)` on rank 0 alone, and gives every rank its result or its error.

        When `work` calls one of `collectives`, all ranks make that call.
        """
        if self.size == 1:
            return work(*collectives)

        def call_everywhere(index: int, argument: Any) -> None:
            self.gather(("call", (index, argument)))
            self.each(partial(collectives[index], argument))

        if self.is_main:
            outcome = _outcome(lambda: work(*(partial(call_everywhere, i) for i in range(len(collectives)))))
            self.gather(outcome)
            return self._unwrap(outcome)
        nothing: Any = None
        while (outcome := self.gather(nothing)[0])[0] == "call":
            index, argument = outcome[1]
            with contextlib.suppress(*_EXPECTED):  # rank 0 has the error too, and decides what becomes of it
                self.each(partial(collectives[index], argument))
        return self._unwrap(outcome)

    def all_raised(self, error: BaseException) -> bool:
        """Whether every rank is known to be handling `error`, so that a collective is still safe."""
        return self.size == 1 or any(error is shared for shared in self._shared_errors)

    def _unwrap(self, outcome: tuple[str, Any]) -> Any:
        kind, value = outcome
        if kind == "error":
            self._shared_errors[:] = [value]
            raise value
        return value


ONE_RANK = Ranks()


def _outcome(work: Callable[[], Any]) -> tuple[str, Any]:
    try:
        return "result", work()
    except _EXPECTED as error:
        return "error", error
