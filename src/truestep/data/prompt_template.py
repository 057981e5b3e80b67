"""`data.prompt`: a text in which `{name}` stands for a row's column."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from truestep.data.names import fold
from truestep.errors import UserError
from truestep.messages import did_you_mean

logger = logging.getLogger(__name__)

_FIELD = r"""\{(?!\d+\})(?P<name>\w[^{}"':,\\\n]*)\}"""
_AMONG_SINGLE_BRACES = re.compile(rf"\\[A-Za-z]{{2,}}(?:\{{[^{{}}]*\}})+|{_FIELD}")  # `\boxed{answer}` is text
_AMONG_DOUBLED_BRACES = re.compile(rf"(?P<doubled>\{{\{{|\}}\}})|{_FIELD}")
_TYPED_LINE_BREAK = re.compile(r"\\n(?:\\n|\{)|\}\\n(?![a-z])")


class PromptTemplate:
    """Braces around anything but a name are text. A text with `{{` in it doubles its braces, as in Python."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern = _AMONG_DOUBLED_BRACES if "{{" in text else _AMONG_SINGLE_BRACES
        self.names = tuple(dict.fromkeys(match["name"] for match in self._pattern.finditer(text) if match["name"]))

    def warn_of_typed_line_breaks(self) -> None:
        if _TYPED_LINE_BREAK.search(self._text):
            logger.warning(
                r"data.prompt has \n as two characters, which the model gets as they are. For a line break, put the "
                r"""text in double quotes, as in data.prompt='"{a}\n{b}"'."""
            )

    def columns_in(self, columns: Mapping[str, Any], folded: Mapping[str, str]) -> tuple[str, ...]:
        """The row's column for each of `names`."""
        for name in self.names:
            if name not in columns and folded.get(fold(name)) not in columns:
                raise UserError(self.missing(name, list(columns)))
        return tuple(name if name in columns else folded[fold(name)] for name in self.names)

    def fill(self, values: list[Any]) -> str:
        """In one pass, so that braces in a value stay as they are."""
        texts = {name: _as_text(value) for name, value in zip(self.names, values, strict=True)}

        def replacement(match: re.Match[str]) -> str:
            return texts[match["name"]] if match["name"] else match[0][0] if match.lastgroup else match[0]

        return self._pattern.sub(replacement, self._text)

    @staticmethod
    def missing(name: str, found: list[str]) -> str:
        if fold(name) in ("image", "images"):
            return f"data.prompt has {{{name}}}. Write <image> where an image goes."
        return (
            f"data.prompt has {{{name}}}, but the columns are {found[:20]}.{did_you_mean(name, found)} "
            f"Correct it, or double the braces that are text, as in {{{{{name}}}}}."
        )


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)


def _as_text(value: Any) -> str:
    return as_json(value) if isinstance(value, dict | list | bool) else "" if value is None else str(value)
