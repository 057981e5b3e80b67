"""Plays rows that have no environment: each sample is a single turn."""

from collections.abc import Callable
from itertools import count

from truestep.config import Sampling
from truestep.environments.player import LiveCalls, Played
from truestep.environments.schedule import Play, Schedule
from truestep.interfaces import Stream
from truestep.records import Prompt, Rollout, Row, Turn

_SAMPLES_UNDER_WAY = 4096  # on a rank


class Completions:
    """In the place of a `Player`."""

    allows_threads = True

    def __init__(self, render: Callable[[Row], Prompt]) -> None:
        self._render, self._serials = render, count()

    def sampling(self, sampling: Sampling) -> Sampling:
        return sampling

    def schedule(self, stream: Stream, samples: int) -> Schedule:
        return Schedule(stream, is_fixed=False, lanes=max(1, _SAMPLES_UNDER_WAY // samples))

    def group(
        self, schedule: Schedule, row: Row, seed: tuple[int, ...], sampling: Sampling, samples: int, live: LiveCalls
    ) -> Play[list[Played]]:
        """Its samples count as one episode, so that they stay with the cache that has their prompt."""
        prompt, serial, played = self._render(row), next(self._serials), []
        turns = [Turn(prompt, 1, (*seed, number), serial, sampling.max_new_tokens) for number in range(samples)]
        for ending in [schedule.start(_drawn(turn)) for turn in turns]:
            played.append(Played((yield ending), []))
        schedule.stream.forget(serial)
        return played


def _drawn(turn: Turn) -> Play[Rollout]:
    return (yield turn)
