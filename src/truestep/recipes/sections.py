"""The sections that are about a whole run: `cluster`, `eval`, `checkpoint` and `log`."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from truestep.config import Section

COMPLETIONS_AT_ONCE = 512  # of an evaluation


class ClusterConfig(Section):
    address: str | None = None
    """The address of a running Ray cluster: `HOST:PORT`, or `auto` on one of its nodes."""
    nodes: PositiveInt = 1
    """How many of its nodes share the ranks."""
    timeout_minutes: PositiveFloat = 120
    """How long a rank waits for the others. It must cover the slowest rank's sampling or evaluation."""

    @model_validator(mode="after")
    def _need_a_cluster(self) -> "ClusterConfig":
        if self.nodes > 1 and not self.address:
            raise ValueError("nodes counts those of a Ray cluster; set cluster.address, or under torchrun remove it")
        return self


class EvalConfig(Section):
    every: NonNegativeInt = 0
    """Steps between evaluations. There is always one before the first step and one after the last."""
    samples: PositiveInt = 1
    """The completions of each held-out prompt."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy. Above it, `rollout`'s top-k, top-p and min-p apply."""
    max_rows: PositiveInt | None = None
    """The most rows that are scored in each held-out set."""


class CheckpointConfig(Section):
    every: NonNegativeInt = 20
    """Steps between checkpoints; 0 is off. One is always saved at the end, and on a stop signal."""
    every_minutes: PositiveFloat | None = None
    """Also save when this long has passed since the last."""
    keep_last: PositiveInt = 2
    """How many of the newest checkpoints are kept. With 1, a damaged one has nothing to fall back to."""
    keep_best: NonNegativeInt = 1
    """How many of the best checkpoints by evaluation are kept, as weights only. A tie keeps the earlier step."""


class LogConfig(Section):
    supports: bool = False
    """True: sample files hold each token's support."""
    max_samples: NonNegativeInt = 256
    """The most samples in one sample file, in whole groups."""
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Where metrics are also sent: `tensorboard`, `wandb` or both."""
