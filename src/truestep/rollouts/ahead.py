"""Asynchronous sampling: the next steps' rows are under way while this step's are trained.

A step still trains its own rows, which began up to `max_staleness` steps before it. So none is dropped for being slow,
and a checkpoint needs to know nothing of what was under way.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from truestep.config import RolloutConfig
from truestep.data.order import DataIterator
from truestep.environments.player import LiveCalls, Played, Player
from truestep.interfaces import Sampler
from truestep.records import Rollout, Row
from truestep.rollouts.completions import Completions
from truestep.samplers.relay import Relay
from truestep.system.ranks import Ranks
from truestep.system.signals import result_of

T = TypeVar("T")

_PROBES = 4
_SECONDS_BETWEEN_LOOKS_MEANWHILE = 0.05  # each look takes the interpreter from the trainer


@dataclass(frozen=True)
class Horizon:
    max_staleness: int
    total_steps: int
    is_apart: bool  # the sampler has devices of its own, and goes on while the trainer works


class Ahead:
    """Its methods are collective, but for `close`. Rows go by their positions in the data's order."""

    def __init__(
        self,
        horizon: Horizon,
        config: RolloutConfig,
        data: DataIterator,
        sampler: Sampler,
        player: Player | Completions,
        ranks: Ranks,
    ) -> None:
        self._horizon, self._config, self._data = horizon, config, data
        self._sampler, self._player, self._ranks = sampler, player, ranks
        self._rows_per_step = config.prompts_per_step  # a loop of one's own may take another number
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._relay = Relay(probes=len(self._ranks.share_of(self._ranks.held(range(_PROBES)))))
        self._schedule = self._player.schedule(self._relay, self._config.samples_per_prompt)
        self._groups: dict[int, Future[list[Played]]] = {}  # this rank's, until they are trained
        self._begun: dict[int, int] = {}  # by any rank, and in which step
        self._kept_stream: ExitStack | None = None
        self._meanwhile: tuple[threading.Event, Future[None]] | None = None
        self._is_whole = True

    def take(
        self, rows: Sequence[Row], step: int, live: Callable[[int], LiveCalls], begins_step: bool
    ) -> tuple[dict[int, list[Played]], list[Rollout]]:
        """The groups of the rows that `data` has just given, by their places among those, and a few fresh samples."""
        end = self._data.position
        wanted = range(end - self._ranks.total(len(rows)), end)
        self._rows_per_step = len(wanted) if begins_step else self._rows_per_step
        with self._sampling():
            fresh = self._relay.probe(step) if begins_step else []
            self._begin(rows, wanted, step, live)
            due = {position: group for position, group in self._groups.items() if position in wanted}
            self._wait([*due.values(), *fresh])
        self._groups = {position: group for position, group in self._groups.items() if position >= end}
        self._begun = {position: begun for position, begun in self._begun.items() if position >= end}
        groups = self._held([(position - wanted.start, group.result()) for position, group in due.items()])
        return dict(sorted(groups, key=lambda pair: pair[0])), self._held([probe.result() for probe in fresh])

    def rest(self) -> None:
        """Until the next `take`, no turn and no call of a tool begins."""
        self._ranks.locally(self._stop_meanwhile)

    def close(self) -> None:
        with self._kept_stream or ExitStack(), suppress(Exception):  # of an episode that no step will train
            self._stop_meanwhile()

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        if not self._is_whole:  # a loop of one's own goes on after an error, which has left turns that never end
            self.close()
            self._start_afresh()
        self._is_whole = False
        self.rest()
        with ExitStack() as stack:
            if not self._kept_stream:
                stream = stack.enter_context(self._sampler.stream(self._player.sampling(self._config)))
                stack.enter_context(self._relay.on(stream))
                self._kept_stream = stack.pop_all() if self._horizon.is_apart else None
            yield
            if not self._kept_stream:
                self._relay.break_off()
        self._is_whole = True

    def _begin(self, rows: Sequence[Row], wanted: range, step: int, live: Callable[[int], LiveCalls]) -> None:
        """Those of the rows that are not under way, and then the next steps', which are only looked at."""
        staleness, steps_left = self._horizon.max_staleness, self._horizon.total_steps - step
        if wanted.start not in self._begun or step - self._begun[wanted.start] > staleness:
            self._groups, self._begun = {}, {}
        self._queue(rows, wanted, step, live(step))
        for ahead in range(1, 1 + min(staleness, steps_left)):
            first = 1 + next(reversed(self._begun), wanted.stop - 1)
            if positions := range(first, wanted.stop + ahead * self._rows_per_step):
                later = replace(self._data, position=first).take(len(positions))
                self._queue(later, positions, step, live(step + ahead))

    def _queue(self, rows: Sequence[Row], positions: range, step: int, live: LiveCalls) -> None:
        held = list(zip(self._ranks.held(positions), rows, strict=True))
        for position, row in self._ranks.share_of(held):
            if position not in self._begun:
                steps_before, slot = divmod(position, self._config.prompts_per_step)
                seed = (self._data.seed, steps_before + 1, 0, slot)
                play = self._player.group(
                    self._schedule, row, seed, self._config, self._config.samples_per_prompt, live
                )
                self._groups[position] = self._schedule.queue(play)
        self._begun |= {position: step for position in positions if position not in self._begun}

    def _wait(self, futures: Sequence[Future[Any]]) -> None:
        def run() -> bool:
            self._schedule.run(until=lambda: all(future.done() for future in futures))
            is_stalled = self._relay.is_stalled()
            self._go_on_meanwhile()
            return is_stalled

        while any(self._ranks.gather(self._ranks.locally(run))):
            self.rest()
            self._relay.recover()

    def _go_on_meanwhile(self) -> None:
        if not (self._horizon.is_apart and self._player.allows_threads):
            return
        stop, ended = self._meanwhile = threading.Event(), Future[None]()

        def run() -> None:
            try:
                self._schedule.run(stop.is_set, _SECONDS_BETWEEN_LOOKS_MEANWHILE)
                ended.set_result(None)
            except BaseException as error:
                ended.set_exception(error)

        threading.Thread(target=run, name="truestep-ahead", daemon=True).start()

    def _stop_meanwhile(self) -> None:
        if self._meanwhile:
            stop, ended = self._meanwhile
            stop.set()
            result_of(ended)
            self._meanwhile = None

    def _held(self, share: list[T]) -> list[T]:
        return [item for its in self._ranks.gather(share) for item in its] if self._ranks.holds_all else share
