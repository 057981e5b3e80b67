"""What the user is told of rows that are not taken as they stand, or that look wrong."""

import logging
from collections import Counter

from truestep.errors import UserError

logger = logging.getLogger(__name__)

_LISTED = 10


class Corrections:
    """Under `data.reading_version` 1 none is made and none refuses, so that a run which began so keeps its rows.

    Rows with the same text are counted as one finding, so a text names nothing that differs from row to row.
    """

    def __init__(self, reading_version: int) -> None:
        self._are_made = reading_version > 1
        self._first: dict[str, str] = {}
        self._last: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def makes(self, origin: str, correction: str, *, is_certain: bool = True) -> bool:
        """Whether to make it. `correction` is a clause, such as "a merged cell's value counts for each of its rows"."""
        if not self._are_made:
            self.warn(origin, f"in a new run, {correction}. {_KEPT}")
        elif not is_certain:
            self.warn(origin, f"{correction}.")
        return self._are_made

    def refuse(self, origin: str, problem: str) -> None:
        """`problem` is sentences, the last of them the remedy."""
        if self._are_made:
            raise RowRefused(f"{origin}: {problem}")
        self.warn(origin, f"{problem} A new run refuses this. {_KEPT}")

    def warn(self, origin: str, problem: str) -> None:
        self._first.setdefault(problem, origin)
        self._counts[problem] += self._last.get(problem) != origin  # a row counts once, whatever its turns or cells
        self._last[problem] = origin

    def report(self) -> None:
        """What was found since the last report."""
        found, self._first, self._last = self._first, {}, {}
        for problem, origin in found.items():
            more = self._counts.pop(problem) - 1
            logger.warning("%s%s: %s", origin, f" (and {more:,} more)" if more else "", problem)


def listed(origins: list[str]) -> str:
    """One origin for several rows of a file, so that they can all be mended before the next try."""
    first, *others = origins
    name = first.rpartition(", ")[0]
    places = [origin.removeprefix(f"{name}, ") for origin in others[:_LISTED]]
    more = f" and {len(others) - _LISTED:,} more" if others[_LISTED:] else ""
    return f"{first} (also {', '.join(places)}{more})" if others else first


class RowRefused(UserError):
    """Its message names the row already."""


_KEPT = "This run keeps its rows as it first read them (data.reading_version is 1)."
