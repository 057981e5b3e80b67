"""In a worker: one episode's session, and the jobs that take it forward."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from truestep.environments.described import WrongArguments
from truestep.environments.host import Host, Work
from truestep.environments.openenv.observations import shown, shown_result
from truestep.environments.openenv.servers import Channel, Server, exchange
from truestep.environments.replies import Reply, tool_reply, user_reply
from truestep.records import Observation
from truestep.rewards.results import Failure

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_MISTAKES = ("invalid_args", "tool_not_found")
_SECONDS_BETWEEN_TRIES = 0.1
_SECONDS_TO_HANG_UP = 5


@dataclass(frozen=True)
class Full:
    """The server has no room for another session."""

    most: int | None


@dataclass(frozen=True)
class Offer:
    action: Mapping[str, Any]  # its JSON schema
    tools: list[Mapping[str, Any]] | None  # None: it has no MCP tools


class Session:
    """The instance of an episode. It has no methods but a factory's, as any other would be a tool."""

    channel: Channel | None = None

    def reset(self) -> None:
        """`begin` connects, as that may take several tries."""

    async def close(self) -> None:
        """The server hangs up once the session is gone, so that its place is then free."""
        channel, self.channel = self.channel, None
        if channel:
            with suppress(ConnectionError, TimeoutError):
                async with asyncio.timeout(_SECONDS_TO_HANG_UP):
                    await channel.send(json.dumps({"type": "close"}))
                    while True:
                        await channel.receive()
            await channel.close()


def describe(_: Host, server: Server, patience: float) -> Work:
    async def call() -> Offer | Full:
        action, session = (await server.schemas())["action"], Session()
        if action.get("title") not in _MCP_ACTIONS:
            return Offer(action, None)
        try:
            listed = await _open(session, server, "step", {"type": "list_tools"}, patience)
        finally:
            await session.close()
        return listed if isinstance(listed, Full) else Offer(action, listed["observation"]["tools"])

    return Work(call, lambda offer: offer)


def begin(
    host: Host, episode: int, server: Server, arguments: Mapping[str, Any], show: list[str] | None, patience: float
) -> Work:
    def read(answer: dict[str, Any] | Full) -> Reply | Full:
        if isinstance(answer, Full):
            return answer
        observation = answer["observation"]
        names = show and ([name for name in show if name in observation] or show)  # a step's may have more fields
        return user_reply(None, shown(observation, names) or None)

    return Work(partial(_open, host.instance(episode), server, "reset", arguments, patience), read)


def step(
    host: Host, episode: int, action: Mapping[str, Any], tool: str | None, show: list[str] | None, limit: int
) -> Work:
    """The reply is the user's if there is no `tool`."""

    async def call() -> Reply | Failure:
        try:
            answer = await exchange(host.instance(episode).channel, "step", action)
        except ConnectionError as error:
            return Failure("crash", f"lost its session on the server ({error})")
        observation = _observed(_data_of(answer), show)
        return tool_reply(tool, limit, observation) if tool else user_reply(limit, observation)

    return Work(call, lambda outcome: outcome)


def end(host: Host, episode: int) -> Work:
    return Work(host.instance(episode).close, bool)


async def _open(session: Session, server: Server, kind: str, data: Any, patience: float) -> dict[str, Any] | Full:
    """Gives the answer to its first message."""
    deadline = time.monotonic() + patience
    while True:
        session.channel = await server.connect()
        answer = await exchange(session.channel, kind, data)
        if answer["type"] != "error":
            return answer["data"]
        await session.close()
        if answer["data"].get("code") != "CAPACITY_REACHED":
            raise _fault(answer["data"])
        if time.monotonic() >= deadline:
            return Full(answer["data"].get("max_sessions"))
        await asyncio.sleep(_SECONDS_BETWEEN_TRIES)


def _data_of(answer: dict[str, Any]) -> dict[str, Any]:
    data = answer["data"]
    if answer["type"] != "error":
        return data
    if data.get("code") == "VALIDATION_ERROR" and (errors := data.get("errors")):
        place = ".".join(map(str, errors[0].get("loc", ())))
        raise WrongArguments(f"argument '{place}': {errors[0].get('msg')}")
    raise _fault(data)


def _fault(error: Mapping[str, Any]) -> RuntimeError:
    return RuntimeError(error.get("message") or error.get("code"))


def _observed(data: Mapping[str, Any], show: list[str] | None) -> Observation:
    observation, reward, done = data["observation"], data.get("reward"), data.get("done", False)
    if not {"tool_name", "result"} <= observation.keys():
        return Observation(shown(observation, show), reward, done)
    if not (error := observation.get("error")):
        return Observation(shown_result(observation["result"]), reward, done)
    if reward or done:
        return Observation(str({"error": error["message"]}), reward, done)
    raise WrongArguments(error["message"].rstrip(".")) if error.get("error_type") in _MISTAKES else _fault(error)
