"""Tells an environment that is broken from one that answers some calls with errors, as games do on purpose."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from truestep.environments.workers import LOST
from truestep.errors import RunFailed
from truestep.rewards.results import Failure

logger = logging.getLogger(__name__)

AttemptKind = Literal["reset", "tool", "respond", "mistake"]
"""A mistake is a call that is malformed, or names no tool, or has wrong arguments."""

_ENOUGH_FAILURES = 8  # fewer, even of as few calls, may be chance
_REMEDIES = {
    "error": "Fix that; environment.in_process=true suits a debugger",
    "timeout": "Find what it waits for, or raise environment.timeout",
    "crash": "Fix that, or lower environment.workers if memory is short",
}


@dataclass(frozen=True)
class Attempt:
    kind: AttemptKind
    name: str  # of the tool
    origin: str
    failure: Failure | None = None

    @property
    def label(self) -> str:
        return f"The tool '{self.name}'" if self.kind == "tool" else f"The environment's `{self.kind}`"

    def __str__(self) -> str:
        assert self.failure
        return f"{self.label}, on {self.origin}, {self.failure.summary.rstrip('.')}."


class Health:
    def __init__(self, max_error_share: float) -> None:
        self._max_error_share = max_error_share
        self._suspect: Counter[str] = Counter()  # by kind, the failures since it last looked sound
        self._warned: set[tuple[str, str, str]] = set()

    def check(self, attempts: Sequence[Attempt], has_episodes: bool) -> set[str]:
        """Of one batch. Raises if the environment is broken, and returns the kinds of call that may be."""
        attempts = [attempt for attempt in attempts if attempt.failure != LOST]
        suspect = set()
        for kind in ("reset", "tool", "respond"):
            made = [attempt for attempt in attempts if attempt.kind == kind]
            failed = [attempt for attempt in made if attempt.failure]
            if len(failed) > self._max_error_share * len(made) or (failed and not has_episodes):
                suspect.add(kind)
                self._suspect[kind] += len(failed)
                if self._suspect[kind] >= _ENOUGH_FAILURES or not has_episodes:
                    raise _broken(failed, len(made))
            elif made:
                self._suspect[kind] = 0
        if not has_episodes:
            raise RunFailed("No episode could start, as their worker ended. Try environment.in_process=true.")
        for attempt in attempts:
            self._warn_once(attempt)
        return suspect

    def _warn_once(self, attempt: Attempt) -> None:
        if (failure := attempt.failure) and (subject := (attempt.kind, attempt.name, failure.kind)) not in self._warned:
            self._warned.add(subject)
            is_told = attempt.kind == "tool" and failure.kind != "crash"
            outcome = "The model is told" if is_told else "Such an episode is left unscored"
            text = f"{attempt} {outcome}, and it is counted; only this first case is shown.\n{failure.traceback}"
            logger.warning("%s", text.rstrip())


def _broken(failed: Sequence[Attempt], made: int) -> RunFailed:
    first = failed[0]
    assert first.failure
    return RunFailed(
        f"The environment seems broken, so nothing was trained on it: {len(failed)} of {made} well-formed calls "
        f"failed. {first} {_REMEDIES[first.failure.kind]}. If so many errors are part of the task, set "
        f"environment.max_error_share=1.\n{first.failure.traceback}".rstrip()
    )
