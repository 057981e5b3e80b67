"""A rank's servers. One worker holds them all, so each runs once, and its guard ends them however the run ends."""

import hashlib
import json
import os
import pickle
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

from truestep.environments.described import Description
from truestep.environments.host import Functions, Host, Work
from truestep.environments.jobs import Job
from truestep.environments.mcp.config import McpConfig
from truestep.environments.replies import tool_reply
from truestep.environments.workers import Pool
from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.rewards.results import Failure
from truestep.system.signals import result_of

_SECONDS_TO_END = 30  # of a session that is lost, or that never opened


class Servers:
    def __init__(self, configs: Sequence[McpConfig], seconds: float, reply_limit: int) -> None:
        """`seconds` are for one call."""
        _check_can_start(configs)
        self._tools: dict[str, tuple[int, Description]] = {}  # by the model's name for it
        self.fingerprints: dict[str, str] = {}
        # A connection keeps its own deadlines: to open, to call, and to find out whether a silent server lives.
        self._seconds = 4 * (max(config.start_timeout for config in configs) + seconds + _SECONDS_TO_END)
        self._pool = Pool(pickle.dumps(partial(_Host, list(configs), seconds, reply_limit)), most=1)
        try:
            lists = [self._pool.submit(Job(_Host.list_tools, (at,), self._seconds)) for at in range(len(configs))]
            for index, (config, listed) in enumerate(zip(configs, lists, strict=True)):
                self._add(index, config, result_of(listed))
        except BaseException:
            self.close()
            raise

    def __contains__(self, name: str) -> bool:
        return name in self._tools

    @property
    def descriptions(self) -> list[Description]:
        return [replace(tool, name=name) for name, (_, tool) in self._tools.items()]

    def call(self, name: str, arguments: Mapping[str, Any]) -> Future[Any]:
        """Its result is a `Reply` or a `Failure`."""
        return self._pool.submit(Job(_Host.call, (*self._tools[name], name, arguments), self._seconds))

    def close(self) -> None:
        self._pool.close()

    def _add(self, index: int, config: McpConfig, listed: list[Description] | Failure) -> None:
        key = _key(index)
        if isinstance(listed, Failure):
            raise UserError(f"{key} {listed.summary}\n{listed.traceback}".rstrip())
        offered = {tool.name: tool for tool in sorted(listed, key=lambda tool: tool.name)}  # their order may vary
        if not offered:
            raise UserError(f"{key} has no tools. Remove it: a server's resources and prompts are not used.")
        if unknown := [name for name in config.tools if name not in offered]:
            hint = did_you_mean(unknown[0], list(offered))
            raise UserError(f"{key}.tools: the server has no '{unknown[0]}'.{hint} It has {', '.join(offered)}.")
        chosen = [offered[name] for name in dict.fromkeys(config.tools or offered)]
        for tool in chosen:
            if (name := config.prefix + tool.name) in self._tools:
                raise UserError(
                    f"{key} and {_key(self._tools[name][0])} both have a tool '{name}'. Give one of them a prefix, "
                    "or choose its tools."
                )
            self._tools[name] = index, tool
        text = json.dumps([tool.schema for tool in chosen], sort_keys=True)
        self.fingerprints[f"{key}.tools reads the server's list"] = hashlib.sha256(text.encode()).hexdigest()


class _Host(Host):
    def __init__(self, configs: Sequence[McpConfig], seconds: float, reply_limit: int) -> None:
        from truestep.environments.mcp.connection import Connection  # the SDK, which the trainer does without

        super().__init__(Functions({}, {}), reply_limit)
        self._connections = [Connection(config, _key(index), seconds) for index, config in enumerate(configs)]
        self._built += self._connections  # and so closed at the end

    def list_tools(self, index: int) -> Work:
        return Work(self._connections[index].describe, lambda listed: listed)

    def call(self, index: int, tool: Description, name: str, arguments: Mapping[str, Any]) -> Work:
        def read(result: Any) -> Any:
            return result if isinstance(result, Failure) else tool_reply(name, self._reply_limit, result)

        return Work(partial(self._connections[index].call, tool, arguments), read)


def _key(index: int) -> str:
    return f"environment.mcp.{index}"


def _check_can_start(configs: Sequence[McpConfig]) -> None:
    version = next((found.version for found in metadata.distributions(name="mcp")), None)
    if not version or not version.startswith("2."):
        has = f", and this is {version}" if version else ""
        remedy = "In a clone, run: pip install '.[mcp]'"
        raise UserError(f"environment.mcp needs version 2 of the package mcp{has}. {remedy}")
    for index, config in enumerate(configs):
        if missing := [name for name in config.variables if name not in os.environ]:
            raise UserError(
                f"{_key(index)}: the variable {missing[0]} is not set. Export it, and on a Ray cluster name it in "
                "TRUESTEP_FORWARD."
            )
