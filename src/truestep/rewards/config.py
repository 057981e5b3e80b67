"""The `rewards` and `scoring` sections."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, urlsplit

from pydantic import Discriminator, Field, PositiveFloat, PositiveInt, Tag, field_validator

from truestep.config import Function, Section
from truestep.models.config import DtypeName, PretrainedConfig
from truestep.plugins import installed
from truestep.rewards.built_in import BUILT_IN

KEY_REMEDY = (
    "a recipe is written to the run folder, so put the key in an environment variable, and name that as api_key_env"
)
_SECRET = re.compile(r"(key|token|secret|password|sig|signature|authorization|headers)$", re.IGNORECASE)


class RewardConfig(Section):
    fn: Function
    """The name of a built-in or an installed reward, `file.py:fn` or `package.module:fn`."""
    name: str | None = None
    """Its name in metrics. By default the function's own, with `_2` or `_3` if that is repeated."""
    weight: float = 1.0
    """Its factor in the sum of rewards. 0: it is only reported."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for every call, which go before columns of the same name; or the settings of a factory."""
    timeout: PositiveFloat = 60.0
    """Seconds for one call. Starting a worker and importing the function's file do not count."""
    form: Literal["auto", "trl", "verl"] = "auto"
    """Whose calling convention it has: `trl` or `verl`. `auto`: verl's if it has an argument `solution_str`."""
    whole_batch: bool = False
    """True: a function in TRL's form gets all of a step's samples in one call, not one prompt's at a time."""

    @property
    def spec(self) -> Function:
        """`fn`, with the name of another package's reward spelled out."""
        is_name = isinstance(self.fn, str) and self.fn not in BUILT_IN
        return installed("rewards").get(str(self.fn), self.fn) if is_name else self.fn


class RewardModelConfig(Section):
    model: str
    """A sequence classifier, as a hub id or a folder."""
    label: int | str | None = None
    """The label whose logit is the reward, by name or by number; -1 is the last. It is needed where there are
    several."""
    reads: Literal["conversation", "completion", "pair"] = "conversation"
    """`completion`: without the prompt. `pair`: prompt and completion as two texts, for a cross-encoder."""
    truncate: bool = False
    """True: a text that is too long for the classifier loses its beginning. False: its sample fails, so that nothing is
    scored unread."""
    name: str | None = None
    """Its name in metrics."""
    weight: float = 1.0
    """Its factor in the sum of rewards."""
    revision: str | None = Field(default=None, min_length=1)
    """As `model.revision`."""
    device: str = "auto"
    """As `model.device`."""
    dtype: DtypeName = "auto"
    """As `model.dtype`."""
    trust_remote_code: bool = False
    """As `model.trust_remote_code`."""

    @property
    def pretrained(self) -> PretrainedConfig:
        return PretrainedConfig(path=self.model, **self.model_dump(include=set(PretrainedConfig.model_fields)))


class JudgeConfig(Section):
    judge: str
    """The base URL of an OpenAI-compatible server. Without a path, `/v1` is added."""
    model: str = Field(min_length=1)
    """The server's name for the model."""
    rubric: str = Field(min_length=1)
    """What the judge is to score, on a scale from 0 to 10 unless it names another."""
    scale: tuple[float, float] | None = None
    """`[low, high]`, which the judge is told, and outside which a number is no score."""
    columns: list[str] = Field(default_factory=list)
    """Columns of the row that the judge is shown too, such as `[answer]`."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable whose value is sent as the server's key, if it is set."""
    concurrency: PositiveInt = Field(default=8, le=1024)
    """Requests at a time. The ranks share them, and each gets at least one."""
    name: str | None = None
    """Its name in metrics."""
    weight: float = 1.0
    """Its factor in the sum of rewards."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further fields of a request, such as `max_tokens`. `temperature` is 0, and null leaves a field out."""
    timeout: PositiveFloat = 60.0
    """Seconds for which one request may be silent."""

    @field_validator("judge")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url := url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give a URL such as http://localhost:8000/v1")
        if parts.username or parts.password or any(_SECRET.search(name) for name, _ in parse_qsl(parts.query)):
            raise ValueError(f"the URL holds a secret; {KEY_REMEDY}")
        return url

    @field_validator("scale")
    @classmethod
    def _check_order(cls, scale: tuple[float, float] | None) -> tuple[float, float] | None:
        if scale and scale[0] >= scale[1]:
            raise ValueError("give [low, high], with the lowest score first")
        return scale

    @field_validator("api_key_env")
    @classmethod
    def _refuse_a_key(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError(f"this is no variable's name in capitals; {KEY_REMEDY}")
        return name

    @field_validator("kwargs")
    @classmethod
    def _refuse_fields_of_ours(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in _names_in(fields):
            if _SECRET.search(name) and name != "prompt_cache_key":
                raise ValueError(f"{name} would hold a secret; {KEY_REMEDY}")
        for name in fields.keys() & {"model", "messages", "stream"}:
            raise ValueError(f"{name} is set by truestep; remove it")
        return fields


def _names_in(value: Any) -> list[str]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [*map(str, value if isinstance(value, dict) else ()), *(name for item in items for name in _names_in(item))]


def _kind_of(reward: Any) -> str:
    keys = reward if isinstance(reward, dict) else getattr(type(reward), "model_fields", ())
    return next((key for key in ("judge", "model") if key in keys), "fn")


AnyRewardConfig = Annotated[
    Annotated[RewardConfig, Tag("fn")]
    | Annotated[RewardModelConfig, Tag("model")]
    | Annotated[JudgeConfig, Tag("judge")],
    Discriminator(_kind_of),
]


class ScoringConfig(Section):
    workers: PositiveInt | None = None
    """Processes that call the rewards. By default one per core, up to 8, and all 8 while calls hang. A number that you
    set is never exceeded."""
    in_process: bool = False
    """True: call rewards in the training process, for a debugger or a function that cannot be pickled. There is then no
    deadline and no seeding."""
    max_failure_share: float = Field(default=0.25, ge=0, le=1)
    """The run stops when rewards fail on more than this share of a step's samples."""
    special_tokens: bool = True
    """Rewards read the special tokens that mark a reply's parts, such as `<|channel|>`. False: they read none."""
