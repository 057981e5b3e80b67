"""The `engine` and `optimizer` sections."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from truestep.config import Section
from truestep.plugins import installed

BUILT_IN = ("torch", "megatron", "mindspeed_llm")
EngineName: Any = Literal[*BUILT_IN, *installed("engines")]
Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Section):
    """AdamW. Schedules count steps, not updates."""

    name: Literal["adamw", "adamw_8bit"] = "adamw"
    """`adamw_8bit` keeps the moments of large matrices in 8 bits, on one device."""
    lr: NonNegativeFloat = 1e-6
    """The learning rate, or a schedule's peak. LoRA needs a higher one than full tuning."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for its two moments."""
    eps: PositiveFloat = 1e-8
    """What AdamW adds to its denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled weight decay, on every trained weight."""
    max_grad_norm: PositiveFloat | None = 1.0
    """A gradient with a larger norm is scaled down to this one. Null: no clipping."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate goes on after the warm-up: `constant`, `linear` or `cosine`."""
    warmup_steps: NonNegativeInt = 0
    """The first steps, over which the rate rises linearly to `lr`."""
    schedule_steps: PositiveInt | None = None
    """The schedule's length, warm-up included; the rate then stays. By default the run's first length."""
    min_lr: NonNegativeFloat = 0.0
    """What a schedule decays towards."""

    def lr_at(self, step: int, total_steps: int = 0) -> float:
        """Steps count from 1. No step has a rate of 0, which would waste its samples."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        decay_steps = (self.schedule_steps or total_steps) - self.warmup_steps
        if self.schedule == "constant" or decay_steps <= 0:
            return self.lr
        done = (min(step - self.warmup_steps, decay_steps) - 1) / decay_steps
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + (self.lr - self.min_lr) * left


class EngineConfig(Section):
    name: EngineName = "torch"
    """`torch`, `megatron`, `mindspeed_llm`, or one that another package offers."""
    data_parallel: PositiveInt | Literal["auto"] = "auto"
    """Replicas that share a step's rollouts. `auto`: as many as the accelerators allow, and on a CPU one per node."""
    tensor_parallel: PositiveInt = 1
    """Ranks that share each layer."""
    pipeline_parallel: PositiveInt = 1
    """Stages that the layers are dealt to. Not with `torch`."""
    context_parallel: PositiveInt = 1
    """Ranks that share each sequence. It multiplies the ranks, and the tokens in a micro-batch."""
    expert_parallel: PositiveInt = 1
    """Ranks that share each layer's experts. It divides the ranks of a pipeline stage, and adds none."""
    sequence_parallel: bool | Literal["auto"] = "auto"
    """Tensor-parallel ranks also share the tokens between layers. Not with `torch`. `auto`: wherever it is possible."""
    offload: bool = False
    """True: master weights and optimizer state stay in the CPU's memory."""
    tokens_per_pass: PositiveInt | Literal["auto"] = "auto"
    """The most tokens in a micro-batch. It changes speed and memory, never the gradient. `auto`: what the device's
    memory holds, up to 1,536 on a CPU and 8,192 elsewhere."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute activations to save memory. `auto`: only in micro-batches that would not fit otherwise."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Passed on to the engine. `torch` takes none."""

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.context_parallel

    @property
    def rank_multiple(self) -> int:
        """Of which a run's ranks must be one."""
        return math.lcm(self.ranks_per_replica, self.expert_parallel * self.pipeline_parallel)

    @property
    def needs_group(self) -> bool:
        """Even as the only rank."""
        return self.name != "torch" or self.offload or self.expert_parallel > 1

    @property
    def shards_weights(self) -> bool:
        """Between replicas. Otherwise each keeps weights and gradients, and they share only the optimizer's state."""
        return self.name == "torch"

    @property
    def adapts_experts(self) -> bool:
        return self.name == "torch" and self.expert_parallel == 1

    @property
    def memory_remedy(self) -> str:
        adapter = "Train an adapter (model.lora.rank=32), use" if self.name != "mindspeed_llm" else "Use"
        keys = "data_parallel, engine.offload" if self.shards_weights else "tensor_parallel, engine.pipeline_parallel"
        return f"{adapter} model.dtype=bf16, shard over more devices (engine.{keys}), or take a smaller model."

    @model_validator(mode="after")
    def _refuse_what_torch_lacks(self) -> "EngineConfig":
        if self.name != "torch":
            return self
        if self.options:
            raise ValueError(f"the torch engine takes no options; remove {', '.join(self.options)}")
        if self.pipeline_parallel > 1 or self.sequence_parallel is True:
            key = "pipeline_parallel" if self.pipeline_parallel > 1 else "sequence_parallel"
            raise ValueError(f"the torch engine has no {key}; remove it, or set engine.name=megatron")
        return self
