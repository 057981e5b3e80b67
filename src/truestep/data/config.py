"""The `data` section."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt

from truestep.config import Section


class HubSource(Section):
    hub: str
    config: str | None = None
    split: str = "train"


class TaskSource(Section):
    task: str


Source = str | HubSource | TaskSource
Sources = Source | list[Source]


class DataConfig(Section):
    train: Sources | None = None
    """A file, a list, `{hub: openai/gsm8k, config: main, split: train}` or `{task: arithmetic}`."""
    eval: Annotated[float, Field(gt=0, lt=1)] | Sources | dict[str, Sources] | None = None
    """The same, named sets, or a fraction of `train` to hold out."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Our name for a column, then yours: `{question: my_column, answer: solution}`."""
    system: str | None = None
    """A system message for rows that have none."""
    instruction: str | None = None
    """Appended to each question."""
    chat_template: bool = True
    """False: a plain-string prompt is encoded as it is, not as a user message."""
    template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat template, such as `{enable_thinking: false}`."""
    shuffle: bool = True
    """Each epoch anew."""
    max_prompt_tokens: PositiveInt = 1024
    """Longer prompts, measured after the template and with their images, are dropped and counted."""
    max_sequence_tokens: PositiveInt = 4096
    """For `sft` and `dpo`: longer sequences are dropped and counted."""
