"""What an unquoted value means, given what its key accepts."""

import logging
import re
from types import NoneType
from typing import Any

from truestep.recipes.schema import Form, choices, kinds
from truestep.recipes.tree import Key, Node, dotted

logger = logging.getLogger(__name__)

_NULLS = {"", "~", "null", "Null", "NULL", "None"}
_FLAGS = {"true": True, "false": False}
_FLAG_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_LEADING_ZERO = re.compile(r"[-+]?0[0-9_]+")
_PROSE_KEYS = {"prompt", "system", "instruction", "stop", "kwargs", "template_kwargs"}


def is_null(node: Node) -> bool:
    return node.value is None or (node.unquoted and node.value in _NULLS)


def needs_quotes(text: str) -> bool:
    """Whether some key would read `text`, unquoted, as something else."""
    return text in _NULLS or text.lower() in {*_FLAGS, *_FLAG_WORDS, "none"} or read_number(text) is not None


def read_scalar(node: Node, forms: list[Form], key: Key) -> Any:
    text, accepted = node.value, kinds(forms)
    word, number = text.lower(), read_number(text)
    if text in choices(forms):
        return text
    if text in _NULLS or (word == "none" and NoneType in accepted):
        return None
    if Any in accepted:
        return _read_untyped(node, key)
    if word in _FLAGS | _FLAG_WORDS and bool in accepted:
        return (_FLAGS | _FLAG_WORDS)[word]
    if number is not None and (str not in accepted or float in accepted):
        return number
    return number if int in accepted and isinstance(number, int) and str(number) == text else text


def check_comment(node: Node, key: Key) -> None:
    """YAML cuts `Answer after ####` at the first #, which would change every prompt without a word."""
    if not node.comment or _PROSE_KEYS.isdisjoint(key) or (node.value and needs_quotes(node.value)):
        return
    problem = f"YAML reads '{node.comment.strip()}' as a comment, not as part of {dotted(key)}."
    remedy = "Put the text in single quotes, or two spaces before a comment."
    if re.match(r" #[#0-9]", node.comment):
        raise node.origin.error(f"{problem} {remedy}")
    if node.comment.startswith(" #") and " " in node.value:
        logger.warning("%s: %s %s", node.origin.label, problem, remedy)


def _read_untyped(node: Node, key: Key) -> Any:
    text, number = node.value, read_number(node.value)
    if text.lower() in _FLAG_WORDS or _LEADING_ZERO.fullmatch(text):
        other = str(_FLAG_WORDS.get(text.lower(), number)).lower()
        raise node.origin.error(f"{dotted(key)}: {text} can be read in two ways. Write {other}, or '{text}' in quotes.")
    return _FLAGS.get(text.lower(), text if number is None else number)


def read_number(text: str) -> int | float | None:
    if re.fullmatch(r"[-+]?\.(inf|nan)", text.lower()):
        return float(text.replace(".", ""))
    if len(text) > 100 or not _NUMBER.fullmatch(text):
        return None
    return int(text) if text.lstrip("+-").replace("_", "").isdecimal() else float(text)
