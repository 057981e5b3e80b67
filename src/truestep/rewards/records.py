"""What goes into scoring and what comes out."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from truestep.records import Message, Row, VerlView
from truestep.rewards.results import Outcome


@dataclass(frozen=True)
class EpisodeSample:
    """What a sample has if it is an episode."""

    messages: list[Message]
    """Those after the prompt."""
    turns: int
    turn_reward: float | None
    outcomes: Mapping[str, Outcome]
    """By name, of the rewards that have read its environment."""
    verl: VerlView | None = None


@dataclass(frozen=True)
class Sample:
    """A rollout as the workers get it, without torch."""

    row: Row
    text: str
    """The completion, or an episode's last turn, without the id that ended it."""
    ids: list[int]
    group: int
    opening: str = ""
    """Such as `<think>`, if the prompt ends in it."""
    episode: EpisodeSample | None = None

    @property
    def prompt_messages(self) -> list[Message]:
        prompt, system = self.row.prompt, self.row.system
        messages = [{"role": "user", "content": prompt}] * bool(prompt) if isinstance(prompt, str) else prompt
        has_system = not system or any(message["role"] == "system" for message in messages)
        return messages if has_system else [{"role": "system", "content": system}, *messages]

    @property
    def completion_messages(self) -> list[Message]:
        return self.episode.messages if self.episode else [{"role": "assistant", "content": self.text}]

    def outline(self) -> "Sample":
        """What other ranks are told of it."""
        episode = self.episode and replace(self.episode, messages=[], outcomes={}, verl=None)
        return Sample(Row("", origin=self.row.origin), "", [], self.group, episode=episode)


class ScoringModel(Protocol):
    """A reward that the training process computes itself, on all of a rank's samples together."""

    def describe(self) -> str: ...

    def score(self, samples: Sequence[Sample]) -> Generator[tuple[int, Outcome], None, None]:
        """Each sample's index and outcome, as soon as there is one."""


@dataclass(frozen=True)
class Scored:
    totals: list[float | None]
    """The weighted sum for each sample. None: no reward applies to it, or one failed on it."""
    by_reward: dict[str, list[float | None]]
    """Unweighted, by reward name."""
    failed: int
    """Samples on which a reward raised, timed out, crashed or gave NaN or infinity."""
    timed_out: int
    """Those of the failed samples on which a reward timed out."""
    metrics: dict[str, float]
    """Means of the numbers that rewards logged, as `<reward name>/<key>`."""
    extras: list[dict[str, Any]]
    """For each sample, what rewards logged, as `<reward name>/<key>`, and `<reward name>/error`. JSON-safe."""

    def among(self, places: Sequence[int]) -> "Scored":
        """For these samples alone. Counts and means stay those of all."""
        totals, extras = [self.totals[at] for at in places], [self.extras[at] for at in places]
        by_reward = {name: [values[at] for at in places] for name, values in self.by_reward.items()}
        return replace(self, totals=totals, by_reward=by_reward, extras=extras)

    def of(self, index: int) -> dict[str, float | None]:
        return {name: values[index] for name, values in self.by_reward.items()}
