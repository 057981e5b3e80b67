"""Reads Hydra's command line. Hydra itself pins an ANTLR runtime that math-verify's cannot stand beside."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from truestep.errors import UserError
from truestep.messages import shown
from truestep.recipes.tree import MAX_DEPTH

_SHORT_FLAGS = {"-cn": "--config-name", "-cp": "--config-path"}
_KEY = re.compile(r"\+{0,2}([\w$-]+(?:[./@][\w$-]+)*)")

_DIGITS = "[0-9](?:_?[0-9])*"
_WHOLE = "(?:0|[1-9](?:_?[0-9])*)"
_POINTED = rf"(?:{_WHOLE}\.(?:{_DIGITS})?|\.{_DIGITS})"
_INT = re.compile(rf"[-+]?{_WHOLE}")
_FLOAT = re.compile(rf"[-+]?(?:{_POINTED}|(?:{_POINTED}|{_WHOLE})e[-+]?{_DIGITS}|inf|nan)", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "null": None}

_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)
_BARE = re.compile(r"""(?:\\.|\$\{[^}]*\}|[^,\[\]{}()'"])*""", re.DOTALL)
_BARE_KEY = re.compile(r"""(?:\\.|[^:,\[\]{}()'"])+""", re.DOTALL)
_ESCAPE = re.compile(r"\\([\\()\[\]{}:=, \t])")

Item = TypeVar("Item")


def read_words(words: Sequence[str]) -> dict[str, Any]:
    """The last value of each dotted key. A mapping is merged, as in Hydra, so it gives one key for each leaf."""
    given: dict[str, Any] = {}
    for key, value in _pairs(iter(words)):
        for name, leaf in _leaves(key, value):
            if leaf != {}:
                given = {old: held for old, held in given.items() if not old.startswith(f"{name}.")}
            given[name] = leaf
    return given


def read_value(text: str) -> Any:
    reader = _Reader(text)
    value = reader.element(depth=0)
    if reader.takes(","):
        raise ValueError("commas make a sweep, which is not supported; write a list in [brackets], or quote the text")
    if reader.rest.strip():
        raise ValueError(f"{shown(reader.rest)} cannot be read; put text with brackets or quotes inside quotes")
    return value


def _pairs(words: Iterator[str]) -> Iterator[tuple[str, Any]]:
    for word in words:
        name, equals, text = word.partition("=")
        if (flag := _SHORT_FLAGS.get(name, name)) in _SHORT_FLAGS.values():
            yield flag, text if equals else next(words, "")
        elif name.startswith("-"):
            raise UserError(f"Hydra's option {name} is not supported. Remove it; --print shows the settings.")
        elif name.startswith("~"):
            raise UserError(f"{shown(word)}: keys cannot be deleted. Give the key the value that it should have.")
        elif not equals or not (key := _KEY.fullmatch(name)) or name.count(".") > MAX_DEPTH:
            raise UserError(f"{shown(word)} is not key=value. Write it as in data.train_batch_size=64.")
        else:
            try:
                yield key[1], read_value(text)
            except ValueError as error:
                raise UserError(f"{key[1]}: {error}.") from None


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    else:
        yield key, value


@dataclass
class _Reader:
    rest: str

    def takes(self, mark: str) -> bool:
        if found := self.rest.lstrip().startswith(mark):
            self.rest = self.rest.lstrip().removeprefix(mark)
        return found

    def element(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"values are nested more than {MAX_DEPTH} deep; flatten them")
        if self.takes("["):
            return self._items("]", lambda: self.element(depth + 1))
        if self.takes("{"):
            return dict(self._items("}", lambda: (self._key(), self.element(depth + 1))))
        if quoted := self._match(_QUOTED):
            return _unquoted(quoted[2], quoted[1])
        bare = self._match(_BARE)
        return _scalar(bare[0].strip() if bare else "")

    def _items(self, closer: str, item: Callable[[], Item]) -> list[Item]:
        items: list[Item] = []
        while not self.takes(closer):
            if items and not self.takes(","):
                raise ValueError(f"a '{closer}' is missing; if the value has spaces, quote it for the shell")
            items.append(item())
        return items

    def _key(self) -> str:
        key = self._match(_BARE_KEY)
        if not key or not self.takes(":"):
            raise ValueError("write a mapping as {name:value,name:value}, with no quotes around the names")
        return _ESCAPE.sub(r"\1", key[0].strip())

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.rest.lstrip()):
            self.rest = found.string[found.end() :]
        return found


def _unquoted(text: str, quote: str) -> str:
    """Backslashes are only special in a run that ends at a quote."""
    return re.sub(rf"(\\+)({quote}|\Z)", lambda run: "\\" * (len(run[1]) // 2) + run[2], text)


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INT.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _ESCAPE.sub(r"\1", text)
