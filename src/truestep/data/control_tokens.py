"""Keeps a control token that stands in an environment's text from becoming the real one.

A cut is put into each such token before the template sees it, and the text is encoded in pieces, from cut to cut.
"""

import copy
import re
from collections.abc import Callable, Iterable
from typing import Any

from truestep.data.messages import IMAGE_MARKER

CUT = "\ue000cut\ue001"


class ControlTokens:
    def __init__(self, tokenizer: Any, only_special: bool = False) -> None:
        """Other added tokens are words or white space, as in Gemma's vocabulary, unless they look like markup."""
        added = tokenizer.added_tokens_decoder.values()
        self.texts = {token.content for token in added if token.special or re.fullmatch(r"[<\[].+[>\]]", token.content)}
        cut = {token.content for token in added if token.special} if only_special else {*self.texts, IMAGE_MARKER}
        self._starts = re.compile(f"(?={any_of(cut)})(.)", re.DOTALL)

    def as_text(self, value: Any) -> Any:
        """A string, or all those in a message."""
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.as_text, value))
        if not isinstance(value, str):
            return value
        return self._starts.sub(rf"\1{CUT}", value.encode(errors="replace").decode())  # no tokenizer takes a surrogate


def text_encoder(tokenizer: Any) -> Callable[[str], list[int]]:
    """For a text in which no token is special. It has a copy, since that setting would stay with the tokenizer."""
    own, options = (
        copy.deepcopy(tokenizer),
        {"add_special_tokens": False, "split_special_tokens": True, "verbose": False},
    )
    return lambda text: own(text.encode(errors="replace").decode(), **options)["input_ids"]


def any_of(texts: Iterable[str]) -> str:
    """A pattern, which prefers the longest."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
