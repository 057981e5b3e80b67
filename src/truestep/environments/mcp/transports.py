"""How one server is reached: its process or its URL, with the recipe's `${NAME}` filled in."""

import os
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TextIO
from urllib.parse import urlsplit

import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from truestep.environments.mcp.config import SECRET_NAME, VARIABLE, McpConfig
from truestep.system.addresses import is_loopback

_LAST_BYTES = 4000
_SHORTEST_SECRET = 6  # a shorter value would be found in other words


class Transport:
    def __init__(self, config: McpConfig) -> None:
        self._config = config
        self._stderr = b""
        self.status = 0  # of the last request that was turned down

    @property
    def last_words(self) -> str:
        return self.hidden(self._stderr.decode(errors="replace").strip())

    def hidden(self, text: str, only_secrets: bool = False) -> str:
        """With each variable's name in place of its value. A tool's reply may need the value of such as `HOME`."""
        for name in self._config.variables:
            is_secret = SECRET_NAME.search(name) or f"${{{name}}}" in str(self._config.headers)
            if len(value := os.environ[name].strip()) >= _SHORTEST_SECRET and (is_secret or not only_secrets):
                text = text.replace(value, f"${{{name}}}")
        return text

    def open(self) -> Any:
        self._stderr, self.status = b"", 0
        return self._over_http(_filled(self._config.url)) if self._config.url else self._over_stdio()

    @asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Any]:
        words = [os.path.expanduser(_filled(word)) for word in self._config.words]
        if words[0] in ("python", "python3"):  # also where the environment is not activated
            words[0] = sys.executable
        elif words[0].endswith(".py") and os.path.isfile(os.path.join(self._config.cwd or "", words[0])):
            words.insert(0, sys.executable)
        path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
        env = {"PATH": path} | {name: _filled(value) for name, value in self._config.env.items()}
        server = StdioServerParameters(
            command=words[0], args=words[1:], env=env, cwd=self._config.cwd, encoding_error_handler="replace"
        )
        with self._keeping_last_words() as stderr:
            async with stdio_client(server, errlog=stderr) as streams:
                yield streams

    @asynccontextmanager
    async def _over_http(self, url: str) -> AsyncIterator[Any]:
        async def note(response: httpx2.Response) -> None:
            if response.status_code >= 300 and response.request.method != "DELETE":
                self.status = response.status_code

        def client(**_: Any) -> httpx2.AsyncClient:
            return httpx2.AsyncClient(
                headers={name: _filled(value).strip() for name, value in self._config.headers.items()},
                timeout=None,  # each call has its own deadline
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),  # an idle one may just close
                follow_redirects=not self._config.headers,  # which would take them along
                trust_env=not is_loopback(url),
                event_hooks={"response": [note]},
            )

        if urlsplit(url).path.rstrip("/").endswith("/sse"):
            async with sse_client(url, httpx_client_factory=client) as streams:  # type: ignore[arg-type]
                yield streams
        else:
            async with client() as http, streamable_http_client(url, http_client=http) as streams:
                yield streams

    @contextmanager
    def _keeping_last_words(self) -> Iterator[TextIO]:
        """A file would grow for as long as the run lasts."""
        far_end, near_end = os.pipe()

        def read() -> None:
            with open(far_end, "rb", buffering=0) as pipe:
                while more := pipe.read(_LAST_BYTES):
                    self._stderr = (self._stderr + more)[-_LAST_BYTES:]

        (reader := threading.Thread(target=read, daemon=True)).start()
        try:
            with open(near_end, "w") as stderr:
                yield stderr
        finally:
            reader.join(0.5)  # a child of the server may keep the pipe open


def _filled(text: str) -> str:
    return VARIABLE.sub(lambda found: os.environ[found[1]], text)
