"""The `teacher` section."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, NonNegativeInt, PositiveFloat, Tag, field_validator

from truestep.config import Section
from truestep.models.config import PretrainedConfig
from truestep.servers.config import ServerConfig


class Teaching(Section):
    """What every kind of teacher has."""

    top_k: NonNegativeInt = 64
    """Ids per token that the top-k and tail-bucket losses use. 0: the whole vocabulary, so divergences are exact."""
    temperature: PositiveFloat = 1.0
    """The teacher's logits are divided by it."""
    serves: list[str | int] = Field(default_factory=list)
    """With several teachers: the values of `column` whose rows this one scores."""
    column: str = "data_source"
    """The column that `serves` looks at."""

    @field_validator("top_k", mode="before")
    @classmethod
    def _accept_null(cls, value: Any) -> Any:
        return 0 if value is None else value

    @field_validator("serves", mode="before")
    @classmethod
    def _accept_one_value(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value


class TeacherConfig(Teaching, PretrainedConfig):
    name: Literal["local"] = "local"
    """`local`: a model in the trainer's process. Or `vllm`, or `self`."""
    prompt: Literal["same", "own"] = "same"
    """`same` scores the student's prompt ids; `own` renders the teacher's chat template."""
    align: Literal["ids", "bytes"] = "ids"
    """`bytes` allows another tokenizer. Such a teacher reads its own template, and spells the completion anew."""


class SelfTeacherConfig(Teaching):
    name: Literal["self"] = "self"
    context: list[str] = Field(min_length=1)
    """What else it sees: a column, `feedback`, `success`, or a text with those in braces. Of several, the first."""
    weights: Literal["start", "ema"] = "start"
    """`start`: those that the run began with. `ema`: a moving average of the student's."""
    ema_rate: float = Field(default=0.05, gt=0, le=1)
    """The share of the student's weights that the average takes in after each step."""
    success_reward: float | None = None
    """The least reward of a `success`. By default 1, but beside a judge or a classifier it must be given."""

    @field_validator("context", mode="before")
    @classmethod
    def _accept_one_text(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class VllmTeacherConfig(ServerConfig, TeacherConfig):
    """`path` is read for its tokenizer and config, also where `url` names running servers."""

    name: Literal["vllm"] = "vllm"  # type: ignore[assignment]

    @field_validator("top_k")
    @classmethod
    def _refuse_the_whole_vocabulary(cls, value: int) -> int:
        if not value:
            raise ValueError("a server cannot send whole distributions; set it above 0, or use teacher.name=local")
        return value

    @field_validator("quantize")
    @classmethod
    def _refuse_to_quantize(cls, value: str | None) -> None:
        if value:
            raise ValueError(
                "a server loads its own weights; give it a quantised model as path, or use teacher.name=local"
            )

    @field_validator("temperature")
    @classmethod
    def _refuse_a_temperature(cls, value: float) -> float:
        if value != 1:
            raise ValueError("vLLM scores given tokens at temperature 1 only; remove it, or use teacher.name=local")
        return value


def _kind_of(section: Any) -> str:
    name = section.get("name") if isinstance(section, dict) else getattr(section, "name", None)
    return name if name in ("vllm", "self") else "local"


AnyTeacherConfig = Annotated[
    Annotated[TeacherConfig, Tag("local")]
    | Annotated[VllmTeacherConfig, Tag("vllm")]
    | Annotated[SelfTeacherConfig, Tag("self")],
    Discriminator(_kind_of),
]
