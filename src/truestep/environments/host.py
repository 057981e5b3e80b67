"""Holds the user's tools and environments in the process that calls them, and says what each job is to call."""

import asyncio
import inspect
import logging
import typing
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from truestep.environments.described import DescribedTool, Description, WrongArguments
from truestep.environments.replies import tool_reply, user_reply
from truestep.records import Message
from truestep.rewards.calls import Call
from truestep.rewards.factories import without_partial
from truestep.rewards.pickling import PickledReward
from truestep.rewards.results import Logbook, WrongResult, read_batch

logger = logging.getLogger(__name__)

_CLOSERS = ("close", "aclose")


@dataclass(frozen=True)
class Work:
    call: Callable[[], Any]  # which may return an awaitable
    read: Callable[[Any], Any]  # makes plain data of its result


@dataclass(frozen=True)
class Outline:
    """All that a tool's schema is made from. A method cannot leave its process, and this can."""

    name: str
    doc: str | None
    signature: inspect.Signature

    @classmethod
    def of(cls, name: str, function: Callable[..., Any]) -> "Outline":
        signature, hints = inspect.signature(function), _hints(function)
        parameters = [
            one.replace(annotation=hints.get(key, one.empty), default=one.empty if one.default is one.empty else None)
            for key, one in signature.parameters.items()
            if key not in getattr(function, "keywords", ())
        ]
        doc = inspect.getdoc(without_partial(function))
        return cls(name, doc, inspect.Signature(parameters, return_annotation=hints.get("return", signature.empty)))


def outline_of(name: str, tool: Callable[..., Any]) -> Outline | Description:
    return tool.description if isinstance(tool, DescribedTool) else Outline.of(name, tool)


@dataclass(frozen=True)
class Kind:
    """Of environment."""

    class_name: str
    tools: list[Outline | Description]
    has_reward: bool


@dataclass(frozen=True)
class Functions:
    tools: Mapping[str, Callable[..., Any]]
    factories: Mapping[str | None, Callable[[], Any]]
    respond: Callable[..., Any] | None = None
    agent: Callable[..., Any] | None = None


class Host:
    """An instance is built when no other is free, is reset for each episode, and is closed at the end."""

    def __init__(self, functions: Functions, reply_limit: int) -> None:
        self._functions, self._reply_limit = functions, reply_limit
        self._built: list[Any] = []
        self._free: dict[str | None, list[Any]] = defaultdict(list)
        self._in_use: dict[int, tuple[str | None, Any]] = {}  # by episode
        self._rewards: dict[int, Callable[..., Any]] = {}

    @property
    def agent(self) -> Callable[..., Any] | None:
        return self._functions.agent

    def describe(self, kind: str | None) -> Work:
        def read(instance: Any) -> Kind:
            if not callable(getattr(instance, "reset", None)):
                raise WrongResult(f"gave a {type(instance).__name__}, which has no `reset`. Add `reset(self, **row)`")
            self._free[kind].append(instance)
            tools = [outline_of(name, tool) for name, tool in _tools_of(instance)]
            return Kind(type(instance).__name__, tools, hasattr(instance, "get_reward"))

        return Work(partial(self._build, kind), read)

    def reset(self, episode: int, kind: str | None, row: Mapping[str, Any]) -> Work:
        def call() -> Any:
            instance = self._free[kind].pop() if self._free[kind] else self._build(kind)
            self._in_use[episode] = kind, instance
            return instance.reset(**_taken_by(instance.reset, row))

        return Work(call, partial(user_reply, None))

    def use_tool(self, episode: int, name: str, arguments: Mapping[str, Any]) -> Work:
        tool = self._functions.tools.get(name) or dict(_tools_of(self._in_use[episode][1]))[name]
        checked = arguments if isinstance(tool, DescribedTool) else _checked(tool, arguments)
        return Work(partial(tool, **checked), partial(tool_reply, name, self._reply_limit))

    def respond(self, messages: list[Message], columns: Mapping[str, Any]) -> Work:
        respond = self._functions.respond
        assert respond
        named = {name: value for name, value in _taken_by(respond, columns).items() if name != _first_name(respond)}
        return Work(partial(respond, messages, **named), partial(user_reply, self._reply_limit))

    def score(self, episodes: Sequence[int], reward: Callable[..., Any] | PickledReward, call: Call) -> Work:
        if call.reward not in self._rewards:
            self._rewards[call.reward] = reward.load() if isinstance(reward, PickledReward) else reward
        logbook = Logbook()
        added = {name: getattr(logbook, name) for name in call.loggers}
        added["environments"] = [self._in_use[episode][1] for episode in episodes]
        read = partial(read_batch, count=len(episodes), logbook=logbook)
        return Work(partial(self._rewards[call.reward], **call.arguments | added), read)

    def release(self, episodes: Sequence[int], failed: Collection[int]) -> Work:
        """An instance whose episode failed may be in any state, so it is closed and not used again."""
        spent: list[Any] = []
        for episode in filter(self._in_use.__contains__, episodes):
            kind, instance = self._in_use.pop(episode)
            (spent if episode in failed else self._free[kind]).append(instance)
        return Work(partial(self._close, spent), bool)

    def instance(self, episode: int) -> Any:
        return self._in_use[episode][1]

    def take_back(self, episodes: Sequence[int]) -> list[Any]:
        """In place of `release`, for a caller that reads their instances before it plays again."""
        taken = [self._in_use.pop(episode) for episode in episodes]
        for kind, instance in reversed(taken):
            self._free[kind].append(instance)
        return [instance for _, instance in taken]

    def close(self) -> Work:
        return Work(partial(self._close, [*self._built, self.agent]), bool)

    def _build(self, kind: str | None) -> Any:
        self._built.append(self._functions.factories[kind]())
        return self._built[-1]

    def _close(self, instances: Sequence[Any]) -> Awaitable[None] | None:
        waiting = []
        for instance in instances:
            self._built = [other for other in self._built if other is not instance]
            try:
                closer: Any = next((getattr(instance, name) for name in _CLOSERS if _closes(instance, name)), tuple)
                waiting += [result] if inspect.isawaitable(result := closer()) else []
            except Exception as error:
                _warn_of_closing(error)
        return _await_closings(waiting) if waiting else None


