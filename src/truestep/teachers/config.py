"""The `teacher` section."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator

from truestep.modeling.config import PretrainedConfig


class TeacherConfig(PretrainedConfig):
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
