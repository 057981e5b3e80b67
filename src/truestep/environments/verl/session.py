"""In a worker: what verl's tools know of one episode, and their calls."""

import inspect
import io
import pickle
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from truestep.environments.described import Description, WrongArguments
from truestep.environments.host import Host, Work
from truestep.environments.replies import Reply, tool_reply
from truestep.environments.verl.config import VerlConfig
from truestep.environments.verl.loading import entry_of, load_tools
from truestep.records import Message
from truestep.rewards.results import WrongResult


@dataclass(frozen=True)
class VerlReply(Reply):
    tool_reward: Any = None  # which is only handed to the reward function
    fields: Mapping[str, Any] | None = None  # the same


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Mapping[str, Any]
    messages: list[Message]
    turn: int
    tool_rewards: list[Any]
    reply_limit: int


class Session:
    """An instance, as a factory gives one."""

    def reset(self, verl: VerlConfig, extra_info: Any = None, images: Sequence[Any] = ()) -> None:
        self._config, self._tools = verl, load_tools(verl.tool_config_path, verl.function_tool_path)
        self._data = SimpleNamespace(  # for verl's `AgentData`, whose module imports its trainer
            request_id=uuid.uuid4().hex,
            tools_kwargs=entry_of(extra_info, "tools_kwargs") or {},
            image_data=list(images) or None,
            video_data=None,
            audio_data=None,
            metrics={},
            turn_scores=[],
            extra_fields={},
        )

    async def _call(self, call: Call) -> VerlReply:
        tool, data = self._tools[call.name], self._data
        data.messages, data.tool_rewards = call.messages, call.tool_rewards
        data.assistant_turns, data.user_turns = call.turn, call.turn - 1
        response, reward, _ = await self._execute(tool, _description(tool).checked(call.arguments))
        if response.video:
            raise WrongResult("returned a video, which verl does not take either. Return text or images")
        images = [image for image in response.image or () if image is not None]
        data.image_data = [*(data.image_data or ()), *images] or None
        text = _cut(response.text or "", call.reply_limit, self._config.tool_response_truncate_side)
        parts = [{"type": "image", "image": image} for image in images] + [{"type": "text", "text": text}] * bool(text)
        reply = tool_reply(call.name, 0, parts if images else text)
        fields = _plain(data.extra_fields | {"turn_scores": data.turn_scores})
        return VerlReply(reply.messages, reply.images, tool_reward=reward and float(reward), fields=fields)

    async def _execute(self, tool: Any, arguments: dict[str, Any]) -> Any:
        from verl.tools.function_tool import FunctionTool, normalize_function_tool_return

        if isinstance(tool, FunctionTool):
            try:
                inspect.signature(tool.fn).bind(**arguments)
            except TypeError as error:
                raise WrongArguments(str(error)) from None
            return normalize_function_tool_return(await tool.call(arguments))
        settings = entry_of(entry_of(self._data.tools_kwargs, tool.name), "create_kwargs")
        instance, _ = await tool.create(create_kwargs=settings or {})
        try:
            return await tool.execute(instance, arguments, agent_data=self._data)
        finally:
            if instance:
                await tool.release(instance)


def list_tools(host: Host, config: VerlConfig) -> Work:
    load = partial(load_tools, config.tool_config_path, config.function_tool_path)
    return Work(load, lambda tools: list(map(_description, tools.values())))


def use_tool(host: Host, episode: int, call: Call) -> Work:
    return Work(partial(host.instance(episode)._call, call), lambda reply: reply)


def _description(tool: Any) -> Description:
    function = tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True)["function"]
    return Description(tool.name, function["description"], function.get("parameters", {}))


def _plain(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, without what a tool keeps there for itself and only this process could load."""
    kept = {}
    for name, value in fields.items():
        with suppress(Exception):
            kept[name] = _DataOnly(io.BytesIO(pickle.dumps(value))).load()
    return kept


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in (*sys.stdlib_module_names, "numpy", "PIL"):
            raise pickle.UnpicklingError(module)
        return super().find_class(module, name)


def _cut(text: str, limit: int, side: str) -> str:
    if len(text) <= limit:
        return text
    if side == "middle":
        return f"{text[: limit // 2]}...(truncated)...{text[len(text) - limit // 2 :]}"
    return f"(truncated)...{text[-limit:]}" if side == "left" else f"{text[:limit]}...(truncated)"
