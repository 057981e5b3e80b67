"""The settings of `truestep serve`: its own `service` section, and the keys of a recipe that apply to it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import PositiveFloat, PositiveInt, ValidationError

from truestep.config import Section
from truestep.errors import UserError
from truestep.messages import did_you_mean, shown
from truestep.recipes.load import load_recipe
from truestep.recipes.recipe import Recipe

KEYS_VARIABLE = "TRUESTEP_API_KEYS"
MEGABYTE = 2**20
MAX_SEQUENCES = 16384  # in one request
MAX_CANDIDATES = 256  # targets, or top-k log-probs, for one position

_TINKER_ALPHA = 32
_RECIPE_KEYS = (
    "model.revision",
    "model.device",
    "model.dtype",
    "model.compile",
    "model.trust_remote_code",
    "model.lora.alpha",
    "rollout.replay",
    "engine.tokens_per_pass",
    "engine.gradient_checkpointing",
    "sampler.max_rows",
)


class ServiceConfig(Section):
    max_request_megabytes: PositiveFloat = 64
    max_request_tokens: PositiveInt = 2**21
    max_sampled_tokens: PositiveInt = 2**17
    """Of one request. It runs to its end, so this bounds how long it can keep other keys waiting."""
    max_sequence_tokens: PositiveInt = 32768
    """The model's own context applies if it is shorter."""
    max_rank: PositiveInt = 128
    max_queue: PositiveInt = 256
    """Unfinished requests of one key."""
    max_adapters: PositiveInt = 16
    """Open training clients of one key."""
    max_snapshots: PositiveInt = 64
    """Unnamed sampler snapshots of one key. The one that has gone unused longest makes room."""
    replay_megabytes: PositiveFloat = 1024
    """Remembered supports of one key."""
    adapters_on_device: PositiveInt = 8
    idle_seconds: PositiveFloat = 60
    """An adapter that is unused for this long leaves the device."""
    session_minutes: PositiveFloat = 60
    """A client that is silent for this long loses what it has not saved."""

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


@dataclass(frozen=True)
class Settings:
    name: str  # of the base model, as it was given
    recipe: Recipe
    service: ServiceConfig

    @property
    def source(self) -> str:
        """Where a sampling client finds the tokenizer. It takes a name with two slashes for `org/model/variant`."""
        path = self.recipe.model.path
        return f"{path}/." if path.count("/") == 2 else path


def load_settings(model: str, overrides: Sequence[str] = ()) -> Settings:
    known = [*_RECIPE_KEYS, *(f"service.{name}" for name in ServiceConfig.model_fields)]
    own, shared = {}, []
    for word in overrides:
        key, equals, value = word.partition("=")
        if key not in known or not equals:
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
    return Settings(model, load_recipe({"model": base}, shared), service)


def read_keys(text: str) -> list[str]:
    keys = [key.strip() for key in text.split(",") if key.strip()]
    for number, key in enumerate(keys, 1):
        if not re.fullmatch(r"tml-[!-~]+", key):
            raise UserError(
                f"{KEYS_VARIABLE}: the Tinker client could not send key {number}. "
                "Start each key with tml-, followed by ASCII characters without spaces."
            )
    return list(dict.fromkeys(keys))
