"""What the loop asks of an engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from truestep.engines.config import EngineConfig, OptimizerConfig
from truestep.engines.loss_scale import LossScale
from truestep.launch.devices import is_cuda
from truestep.launch.ranks import Ranks
from truestep.modeling.config import ModelConfig
from truestep.modeling.flex_attention import SHORTEST
from truestep.modeling.language_model import LanguageModel
from truestep.records import Example, Needs, Scores


@dataclass(frozen=True)
class Loss:
    needs: Needs
    total: Callable[[Sequence[Example], Sequence[Scores]], Tensor]
    """Of some of the examples. The calls add up, so any denominator is the loss's own business."""


@dataclass(frozen=True)
class EngineSetup:
    """What an engine that spreads over ranks is built from. It loads weights of its own."""

    model: ModelConfig
    engine: EngineConfig
    optimizer: OptimizerConfig
    seed: int
    like: LanguageModel  # a probed copy, for its config, vocabulary and fast paths; never trained
    device: torch.device
    dtype: torch.dtype  # of computation
    spare_memory: int  # the same on every rank
    uses_reference: bool
    ranks: Ranks

    @property
    def token_multiple(self) -> int:
        """Ranks that share a pass must pad it alike, even if FlexAttention has given way on only one of them."""
        return SHORTEST if is_cuda(self.device) and self.engine.ranks_per_replica > 1 else 1


class Engine(Protocol):
    """Across ranks, every rank makes the same calls with the same arguments, and gets the same results."""

    tokens_per_pass: int
    loss_scale: LossScale

    def forward_backward(self, examples: Sequence[Example], loss: Loss) -> tuple[float, list[Scores]]:
        """Adds to the gradients. Returns the loss, and each example's scores, detached and on the CPU."""

    def score(self, examples: Sequence[Example], needs: Needs, reference: bool = False) -> list[Scores]:
        """Without gradients. `reference`: under the weights that the run started from."""

    def step(self, lr: float) -> float:
        """Clips, updates and clears the gradients, and returns their norm. A norm of 0, inf or NaN changes nothing."""

    def discard_gradients(self) -> None: ...

    def use_less_memory(self) -> bool:
        """Makes later passes smaller. False if they cannot be."""

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights as they are computed with, under Hugging Face names."""

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """What `step` would clip: whole tensors, summed over replicas, under Hugging Face names. For tests."""

    def parked(self) -> AbstractContextManager[None]:
        """Frees the device for a sampler. Meanwhile the engine takes no call."""

    def save_weights(self, folder: Path) -> None: ...

    def save_optimizer(self, folder: Path) -> None: ...

    def load(self, checkpoint: Path) -> None:
        """Reads what was saved in its `weights` and `optimizer` folders."""
