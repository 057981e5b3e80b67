"""The chat endpoint of one rank. It listens on loopback, and hands each request to the episode whose key it bears."""

import asyncio
import json
import logging
import resource
import socket
import threading
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from truestep.environments.agent import completions
from truestep.environments.agent.chats import Refusal, read_chat
from truestep.environments.agent.line import Line, dead_key
from truestep.system.addresses import LOOPBACK, bypass_proxies_on_loopback

logger = logging.getLogger(__name__)

MODEL = "policy"
MAX_BODY_BYTES = 64 * 2**20
_FILES_PER_EPISODE = 8
_HEADERS = {"connection": "close"}  # agents seldom close their clients, whose idle connections would pile up


class Endpoint:
    def __init__(self, concurrency: int) -> None:
        """Workers that start after it inherit what it sets for this process."""
        bypass_proxies_on_loopback()
        _allow_open_files(1024 + _FILES_PER_EPISODE * concurrency)
        self._lines: dict[str, Line] = {}
        self._warned: set[str] = set()
        routes = [Route("/v1/chat/completions", self._complete, methods=["POST"]), Route("/v1/models", self._models)]
        app = Starlette(routes=routes, exception_handlers={Refusal: _refuse, HTTPException: self._refuse_route})
        quiet: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        self._server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=1, **quiet))
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._thread: threading.Thread | None = None
        self.url = ""

    def open_line(self, seconds: float | None) -> Line:
        """It listens from the first episode on."""
        loop = self._runner.get_loop()
        if not self._thread:
            listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
            self.url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1"
            self._thread = threading.Thread(target=self._serve, args=[listener], name="truestep-endpoint", daemon=True)
            self._thread.start()
        line = Line(loop, seconds)
        self._lines[line.key] = line
        return line

    def close_line(self, line: Line) -> None:
        if self._lines.pop(line.key, None):
            line.close()

    def close(self) -> None:
        for line in list(self._lines.values()):
            self.close_line(line)
        self._server.should_exit = True
        if self._thread:
            self._thread.join()

    def _serve(self, listener: socket.socket) -> None:
        with listener, self._runner:
            self._runner.run(self._server.serve([listener]))

    def _line_of(self, request: Request) -> Line:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (line := self._lines.get(key.strip())):
            raise dead_key()
        return line

    async def _models(self, request: Request) -> Response:
        self._line_of(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "truestep"}
        return _json({"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        line = self._line_of(request)
        try:
            chat = read_chat(body := await _body(request))
        except Refusal as refusal:
            line.post(refusal)
            raise
        for name in sorted(chat.ignored.keys() - self._warned):
            self._warned.add(name)
            logger.warning("The agent's %s is ignored: %s.", name, chat.ignored[name])
        completion = await line.ask(chat, body, request.receive)
        if not chat.streams:
            return _json(completions.whole(chat, completion))
        events = [*map(json.dumps, completions.chunks(chat, completion)), "[DONE]"]
        return Response("".join(f"data: {one}\n\n" for one in events), headers=_HEADERS, media_type="text/event-stream")

    async def _refuse_route(self, request: Request, error: Any) -> Response:
        refusal = Refusal(
            f"There is no {request.method} {request.url.path:.80}. Have the agent use OpenAI's chat completions, at "
            "base_url + /chat/completions.",
            "unknown_url",
            error.status_code,
        )
        with suppress(Refusal):
            self._line_of(request).post(refusal)
        return await _refuse(request, refusal)


async def _body(request: Request) -> bytes:
    """One that is too large is read to its end and dropped, or its client would see a broken connection, and retry."""
    body, size = bytearray(), 0
    try:
        async for piece in request.stream():
            if (size := size + len(piece)) <= MAX_BODY_BYTES:
                body += piece
    except ClientDisconnect:
        raise Refusal("The request broke off.") from None
    if size > MAX_BODY_BYTES:
        raise Refusal(f"The request has more than {MAX_BODY_BYTES:,} bytes. Shorten it.", "request_too_large", 413)
    return bytes(body)


async def _refuse(request: Request, refusal: Any) -> Response:
    error = {"message": str(refusal), "type": "invalid_request_error", "param": None, "code": refusal.code}
    return _json({"error": error}, refusal.status)


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, _HEADERS, "application/json")


def _allow_open_files(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
