"""The `sampler` section."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, NonNegativeInt, PositiveInt, Tag, model_validator

from truestep.config import RolloutConfig, Section, local_or_vllm
from truestep.errors import UserError
from truestep.models.config import ModelConfig
from truestep.plugins import installed, load_function
from truestep.servers.config import ServerConfig

SamplerName: Any = Literal["builtin", *(name for name in installed("samplers") if name != "vllm")]


class SamplerConfig(Section):
    name: SamplerName = "builtin"
    """`builtin`, `vllm`, or one that another package offers."""
    max_rows: PositiveInt | Literal["auto"] = "auto"
    """Completions decoded at once. `auto`: as many as the device's memory holds, up to 64 on a CPU and else 512."""
    max_staleness: NonNegativeInt = 0
    """That many steps' rows are begun ahead, so a token may be that many steps old when it is trained."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Passed on to another package's sampler."""

    @property
    def is_installed(self) -> bool:
        return self.name != "builtin"

    def load_factory(self) -> Callable[[Any, Any], Any]:
        """Of another package's sampler, with its options."""
        factory = load_function(installed("samplers")[self.name], "sampler.name", {})
        try:
            inspect.signature(factory).bind("module", "tokenizer", **self.options)
        except TypeError as error:
            raise UserError(f"sampler.options: they do not fit {self.name} ({error}). Correct them.") from None
        return partial(factory, **self.options)

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        if self.max_rows != "auto" if self.is_installed else self.options:
            raise ValueError("max_rows is for the built-in sampler, and options for another package's; remove one")
        return self


class VllmSamplerConfig(ServerConfig):
    name: Literal["vllm"] = "vllm"
    colocate: bool = False
    """True: the servers take turns with the trainer on its devices, which are then the default of `devices`."""
    max_staleness: NonNegativeInt = 0
    """That many steps' rows are begun ahead, so a token may be that many steps old when it is trained."""
    transfer: Literal["folder", "broadcast"] = "folder"
    """How full weights reach the servers: through `folder`, or by NCCL. An adapter always takes the folder."""
    folder: str | None = None
    """For weights on their way. The servers must see it under the same path. Null: in `output`."""

    @model_validator(mode="after")
    def _check_colocation(self) -> Self:
        if self.colocate and self.nodes:
            raise ValueError(
                "with colocate, the servers are on the trainer's nodes; remove nodes, or set colocate=false"
            )
        if self.colocate and self.transfer == "broadcast":
            raise ValueError("a broadcast needs the servers on devices of their own; with colocate use transfer=folder")
        return self


@dataclass(frozen=True)
class Served:
    """What a sampler's servers need to know of the other sections."""

    model: ModelConfig
    rollout: RolloutConfig
    longest: int  # tokens in a sequence
    reserved_accelerators: list[int]


AnySamplerConfig = Annotated[
    Annotated[SamplerConfig, Tag("local")] | Annotated[VllmSamplerConfig, Tag("vllm")], Discriminator(local_or_vllm)
]
