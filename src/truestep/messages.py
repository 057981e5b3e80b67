"""How values appear in messages, and how messages reach standard error."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import Any

# C0 and C1 controls but tab and newline, direction controls, line and paragraph separators, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def did_you_mean(word: str, known: list[str]) -> str:
    matches = get_close_matches(word, known, n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def shown(value: Any) -> str:
    """A value as a message quotes it."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if value is None or value == "":
        return "empty"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def summary(error: BaseException) -> str:
    """Its type and its first line."""
    first_line = next(iter(str(error).strip().splitlines()), "").rstrip(".")
    return f"{type(error).__name__}: {first_line}"


def plain(text: str) -> str:
    """Shows escape and control codes as Python spells them, so that nothing obeys them. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def print_line(text: str) -> None:
    # `sys.stderr` is looked up each time, because a live display replaces it with a stream that prints above itself.
    # A reader that has gone away (`| head`) is no reason to end a run.
    with suppress(OSError):
        sys.stderr.write(plain(text) + "\n")
        sys.stderr.flush()


class _PlainHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            print_line(prefix + self.format(record))
        except Exception:
            self.handleError(record)


@contextmanager
def show_logs() -> Iterator[None]:
    """Prints the package's notices and warnings, unless a handler (the user's, or an outer call's) takes them."""
    logger = logging.getLogger("truestep")
    if logger.hasHandlers():
        yield
        return
    handler, level, propagate = _PlainHandler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    # A library that gives the root logger a handler later on would print every record a second time.
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def figure(value: float) -> str:
    """A metric as a sentence quotes it."""
    return f"{value:.3f}" if value == 0 or 0.005 <= abs(value) < 1e4 else f"{value:.2g}"
