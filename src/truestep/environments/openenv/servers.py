"""Where sessions come from: a server at a URL, or OpenEnv's own app, called in this process with no socket.

OpenEnv's client is not used. It takes seconds to import, and when a connection drops it opens a new session unasked.
"""

import asyncio
import inspect
import json
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import httpx

from truestep.rewards.factories import without_partial
from truestep.rewards.results import WrongResult
from truestep.system.addresses import is_loopback

_MOST_MESSAGE_BYTES = 100 * 2**20  # as OpenEnv's client takes


class Channel(Protocol):
    async def send(self, text: str) -> None: ...

    async def receive(self) -> str | bytes:
        """Raises `ConnectionError` once the server has hung up."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Remote:
    url: str

    async def schemas(self) -> Any:
        async with httpx.AsyncClient(trust_env=not is_loopback(self.url), timeout=None) as client:
            return (await client.get(f"{self.url}/schema")).raise_for_status().json()

    async def connect(self) -> Channel:
        from websockets.asyncio.client import connect

        # A server whose step holds its loop answers no ping, and each job has a deadline anyway.
        limits: dict[str, Any] = {"max_size": _MOST_MESSAGE_BYTES, "open_timeout": None, "ping_timeout": None}
        address = f"ws{self.url.removeprefix('http')}/ws"
        return _Socket(await connect(address, proxy=None if is_loopback(self.url) else True, close_timeout=1, **limits))


class _Socket:
    def __init__(self, connection: Any) -> None:
        from websockets.exceptions import ConnectionClosed

        self._connection, self._closed = connection, ConnectionClosed

    async def send(self, text: str) -> None:
        with suppress(self._closed):  # its reason may be waiting to be read
            await self._connection.send(text)

    async def receive(self) -> str | bytes:
        try:
            return await self._connection.recv()
        except self._closed as error:
            raise ConnectionError(str(error)) from None

    async def close(self) -> None:
        await self._connection.close()


@dataclass(frozen=True)
class Local:
    token: str  # tells it from the servers of other runs in this process
    load: Callable[[], list[Callable[..., Any]]]

    @property
    def _app(self) -> Any:
        if self.token not in _apps:
            _apps[self.token] = _as_app(self.load()[0])
        return _apps[self.token]

    async def schemas(self) -> Any:
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self._app), trust_env=False) as client:
            return (await client.get("http://localhost/schema")).raise_for_status().json()

    async def connect(self) -> Channel:
        return _Pipe(self._app)


Server = Remote | Local
_apps: dict[str, Any] = {}


class _Pipe:
    """The client's end of a WebSocket, in ASGI's events."""

    def __init__(self, app: Any) -> None:
        self._sent: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._answers: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._sent.put_nowait({"type": "websocket.connect"})
        scope = {"type": "websocket", "path": "/ws", "query_string": b"", "headers": [(b"host", b"localhost")]}
        self._serving = asyncio.ensure_future(app(scope, self._sent.get, self._answers.put))
        self._serving.add_done_callback(lambda _: self._answers.put_nowait({"type": "websocket.close"}))

    async def send(self, text: str) -> None:
        self._sent.put_nowait({"type": "websocket.receive", "text": text})

    async def receive(self) -> str | bytes:
        while (event := await self._answers.get())["type"] == "websocket.accept":
            pass
        if event["type"] != "websocket.send":
            self._answers.put_nowait(event)
            raise ConnectionError("the app ended the session")
        return event["text"]

    async def close(self) -> None:
        self._sent.put_nowait({"type": "websocket.disconnect", "code": 1000})


def _as_app(given: Any) -> Any:
    if hasattr(given, "router"):
        return given
    from openenv.core import env_server

    kind: Any = without_partial(given)
    if env_server.Environment not in getattr(kind, "__mro__", ()):
        raise WrongResult("is neither a subclass of OpenEnv's Environment nor an app. Name one of those")
    most = sys.maxsize if kind.SUPPORTS_CONCURRENT_SESSIONS else 1
    action = _action_of(kind, env_server)
    return env_server.create_fastapi_app(given, action, env_server.Observation, max_concurrent_envs=most)


def _action_of(kind: Any, env_server: Any) -> type:
    if issubclass(kind, env_server.MCPEnvironment):
        return env_server.CallToolAction
    bases = [base for each in kind.__mro__ for base in getattr(each, "__orig_bases__", ())]
    hints = [hint for base in bases for hint in typing.get_args(base)]
    with suppress(NameError):
        hints += typing.get_type_hints(kind.step).values()
    for hint in filter(inspect.isclass, hints):
        if issubclass(hint, env_server.Action) and hint is not env_server.Action:
            return hint
    raise WrongResult("does not say which action it takes. Give `step`'s action a type hint, or name the server's app")


async def exchange(channel: Channel, kind: str, data: Any) -> dict[str, Any]:
    await channel.send(json.dumps({"type": kind, "data": data}))
    return json.loads(await channel.receive())
