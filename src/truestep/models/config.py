"""The `model` and `critic` sections."""

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from truestep.config import Section

DtypeName = Literal["auto", "fp32", "bf16", "fp16", "fp64", "float32", "bfloat16", "float16", "float64"]


class LoraConfig(Section):
    rank: PositiveInt = 32
    """The inner size of each layer's adapter. A higher rank has more weights to train."""
    alpha: PositiveFloat = 64
    """The adapter's output is scaled by `alpha / rank`."""
    targets: str | list[str] = "all-linear"
    """`all-linear` (every linear layer but the head), names of layers or fused weights, or a regular expression."""
    modules_to_save: list[str] = Field(default_factory=list)
    """Modules that are trained whole beside the adapter, by the ends of their names, such as `[embed_tokens,
    lm_head]`."""
    dora: bool = False
    """True: each adapted row also has a trained length."""
    rslora: bool = False
    """True: the scale is `alpha / sqrt(rank)`."""

    @property
    def plain_alpha(self) -> float:
        """That gives the same scale without rsLoRA."""
        return self.alpha * self.rank**0.5 if self.rslora else self.alpha

    @property
    def extra(self) -> str | None:
        """The key of what it trains beside products of two factors."""
        return "dora" if self.dora else "modules_to_save" if self.modules_to_save else None


class PretrainedConfig(Section):
    has_value_head: ClassVar[bool] = False

    path: str
    """A hub id, a folder, or a checkpoint of a run: `RUN`, `RUN@best`, `RUN@340`."""
    revision: str | None = Field(default=None, min_length=1)
    """A commit, branch or tag of the hub id, or of an adapter's base. A run records the commit here, and keeps to
    it."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1`, `npu` or `mps`. `auto`: an accelerator if there is one, else the CPU."""
    dtype: DtypeName = "auto"
    """The precision of computation and of frozen weights: `bf16`, `fp16`, `fp32` or `fp64`. `auto`: bf16 on NPUs and on
    CUDA devices from Ampere on, else fp32."""
    quantize: Literal["nf4"] | None = None
    """`nf4`: the frozen matrices of the decoder's layers are kept in 4 bits. A trained model then needs `lora`."""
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
    """Train a LoRA adapter, with the keys below; `{}` takes their defaults. Null: all weights are trained."""
    freeze_vision: bool = False
    """True: the vision tower is not trained."""


class ValueModelConfig(ModelConfig):
    """A critic as its engine loads it: a language model, with one row in place of its head."""

    has_value_head = True


class CriticConfig(Section):
    """For `ppo`. It has the model's device, dtype and engine, and all of `optimizer` but the rate."""

    path: str | None = None
    """A language model, or a classifier of one label, with the model's tokenizer. By default `model.path`."""
    revision: str | None = Field(default=None, min_length=1)
    """A commit, branch or tag of the hub id. A run records the commit here, and keeps to it."""
    lora: LoraConfig | Literal["model"] | None = "model"
    """`model`: as `model.lora`. Null: all of its weights are trained."""
    lr: NonNegativeFloat = 1e-5
    """The critic's learning rate, which is constant."""
    warmup_steps: NonNegativeInt = 0
    """The first steps, in which only the critic is trained. The policy's schedule begins after them."""
    clip: PositiveFloat | None = 0.5
    """How far a step may move a value before the loss stops pulling it. Null: any distance."""

    def beside(self, model: ModelConfig) -> ValueModelConfig:
        own: dict[str, Any] = {} if self.lora == "model" else {"lora": self.lora}
        own |= {} if own.get("lora", True) else {"quantize": None}
        own |= {"path": self.path, "revision": self.revision, "override_config": {}} if self.path else {}
        return ValueModelConfig(**dict(model) | own)
