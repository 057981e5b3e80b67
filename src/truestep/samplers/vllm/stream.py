"""Turns on vLLM servers. An episode stays with one server, whose prefix cache holds its earlier turns."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

from truestep.records import Rollout, Turn
from truestep.servers.pool import ATTEMPTS, Fault, ServerCall, ServerPool

_SECONDS_FOR_ABORTED_TURNS = 0.5


@dataclass(eq=False)
class _Asked:
    turn: Turn
    answer: Future[list[Rollout] | Fault]
    rollout: Future[Rollout]
    attempts: int = 1


class VllmStream:
    def __init__(
        self,
        pool: ServerPool,
        call: Callable[[Turn], ServerCall],
        sync: Callable[[], list[Fault]],
        context: float,
        can_abort: bool,
    ) -> None:
        self._pool, self._call, self._sync_weights, self.context = pool, call, sync, context
        self._can_abort, self.is_breaking_off = can_abort, False
        self.lock = threading.RLock()  # another thread may be adding turns when new weights come
        self._asked: list[_Asked] = []
        self._failed: list[tuple[_Asked, Fault]] = []

    def add(self, turn: Turn) -> Future[Rollout]:
        with self.lock:
            self._asked.append(_Asked(turn, self._ask(turn), Future()))
            return self._asked[-1].rollout

    def forget(self, episode: int) -> None: ...

    def work(self) -> bool:
        with self.lock:
            answered = [asked for asked in self._asked if asked.answer.done()]
            for asked in answered:
                if isinstance(answer := asked.answer.result(), Fault):
                    self._failed.append((asked, answer))
                else:
                    asked.rollout.set_result(answer[0])
                self._asked.remove(asked)
            return bool(answered)

    def break_off(self) -> None:
        """A turn that brings no token is cancelled. If a server is to blame, it fails again when it is asked again."""
        self.is_breaking_off = True
        try:
            # More than once if a request was still on its way there.
            while self._can_abort and any(self._pool.ranks.gather(bool(unanswered := self._unanswered()))):
                if self._pool.control(self._abort):
                    break
                wait(unanswered, _SECONDS_FOR_ABORTED_TURNS)
            self._pool.settle()
        finally:
            self.is_breaking_off = False
        self._pool.ranks.locally(self.work)
        for asked, _ in self._failed:
            asked.rollout.cancel()
        self._failed = []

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

    def _unanswered(self) -> list[Future[list[Rollout] | Fault]]:
        return [asked.answer for asked in self._asked if not asked.answer.done()]

    async def _abort(self, url: str) -> None:
        await self._pool.client.post(url, "/pause?mode=abort&clear_cache=false")
        await self._pool.client.post(url, "/resume")

    def _ask(self, turn: Turn) -> Future[list[Rollout] | Fault]:
        return self._pool.send(self._call(turn), turn.episode + self._pool.ranks.rank)
