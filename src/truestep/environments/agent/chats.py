"""Reads a request in OpenAI's chat format. What does not change a message's meaning is left behind here."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from truestep.data.images import to_image_ref
from truestep.data.messages import json_or_text
from truestep.data.tool_prompts import Schema
from truestep.data.turns import THOUGHT_FIELDS
from truestep.environments import parsing
from truestep.environments.parsing import Function, Said
from truestep.errors import UserError
from truestep.records import EndReason, ImageRef

_RECIPE_DECIDES = "the recipe's `rollout` section decides how tokens are drawn"
_UNFORCED = "tokens are drawn freely, so ask for it in the prompt"
_SAMPLING = "temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty logit_bias"
_IGNORED = {
    **dict.fromkeys(_SAMPLING.split(), _RECIPE_DECIDES),
    **dict.fromkeys(("response_format", "tool_choice", "structured_outputs", "guided_json", "min_tokens"), _UNFORCED),
    "reasoning_effort": "give it in chat_template_kwargs or data.template_kwargs",
    "top_logprobs": "only the drawn token's log-prob is given",
}
_REFUSED = {
    "functions": "Give them as tools",
    "continue_final_message": "End the messages with a user's or a tool's",
    "audio": "Ask for text",
    "web_search_options": "Give a search as one of the tools",
}
_MOST_STOP_STRINGS = 64


class Refusal(Exception):
    """An answer that no client retries."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status

    @property
    def limit(self) -> EndReason | None:
        return _LIMITS.get(self.code)


_LIMITS: dict[str, EndReason] = {
    "max_turns_exceeded": "max_turns",
    "max_tokens_exceeded": "max_tokens",
    "context_length_exceeded": "max_tokens",
    "request_too_large": "max_tokens",
}


@dataclass(frozen=True)
class Heard:
    """A message. Two are equal if they say the same, with or without the reasoning that led to it."""

    role: str
    parts: tuple[str | ImageRef, ...]
    calls: list[Function] = field(default_factory=list)
    answers: tuple[int, str] | None = None  # of a tool's reply: its call's place in the turn, and name
    thought: str | None = field(default=None, compare=False)

    @classmethod
    def of(cls, said: Said) -> "Heard":
        return cls("assistant", (said.content.strip(),), said.calls, thought=(said.thought or "").strip() or None)

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[ImageRef]:
        return [part for part in self.parts if isinstance(part, ImageRef)]


@dataclass(frozen=True)
class Chat:
    messages: list[Heard]
    tools: list[Schema]
    variables: dict[str, Any]  # of the chat template
    choices: int
    max_tokens: int | None
    stop: list[str]
    reads_calls: bool
    several_calls: bool
    logprobs: bool
    streams: bool
    streams_usage: bool
    model: str
    ignored: dict[str, str]  # by parameter, why


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Parameters(BaseModel):
    properties: dict[str, dict[str, Any]] = {}
    required: list[str] = []


class _Described(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: _Parameters | None = None


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _Described


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Request(BaseModel):
    messages: list[_Message] = Field(min_length=1)
    model: str | None = None
    tools: list[_Tool] | None = None
    parallel_tool_calls: bool | None = None
    n: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | Annotated[list[str], Field(max_length=_MOST_STOP_STRINGS)] | None = None
    logprobs: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def read_chat(body: bytes) -> Chat:
    """Raises a `Refusal`."""
    try:
        given = json.loads(json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace"))  # no surrogates
        request = _Request.model_validate(given)
    except ValidationError as error:
        first = max(error.errors(), key=lambda one: len(one["loc"]))
        raise Refusal(f"{'.'.join(map(str, first['loc'])) or 'The body'}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not valid JSON ({error}).") from None
    if name := next(filter(given.get, _REFUSED), None):
        raise Refusal(f"{name} is not supported. {_REFUSED[name]}.")
    return Chat(
        messages=_read_messages(request.messages),
        tools=[_read_tool(tool["function"]) for tool in given.get("tools") or ()],
        variables=request.chat_template_kwargs or {},
        choices=request.n or 1,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stop=list(filter(None, request.stop if isinstance(request.stop, list) else [request.stop])),
        reads_calls=given.get("tool_choice") != "none",
        several_calls=request.parallel_tool_calls is not False,
        logprobs=bool(request.logprobs),
        streams=bool(request.stream),
        streams_usage=bool(request.stream_options and request.stream_options.include_usage),
        model=request.model or "",
        ignored={name: why for name, why in _IGNORED.items() if _asks_for_something(name, given.get(name))},
    )


def _asks_for_something(name: str, value: Any) -> bool:
    if name in ("temperature", "seed"):
        return value is not None
    return bool(value) and value not in ("auto", "none", {"type": "text"})


def _read_tool(function: dict[str, Any]) -> Schema:
    """With the keys that templates count on."""
    parameters = function.get("parameters") or {"type": "object"}
    needed = {"description": function.get("description") or ""}
    needed["parameters"] = parameters | {"properties": parameters.get("properties", {})}
    return {"type": "function", "function": {k: v for k, v in (function | needed).items() if k != "strict"}}


def _read_messages(messages: list[_Message]) -> list[Heard]:
    heard: list[Heard] = []
    unanswered: list[tuple[int, _Call]] = []
    for number, message in enumerate(messages):
        parts = _read_parts(message.content or "", f"messages.{number}.content")
        if message.role == "assistant":
            heard.append(_read_turn(message, parts))
            unanswered = list(enumerate(message.tool_calls or ()))
        elif message.role == "tool" and unanswered:
            place, call = next((one for one in unanswered if one[1].id == message.tool_call_id), unanswered[0])
            unanswered.remove((place, call))
            heard.append(Heard("tool", parts, answers=(place, call.function.name)))
        else:
            heard.append(Heard("system" if message.role == "developer" else message.role, parts))
    return heard


def _read_turn(message: _Message, parts: tuple[str | ImageRef, ...]) -> Heard:
    if len(parts) > 1 or not isinstance(parts[0], str):
        raise Refusal("An assistant's message cannot hold an image. Put it in a user's.")
    said, extras = parsing.read(parts[0], parsing.words_only, {}), message.model_extra or {}
    thought = next((text for text in map(extras.get, THOUGHT_FIELDS) if text and isinstance(text, str)), said.thought)
    functions = (call.function for call in message.tool_calls or ())
    calls = [{"name": one.name, "arguments": json_or_text(one.arguments or {})} for one in functions]
    return Heard.of(Said(said.content, thought, calls))


def _read_parts(content: str | list[dict[str, Any]], where: str) -> tuple[str | ImageRef, ...]:
    parts = [content] if isinstance(content, str) else [_read_part(part, where) for part in content]
    joined: list[Any] = parts[:1]
    for part in parts[1:]:
        if isinstance(joined[-1], str) and isinstance(part, str):
            joined[-1] += part
        else:
            joined.append(part)
    return tuple(joined)


def _read_part(part: dict[str, Any], where: str) -> str | ImageRef:
    if (kind := part.get("type", "text")) == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind != "image_url":
        raise Refusal(f"{where} has the part {part!r:.80}. Only text and image_url are supported.")
    url = image.get("url") if isinstance(image := part.get("image_url"), dict) else image
    if not (isinstance(url, str) and url.startswith("data:")):
        raise Refusal(f"{where} has the image {url!r:.80}. Nothing is fetched, so give it as a data URL.")
    try:
        return to_image_ref(url, Path())
    except UserError as error:
        raise Refusal(f"{where}: {error}") from None
