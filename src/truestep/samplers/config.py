"""The `rollout` and `sampler` sections."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, Tag, field_validator

from truestep.config import Section, named
from truestep.samplers.vllm.config import VllmSamplerConfig


class Sampling(Section):
    """Everything that decides how a completion is drawn."""

    max_new_tokens: PositiveInt = 256
    temperature: NonNegativeFloat = 1.0
    """0 is greedy, for evaluation only."""
    top_k: NonNegativeInt = 0
    """0: off. Ties with the k-th logit are kept."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Of what min-p and top-k leave."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Drops ids less likely than this share of the likeliest."""
    stop_ids: list[NonNegativeInt] = Field(default_factory=list)
    """Beside the end tokens of the tokenizer and the generation config."""
    stop: list[str] = Field(default_factory=list)
    """A completion ends with the token that completes one of these strings, and keeps it."""

    @field_validator("top_k", mode="before")
    @classmethod
    def _accept_other_spellings_of_off(cls, value: Any) -> Any:
        return 0 if value is None or value == -1 else value

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_one_string(cls, value: Any) -> Any:
        strings = [value] if isinstance(value, str) else value
        if isinstance(strings, list) and "" in strings:
            raise ValueError("an empty string would end every completion at once; remove it")
        return strings

    @property
    def truncates(self) -> bool:
        return self.temperature == 0 or self.top_k > 0 or self.top_p < 1 or self.min_p > 0


class RolloutConfig(Sampling):
    prompts_per_step: PositiveInt = 8
    samples_per_prompt: PositiveInt = 8
    """1 by default for `distill`."""
    replay: bool = True
    """False: the usual whole-vocabulary normalisation, for comparison."""

    @field_validator("temperature")
    @classmethod
    def _refuse_greedy(cls, value: float) -> float:
        if value == 0:
            raise ValueError("0 is greedy decoding, which has no gradient; use a value above 0")
        return value


class SamplerConfig(Section):
    name: Literal["builtin"] = "builtin"
    """`builtin` or `vllm`."""
    max_rows: PositiveInt | Literal["auto"] = "auto"
    """Completions decoded at once. `auto`: as many as the device's memory holds, up to 64 on a CPU and else 512."""


AnySamplerConfig = Annotated[
    Annotated[SamplerConfig, Tag("builtin")] | Annotated[VllmSamplerConfig, Tag("vllm")],
    Discriminator(named("builtin")),
]
