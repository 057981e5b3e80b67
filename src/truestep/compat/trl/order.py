"""The rows of each round of sampling, in TRL's order, and how a round is cut into TRL's micro-batches."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from truestep.compat.trl.config import GRPOConfig
from truestep.errors import UserError
from truestep.records import Rollout

Example = Mapping[str, Any]


def is_stream(dataset: Any) -> bool:
    return not hasattr(dataset, "__len__")


class Order:
    """The rows that do not fill an epoch's last round are left out of it. A stream is read as it is needed."""

    def __init__(self, dataset: Any, config: GRPOConfig, rows_per_round: int) -> None:
        self._dataset, self._config, self._size = dataset, config, rows_per_round
        self.micro_steps_per_round = (config.steps_per_generation or 1) * config.num_iterations
        self._generator, self._epoch = torch.Generator().manual_seed(config.seed), -1
        self._indices: list[int] = []
        self._stream, self._next_round = self._streamed_rounds(), 0
        if is_stream(dataset) and config.max_steps <= 0:
            raise UserError("train_dataset is a stream, which has no epochs. Set max_steps.")
        if not is_stream(dataset) and len(dataset) < rows_per_round:
            raise self._too_few()

    @property
    def micro_steps_per_epoch(self) -> int:
        if is_stream(self._dataset):
            return self._config.max_steps * self._config.gradient_accumulation_steps
        return len(self._dataset) // self._size * self.micro_steps_per_round

    def rows(self, epoch: int, number: int) -> list[tuple[str, Example]]:
        """Of that round of the epoch, each with its origin. Calls only go forward."""
        if is_stream(self._dataset):
            rows, self._next_round = next(islice(self._stream, number - self._next_round, None)), number + 1
            return [(f"train_dataset, streamed row {at}", row) for at, row in enumerate(rows, number * self._size)]
        while self._epoch < epoch:
            shuffled, self._epoch = torch.randperm(len(self._dataset), generator=self._generator), self._epoch + 1
            self._indices = shuffled.tolist() if self._config.shuffle_dataset else list(range(len(shuffled)))
        indices = self._indices[number * self._size :][: self._size]
        return [(f"train_dataset[{index}]", self._dataset[index]) for index in indices]

    def _streamed_rounds(self) -> Iterator[list[Example]]:
        shuffles = self._config.shuffle_dataset and hasattr(self._dataset, "shuffle")
        dataset = self._dataset.shuffle(seed=self._config.seed) if shuffles else self._dataset
        for epoch in count():
            if shuffles:
                dataset.set_epoch(epoch)
            rows = iter(dataset)
            if len(taken := list(islice(rows, self._size))) < self._size:
                raise self._too_few()
            while len(taken) == self._size:
                yield taken
                taken = list(islice(rows, self._size))

    def _too_few(self) -> UserError:
        return UserError(
            f"train_dataset has fewer rows than the {self._size} of one round of sampling. Add rows, or lower "
            "per_device_train_batch_size or gradient_accumulation_steps."
        )


def micro_batches(rollouts: Sequence[Rollout], first: int, config: GRPOConfig) -> list[list[Rollout]]:
    """Of one process's part of a round, which begins at that micro-step. Each update gets its rollouts by chance."""
    size, steps = config.per_device_train_batch_size, config.steps_per_generation or 1
    shuffled = [rollouts[index] for index in shuffled_places(len(rollouts), (config.seed, first, config.process_index))]

    def updates_and_length(place: int) -> tuple[int, int]:
        micro_steps = (first + iteration * steps + place // size for iteration in range(config.num_iterations))
        rollout = shuffled[place]
        length = sum(len(one.completion_ids) for one in rollout.transcripts) if rollout.trained.any() else 0
        return sum(at // config.gradient_accumulation_steps for at in micro_steps), length

    ordered = [shuffled[place] for place in sorted(range(len(shuffled)), key=updates_and_length)]
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def shuffled_places(count: int, seed: tuple[int, ...]) -> list[int]:
    return np.random.default_rng(seed).permutation(count).tolist()
