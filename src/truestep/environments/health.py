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

AttemptKind = Literal["reset", "tool", "respond", "agent", "mistake"]
"""A mistake is a call that is malformed, or names no tool, or has wrong arguments."""

_ENOUGH_FAILURES = 8  # fewer, even of as few calls, may be chance
_ENOUGH_OF_ONE_TOOL = 32  # in a row, while other tools work
_IF_MEANT = " If so many errors are part of the task, set environment.max_error_share=1."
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
    def subjects(self) -> list[tuple[str, str]]:
        """What it counts towards: its kind of call, and its tool alone."""
        return [] if self.kind == "mistake" else list(dict.fromkeys([(self.kind, ""), (self.kind, self.name)]))

    @property
    def label(self) -> str:
        if self.kind == "agent":
            return "The agent"
        return f"The tool '{self.name}'" if self.kind == "tool" else f"The environment's `{self.kind}`"

    def __str__(self) -> str:
        assert self.failure
        return f"{self.label}, on {self.origin}, {self.failure.summary.rstrip('.')}."


class Health:
    def __init__(self, max_error_share: float) -> None:
        self._max_error_share = max_error_share
        self._suspect: Counter[tuple[str, str]] = Counter()  # by subject, the failures since it last looked sound
        self._warned: set[tuple[str, str, str]] = set()

    def check(self, attempts: Sequence[Attempt], earlier: Sequence[Attempt], is_stuck: bool) -> set[str]:
        """Of one batch, after the step's `earlier` ones. Raises if it is broken, and returns the kinds that may be."""
        attempts, earlier = ([one for one in some if one.failure != LOST] for some in (attempts, earlier))
        if is_stuck and (failed := [attempt for attempt in attempts if attempt.failure]):
            raise _broken(failed, len(attempts), "")
        if is_stuck:
            raise RunFailed("No episode could start, as their worker ended. Try environment.in_process=true.")
        suspect = set()
        for kind, name in dict.fromkeys(subject for attempt in attempts for subject in attempt.subjects):
            made = [one for one in (*earlier, *attempts) if (kind, name) in one.subjects]
            failed = [one for one in made if one.failure]
            if len(failed) <= self._max_error_share * len(made) or (name and len(failed) < len(made)):
                self._suspect[kind, name] = 0
                continue
            suspect |= set() if name else {kind}
            self._suspect[kind, name] += sum(bool(one.failure) for one in attempts if (kind, name) in one.subjects)
            if self._suspect[kind, name] >= (_ENOUGH_OF_ONE_TOOL if name else _ENOUGH_FAILURES):
                raise _broken(failed, len(made), _IF_MEANT)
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


def _broken(failed: Sequence[Attempt], made: int, aside: str) -> RunFailed:
    first = failed[0]
    assert first.failure
    subject, calls = ("agent", "episodes") if first.kind == "agent" else ("environment", "well-formed calls")
    return RunFailed(
        f"The {subject} seems broken, so nothing was trained on it: {len(failed)} of {made} {calls} "
        f"failed. {first} {_REMEDIES[first.failure.kind]}.{aside}\n{first.failure.traceback}".rstrip()
    )
