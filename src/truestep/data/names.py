"""The names of columns that have a meaning."""

from collections.abc import Iterable
from functools import lru_cache

PROMPTS = ("prompt", "question", "problem", "messages", "chosen", "text")  # the first that a row has is used
CONVERSATIONS = ("conversations", "conversation")  # ShareGPT's name for `messages`
INPUTS = ("input", "context")  # what Alpaca's instruction is about
OUTPUTS = ("output", "response")
ANSWERS = ("answer", "solution", "ground_truth")


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """What is left of a column's name once case and spacing are set aside."""
    return "_".join(name.replace("\ufeff", "").replace("-", " ").lower().split())


def by_folded(names: Iterable[str]) -> dict[str, str]:
    """Of two names that fold alike, the one that is spelled so."""
    return {fold(name): name for name in sorted(names, key=lambda name: name == fold(name))}
