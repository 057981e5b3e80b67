"""In the trainer: where a recipe's environment is, and how the model acts in it."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from truestep.environments.described import Description
from truestep.environments.jobs import Job
from truestep.environments.openenv.config import OpenEnvConfig
from truestep.environments.openenv.servers import Local, Remote, Server
from truestep.environments.openenv.session import Full, Offer, describe
from truestep.environments.workers import Workers
from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.plugins import import_extra, load_function
from truestep.rewards.pickling import pickle_together
from truestep.rewards.results import Failure
from truestep.system.signals import result_of

KEY = "environment.openenv.server"
_SHARE_FOR_WAITING = 0.8  # of a job's time, so that a full server is told from a silent one


@dataclass(frozen=True)
class Game:
    config: OpenEnvConfig
    server: Server
    tools: dict[str, Description]
    is_mcp: bool
    patience: float  # seconds for a place on the server

    def action(self, tool: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        checked = self.tools[tool].checked(arguments)
        return {"type": "call_tool", "tool_name": tool, "arguments": checked} if self.is_mcp else checked


def open_game(config: OpenEnvConfig, server: Server, workers: Workers, timeout: float) -> Game:
    patience = _SHARE_FOR_WAITING * timeout
    offer = result_of(workers.submit(Job(describe, (server, patience), timeout)))
    if isinstance(offer, Full):
        raise UserError(f"{KEY} {no_room(offer, patience)}.")
    if isinstance(offer, Failure):
        remedy = "" if offer.kind == "misuse" else f" {_remedy(config)}"
        details = "" if config.url else offer.traceback
        raise UserError(f"{KEY}: {config.url or 'it'} {offer.summary.rstrip('.')}.{remedy}\n{details}".rstrip())
    tools = {tool.name: tool for tool in _tools(offer, config.text_field)}
    return Game(config, server, tools, offer.tools is not None, patience)


def server_of(config: OpenEnvConfig) -> Server:
    """Before any worker starts, as those inherit the variables."""
    if config.url:
        import_extra("environment.openenv", "websockets.asyncio.client", "openenv")
        return Remote(config.url)
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    os.environ.setdefault("FASTMCP_CHECK_FOR_UPDATES", "off")
    import_extra("environment.openenv", "openenv", "openenv")
    load_function(config.server, KEY, {})
    return Local(uuid.uuid4().hex, pickle_together([config.server]))


def no_room(full: Full, patience: float) -> str:
    return (
        f"found no room for {patience:g} s: all {full.most} of the server's sessions are taken. Other clients, "
        "other ranks and episodes that are sampled ahead count. Raise its max_concurrent_envs, or environment.timeout"
    )


def _remedy(config: OpenEnvConfig) -> str:
    return "Start an OpenEnv server there, or correct the URL." if config.url else "Fix that first."


def _tools(offer: Offer, text_field: str | None) -> list[Description]:
    key = "environment.openenv.text_field"
    if offer.tools is not None:
        if text_field:
            raise UserError(f"{key}: this environment offers MCP tools, and takes no other action. Remove the key.")
        if not offer.tools:
            raise UserError(f"{KEY}: it offers neither an action nor a tool. Give its server an action's class.")
        return [Description(tool["name"], tool["description"], tool["input_schema"]) for tool in offer.tools]
    schema = dict(offer.action)
    fields = schema["properties"] = {name: one for name, one in schema["properties"].items() if name != "metadata"}
    if not text_field:
        text = schema.pop("description", "Takes an action.")
        return [Description("step", text, schema)]
    if text_field not in fields:
        raise UserError(
            f"{key}: the action has no field '{text_field}'.{did_you_mean(text_field, list(fields))} "
            f"Name one of {', '.join(fields)}."
        )
    if others := [name for name in schema.get("required", ()) if name != text_field]:
        raise UserError(
            f"{key}: the action also needs {', '.join(others)}. Remove the key, and the model calls a tool."
        )
    return []
