"""The `data` section."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator

from truestep.config import Section
from truestep.data.prompt_template import PromptTemplate

MAX_ROW_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 80_000_000


class HubSource(Section):
    hub: str
    config: str | None = None
    split: str = "train"
    revision: str | None = Field(default=None, min_length=1)


class TaskSource(Section):
    task: str


DataSource = str | HubSource | TaskSource
DataSources = DataSource | list[DataSource]


class DataConfig(Section):
    train: DataSources | None = None
    """A file, `{hub: openai/gsm8k, config: main, split: train}` or `{task: arithmetic}`, or a list that is joined."""
    eval: Annotated[float, Field(gt=0, lt=1)] | DataSources | dict[str, DataSources] | None = None
    """The held-out rows: the same as `train`; named sets, as in `{easy: a.jsonl, hard: b.jsonl}`; or a fraction of
    `train`, drawn by `seed`."""
    columns: dict[str, str] = Field(default_factory=dict)
    """truestep's name for a column, then yours: `{question: my_column, answer: solution}`. Rewards see both names."""
    encoding: str | None = None
    """The code page of text files that are not Unicode, such as `cp1251` or `gbk`."""
    prompt: str | None = None
    """The question as a template over a row's columns, such as `"Translate to {language}: {text}"`."""
    system: str | None = None
    """A system message for rows that have none."""
    instruction: str | None = None
    """Follows the last user message after a blank line, or directly if it starts with white space."""
    chat_template: bool | str = Field(default=True, union_mode="left_to_right")
    """A `.jinja` file or a template's text replaces the model's. False: a plain-string prompt is encoded as it is."""
    template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables of the chat template, such as `{enable_thinking: false}`."""
    shuffle: bool = True
    """Each epoch has a new order. A step that reaches the end of the data goes on into the next epoch."""
    max_prompt_tokens: PositiveInt = 1024
    """Rows with a longer prompt, measured after the template and with its images, are dropped and counted."""
    max_sequence_tokens: PositiveInt = 4096
    """For `sft` and `dpo`: longer sequences are dropped and counted."""
    reading_version: Literal[1, 2] = 2
    """The version of the rules by which rows are read and split. A run keeps the one that it began with."""

    def with_hub_sources(self, change: Callable[[HubSource, str], HubSource]) -> Self:
        """`change` also gets the source's key."""

        def changed(value: Any, key: str) -> Any:
            if isinstance(value, dict):
                return {name: changed(sources, f"{key}.{name}") for name, sources in value.items()}
            if isinstance(value, list):
                return [changed(source, f"{key}.{index}") for index, source in enumerate(value)]
            return change(value, key) if isinstance(value, HubSource) else value

        return self.model_copy(update={key: changed(getattr(self, key), f"data.{key}") for key in ("train", "eval")})

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _tell_sources_from_named_sets(cls, value: Any) -> Any:
        """`{task: arithmetic}` would otherwise pass as a set called `task`."""
        if not isinstance(value, dict) or not value.keys() & {"hub", "task"}:
            return value
        source = HubSource if "hub" in value else TaskSource
        return source(**value)

    @field_validator("prompt")
    @classmethod
    def _check_prompt(cls, text: str | None) -> str | None:
        if text is not None and not PromptTemplate(text).names:
            raise ValueError("it names no column, so all prompts would be the same; write one as {name}")
        return text

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"'{name}' is not a text encoding; use a name such as cp1251 or gbk") from None
        return name
