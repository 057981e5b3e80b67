"""Reads verl's command line with Hydra's parser."""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from truestep.errors import UserError
from truestep.messages import shown
from truestep.recipes.tree import MAX_DEPTH

try:
    from hydra._internal.grammar.functions import Functions
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException
except ImportError as error:
    raise UserError(f"truestep verl needs the package hydra-core ({error}). Run: pip install hydra-core") from error

_SHORT_FLAGS = {"-cn": "--config-name", "-cp": "--config-path"}
_KEY = re.compile(r"\+{0,2}([\w$-]+(?:[./@][\w$-]+)*)")
# Hydra refuses `~/josé`, `x=y` and `run#1` without quotes, so such characters pass its parser percent-encoded.
_NOT_IN_GRAMMAR = re.compile(r"""(?<!\\)=|[^-\w\s/\\+.$*@?|:,=()\[\]{}'"]""", re.ASCII)
# It also refuses a line break between items, and a comma after the last. Quoted text is matched first, and stays.
_LOOSE = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<!\\),(?=\s*[\]}])|[\r\n]""", re.DOTALL)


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
    tidy = _LOOSE.sub(lambda found: found[1] or " ", text.strip())
    encoded = _NOT_IN_GRAMMAR.sub(lambda found: "%" + found[0].encode(errors="surrogatepass").hex("%"), tidy)
    try:
        override = OverridesParser(Functions()).parse_override(f"key={encoded}")
    except RecursionError:
        raise ValueError("values are nested too deeply; flatten them") from None
    except HydraException:
        raise ValueError(
            f"{shown(text)} cannot be read. Close each bracket and quote, write a mapping as {{name:value}} with no "
            "quotes around the names, and put text with brackets inside quotes. Quote spaces for the shell"
        ) from None
    if override.is_sweep_override():
        raise ValueError("commas make a sweep, which is not supported; write a list in [brackets], or quote the text")
    return _decoded(override.value())


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {_decoded(str(key)): _decoded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return unquote(value, errors="surrogatepass") if isinstance(value, str) else value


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
                cause = str(error).replace(shown(text), "its value") if "env_vars" in word else error  # may be a secret
                raise UserError(f"{key[1]}: {cause}.") from None


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    else:
        yield key, value
