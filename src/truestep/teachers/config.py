"""The `teacher` section."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, NonNegativeInt, PositiveFloat, Tag, field_validator

from truestep.config import local_or_vllm
from truestep.models.config import PretrainedConfig
from truestep.servers.config import ServerConfig


class TeacherConfig(PretrainedConfig):
    name: Literal["local"] = "local"
    """`local`: a model in the trainer's process. Or `vllm`."""
    top_k: NonNegativeInt = 64
    """Ids per token that the top-k and tail-bucket losses use. 0: the whole vocabulary, so divergences are exact."""
    temperature: PositiveFloat = 1.0
    prompt: Literal["same", "own"] = "same"
    """`same` scores the student's prompt ids; `own` renders the teacher's chat template."""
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


class VllmTeacherConfig(ServerConfig, TeacherConfig):
    """`path` is read for its tokenizer and config, also where `url` names running servers."""

    name: Literal["vllm"] = "vllm"  # type: ignore[assignment]

    @field_validator("top_k")
    @classmethod
    def _refuse_the_whole_vocabulary(cls, value: int) -> int:
        if not value:
            raise ValueError("a server cannot send whole distributions; set it above 0, or use teacher.name=local")
        return value

    @field_validator("temperature")
    @classmethod
    def _refuse_a_temperature(cls, value: float) -> float:
        if value != 1:
            raise ValueError("vLLM scores given tokens at temperature 1 only; remove it, or use teacher.name=local")
        return value


AnyTeacherConfig = Annotated[
    Annotated[TeacherConfig, Tag("local")] | Annotated[VllmTeacherConfig, Tag("vllm")], Discriminator(local_or_vllm)
]
