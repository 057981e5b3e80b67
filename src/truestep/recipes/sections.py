"""The sections that are about a whole run: `cluster`, `eval`, `checkpoint` and `log`."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from truestep.config import Section

COMPLETIONS_AT_ONCE = 512  # of an evaluation


class ClusterConfig(Section):
    address: str | None = None
    """Of a running Ray cluster: `HOST:PORT`, or `auto` on one of its nodes."""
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
    """In steps. Evaluation always also runs before the first step and after the last."""
    samples: PositiveInt = 1
    """Per prompt."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy. Above it, `rollout`'s top-k, top-p and min-p apply."""
    max_rows: PositiveInt | None = None
    """Of each set."""


class CheckpointConfig(Section):
    every: NonNegativeInt = 20
    """In steps. One is always also saved at the end, and on a stop signal."""
    every_minutes: PositiveFloat | None = None
    """Also save when this long has passed since the last."""
    keep_last: PositiveInt = 2
    keep_best: NonNegativeInt = 1
    """By evaluation; weights only."""


class LogConfig(Section):
    supports: bool = False
    """True: sample files hold each token's support."""
    max_samples: NonNegativeInt = 256
    """Per sample file, in whole groups."""
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """`tensorboard`, `wandb` or both."""
