"""One row of a data set, whatever shape it had in its file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image

Message = dict[str, Any]
Record = tuple[str, Any]
"""A row's origin and what a reader found there, before its shape is checked."""


class Drawing(Protocol):
    @property
    def size(self) -> tuple[int, int]: ...

    def draw(self) -> "Image": ...


@dataclass(frozen=True)
class Picture:
    """An image that is decoded only when a prompt needs its pixels."""

    source: Path | bytes | Drawing = field(repr=False)
    digest: str  # of the content


@dataclass(frozen=True)
class Row:
    prompt: str | list[Message]
    """As TRL's rewards get it: a string if the row's `prompt` column is one, else messages (none for bare `text`)."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Every other column but the images, under our names."""
    origin: str = "a row"
    """Where a person finds it, such as `train.jsonl, line 12`."""
    images: tuple[Picture, ...] = ()
    from_question: bool = False
    """The one message in `prompt` was made from a plain `question` or `problem`."""

    @property
    def bare_prompt(self) -> str | list[Message]:
        """The prompt as it was written: a question is a string again."""
        return self.prompt[0]["content"] if self.from_question and isinstance(self.prompt, list) else self.prompt
