"""Turns on vLLM servers. An episode stays with one server, whose prefix cache holds its earlier turns."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from truestep.records import Rollout, Turn
from truestep.servers.pool import ATTEMPTS, Fault, ServerCall, ServerPool


@dataclass(eq=False)
class _Asked:
    turn: Turn
    answer: Future[list[Rollout] | Fault]
    rollout: Future[Rollout]
    attempts: int = 1


class VllmStream:
    def __init__(
        self, pool: ServerPool, call: Callable[[Turn], ServerCall], sync: Callable[[], list[Fault]], context: float
    ) -> None:
        self._pool, self._call, self._sync_weights, self.context = pool, call, sync, context
        self._asked: list[_Asked] = []
        self._failed: list[tuple[_Asked, Fault]] = []

    def add(self, turn: Turn) -> Future[Rollout]:
        self._asked.append(_Asked(turn, self._ask(turn), Future()))
        return self._asked[-1].rollout

    def forget(self, episode: int) -> None: ...

    def work(self) -> bool:
        answered = [asked for asked in self._asked if asked.answer.done()]
        for asked in answered:
            self._asked.remove(asked)
            if isinstance(answer := asked.answer.result(), Fault):
                self._failed.append((asked, answer))
            else:
                asked.rollout.set_result(answer[0])
        return bool(answered)

    def is_stalled(self) -> bool:
        return bool(self._failed)

    def recover(self) -> bool:
        own = [(asked.attempts, fault) for asked, fault in self._failed]
        if not (failed := [one for its in self._pool.ranks.gather(own) for one in its]):
            return False
        for attempts, fault in failed:
            if attempts == ATTEMPTS:
                self._pool.give_up(fault)
        self._pool.renew(self._sync_weights, [fault for _, fault in failed])
        self.work()  # what was under way has ended, and may have met the same fault
        self._asked += [_Asked(a.turn, self._ask(a.turn), a.rollout, a.attempts + 1) for a, _ in self._failed]
        self._failed = []
        return True

    def close(self) -> None:
        for asked in self._asked:
            asked.answer.cancel()

    def _ask(self, turn: Turn) -> Future[list[Rollout] | Fault]:
        return self._pool.send(self._call(turn), turn.episode + self._pool.ranks.rank)
