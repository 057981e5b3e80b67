"""The `model` section."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from truestep.config import Section

DtypeName = Literal["auto", "fp32", "bf16", "fp16", "fp64", "float32", "bfloat16", "float16", "float64"]


class LoraConfig(Section):
    rank: PositiveInt = 32
    alpha: PositiveFloat = 64
    """The adapter's output is scaled by `alpha / rank`."""
    targets: str | list[str] = "all-linear"
    """`all-linear` (every linear layer but the head), names of layers or fused weights, or a regular expression."""


class PretrainedConfig(Section):
    path: str
    """A hub id, a folder, or a checkpoint of a run: `RUN`, `RUN@best`, `RUN@340`."""
    revision: str | None = Field(default=None, min_length=1)
    """Of a hub id, or an adapter's base: a commit, branch or tag. A run records the commit here, and keeps to it."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:1`, `npu` or `mps`."""
    dtype: DtypeName = "auto"
    """Of computation and frozen weights. `auto`: bf16 where the device is fast at it, else fp32. Or `fp16`, `fp64`."""
    compile: bool = True
    """False: on CUDA, no compiled layers, FlexAttention, Triton kernel or graphs. Slower, but it starts at once."""
    trust_remote_code: bool = False
    """True: run code that comes with the model."""
    processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Options of the image processor, such as `{do_image_splitting: false}` or `{max_pixels: 262144}`."""
    override_config: dict[str, Any] = Field(default_factory=dict)
    """Entries in place of those in its `config.json`, such as `{max_position_embeddings: 32768}`."""


class ModelConfig(PretrainedConfig):
    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id, a folder, or a checkpoint of a run: `RUN`, `RUN@best`, `RUN@340`."""
    lora: LoraConfig | None = None
    freeze_vision: bool = False
    """True: the vision tower is not trained."""
