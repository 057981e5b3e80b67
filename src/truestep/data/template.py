"""Writes a prompt and its reply out as text, through the chat template."""

import datetime
import inspect
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateSyntaxError

from truestep.data.config import DataConfig
from truestep.data.control_tokens import any_of
from truestep.data.corrections import Corrections
from truestep.data.messages import IMAGE_MARKER, parts_of, text_of, with_written_calls
from truestep.data.targets import Exchange, messages_of, question_of
from truestep.data.templated import Marks
from truestep.data.tool_prompts import Abilities, ToolPrompt, in_own_format
from truestep.data.turns import Conversation, Segment, after_opening, holds
from truestep.data.unwritten import ignored_by_template, warn_of_unwritten
from truestep.errors import UserError
from truestep.records import Message, Row

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RenderedChat:
    prompt: str
    segments: tuple[Segment, ...] = ()  # what follows the prompt
    templated: bool = True  # if not, the tokenizer's own start token is still to be added

    @property
    def text(self) -> str:
        return self.prompt + "".join(segment.text for segment in self.segments)


class Template:
    def __init__(self, tokenizer: Any, data: DataConfig, placeholder: str | None, tool_prompt: ToolPrompt) -> None:
        """`placeholder` is what the template writes for an image; None for a model that takes none."""
        self._tokenizer, self._data, self._placeholder = tokenizer, data, placeholder
        self.tool_prompt, self._plays = tool_prompt, tool_prompt.tools_of is not None
        added = (token for token in tokenizer.get_added_vocab() if token.strip())
        self._end_token = re.compile(rf"\s*(?:{any_of(added)})")
        is_own = isinstance(data.chat_template, str)
        self._name = "data.chat_template" if is_own else f"the chat template of {tokenizer.name_or_path}"
        self._variables = set(re.findall(r"\w+", str(tokenizer.chat_template)))
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "messages"} - {"tools", "documents"}
        for name in data.template_kwargs:
            if name in self._reserved:
                raise UserError(f"data.template_kwargs.{name} is not a variable of a chat template. Remove it.")
            if name not in self._variables:
                logger.warning(f"data.template_kwargs.{name} is never used by {self._name}.")
        self.unused = {key for key in ("system", "instruction") if getattr(data, key)}
        """Of the `data` section, by all that was written so far."""
        if self._plays and not (tokenizer.chat_template and data.chat_template):
            raise UserError(
                "environment: an episode needs a chat template. Use an instruct model, or set data.chat_template."
            )

    @cached_property
    def abilities(self) -> Abilities:
        render = partial(self._render, **self._data.template_kwargs)
        return Abilities.of(lambda messages, **options: render(list(map(self._shaped, messages)), **options))

    @cached_property
    def own_format(self) -> str | None:
        """In which truestep writes tools and calls, where the template is not to."""
        if self.tool_prompt.format != "auto":
            return self.tool_prompt.format
        if self._plays:
            return None if self.abilities.calls and self.abilities.tools else "python"
        return None if self._data.reading_version == 1 or self.abilities.calls or self.abilities.tools else "python"

    def messages(self, row: Row) -> list[Message]:
        """Of its prompt, with the system message, the instruction and the places of its images."""
        messages, _ = messages_of(question_of(row), row.origin, unheard := Corrections(self._data.reading_version))
        return self._with_images(self._with_system_and_instruction(messages, row, unheard), len(row.images))

    def variables(self, row: Row) -> Mapping[str, Any]:
        given = {**self._data.template_kwargs, **(row.template_kwargs or {})}
        if self.tool_prompt.tools_of and (tools := self.tool_prompt.tools_of(row)):
            given["tools"] = tools
        return given

    def render(self, messages: list[Message], /, **options: Any) -> str:
        """With the example turns and the pinned date, and in our format of calls where that applies."""
        first = next((i for i, message in enumerate(messages) if message["role"] not in ("system", "developer")), 0)
        messages = [*messages[:first], *self.tool_prompt.examples, *messages[first:]]
        if _has_tools(messages, options) and self.own_format:
            messages = in_own_format(messages, options.pop("tools", None) or (), self.own_format, self.abilities)
        if self.tool_prompt.date and "strftime_now" in self._variables:
            own = self._tokenizer.get_chat_template(tools=options.get("tools"))
            options["chat_template"] = _with_date(own, datetime.date.fromisoformat(self.tool_prompt.date))
        return self._render(list(map(self._shaped, messages)), **options)

    def holds_images(self, text: str, count: int) -> bool:
        if not self._placeholder:
            raise UserError(
                f"the environment returned an image, and {self._tokenizer.name_or_path} takes none. Use a "
                "vision-language model."
            )
        return text.count(self._placeholder) == count

    def write(self, exchange: Exchange, row: Row, corrections: Corrections) -> RenderedChat:
        has_template = bool(self._tokenizer.chat_template)
        is_plain = isinstance(exchange.prompt, str) and not isinstance(exchange.reply, list)
        if self._plays and not exchange.verbatim:
            chat = self._write_chat(exchange, row, corrections)
        elif exchange.verbatim or (is_plain and not (has_template and self._data.chat_template)):
            if row.images:
                raise UserError("images need a prompt that goes through a chat template. Check data.chat_template.")
            chat = self._write_plain(exchange, row, corrections)
        elif not has_template:
            raise UserError(
                f"the row holds messages, but {self._tokenizer.name_or_path} has no chat template. "
                "Use an instruct model, give a template as data.chat_template, or give prompts as plain strings."
            )
        elif isinstance(exchange.prompt, str) and self._is_templated(exchange.prompt, row, corrections):
            chat = self._write_templated(exchange, row, corrections)
        else:
            chat = self._write_chat(exchange, row, corrections)
        if self._placeholder:
            self._check_placeholders(chat, self._placeholder, len(row.images))
        return chat

    def _write_plain(self, exchange: Exchange, row: Row, corrections: Corrections) -> RenderedChat:
        prompt = str(exchange.prompt)
        if not exchange.verbatim:
            prompt = "\n\n".join(filter(None, [self._system(row), prompt])) + self._instruction()
        warn_of_unwritten(row, prompt + str(exchange.reply) if exchange.verbatim else prompt, corrections)
        if not isinstance(exchange.reply, str):
            return RenderedChat(prompt, templated=False)
        end = self._tokenizer.eos_token or ""
        return RenderedChat(prompt, (Segment(exchange.reply.removesuffix(end) + end, trained=True),), templated=False)

    @cached_property
    def _marks(self) -> Marks:
        return Marks.of(
            partial(self._render, **self._data.template_kwargs), self._shaped, self._tokenizer.bos_token or ""
        )

    def _is_templated(self, prompt: str, row: Row, corrections: Corrections) -> bool:
        if self._marks.are_in(prompt):
            return corrections.makes(row.origin, "a prompt that is templated already is not wrapped again")
        if self._marks.are_suspected_in(prompt):
            corrections.warn(
                row.origin,
                f"the prompt has a chat template's marks, but is not one that {self._name} wrote, so it is wrapped as "
                "a user's message. If it is finished, set data.chat_template=false.",
            )
        return False

    def _write_templated(self, exchange: Exchange, row: Row, corrections: Corrections) -> RenderedChat:
        prompt, reply, bos = str(exchange.prompt), exchange.reply, self._marks.bos
        prompt = prompt if prompt.lstrip().startswith(bos) else bos + prompt
        warn_of_unwritten(row, prompt, corrections)
        if isinstance(reply, list):
            raise UserError(
                "the prompt is templated already, but the reply is messages. Give both as one or the other."
            )
        if reply is None:
            return RenderedChat(prompt)
        ending = self._end_token.match(self._marks.ending)
        end = ending[0] if ending else self._tokenizer.eos_token or ""
        reply = after_opening(reply, prompt).removesuffix(self._marks.ending).removesuffix(end)
        return RenderedChat(prompt, (Segment(reply + end, trained=True),))

    def _write_chat(self, exchange: Exchange, row: Row, corrections: Corrections) -> RenderedChat:
        messages, trained = messages_of(exchange, row.origin, corrections)
        messages = self._with_system_and_instruction(messages, row, corrections)
        messages = self._with_images(messages, len(row.images))
        self._check_variables(row, corrections)
        render = partial(self.render, **(variables := self.variables(row)))
        if _has_tools(messages, variables) and self.own_format and self.tool_prompt == ToolPrompt():
            corrections.warn(
                row.origin,
                f"{self._name} ignores the row's tools and the calls of tools, so truestep writes them as Python. Set "
                "environment.format to say that this is meant, or give another template as data.chat_template.",
            )
        if trained:
            turns, eos = [len(messages) + turn for turn in trained], self._tokenizer.eos_token or ""
            conversation = Conversation(messages, turns, render, self._shaped, self._end_token, eos)
            first, *rest = conversation.segments(row.origin, corrections)
            chat = RenderedChat(first.text, tuple(rest))
        else:
            prefilled = messages[-1]["role"] == "assistant"
            chat = RenderedChat(render(messages, add_generation_prompt=not prefilled, continue_final_message=prefilled))
        if len(messages) > 1 + bool(trained) or row.template_kwargs:
            for what in ignored_by_template(messages, row, chat.text, render, self._shaped):
                corrections.warn(
                    row.origin, f"{self._name} ignores {what}. Give one that does not as data.chat_template."
                )
        return chat

    def _check_variables(self, row: Row, corrections: Corrections) -> None:
        for name, value in (row.template_kwargs or {}).items():
            if name in self._reserved:
                raise UserError(f"chat_template_kwargs has '{name}', which is no variable of a template. Remove it.")
            if name not in self._variables and name != "tools" and value not in ("", []):
                corrections.warn(row.origin, f"'{name}' of chat_template_kwargs is never used by {self._name}.")

    def _system(self, row: Row) -> str | None:
        if not row.system:
            self.unused.discard("system")
        return row.system or self._data.system

    def _instruction(self) -> str:
        self.unused.discard("instruction")
        instruction = self._data.instruction or ""
        return f"\n\n{instruction}" if instruction[:1].strip() else instruction

    def _with_system_and_instruction(
        self, messages: list[Message], row: Row, corrections: Corrections
    ) -> list[Message]:
        messages = list(messages)
        if self._data.instruction and (asked := [i for i, m in enumerate(messages) if m["role"] == "user"]):
            question = messages[asked[-1]]
            content = [*parts_of(question), {"type": "text", "text": self._instruction()}]
            messages[asked[-1]] = question | {"content": text_of({"content": content})}
        if not (row.system or self._data.system):
            return messages
        own = [text_of(message) for message in messages if message["role"] in ("system", "developer")]
        if own and not holds("".join(own), row.system):
            corrections.warn(row.origin, "the messages have a system message, so the system column is left out.")
        return messages if own else [{"role": "system", "content": self._system(row)}, *messages]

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

    def _render(self, messages: list[Message], /, **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except TemplateSyntaxError as error:
            raise UserError(f"{self._name} is not valid Jinja (line {error.lineno}: {error}). Correct it.") from error
        except Exception as error:  # a template is a program, and may raise anything
            if (written := list(map(with_written_calls, messages))) != messages:
                with suppress(Exception):
                    return self._tokenizer.apply_chat_template(written, tokenize=False, **options)
            raise UserError(
                f"{self._name} refuses these messages ({error}). "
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
                f"Mark images with {IMAGE_MARKER} only, and in a user message. A prompt that is templated already "
                "needs the template's own marks in its place."
            )


def _with_date(template: str, date: datetime.date) -> str:
    """`transformers` lets no function through as a variable, so each call of its clock gives way to the result."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: json.dumps(date.strftime(call[2])), template)


def _has_tools(messages: list[Message], variables: Mapping[str, Any]) -> bool:
    return bool(variables.get("tools")) or any(message.get("tool_calls") for message in messages)


def lent_template(lender: Any, borrower: Any) -> str:
    """The lender's chat template, made to write the lender's start and end tokens under any tokenizer."""
    template = lender.get_chat_template()
    for name in ("bos_token", "eos_token"):
        if name in template and getattr(lender, name) != getattr(borrower, name):
            template = f"{{% set {name} = {json.dumps(getattr(lender, name) or '')} %}}{template}"
    return template
