"""The trained tokens of some rollouts, end to end on the device, so that a loss takes a few operations for all."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from truestep.errors import UserError
from truestep.records import ForwardOutput, Rollout
from truestep.system.devices import send, widest_float


class TrainedTokens:
    """The other tokens are dropped before any exp could overflow on them. Values are in fp64, where a device has it."""

    def __init__(self, rollouts: Sequence[Rollout], outputs: Sequence[ForwardOutput]) -> None:
        self.rollouts, self._outputs = rollouts, outputs
        self.device = outputs[0].logprobs.device
        self.lengths = [int(rollout.trained.count_nonzero()) for rollout in rollouts]
        trained = torch.cat([rollout.trained for rollout in rollouts])
        self._index = None if trained.all() else send(trained.nonzero()[:, 0], self.device)

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], outputs: Sequence[ForwardOutput]) -> "TrainedTokens | None":
        """Of those rollouts that have any. None if none has."""
        pairs = [(rollout, one) for rollout, one in zip(rollouts, outputs, strict=True) if rollout.trained.any()]
        return cls(*zip(*pairs, strict=True)) if pairs else None

    def given(self, read: Callable[[Rollout], Tensor | None]) -> Tensor:
        """A field of the rollouts: [T, ...] each -> [N, ...]"""
        return self._joined(list(map(read, self.rollouts)))

    def computed(self, read: Callable[[ForwardOutput], Tensor | None]) -> Tensor:
        """As `given`, for a field of the engine's outputs."""
        return self._joined(list(map(read, self._outputs)))

    @property
    def logprobs(self) -> Tensor:
        return self.computed(lambda output: output.logprobs)

    def sums(self, values: Tensor) -> Tensor:
        """[N] -> [B], over each sequence."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.sequence, values)

    def sequence_sum(self, values: Tensor) -> Tensor:
        """[N] -> [N]: each token gets its sequence's."""
        return self.sums(values)[self.sequence]

    def sequence_mean(self, values: Tensor) -> Tensor:
        return self.sequence_sum(values) / self.sequence_length

    @cached_property
    def sequence(self) -> Tensor:
        """[N]: the rollout that each token is of."""
        return send(torch.repeat_interleave(torch.tensor(self.lengths)), self.device)

    @cached_property
    def sequence_length(self) -> Tensor:
        """[N]"""
        return send(torch.tensor(self.lengths), self.device)[self.sequence]

    def _joined(self, parts: list[Tensor | None]) -> Tensor:
        present = [part for part in parts if part is not None]
        if len(present) < len(parts):
            raise UserError(
                "A rollout lacks what this loss needs. In a loop of your own, `parts.algorithm.advantages` adds "
                "advantages, `parts.teacher.score` a teacher's log-probs, and `parts.update` the reference's and "
                "normalised importance weights."
            )
        values = send(torch.cat(present).to(widest_float(self.device)), self.device)
        return values if self._index is None else values.index_select(0, self._index)
