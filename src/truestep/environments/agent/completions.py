"""Writes the model's turns in OpenAI's chat format, whole or as the chunks of a stream."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from truestep.environments.agent.chats import Chat
from truestep.environments.parsing import Said


@dataclass(frozen=True)
class Choice:
    number: int  # of the turn in its episode
    said: Said
    is_cut: bool
    tokens: int
    logprobs: list[tuple[str, float]] | None

    @property
    def finish_reason(self) -> str:
        return "length" if self.is_cut else "tool_calls" if self.said.calls else "stop"


@dataclass(frozen=True)
class Completion:
    choices: list[Choice]
    prompt_tokens: int


def whole(chat: Chat, completion: Completion) -> dict[str, Any]:
    choices = [
        {"index": index, "message": _message(one), "logprobs": _logprobs(one), "finish_reason": one.finish_reason}
        for index, one in enumerate(completion.choices)
    ]
    return _head(chat, "chat.completion") | {"choices": choices, "usage": _usage(completion)}


def chunks(chat: Chat, completion: Completion) -> Iterator[dict[str, Any]]:
    head = _head(chat, "chat.completion.chunk")
    for index, one in enumerate(completion.choices):
        message = _message(one)
        calls = [{"tool_calls": [{"index": n} | call]} for n, call in enumerate(message.pop("tool_calls", ()))]
        choice = {"index": index, "logprobs": None, "finish_reason": None}
        for delta in [*({name: value} for name, value in message.items() if value is not None), *calls]:
            yield head | {"choices": [choice | {"delta": delta}]}
        last = {"delta": {}, "logprobs": _logprobs(one), "finish_reason": one.finish_reason}
        yield head | {"choices": [choice | last]}
    if chat.streams_usage:
        yield head | {"choices": [], "usage": _usage(completion)}


def _head(chat: Chat, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": chat.model}


def _message(choice: Choice) -> dict[str, Any]:
    said = choice.said
    message: dict[str, Any] = {"role": "assistant"}
    if said.thought and said.thought.strip():
        message["reasoning_content"] = said.thought.strip()
    words = said.content if said.thought is None else said.content.lstrip()
    message["content"] = words or (None if said.calls else "")
    calls = [
        {
            "id": f"call_{choice.number}_{place}",
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)},
        }
        for place, call in enumerate(said.calls)
    ]
    return message | {"tool_calls": calls} if calls else message


def _logprobs(choice: Choice) -> dict[str, Any] | None:
    if choice.logprobs is None:
        return None
    return {"content": [{"token": t, "logprob": p, "bytes": None, "top_logprobs": []} for t, p in choice.logprobs]}


def _usage(completion: Completion) -> dict[str, int]:
    read, drawn = completion.prompt_tokens, sum(choice.tokens for choice in completion.choices)
    return {"prompt_tokens": read, "completion_tokens": drawn, "total_tokens": read + drawn}
