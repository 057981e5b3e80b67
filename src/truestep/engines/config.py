"""The `engine` and `optimizer` sections."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from truestep.config import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Section):
    """AdamW. Schedules count steps, not updates."""

    lr: NonNegativeFloat = 1e-6
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    """Null: no clipping."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`constant`, `linear` or `cosine`."""
    warmup_steps: NonNegativeInt = 0
    """The rate rises linearly over these."""
    schedule_steps: PositiveInt | None = None
    """The schedule's length, warm-up included; the rate then stays. By default the run's first length."""
    min_lr: NonNegativeFloat = 0.0
    """What a schedule decays towards."""

    def lr_at(self, step: int) -> float:
        """Steps count from 1. No step has a rate of 0, which would waste its samples."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        decay_steps = (self.schedule_steps or 0) - self.warmup_steps
        if self.schedule == "constant" or decay_steps <= 0:
            return self.lr
        done = (min(step - self.warmup_steps, decay_steps) - 1) / decay_steps
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + (self.lr - self.min_lr) * left


class EngineConfig(Section):
    name: Literal["torch"] = "torch"
    data_parallel: PositiveInt | Literal["auto"] = "auto"
    """This and the next two must be 1: a run uses one device."""
    tensor_parallel: PositiveInt = 1
    pipeline_parallel: PositiveInt = 1
    tokens_per_pass: PositiveInt | Literal["auto"] = "auto"
    """The token budget of one forward and backward pass. It changes speed and memory, never the gradient."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """`auto`: only in passes whose activations would not fit otherwise."""
    options: dict[str, Any] = Field(default_factory=dict)
    """For the engine itself. `torch` takes none."""

    @field_validator("data_parallel", "tensor_parallel", "pipeline_parallel")
    @classmethod
    def _refuse_several_devices(cls, value: int | str) -> int | str:
        if value not in (1, "auto"):
            raise ValueError("this release trains on one device; set it to 1")
        return value

    @field_validator("options")
    @classmethod
    def _refuse_options(cls, value: dict[str, Any]) -> dict[str, Any]:
        if value:
            raise ValueError(f"the torch engine takes no options; remove {', '.join(value)}")
        return value
