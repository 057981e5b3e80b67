"""The settings of `truestep serve`: its own `service` section, and the keys of a recipe that apply to it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import PositiveFloat, PositiveInt, ValidationError

from truestep.config import Section
from truestep.engines.config import BUILT_IN
from truestep.errors import UserError
from truestep.messages import did_you_mean, shown
from truestep.recipes.load import load_recipe
from truestep.recipes.recipe import Recipe
from truestep.teachers.config import TeacherConfig

KEYS_VARIABLE = "TRUESTEP_API_KEYS"
MEGABYTE = 2**20
MAX_SEQUENCES = 16384  # in one request
MAX_CANDIDATES = 256  # targets, or top-k log-probs, for one position

_TINKER_ALPHA = 32
_OF_ANY_MODEL = "revision device dtype compile trust_remote_code processor_kwargs"
_OF_TEACHERS = f"path quantize {_OF_ANY_MODEL}"
_BY_SECTION = {
    "model": f"{_OF_ANY_MODEL} lora.alpha",
    "teacher": _OF_TEACHERS,
    "rollout": "replay",
    "engine": """name data_parallel tensor_parallel pipeline_parallel context_parallel expert_parallel sequence_parallel
        offload options tokens_per_pass gradient_checkpointing""",
    "sampler": "name max_rows url devices tensor_parallel memory_share install args timeout folder",
    "cluster": "timeout_minutes",
}
_RECIPE_KEYS = ("teacher", *(f"{section}.{key}" for section, keys in _BY_SECTION.items() for key in keys.split()))
_INSIDE_A_MAPPING = re.compile(r"(?<=\.processor_kwargs)\..*|(?<=^engine\.options)\..*")


class ServiceConfig(Section):
    max_request_megabytes: PositiveFloat = 64
    """The limit on a request's body, on its arrays once unpacked, and on the top-k that it asks for."""
    max_request_tokens: PositiveInt = 2**21
    """The limit on a request's data, or on its prompt and `num_samples * max_tokens`."""
    max_sampled_tokens: PositiveInt = 2**17
    """The limit on a request's `num_samples * max_tokens`, and so on how long it keeps other keys waiting. Without
    `max_tokens`, its samples share this number."""
    max_sequence_tokens: PositiveInt = 32768
    """The longest sequence. The model's own context applies if it is shorter."""
    max_rank: PositiveInt = 128
    """The highest rank of an adapter."""
    max_queue: PositiveInt = 256
    """Unfinished requests of one key. Together they may hold 8 times `max_request_megabytes`. Samples take at most
    three quarters of either."""
    max_adapters: PositiveInt = 16
    """Open training clients of one key."""
    max_snapshots: PositiveInt = 64
    """Unnamed sampler snapshots of one key. The one that has gone unused longest makes room."""
    replay_megabytes: PositiveFloat = 1024
    """The memory for one key's remembered supports."""
    adapters_on_device: PositiveInt = 8
    """Training adapters on the device, plus one for all that are sampled from. Also the most adapters in a batch of
    samples."""
    idle_seconds: PositiveFloat = 60
    """An adapter that is unused for this long leaves the device."""
    session_minutes: PositiveFloat = 60
    """A client that is silent for this long loses what it has not saved."""
    batch_seeded: bool = False
    """True: samples with a seed are decoded with others too. They then repeat to rounding, and not bit for bit."""

    @property
    def max_request_bytes(self) -> int:
        return int(self.max_request_megabytes * MEGABYTE)

    @property
    def chunk_bytes(self) -> int | None:
        """Above this the client is to send a call as several requests. None: lowered limits bound whole calls."""
        usual = ServiceConfig()
        if self.max_request_tokens < usual.max_request_tokens or self.max_request_bytes < usual.max_request_bytes:
            return None
        # A token with one target takes at least 16 bytes to send, and at most a quarter more once it is unpacked.
        return min(16 * self.max_request_tokens, self.max_request_bytes * 4 // 5)

    def check_rank(self, rank: int) -> None:
        """Of a stored adapter, which the service may have made under a higher limit."""
        if rank > self.max_rank:
            raise UserError(f"The adapter's rank is {rank}. Start the service with service.max_rank={rank}.")


@dataclass(frozen=True)
class Settings:
    name: str  # of the base model, as it was given
    recipe: Recipe
    service: ServiceConfig
    aliases: Mapping[str, str] = field(default_factory=dict)  # each with its model's key in `recipe.language_models`


def names_of(path: str) -> tuple[str, ...]:
    """The first is where a client finds the tokenizer. It takes a name with two slashes for `org/model/variant`."""
    return f"{path}/." if path.count("/") == 2 else path, path, Path(path).name


def load_settings(model: str, overrides: Sequence[str] = (), aliases: Sequence[str] = ()) -> Settings:
    known = [*_RECIPE_KEYS, *(f"service.{name}" for name in ServiceConfig.model_fields)]
    own, shared = {}, []
    for word in overrides:
        key, equals, value = word.partition("=")
        if (key := _INSIDE_A_MAPPING.sub("", key)) not in known or not equals:
            raise UserError(
                f"{shown(word)} is not a setting of the service.{did_you_mean(key, known) if equals else ''} "
                f"Write key=value, with one of {', '.join(known)}."
            )
        if key in _RECIPE_KEYS:
            shared.append(word)
        else:
            own[key.removeprefix("service.")] = value
    try:
        service = ServiceConfig.model_validate(own)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise UserError(f"service.{error['loc'][0]} is {shown(error['input'])}. {error['msg']}.") from None
    base = {"path": model, "lora": {"alpha": _TINKER_ALPHA}, "freeze_vision": True}
    teaching = ["algorithm.name=distill"] if any(word.startswith("teacher") for word in shared) else []
    recipe = load_recipe({"model": base, "engine": {"data_parallel": 1}}, [*shared, *teaching])
    _check_parts(recipe)
    return Settings(model, recipe, service, dict(_read_alias(alias, recipe, aliases) for alias in aliases))


def _check_parts(recipe: Recipe) -> None:
    if recipe.engine.name not in BUILT_IN:
        raise UserError(f"engine.name: the service cannot give {recipe.engine.name} an adapter. Use torch or megatron.")
    if recipe.sampler.name not in ("builtin", "vllm"):
        raise UserError(f"sampler.name: {recipe.sampler.name} has one model's weights. Use builtin or vllm.")
    paths = [recipe.model.path]
    for teacher in recipe.teachers:
        given = {"name"} if type(teacher) is not TeacherConfig else teacher.model_dump(exclude_defaults=True).keys()
        if unused := sorted(given - set(_OF_TEACHERS.split())):
            raise UserError(
                f"teacher.{unused[0]} does not apply to the service, whose teachers are models in its own process. "
                f"Remove it: they take {', '.join(_OF_TEACHERS.split())}."
            )
        assert isinstance(teacher, TeacherConfig)
        if teacher.path in paths:
            raise UserError(f"teacher: {teacher.path} is served already. Remove it, or give it a name with --alias.")
        paths.append(teacher.path)


def _read_alias(word: str, recipe: Recipe, words: Sequence[str]) -> tuple[str, str]:
    """NAME for the base, or NAME=MODEL."""
    name, _, model = word.partition("=")
    paths = {config.path: key for key, config in recipe.language_models.items()}
    if not (key := paths.get(model) or paths.get(os.path.abspath(os.path.expanduser(model))) if model else "model"):
        raise UserError(f"--alias {word}: {model} is not served. Give one of {', '.join(paths)} after the =.")
    if not name or paths.get(name, key) != key or any(other != word and other.split("=")[0] == name for other in words):
        raise UserError(f"--alias {word}: the name is empty, or it is taken. Give each name to one model.")
    return name, key


def read_keys(text: str) -> list[str]:
    keys = [key.strip() for key in text.split(",") if key.strip()]
    for number, key in enumerate(keys, 1):
        if not re.fullmatch(r"tml-[!-~]+", key):
            raise UserError(
                f"{KEYS_VARIABLE}: the Tinker client could not send key {number}. "
                "Start each key with tml-, followed by ASCII characters without spaces."
            )
    return list(dict.fromkeys(keys))
