"""What the loop asks of a sampler."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from truestep.data.row import Picture
from truestep.records import Prompt, Request, Rollout
from truestep.samplers.config import Sampling


@dataclass(frozen=True, eq=False)
class PromptWithPictures(Prompt):
    """A server makes its own pixels, so it needs what they were made from."""

    pictures: Sequence[Picture] = ()


def with_pictures(prompt: Prompt, pictures: Sequence[Picture]) -> Prompt:
    return PromptWithPictures(prompt.ids, prompt.text, prompt.vision, pictures) if pictures else prompt


class Sampler(Protocol):
    """Across ranks, every rank makes the same calls with the same arguments, and gets the same results."""

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> int:
        """Returns a ticket for `collect`."""

    def collect(self, ticket: int) -> list[list[Rollout]]:
        """One group per request, in order."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Takes an engine's `weights()`. Rollouts that are drawn with them carry `version`."""
