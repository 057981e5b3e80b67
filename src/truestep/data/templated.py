"""Tells a prompt that the chat template has written already from one that it has yet to write."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from truestep.data.turns import STAND_IN
from truestep.errors import UserError
from truestep.records import Message

_FIRST_WORD = re.compile(r"<[^<>]*>|\[[^][]*\]|\S+")
_UP_TO_THE_THOUGHT = re.compile(r".*?(?:assistant|model)|.*?(?=</?think>)|.*", re.DOTALL)
_CONTROL_TOKEN = re.compile(r"\s*<[|\uff5c][^<>\s]+>")


@dataclass(frozen=True)
class Marks:
    """What a template writes around the user's words. Empty where it writes nothing to know it by."""

    bos: str = ""
    starts: tuple[str, ...] = ()
    handover: str = ""  # from the user's turn to the assistant's
    ending: str = ""  # all that follows the assistant's words

    @classmethod
    def of(cls, render: Callable[..., str], shaped: Callable[[Message], Message], bos: str) -> "Marks":
        def around(*roles: str, **options: bool) -> list[str]:
            with suppress(UserError):
                return render([shaped({"role": role, "content": STAND_IN}) for role in roles], **options).split(
                    STAND_IN
                )
            return [""]

        head, *rest = around("user", add_generation_prompt=True)
        handover = _UP_TO_THE_THOUGHT.match(rest[-1] if rest else "")
        bos = bos if head.startswith(bos) else ""
        heads = [text.removeprefix(bos) for text in (head, around("system", "user")[0])]
        starts = [bos, *(word[0] for text in heads if (word := _FIRST_WORD.search(text)))]
        ending = around("user", "assistant")[-1]
        return cls(bos, tuple(filter(None, starts)), handover[0].strip() if handover else "", ending)

    def are_in(self, prompt: str) -> bool:
        """A question that only quotes the marks does not begin with one."""
        return bool(self.handover) and prompt.lstrip().startswith(self.starts) and self.handover in prompt

    def are_suspected_in(self, prompt: str) -> bool:
        """Written by another model's template, or without the assistant's opening."""
        return "<" in prompt and bool(
            _CONTROL_TOKEN.match(prompt) or ("<" in self.handover and self.handover in prompt)
        )
