"""What every section of a recipe is built from, and the `rollout` section, which samplers and algorithms share.

Configs import no torch, so that a recipe's errors come at once.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    field_validator,
)

IN_MEMORY = "<in memory>"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def describe_function(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        return function
    return f"{IN_MEMORY} {getattr(function, '__name__', type(function).__name__)}"


Function = Annotated[str | Callable[..., Any], PlainSerializer(describe_function, when_used="json")]
"""A built-in name, `file.py:name`, `package.module:name`, or (from Python) the callable itself."""


def local_or_vllm(section: Any) -> str:
    """Tells the members of a union of sections apart."""
    name = section.get("name") if isinstance(section, dict) else getattr(section, "name", None)
    return "vllm" if name == "vllm" else "local"


class Sampling(Section):
    """Everything that decides how a completion is drawn."""

    max_new_tokens: PositiveInt = 256
    """The most tokens in a completion, or in one turn of an episode."""
    temperature: NonNegativeFloat = 1.0
    """Logits are divided by it. Training needs one above 0; for greedy evaluation, see `eval.temperature`."""
    top_k: NonNegativeInt = 0
    """Only the k likeliest ids can be drawn, with any that tie with the last. 0: off."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Of the ids that min-p and top-k leave, only the likeliest up to this total probability can be drawn."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Drops ids less likely than this share of the likeliest."""
    stop_ids: list[NonNegativeInt] = Field(default_factory=list)
    """Ids that end a completion, beside the end tokens of the tokenizer and the generation config."""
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

    @property
    def records_routes(self) -> bool:
        return False


class RolloutConfig(Sampling):
    prompts_per_step: PositiveInt = 8
    """The rows of data that a step takes, over all ranks."""
    samples_per_prompt: PositiveInt = 8
    """The completions of each prompt, which make up its group. For `distill` the default is 1."""
    replay: bool = True
    """The trainer normalises over the ids that could be drawn. False: over the whole vocabulary, for comparison."""
    replay_routes: bool | Literal["auto"] = "auto"
    """The trainer uses the experts that the sampler chose. `auto`: wherever the sampler can record them."""

    @property
    def records_routes(self) -> bool:
        return self.replay_routes is not False

    @field_validator("temperature")
    @classmethod
    def _refuse_greedy(cls, value: float) -> float:
        if value == 0:
            raise ValueError("0 is greedy decoding, which has no gradient; use a value above 0")
        return value
