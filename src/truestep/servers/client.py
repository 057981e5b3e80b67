"""HTTP calls to vLLM servers, many at once, on a thread of their own so that the loop goes on meanwhile."""

import asyncio
import contextlib
import os
import re
import resource
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import httpx

from truestep.system.signals import result_of

T = TypeVar("T")

_REQUESTS_PER_SERVER = 256
_PAUSES = (0.2, 1.0)  # seconds before each further try of a request
_SECONDS_FOR_HEALTH = 5
_LOOKS_PER_TIMEOUT = 10
_WANTED_FILES = 2**16
_TOKEN_COUNTS = re.compile(r"^vllm:(?:generation|prompt)_tokens_total\b.*", re.MULTILINE)


class ServerFault(Exception):
    """The server is at fault, and a restart or fresh weights may cure it. The message goes on from its address."""


class Refused(Exception):
    """The server understood a request and declines it, so asking again would not help."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Client:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._last_sign_of_life: dict[str, float] = {}
        self._last_look: dict[str, float] = {}
        self._token_counts: dict[str, list[str]] = {}
        self._sockets = asyncio.Semaphore(_allow_open_files() // 2)
        self._slots: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_REQUESTS_PER_SERVER))
        key = os.environ.get("VLLM_API_KEY")
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,
            # With no connection kept, a broken one always means a broken server.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy for the internet does not reach a cluster's nodes
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="truestep-vllm", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        if not self._loop.is_closed():
            self.start(self._cancel_all()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def get(self, url: str, route: str) -> Any:
        return _content(await self._timed(url, self._exchange("GET", url + route, None)), route)

    async def post(self, url: str, route: str, body: Any = None) -> Any:
        return _content(await self._timed(url, self._exchange("POST", url + route, body)), route)

    async def generate(self, url: str, body: dict[str, Any], is_withdrawn: Callable[[], bool] = bool) -> Any:
        """Only this is tried again, since it changes nothing on the server. Only this queues, so a pause never does."""

        async def attempt() -> httpx.Response:
            async with self._slots[url]:
                if is_withdrawn():
                    raise ServerFault("was not asked")
                return await self._exchange("POST", url + route, body)

        route = "/inference/v1/generate"
        response = await self._timed(url, attempt())
        for pause in _PAUSES:
            if _is_passing(response) and not is_withdrawn():
                await asyncio.sleep(pause)
                response = await self._timed(url, attempt())
        return _content(response, route)

    def healthy(self, urls: list[str]) -> list[str]:
        futures = [self.start(self._is_healthy(url)) for url in urls]
        return [url for url, future in zip(urls, futures, strict=True) if result_of(future)]

    async def _is_healthy(self, url: str) -> bool:
        try:
            return (await self._http.get(f"{url}/health", timeout=_SECONDS_FOR_HEALTH)).is_success
        except httpx.HTTPError:
            return False

    async def _exchange(self, method: str, address: str, body: Any) -> httpx.Response:
        async with self._sockets:
            return await self._http.request(method, address, json=body)

    async def _timed(self, url: str, exchange: Coroutine[Any, Any, httpx.Response]) -> httpx.Response:
        """A request may queue behind others for any time, so it is the server's idleness that is timed."""
        start, task = time.monotonic(), asyncio.ensure_future(exchange)
        try:
            while not task.done():
                left = max(start, self._last_sign_of_life.get(url, start)) + self._timeout - time.monotonic()
                if left <= 0:
                    raise ServerFault(f"answered nothing for {self._timeout:g} s")
                await asyncio.wait([task], timeout=min(left, self._timeout / _LOOKS_PER_TIMEOUT))
                if not task.done():
                    await self._look_for_progress(url)
            response = task.result()
        except httpx.HTTPError as error:
            raise ServerFault(f"cannot be reached ({str(error).rstrip('.') or type(error).__name__})") from error
        finally:
            task.cancel()
        self._last_sign_of_life[url] = time.monotonic()
        return response

    async def _look_for_progress(self, url: str) -> None:
        """Long completions may all outlast the time-out, while the server's counts of tokens show it at work."""
        pause = self._timeout / _LOOKS_PER_TIMEOUT
        if time.monotonic() - self._last_look.get(url, 0) < pause:
            return
        self._last_look[url] = time.monotonic()
        with contextlib.suppress(httpx.HTTPError):
            page = await self._http.get(f"{url}/metrics", timeout=min(pause, _SECONDS_FOR_HEALTH))
            counts = _TOKEN_COUNTS.findall(page.text)
            if counts != self._token_counts.get(url, counts):
                self._last_sign_of_life[url] = time.monotonic()
            self._token_counts[url] = counts

    async def _cancel_all(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._http.aclose()


def _allow_open_files() -> int:
    """Each request has a socket, and the usual limit of 1,024 would not cover four servers. Returns the limit."""
    soft, hard = (
        _WANTED_FILES if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < (wanted := min(hard, _WANTED_FILES)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            return wanted
    return soft


def _is_passing(response: httpx.Response) -> bool:
    return response.is_server_error or response.status_code in (408, 429)


def _content(response: httpx.Response, route: str) -> Any:
    if response.is_success:
        try:
            return response.json() if "json" in response.headers.get("content-type", "") else {}
        except ValueError as error:
            raise ServerFault(f"answered {route} with broken JSON") from error
    reason = f"answered {route.partition('?')[0]} with {response.status_code} ({_message(response)})"
    raise ServerFault(reason) if _is_passing(response) else Refused(response.status_code, reason)


def _message(response: httpx.Response) -> str:
    try:
        message = response.json()
        for key in ("error", "message", "detail"):
            message = message.get(key, message) if isinstance(message, dict) else message
    except ValueError:
        message = response.text
    return " ".join(str(message).split())[:500].rstrip(".") or "no message"
