"""A recipe's environment: its functions, the schemas of its tools, and the workers that run them."""

import inspect
import pickle
from asyncio import AbstractEventLoop
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from truestep.config import Function
from truestep.data.images import open_image
from truestep.data.names import by_folded, fold
from truestep.data.tool_prompts import Schema, ToolPrompt
from truestep.environments.agent import open_endpoint
from truestep.environments.config import EnvironmentConfig, factory_key
from truestep.environments.described import Description
from truestep.environments.host import Functions, Host, Kind, Outline, outline_of, own_reward
from truestep.environments.jobs import Job
from truestep.environments.mcp.servers import Servers
from truestep.environments.openenv.game import Game, open_game, server_of
from truestep.environments.openenv.servers import Server
from truestep.environments.verifiers.agent import as_agent
from truestep.environments.verl.tools import chosen_for, describe_tools
from truestep.environments.workers import IN_PROCESS_REMEDY, InProcess, Pool, Seat, Workers
from truestep.errors import UserError
from truestep.messages import did_you_mean, summary
from truestep.plugins import load_function
from truestep.records import Row
from truestep.rewards.config import RewardConfig
from truestep.rewards.factories import without_partial
from truestep.rewards.pickling import pickle_together
from truestep.rewards.results import Failure
from truestep.system.signals import result_of

_ROUTING_COLUMN = "environment"


