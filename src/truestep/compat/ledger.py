"""What became of each of another trainer's settings: it is read, ignored for a reason, or refused with a remedy."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from truestep.errors import UserError

logger = logging.getLogger(__name__)

RecipeKeys = dict[str, Any]  # of one section


class Ledger(ABC):
    def __init__(self, subject: str, given: dict[str, Any]) -> None:
        """`subject` names the settings in a refusal. `given` are those that the user set."""
        self.notices: list[str] = []
        """Where the run differs from the other trainer's."""
        self._subject, self._given = subject, given
        self._refusals: dict[str, list[str]] = defaultdict(list)
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._given

    def notice(self, key: str, difference: str) -> None:
        self.notices.append(f"{self._spelt(key)}: {difference}.")

    def refuse(self, key: str, reason: str) -> None:
        """Translation goes on, so that one message names all that has to change."""
        self._read.add(key)
        self._refusals[reason].append(self._spelt(key))

    def settle(self) -> dict[str, list[str]]:
        """Returns the ignored keys by reason. Raises if any key is refused or unknown."""
        ignored: dict[str, list[str]] = defaultdict(list)
        for key in [key for key in self._given if key not in self._read]:
            if reason := self._reason_to_ignore(key):
                ignored[reason].append(self._name(key))
        if self._refusals:
            lines = [f"  {', '.join(settings)}: {reason}." for reason, settings in self._refusals.items()]
            raise UserError("\n".join([f"These {self._subject} cannot be translated:", *lines]))
        return dict(ignored)

    def _name(self, key: str) -> str:
        """As the user wrote it."""
        return key

    @abstractmethod
    def _spelt(self, key: str) -> str:
        """With its value."""

    @abstractmethod
    def _reason_to_ignore(self, key: str) -> str | None:
        """For a key that nothing has read. Refuses it if there is none."""


def announce(ignored: Mapping[str, Sequence[str]], notices: Iterable[str]) -> None:
    for reason, keys in ignored.items():
        logger.info(f"Ignored, because {reason}: {', '.join(keys)}.")
    for notice in notices:
        logger.warning(notice)
