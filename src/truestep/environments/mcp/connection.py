"""In a worker: one server's session, which is opened again if it is lost, and its calls."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from typing import Any

from mcp import Client, MCPError

from truestep.environments.described import Description, WrongArguments
from truestep.environments.jobs import Raised
from truestep.environments.mcp.config import McpConfig
from truestep.environments.mcp.content import content_of, violation
from truestep.environments.mcp.transports import Transport
from truestep.messages import summary
from truestep.rewards.results import Failure, timed_out

logging.getLogger("mcp").addHandler(logging.NullHandler())  # or it prints a traceback for each stray line of a server

_MOST_PAGES = 1000
_SECONDS_TO_ANSWER = 10  # at least, for a server to show that it lives
_PAUSE_SECONDS = 0.5  # between tries of a URL


class _Session:
    """The SDK's client has to be entered and left by one task."""

    def __init__(self, transport: Transport) -> None:
        self.tools: list[Description] = []
        self.client: Client
        self.is_open, self._leave = asyncio.Event(), asyncio.Event()
        self._task = asyncio.create_task(self._hold(transport))

    async def wait_for(self, awaitable: Awaitable[Any], seconds: float) -> Any:
        waiting = asyncio.ensure_future(awaitable)
        try:
            done, _ = await asyncio.wait([waiting, self._task], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
        if waiting in done:
            return waiting.result()
        if not done:
            raise TimeoutError
        raise (None if self._task.cancelled() else self._task.result()) or ConnectionError("Connection closed")

    async def end(self) -> None:
        self._leave.set()
        if not self.is_open.is_set():
            self._task.cancel()
        await asyncio.wait([self._task], timeout=10)
        self._task.cancel()

    async def _hold(self, transport: Transport) -> BaseException | None:
        try:
            async with Client(transport.open(), cache=None) as self.client:
                self.tools = await _listed(self.client)
                self.is_open.set()
                await self._leave.wait()
        except Exception as error:
            return _innermost(error)
        return None


class Connection:
    def __init__(self, config: McpConfig, key: str, seconds: float) -> None:
        """`seconds` are for one call."""
        self._config, self._key, self._seconds = config, key, seconds
        self._transport, self._lock = Transport(config), asyncio.Lock()
        self._session: _Session | None = None
        self._loss: Failure | None = None  # of the last session
        self._refusal: Failure | None = None  # why there will be no other

    async def describe(self) -> list[Description] | Failure:
        session = await self._opened(is_patient=False)
        return session if isinstance(session, Failure) else session.tools

    async def call(self, tool: Description, arguments: Mapping[str, Any]) -> Any:
        """The reply's content, or a `Failure`. An episode is never told of a server that went away."""
        checked = tool.checked(arguments)
        if isinstance(session := await self._opened(is_patient=True), Failure):
            return Failure("misuse", f"lost its server for good: {self._key} {session.summary}\n{session.traceback}")
        try:
            result = await session.wait_for(session.client.call_tool(tool.name, checked), self._seconds)
        except Exception as error:
            if not await self._answers(session):
                return await self._lose(session, error)
            if isinstance(error, TimeoutError):
                return timed_out(self._seconds)
            return self._error(tool, checked, error.message if isinstance(error, MCPError) else summary(error))
        content = content_of(result, lambda text: self._transport.hidden(text, only_secrets=True))
        if result.is_error:
            text = content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
            return self._error(tool, checked, text or "The tool failed.")
        return content

    async def aclose(self) -> None:
        if self._session:
            await self._session.end()

    def _error(self, tool: Description, arguments: Mapping[str, Any], text: str) -> Failure:
        """Servers report wrong arguments as they do their own faults, which only the schema tells apart."""
        if problem := violation(tool, arguments):
            raise WrongArguments(problem)
        text = self._transport.hidden(text, only_secrets=True)
        first_line = text.strip().partition("\n")[0][:300]
        return Raised("error", f"answered with an error: {first_line}", self._last_words, message=text[:100_000])

    async def _answers(self, session: _Session) -> bool:
        with suppress(Exception):
            await session.wait_for(session.client.list_tools(), max(self._seconds, _SECONDS_TO_ANSWER))
            return True
        return False

    async def _lose(self, session: _Session, error: Exception) -> Failure:
        async with self._lock:
            if session is self._session:
                self._session = None
                await session.end()
                how = "stopped answering" if isinstance(error, TimeoutError) else f"went away ({self._cause(error)})"
                self._loss = Failure("crash", f"lost its server: {self._key} {how}", self._last_words)
        assert self._loss
        return self._loss

    async def _opened(self, is_patient: bool) -> _Session | Failure:
        """`is_patient`: a URL's server may be starting again."""
        async with self._lock:
            deadline = time.monotonic() + self._config.start_timeout
            while not (self._session or self._refusal):
                self._session = session = _Session(self._transport)
                try:
                    await session.wait_for(session.is_open.wait(), deadline - time.monotonic())
                except Exception as error:
                    self._session = None
                    await session.end()
                    if is_patient and self._config.url and time.monotonic() + 2 * _PAUSE_SECONDS < deadline:
                        await asyncio.sleep(_PAUSE_SECONDS)
                    else:
                        self._refusal = Failure("error", self._why_not(error), self._last_words)
            return self._session or self._refusal  # type: ignore[return-value]

    def _why_not(self, error: Exception) -> str:
        config, cause = self._config, self._cause(error)
        if isinstance(error, TimeoutError):
            slow = f"did not list its tools in {config.start_timeout:g} s. Raise its start_timeout"
            return f"{slow}, or check its url." if config.url else f"{slow}, and check that it serves on stdio."
        if config.url and self._transport.status in (401, 403):
            return f"answered with status {self._transport.status}. Give it what it needs in its headers."
        if config.url:
            status = f"status {self._transport.status}" if self._transport.status else cause
            return f"cannot be reached at {config.url} ({status}). Start it, or check its url, such as for a /mcp."
        if isinstance(error, OSError):
            return f"cannot be started ({cause}). Correct its command, which is run without a shell, or its cwd."
        return f"ended before it listed its tools ({cause}). Try its command by hand, in {config.cwd or '.'}."

    def _cause(self, error: BaseException) -> str:
        cause = error.message if isinstance(error, MCPError) else summary(error)
        return self._transport.hidden(cause).rstrip(".")

    @property
    def _last_words(self) -> str:
        return f"The end of its stderr:\n{words}" if (words := self._transport.last_words) else ""


async def _listed(client: Client) -> list[Description]:
    tools, cursor = [], None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += [
            Description(one.name, (one.description or one.title or "").strip(), one.input_schema) for one in page.tools
        ]
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools has over {_MOST_PAGES} pages")


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