def own_reward(environments: Sequence[Any], class_name: str) -> Any:
    """`get_reward`, as a reward in TRL's form."""
    scores = [one.get_reward() if type(one).__name__ == class_name else None for one in environments]

    async def awaited() -> list[Any]:
        return [await score if inspect.isawaitable(score) else score for score in scores]

    return awaited() if any(map(inspect.isawaitable, scores)) else scores


async def _await_closings(waiting: Sequence[Awaitable[Any]]) -> None:
    for result in await asyncio.gather(*waiting, return_exceptions=True):
        if isinstance(result, Exception):
            _warn_of_closing(result)


def _warn_of_closing(error: Exception) -> None:
    logger.warning("Closing an environment raised %r.", error)


def _tools_of(instance: Any) -> list[tuple[str, Callable[..., Any]]]:
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_")]
    methods = [
        (n, getattr(instance, n)) for n in names if n not in ("reset", "get_reward") and not _closes(instance, n)
    ]
    described = inspect.getattr_static(instance, "described_tools", None) and instance.described_tools
    return methods + [(tool.description.name, tool) for tool in described or ()]


def _closes(instance: Any, name: str) -> bool:
    """A game's `close(door)` is a tool."""
    with suppress(AttributeError, TypeError):
        return name in _CLOSERS and inspect.signature(getattr(instance, name)).bind() is not None
    return False


def _taken_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _first_name(function: Callable[..., Any]) -> str:
    return next(iter(inspect.signature(function).parameters))


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    inner = without_partial(function)
    return typing.get_type_hints(inner if inspect.isroutine(inner) else type(inner).__call__)


def _checked(tool: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Cast to the tool's types, as "7" for an int. What a `partial` has set is not the model's to change."""
    try:
        Outline.of("", tool).signature.bind(**arguments)
    except TypeError as error:
        raise WrongArguments(str(error)) from None
    cast, hints = dict(arguments), _hints(tool)
    for name in cast.keys() & hints.keys():
        try:
            with suppress(PydanticUserError):  # a type that it cannot check
                adapter = TypeAdapter(hints[name], config=ConfigDict(coerce_numbers_to_str=True))
                if cast[name] is not None or inspect.signature(tool).parameters[name].default is not None:
                    cast[name] = adapter.validate_python(cast[name])
        except ValidationError as error:
            raise WrongArguments(f"argument '{name}': {error.errors()[0]['msg']}") from None
    return cast