class Environment:
    def __init__(self, config: EnvironmentConfig, follows_trl: bool = False) -> None:
        """As in TRL, a malformed call or the last turn's gets no answer, and instances wait for `take_back`."""
        self.config, self.follows_trl = config, follows_trl
        config = config.model_copy(update={"agent": as_agent(config.verifiers)}) if config.verifiers else config
        loaded = {key: _load(spec, key) for key, spec in config.functions.items()}
        tools = [(key, loaded[key]) for key in loaded if key.startswith("environment.tools")]
        plain = [_outline(key, spec, tool) for spec, (key, tool) in zip(config.tools, tools, strict=True)]
        self._tools: dict[str | None, list[Schema]] = {None: _schemas(plain, "environment.tools")}
        self._rewarding: list[str] = []
        if config.respond and not inspect.signature(loaded["environment.respond"]).parameters:
            raise UserError("environment.respond: write the function as `def respond(messages, **columns)`.")
        server = server_of(config.openenv) if config.openenv else None
        self.openenv: Game | None = None
        self.endpoint = open_endpoint(loaded["environment.agent"], config.concurrency) if config.agent else None
        self.workers = _start(config, [outline.name for outline in plain], list(loaded.values()))
        self._servers: Servers | None = None
        self.verl_tools: list[str] = []
        try:
            self._gather_tools(plain, server)
        except BaseException:
            self.close()
            raise

    def _gather_tools(self, shared: list[Outline | Description], server: Server | None) -> None:
        """Those that only a worker or a server can tell. Each source's are checked under its own key."""
        config = self.config
        if config.verl:
            described = describe_tools(config.verl, self.workers, config.timeout)
            shared, self.verl_tools = [*described, *shared], [tool.name for tool in described]
            self._tools[None] = _schemas(shared, "environment.verl")
        if config.mcp:
            self._servers = Servers(config.mcp, config.timeout, config.max_reply_characters)
            shared = [*shared, *self._servers.descriptions]
            self._tools[None] = _schemas(shared, "environment.mcp")
        for name in config.factories:
            kind = self._describe(name)
            self._tools[name] = _schemas([*shared, *kind.tools], factory_key(name))
            self._rewarding += [kind.class_name] if kind.has_reward else []
        if config.openenv and server:
            self.openenv = open_game(config.openenv, server, self.workers, config.timeout)
            self._tools[None] = _schemas([*shared, *self.openenv.tools.values()], "environment.openenv")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self.endpoint:
            self.endpoint.close()
        try:
            self.workers.close()
        finally:
            if self._servers:
                self._servers.close()

    def submit(self, job: Job, seat: Seat | None) -> Future[Any]:
        """Its result is the job's, or a `Failure`."""
        if self._servers and job.method is Host.use_tool and job.arguments[1] in self._servers:
            return self._servers.call(*job.arguments[1:])
        return self.workers.submit(job, seat)

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of what only a running server tells."""
        return self._servers.fingerprints if self._servers else {}

    @property
    def loop(self) -> AbstractEventLoop:
        """That its async functions run on, in this process."""
        assert isinstance(self.workers, InProcess)
        return self.workers.loop

    def take_back(self, episodes: Sequence[int]) -> list[Any]:
        """Their instances, if there is a factory."""
        assert isinstance(self.workers, InProcess)
        return self.workers.host.take_back(episodes if self.config.factory else ())

    @property
    def rewards(self) -> list[RewardConfig]:
        """One for each class that has `get_reward`, named after it."""
        names = dict.fromkeys(self._rewarding)
        return [
            RewardConfig(fn=own_reward, name=n, kwargs={"class_name": n}, timeout=self.config.timeout) for n in names
        ]

    @property
    def tool_names(self) -> list[str]:
        return list(dict.fromkeys(tool["function"]["name"] for tools in self._tools.values() for tool in tools))

    def _kind_of(self, row: Row) -> str | None:
        if not isinstance(self.config.factory, dict):
            return None
        known, given = list(self.config.factory), row.columns.get(_routing_column(row))
        if (name := given if given in known else by_folded(known).get(fold(str(given)))) is None:
            raise UserError(
                f"column '{_ROUTING_COLUMN}' is {given!r:.60}.{did_you_mean(str(given), known)} "
                f"Give one of environment.factory's names: {', '.join(known)}."
            )
        return name

    def tools_of(self, row: Row) -> list[Schema]:
        tools = self._tools[self._kind_of(row)]
        return chosen_for(row, self.config.verl, tools) if self.config.verl else tools

    def for_reset(self, row: Row) -> tuple[str | None, dict[str, Any]]:
        """Its kind of environment, and all that `reset` may take."""
        kind, images = self._kind_of(row), list(map(open_image, row.images))
        routing = _routing_column(row) if kind else None
        columns = {name: value for name, value in row.columns.items() if name != routing}
        return kind, columns | {"prompt": row.prompt} | ({"images": images, "image": images[0]} if images else {})

    def _describe(self, name: str | None) -> Kind:
        kind = result_of(self.workers.submit(Job(Host.describe, (name,), self.config.timeout)))
        if isinstance(kind, Failure):
            remedy = "Raise environment.timeout" if kind.kind == "timeout" else "It is called without arguments"
            raise UserError(f"{factory_key(name)} {kind.summary.rstrip('.')}. {remedy}.\n{kind.traceback}".rstrip())
        return kind


def tool_prompt(config: EnvironmentConfig, environment: Environment | None) -> ToolPrompt:
    if not environment:
        return ToolPrompt(config.format, examples=config.examples)
    return ToolPrompt(config.format, environment.tools_of, config.examples, config.date)


def _routing_column(row: Row) -> str:
    return by_folded(row.columns).get(_ROUTING_COLUMN, _ROUTING_COLUMN)


def _load(spec: Function, key: str) -> Callable[..., Any]:
    if isinstance(spec, str) and ":" not in spec and not spec.startswith("<"):
        raise UserError(f"{key}: name '{spec}' with its place, as file.py:name or package.module:name.")
    return load_function(spec, key, {})


def _start(config: EnvironmentConfig, names: list[str], loaded: list[Callable[..., Any]]) -> Workers:
    build = partial(_host, list(config.functions), names, list(config.factories), config.max_reply_characters)
    if config.in_process:
        return InProcess(build(lambda: loaded))
    try:
        load = pickle_together(list(config.functions.values()))
    except Exception as error:
        raise UserError(
            f"environment: it cannot be sent to a worker process ({summary(error)}). {IN_PROCESS_REMEDY}"
        ) from error
    return Pool(pickle.dumps(partial(build, load)), config.workers)


def _host(
    keys: list[str], names: list[str], kinds: list[str | None], limit: int, load: Callable[[], list[Callable[..., Any]]]
) -> Host:
    by_key = dict(zip(keys, load(), strict=True))
    tools = {name: by_key[f"environment.tools.{index}"] for index, name in enumerate(names)}
    factories = {kind: by_key[factory_key(kind)] for kind in kinds}
    return Host(Functions(tools, factories, by_key.get("environment.respond"), by_key.get("environment.agent")), limit)


def _outline(key: str, spec: Function, tool: Callable[..., Any]) -> Outline | Description:
    inner = without_partial(tool)
    own_name = spec.rpartition(":")[2].rpartition(".")[2] if isinstance(spec, str) else type(inner).__name__
    try:
        return outline_of(own_name if isinstance(spec, str) else getattr(inner, "__name__", own_name), tool)
    except Exception as error:  # an annotation is any expression
        raise UserError(f"{key}: its signature cannot be read ({summary(error)}). Correct its type hints.") from error


def _schemas(outlines: Sequence[Outline | Description], key: str) -> list[Schema]:
    names = [outline.name for outline in outlines]
    if twice := next((name for name in names if names.count(name) > 1), None):
        aside = ", or give the server a prefix" if key == "environment.mcp" else ""
        raise UserError(f"{key}: two tools are named '{twice}'. Rename one{aside}.")
    return [one.schema if isinstance(one, Description) else _schema(one, key) for one in outlines]


def _schema(outline: Outline, key: str) -> Schema:
    from transformers.utils import get_json_schema  # which a worker must start without

    def stand_in() -> None: ...

    signature = outline.signature
    hints = {name: one.annotation for name, one in signature.parameters.items()} | {
        "return": signature.return_annotation
    }
    stand_in.__name__, stand_in.__doc__ = outline.name, outline.doc
    stand_in.__annotations__ = {name: hint for name, hint in hints.items() if hint is not signature.empty}
    stand_in.__signature__ = signature  # type: ignore[attr-defined]
    try:
        return get_json_schema(stand_in)
    except Exception as error:
        hidden = " A method that is no tool takes a name that begins with _." if "factory" in key else ""
        raise UserError(
            f"{key}: the tool '{outline.name}' cannot be described to the model ({error}). Give it a docstring, and "
            f"each argument a type hint and a line under `Args:`.{hidden}"
        ) from error
