"""Writes a prompt and its reply out as text, through the chat template, and finds what the assistant says in it."""

import inspect
import json
import logging
import re
from dataclasses import dataclass
from typing import Any

from truestep.data.config import DataConfig
from truestep.data.messages import IMAGE_MARKER, parts_of, text_of
from truestep.data.targets import Exchange
from truestep.errors import UserError
from truestep.records import Message

logger = logging.getLogger(__name__)

_STAND_IN = "\ue000reply\ue001"  # private-use characters, which no template gives a meaning


@dataclass(frozen=True)
class Segment:
    text: str
    trained: bool


@dataclass(frozen=True)
class RenderedChat:
    prompt: str
    segments: tuple[Segment, ...] = ()  # what follows the prompt
    templated: bool = True  # if not, the tokenizer's own start token is still to be added


class Template:
    def __init__(self, tokenizer: Any, data: DataConfig, placeholder: str | None) -> None:
        """`placeholder` is what the template writes for an image; None for a model that takes none."""
        self._tokenizer, self._data, self._placeholder = tokenizer, data, placeholder
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._end_token = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added)) or '(?!)'})")
        _check_template_kwargs(tokenizer, data.template_kwargs)

    def write(self, exchange: Exchange, images: int) -> RenderedChat:
        has_template = bool(self._tokenizer.chat_template)
        is_plain = isinstance(exchange.prompt, str) and not isinstance(exchange.reply, list)
        if exchange.verbatim or (is_plain and not (has_template and self._data.chat_template)):
            if images:
                raise UserError("images need a prompt that goes through a chat template. Check data.chat_template.")
            chat = self._write_plain(exchange)
        elif has_template:
            chat = self._write_chat(exchange, images)
        else:
            raise UserError(
                f"the row holds messages, but {self._tokenizer.name_or_path} has no chat template. "
                "Use an instruct model, or give prompts as plain strings."
            )
        if self._placeholder:
            self._check_placeholders(chat, self._placeholder, images)
        return chat

    def _write_plain(self, exchange: Exchange) -> RenderedChat:
        prompt = str(exchange.prompt)
        if not exchange.verbatim:
            prompt = "\n\n".join(filter(None, [self._data.system, prompt])) + self._instruction()
        if not isinstance(exchange.reply, str):
            return RenderedChat(prompt, templated=False)
        end = self._tokenizer.eos_token or ""
        return RenderedChat(prompt, (Segment(exchange.reply.removesuffix(end) + end, trained=True),), templated=False)

    def _write_chat(self, exchange: Exchange, images: int) -> RenderedChat:
        prompt, reply = _as_messages(exchange.prompt, "user"), _as_messages(exchange.reply, "assistant")
        messages = self._with_images(self._with_system_and_instruction(prompt + reply), images)
        if not reply:
            prefilled = messages[-1]["role"] == "assistant"
            return RenderedChat(
                self._render(messages, add_generation_prompt=not prefilled, continue_final_message=prefilled)
            )
        if any("tool_calls" in message for message in reply):
            raise UserError("the assistant calls a tool, and tool use is not supported. Remove the row.")
        turns = [i for i in range(len(messages) - len(reply), len(messages)) if messages[i]["role"] == "assistant"]
        return self._cut_into_segments(messages, turns)

    def _cut_into_segments(self, messages: list[Message], turns: list[int]) -> RenderedChat:
        text = self._render(messages)
        segments, position = [], 0
        for turn in turns:
            start, end = self._span(messages, turn, text, earliest=position)
            end_token = self._end_token.match(text, end)
            unwritten_end = "" if end_token or turn != turns[-1] else self._tokenizer.eos_token or ""
            end = end_token.end() if end_token else end
            segments += [Segment(text[position:start], False), Segment(text[start:end] + unwritten_end, True)]
            position = end
        return RenderedChat(segments[0].text, tuple(segments[1:]))

    def _span(self, messages: list[Message], turn: int, text: str, earliest: int) -> tuple[int, int]:
        """Where in `text` the model would begin to write this turn, and where the turn's content ends."""
        stand_in = self._shaped({"role": "assistant", "content": _STAND_IN})
        before, found, after = self._render([*messages[:turn], stand_in, *messages[turn + 1 :]]).partition(_STAND_IN)
        opening = self._render(messages[:turn], add_generation_prompt=True)
        if not text.startswith(opening) and turn < len(messages) - 1:
            opening = before  # templates with a thinking mode write a past turn otherwise than they open a new one
        start, end = len(opening), len(text) - len(after)
        if not (found and text.startswith(opening) and text.endswith(after) and earliest <= start <= end):
            raise UserError(
                f"the chat template opens the assistant's turn with {opening[-40:]!r}, but writes the finished turn "
                "otherwise, so the trained tokens would not be those that the model writes. Set data.template_kwargs "
                "(such as enable_thinking) to match the data, or give prompt and completion as finished strings "
                "with data.chat_template=false."
            )
        return start, end

    def _instruction(self) -> str:
        instruction = self._data.instruction or ""
        return f"\n\n{instruction}" if instruction[:1].strip() else instruction

    def _with_system_and_instruction(self, messages: list[Message]) -> list[Message]:
        if self._data.instruction and (asked := [i for i, m in enumerate(messages) if m["role"] == "user"]):
            question = messages[asked[-1]]
            content = [*parts_of(question), {"type": "text", "text": self._instruction()}]
            messages[asked[-1]] = question | {"content": text_of({"content": content})}
        if self._data.system and not any(message["role"] in ("system", "developer") for message in messages):
            return [{"role": "system", "content": self._data.system}, *messages]
        return messages

    def _with_images(self, messages: list[Message], images: int) -> list[Message]:
        if self._placeholder:
            markers = sum(text_of(message).count(IMAGE_MARKER) for message in messages)
        else:  # to a text model a marker is only text, but an image part is an image that went missing
            markers = sum(part["type"] == "image" for message in messages for part in parts_of(message))
        if markers and markers != images:
            raise UserError(
                f"the prompt has {markers} {IMAGE_MARKER} marker(s) or image part(s), but the row has {images} "
                "image(s). Give one for each image, or none at all to put the images first."
            )
        if images and not markers:
            first = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
            messages[first] = messages[first] | {"content": IMAGE_MARKER * images + text_of(messages[first])}
        return [self._shaped(message) for message in messages]

    def _shaped(self, message: Message) -> Message:
        """Content as the model's template expects it: a string for a text model, and parts for a vision model."""
        text = text_of(message)
        if not self._placeholder:
            return message | {"content": text}
        runs = [run for run in re.split(f"({IMAGE_MARKER})", text) if run] or [""]
        parts = [{"type": "image"} if run == IMAGE_MARKER else {"type": "text", "text": run} for run in runs]
        return message | {"content": parts}

    def _render(self, messages: list[Message], **options: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, **options, **self._data.template_kwargs
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(
                f"the chat template of {self._tokenizer.name_or_path} refuses these messages ({error}). "
                "Check their roles and order, data.system and data.template_kwargs."
            ) from error

    @staticmethod
    def _check_placeholders(chat: RenderedChat, placeholder: str, images: int) -> None:
        if any(placeholder in segment.text for segment in chat.segments):
            raise UserError(
                "an image comes after the first assistant turn. Move it before that turn, or split the row."
            )
        if (written := chat.prompt.count(placeholder)) != images:
            raise UserError(
                f"the rendered prompt holds {placeholder} {written} time(s) for {images} image(s). "
                f"Mark images with {IMAGE_MARKER} only, and in a user message."
            )


def lent_template(lender: Any, borrower: Any) -> str:
    """The lender's chat template, made to write the lender's start and end tokens under any tokenizer."""
    template = lender.get_chat_template()
    for name in ("bos_token", "eos_token"):
        if name in template and getattr(lender, name) != getattr(borrower, name):
            template = f"{{% set {name} = {json.dumps(getattr(lender, name) or '')} %}}{template}"
    return template


def _as_messages(value: str | list[Message] | None, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value or []


def _check_template_kwargs(tokenizer: Any, template_kwargs: dict[str, Any]) -> None:
    ours = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
    for name in template_kwargs:
        if name in ours or name == "messages":
            raise UserError(f"data.template_kwargs.{name} is not a variable of a chat template. Remove it.")
        if not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
            logger.warning(
                f"data.template_kwargs.{name} is never used by the chat template of {tokenizer.name_or_path}."
            )
