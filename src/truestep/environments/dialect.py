"""How one model's chat template writes turns, found by trying it: how they end, and how a call and a thought look."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

from truestep.data.control_tokens import ControlTokens, any_of
from truestep.data.messages import IMAGE_MARKER, parts_of
from truestep.data.render import Renderer
from truestep.data.tool_prompts import MARK, PROBE_FUNCTION, PROBE_TOOL, Schema, call_id, calling
from truestep.data.turns import THOUGHT_FIELDS
from truestep.environments import parsing
from truestep.environments.parsing import Reader, Said
from truestep.errors import UserError
from truestep.records import Message, Rollout

_QUESTION = {"role": "user", "content": "Q"}
_OWN_READERS = {"auto": parsing.python_or_json, "json": parsing.bare_json, "python": parsing.python}
_OPENED_THOUGHT = re.compile(r"(?:<think>|<\|channel>thought)\s*\Z")


class Dialect:
    def __init__(self, renderer: Renderer, end_ids: Collection[int]) -> None:
        self.renderer, self.template, self._tokenizer = renderer, renderer.template, renderer.tokenizer
        self.control = ControlTokens(self._tokenizer)
        self._any_token = re.compile(rf"\s*(?:{any_of(self.control.texts)})")
        self.end_ids = {*end_ids, *self._unlisted_end_of_calls(end_ids)}
        self._any_end = re.compile(rf"\s*(?:{any_of(self._tokenizer.convert_ids_to_tokens(list(self.end_ids)))})")

    def check_reads_calls(self) -> None:
        if not (self._reader or self._has_response_template):
            raise UserError(
                f"environment.format: the chat template of {self._tokenizer.name_or_path} writes calls in a way that "
                "truestep cannot read. Give its tokenizer a response_template, or set environment.format=json."
            )

    def read(self, turn: Rollout, tools: Sequence[Schema]) -> Said:
        ids = turn.ids.tolist()
        opened = _OPENED_THOUGHT.search(self._tokenizer.decode(turn.prompt.ids[-16:]))
        text = (opened[0] if opened else "") + self._tokenizer.decode(ids[:-1] if ids[-1] in self.end_ids else ids)
        text = text.removesuffix(self._before_end)
        if tools and self._has_response_template:
            said = self._parse_response(turn, tools, text)
        else:
            reader = self._reader if tools or self._reader is parsing.harmony else None
            said = parsing.read(text, reader or parsing.words_only, _parameters(tools))
        if len(said.calls) > 1 and not (self.template.own_format or self.template.abilities.several_calls):
            return Said(text, problem="make one call at a time")
        return said if tools else replace(said, calls=[], problem="")

    def message(self, said: Said) -> Message:
        """The thought stands where the template looks for it, or else in the content, between its tags."""
        if said.thought is None:
            return calling(said.calls, said.content)
        if self._thought_field:
            return calling(said.calls, said.content.lstrip()) | {self._thought_field: said.thought.strip()}
        return calling(said.calls, f"<think>{said.thought}</think>{said.content}")

    def as_text(self, message: Message) -> Message:
        """An environment's message for the template, with no control token that is not the template's."""
        runs = groupby(parts_of(message), lambda part: part["type"])  # or a token could span two parts
        texts = [
            self.control.as_text("".join(p["text"] for p in run)) if kind == "text" else IMAGE_MARKER * len(list(run))
            for kind, run in runs
        ]
        return self.control.as_text(message | {"content": ""}) | {"content": "".join(texts)}

    def after_no_call(self, message: Message) -> Message:
        """Some templates take a tool's reply only after a call."""
        if message["role"] != "tool":
            return message
        return {"name": "error"} | message if self.template.abilities.lone_replies else message | {"role": "user"}

    def split_at_end(self, text: str, is_call: bool) -> tuple[str, str]:
        """What follows a turn's last word -> the token that ends the turn, and all after that."""
        closing = self._before_end if text.startswith(self._before_end) else ""
        end = self._any_end.search(text) if is_call else self._any_token.match(text, len(closing))
        return (closing + end[0], text[end.end() :]) if end else ("", text)

    def stands_for(self, token: int, end: str) -> bool:
        """Whether a turn's last token takes the place of the template's. One that opens a reply is never left out."""
        is_same = end.endswith(self._tokenizer.convert_ids_to_tokens(token))
        return token in self.end_ids and (is_same or end.strip() in self._exchange.partition(MARK)[2])

    @cached_property
    def _exchange(self) -> str:
        with suppress(UserError):
            return self.template.render([{"role": role, "content": MARK} for role in ("user", "assistant")])
        return ""

    @cached_property
    def _before_end(self) -> str:
        """A token that closes an answer before the end token does, such as Cohere's <|END_RESPONSE|>."""
        closing, *ended = self._any_end.split(self._exchange.rpartition(MARK)[2])
        return closing if ended and closing in self.control.texts else ""

    @property
    def _has_response_template(self) -> bool:
        return bool(getattr(self._tokenizer, "response_template", None)) and not self.template.own_format

    @cached_property
    def _reader(self) -> Reader | None:
        """The one that reads back what the template writes."""
        if self.template.own_format:
            return _OWN_READERS[self.template.tool_prompt.format]
        whole, opening = self._probe(calling([PROBE_FUNCTION])), self._probe(add_generation_prompt=True)
        start = next((n for n, letter in enumerate(opening) if not whole.startswith(letter, n)), len(opening))
        start = next((one.start() for one in self._any_token.finditer(whole) if one.start() < start < one.end()), start)
        text, parameters = self._any_end.split(whole[start:])[0], _parameters([PROBE_TOOL])
        for reader in parsing.NATIVE_READERS:
            if parsing.read(text, reader, parameters).calls == [PROBE_FUNCTION]:
                return reader
        return None

    @cached_property
    def _thought_field(self) -> str | None:
        answer = {"role": "assistant", "content": "A"}
        named = (name for name in THOUGHT_FIELDS if name in str(self._tokenizer.chat_template))
        return next((name for name in named if MARK in self._probe(answer | {name: MARK})), None)

    def _probe(self, *messages: Message, **options: Any) -> str:
        with suppress(UserError):
            return self.template.render([_QUESTION, *messages], tools=[PROBE_TOOL], **options)
        return ""

    def _unlisted_end_of_calls(self, end_ids: Collection[int]) -> list[int]:
        """Such as gpt-oss's <|call|>, where the model's files leave it out."""
        reply = {"role": "tool", "name": "probe_tool", "tool_call_id": call_id(0), "content": MARK}
        call = calling([PROBE_FUNCTION])
        until_reply = "".join(self._probe(call, reply).split(MARK)[1:2])
        if any(token in until_reply for token in self._tokenizer.convert_ids_to_tokens(list(end_ids))):
            return []
        tokens = self._any_token.findall(self._probe(call).partition(MARK)[2])
        return [self._tokenizer.convert_tokens_to_ids(token.strip()) for token in tokens[-1:]]

    def _parse_response(self, turn: Rollout, tools: Sequence[Schema], text: str) -> Said:
        """It takes a call that was cut off, or that has no name, so those are looked for here."""
        try:
            message = self._tokenizer.parse_response(turn.ids.tolist(), prefix=turn.prompt.ids.tolist(), tools=tools)
            calls = [c.get("function", c) if isinstance(c, dict) else c for c in message.get("tool_calls") or ()]
            if calls and turn.finish_reason == "length":
                raise ValueError("it was cut off")
            thought = next((message[name] for name in THOUGHT_FIELDS if message.get(name)), None)
            content = self._any_end.split(str(message.get("content") or ""))[0]
            return Said(content, thought, list(map(parsing.checked, calls)))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            return replace(parsing.read(text, parsing.words_only, {}), problem=str(error).partition("\n")[0][:200])


def _parameters(tools: Sequence[Schema]) -> parsing.Parameters:
    return {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}
