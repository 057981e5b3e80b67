"""The `eval`, `checkpoint` and `log` sections."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from truestep.config import Section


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
    """In steps. One is always also saved at the end, and on Ctrl-C or SIGTERM."""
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
