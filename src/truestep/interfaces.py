"""What a step asks of a sampler, a teacher and an engine, and a checkpoint of all else that changes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from truestep.config import Sampling
from truestep.records import ForwardOptions, ForwardOutput, Group, Request, Rollout, TeacherOutput, Turn
from truestep.system.loss_scale import LossScale


class Stream(Protocol):
    """One rank's sampler while it plays episodes: it takes each turn when that is due."""

    context: float  # the most tokens in a sequence

    def add(self, turn: Turn) -> Future[Rollout]:
        """What the episode's earlier turns computed may be used again."""

    def forget(self, episode: int) -> None: ...

    def work(self) -> bool:
        """Does a little, and never waits. False if there was nothing to do."""

    def break_off(self) -> None:
        """Collective. Turns end where they are, by `length`. One that has no token yet may never be answered.

        With stop strings, which could lie across the break, those that have begun are drawn to their end.
        """

    def is_stalled(self) -> bool:
        """Whether a turn waits for `recover`."""

    def recover(self) -> bool:
        """Collective. False if no rank was stalled."""


class Sampler(Protocol):
    """Across ranks, every rank makes the same calls, each with what it holds, and gets the results of that."""

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> int:
        """Returns a ticket for `collect`."""

    def collect(self, ticket: int) -> list[Group]:
        """One group per request, numbered in order."""

    def stream(self, sampling: Sampling) -> AbstractContextManager[Stream]:
        """Another package's sampler need not have it."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Takes an engine's `weights()`. Rollouts that are drawn with them carry `version`."""


class Teacher(Protocol):
    def score(self, groups: Sequence[Group]) -> list[list[TeacherOutput]]:
        """The log-probs of the very ids that the student sampled."""


class Companion:
    """What changes in a run beside the policy, and so is part of a checkpoint. Every rank makes each call."""

    def state(self) -> Any:
        """JSON data, taken when a step is whole."""

    def restore(self, state: Any) -> None: ...

    def save(self, folder: Path) -> None:
        """Its tensors, which change only in a step's update."""

    def load(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class Loss:
    options: ForwardOptions
    total: Callable[[Sequence[Rollout], Sequence[ForwardOutput]], Tensor]
    """Of some of the rollouts. The calls add up, so any denominator is the loss's own business."""


class Engine(Protocol):
    """Across ranks, every rank makes the same calls, each with what it holds, and gets the outputs of that."""

    tokens_per_pass: int
    loss_scale: LossScale

    def forward_backward(self, examples: Sequence[Rollout], loss: Loss) -> tuple[float, list[ForwardOutput]]:
        """Adds to the gradients. Returns the loss, and each rollout's outputs, detached and on the CPU."""

    def forward(
        self, rollouts: Sequence[Rollout], options: ForwardOptions, reference: bool = False
    ) -> list[ForwardOutput]:
        """Without gradients. `reference`: under the weights that the run started from."""

    def step(self, lr: float) -> float:
        """Clips, updates and clears the gradients, and returns their norm. A norm of 0, inf or NaN changes nothing."""

    def discard_gradients(self) -> None: ...

    def use_less_memory(self) -> bool:
        """Makes later micro-batches smaller. False if they cannot be."""

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights as they are computed with, under Hugging Face names."""

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """What `step` would clip: whole tensors, summed over replicas, under Hugging Face names. For tests."""

    def offloaded(self) -> AbstractContextManager[None]:
        """Frees the device for a sampler. Meanwhile the engine takes no call."""

    def save_weights(self, folder: Path) -> None: ...

    def save_optimizer(self, folder: Path) -> None: ...

    def load(self, checkpoint: Path) -> None:
        """Reads what was saved in its `weights` and `optimizer` folders."""
