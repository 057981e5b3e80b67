"""The `environment` section."""

import datetime
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from truestep.config import Function, Section
from truestep.data.messages import read_messages, with_parsed_calls
from truestep.environments.mcp.config import McpConfig
from truestep.environments.openenv.config import OpenEnvConfig
from truestep.environments.verifiers.config import VerifiersConfig
from truestep.environments.verl.config import VerlConfig
from truestep.errors import UserError

_CHARACTERS_PER_TOKEN = 3
_OTHER_PLAYERS = ("agent", "verifiers", "verl", "openenv")


class EnvironmentConfig(Section):
    tools: list[Function] = Field(default_factory=list)
    """Plain functions, sync or async, as `file.py:fn`. The schema comes from signature and docstring."""
    mcp: list[McpConfig] = Field(default_factory=list)
    """[Servers](agents.md#mcp-servers) whose tools the model gets: each a command, a URL, or the keys below."""
    factory: Function | dict[str, Function] | None = None
    """`file.py:Class`, in TRL's convention. Or several by name, of which a row's `environment` column picks one."""
    respond: Function | None = None
    """`fn(messages, **columns)`, after a turn with no call. Returns the next user text, messages, or None to end."""
    agent: Function | None = None
    """`fn(row, base_url, api_key)`: a program that plays the episode itself, through OpenAI's chat API."""
    openenv: OpenEnvConfig | None = None
    """An environment of [OpenEnv](environments.md#openenv)."""
    verifiers: VerifiersConfig | None = None
    """An environment of [verifiers](environments.md#verifiers), whose tasks are the rows."""
    verl: VerlConfig | None = None
    """[Tools that were written for verl](migrating.md#tools), played by its rules."""
    format: Literal["auto", "json", "python"] = "auto"
    """Of calls. `auto`: the chat template's own, or `python` if it has none."""
    examples: list[dict[str, Any]] = Field(default_factory=list)
    """Messages that stand before every question, such as one whole episode."""
    date: str = "2026-01-01"
    """What a chat template that prints today's date is told."""
    max_turns: PositiveInt = 8
    """Of the model. `rollout.max_new_tokens` limits each."""
    max_tokens: PositiveInt | None = None
    """Of all that follows the prompt."""
    max_reply_characters: PositiveInt = 8000
    """A longer reply loses its middle."""
    timeout: PositiveFloat = 60.0
    """Seconds for one call of a tool, of `respond`, of the factory with `reset`, or between an agent's turns."""
    max_error_share: float = Field(default=0.9, ge=0, le=1)
    """The run stops when more than this share of a step's well-formed calls fail."""
    concurrency: PositiveInt = 512
    """Episodes under way on a rank. A group always starts whole. 32 by default with `verifiers`."""
    workers: PositiveInt = 8
    """The most processes on a rank. Each runs one sync call at a time, and any number of async ones."""
    in_process: bool = False
    """True: call it all in the training process, for a debugger. There is then no deadline."""
    schedule: Literal["overlap", "fixed"] = "overlap"
    """`fixed`: sampling and tools take turns, so that their timing cannot change a bit of the result."""

    @property
    def plays(self) -> bool:
        return bool(self.tools or self.mcp or self.factories or self.respond or self.has_agent)

    @property
    def played_by(self) -> str | None:
        """The key by whose rules an episode goes, if not by truestep's. A recipe has at most one."""
        return next((key for key in _OTHER_PLAYERS if getattr(self, key)), None)

    @property
    def needs_prompts(self) -> bool:
        return bool(self.verl) or not (self.factories or self.has_agent)

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.verifiers)

    @property
    def factories(self) -> dict[str | None, Function]:
        if self.openenv:
            return {None: "truestep.environments.openenv.session:Session"}
        if self.verl:
            return {None: "truestep.environments.verl.session:Session"}
        if isinstance(self.factory, dict):
            return dict(self.factory.items())
        return {None: self.factory} if self.factory else {}

    @property
    def functions(self) -> dict[str, Function]:
        """By recipe key."""
        found = {f"environment.tools.{index}": tool for index, tool in enumerate(self.tools)}
        found |= {factory_key(name): factory for name, factory in self.factories.items()}
        found |= {"environment.agent": self.agent} if self.agent else {}
        return found | ({"environment.respond": self.respond} if self.respond else {})

    def room(self, max_new_tokens: int) -> int:
        """About the most tokens that follow a prompt."""
        if not self.plays:
            return max_new_tokens
        replies = (self.max_turns - 1) * (self.max_reply_characters // _CHARACTERS_PER_TOKEN + 64)
        return self.max_tokens or self.max_turns * max_new_tokens + replies

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if not (key := self.played_by):
            return self
        if self.has_agent and self.model_copy(update={key: None}).plays:
            subject = "an agent" if self.agent else key
            raise ValueError(f"{subject} brings its own tools and replies; remove the others, or environment.{key}")
        replaced = ["factory", *_OTHER_PLAYERS, *(["respond"] if self.openenv and self.openenv.text_field else [])]
        if other := next((name for name in replaced if name != key and getattr(self, name)), None):
            raise ValueError(f"{key} takes the place of {other}; remove one")
        return self

    @model_validator(mode="before")
    @classmethod
    def _play_fewer_of_verifiers_at_once(cls, value: Any) -> Any:
        """Each of its episodes has processes of its own."""
        return {"concurrency": 32} | value if isinstance(value, dict) and value.get("verifiers") else value

    @field_validator("examples")
    @classmethod
    def _read_examples(cls, value: list[dict[str, Any]]) -> list[dict[str, Any]]:
        try:
            messages, images = read_messages(value, "examples")
            messages = list(map(with_parsed_calls, messages))
        except UserError as error:
            raise ValueError(str(error).removeprefix("column 'examples', ").rstrip(".")) from None
        if images or (messages and (messages[0]["role"], messages[-1]["role"]) != ("user", "assistant")):
            raise ValueError("give whole episodes of text, from a user's message to the assistant's answer")
        return messages

    @field_validator("date", mode="before")
    @classmethod
    def _check_date(cls, value: Any) -> str:
        try:
            return datetime.date.fromisoformat(str(value)).isoformat()
        except ValueError:
            raise ValueError(f"write {value!r} as year, month and day, such as 2026-01-31") from None


def factory_key(name: str | None) -> str:
    return "environment.factory" if name is None else f"environment.factory.{name}"
