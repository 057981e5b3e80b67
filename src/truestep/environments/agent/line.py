"""What connects one episode with its agent: the requests in their order, and the agent's clock."""

import asyncio
import hashlib
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from truestep.environments.agent.chats import Chat, Refusal
from truestep.environments.agent.completions import Completion


@dataclass(eq=False)
class Ask:
    chat: Chat
    answer: Future[Completion | Refusal] = field(default_factory=Future)


@dataclass(frozen=True)
class End:
    job: Future[Any] | None  # None: the agent's time is up


Event = Ask | Refusal | End


def dead_key() -> Refusal:
    return Refusal(
        "This is not the key of an episode that is under way. Use the agent's api_key.", "invalid_api_key", 401
    )


class Line:
    """Its state belongs to the endpoint's loop, on which its coroutines run. The other methods suit any thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float | None) -> None:
        """The agent may take `seconds` between two turns. Its clock stands while a request of its waits."""
        self.key = f"ts-{secrets.token_urlsafe(32)}"
        self.delivered: set[int] = set()  # the numbers of the turns that the agent was sent
        self._loop, self._seconds, self._left = loop, seconds, seconds or 0.0
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._closed = asyncio.Event()
        self._dropped: dict[bytes, list[Ask]] = defaultdict(list)  # by their body's digest, whose client has left
        self._waiting = 1  # for its worker, at first
        self._timer: asyncio.TimerHandle | None = None

    def start_clock(self) -> None:
        self._soon(self._count_waiting, -1)

    def post(self, event: Event) -> None:
        self._soon(self._events.put_nowait, event)

    def next(self) -> Future[Event]:
        return asyncio.run_coroutine_threadsafe(self._events.get(), self._loop)

    def close(self) -> None:
        self._soon(self._closed.set)
        self._soon(self._count_waiting, 1)
        self.post(End(None))

    async def ask(self, chat: Chat, body: bytes, leaving: Callable[[], Awaitable[Any]]) -> Completion:
        """A client that gave up and asks again gets the turns that were drawn for it. Raises a `Refusal`."""
        digest = hashlib.sha256(body).digest()
        if self._dropped.get(digest):
            ask = self._dropped[digest].pop(0)
        else:
            self._events.put_nowait(ask := Ask(chat))
        answer = asyncio.wrap_future(ask.answer)
        ends = [asyncio.ensure_future(leaving()), asyncio.ensure_future(self._closed.wait())]
        self._count_waiting(1)
        try:
            await asyncio.wait([answer, *ends], return_when=asyncio.FIRST_COMPLETED)
            if any(end.done() for end in ends):
                self._dropped[digest].append(ask)
                raise dead_key()
            if isinstance(result := answer.result(), Refusal):
                raise result
            self.delivered |= {choice.number for choice in result.choices}
            self._left = self._seconds or 0.0
            return result
        finally:
            self._count_waiting(-1)
            for end in ends:
                end.cancel()

    def _count_waiting(self, more: int) -> None:
        self._waiting += more
        if self._timer:
            self._timer.cancel()
            self._left, self._timer = self._timer.when() - self._loop.time(), None
        if self._seconds and not self._waiting:
            self._timer = self._loop.call_later(self._left, self._events.put_nowait, End(None))

    def _soon(self, callback: Callable[..., Any], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the run has ended, and closed the loop
            self._loop.call_soon_threadsafe(callback, *arguments)
