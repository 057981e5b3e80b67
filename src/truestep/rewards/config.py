"""The `rewards` and `scoring` sections."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from truestep.config import Function, Section
from truestep.plugins import installed
from truestep.rewards.built_in import BUILT_IN


class RewardConfig(Section):
    fn: Function
    """The name of a built-in or an installed reward, `file.py:fn` or `package.module:fn`."""
    name: str | None = None
    """In metrics. The function's own by default."""
    weight: float = 1.0
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for every call, or the settings of a class or a function that makes the reward."""
    timeout: PositiveFloat = 60.0
    """Seconds for one call."""
    form: Literal["auto", "trl", "verl"] = "auto"
    """Whose calling convention it has. `auto`: verl's if it has an argument `solution_str`."""
    whole_batch: bool = False
    """True: a function in TRL's form gets all of a step's samples in one call, not one prompt's at a time."""

    @property
    def spec(self) -> Function:
        """`fn`, with the name of another package's reward spelled out."""
        is_name = isinstance(self.fn, str) and self.fn not in BUILT_IN
        return installed("rewards").get(str(self.fn), self.fn) if is_name else self.fn


class ScoringConfig(Section):
    workers: PositiveInt | None = None
    """Reward processes. By default one per core, up to 8, and all 8 while calls hang."""
    in_process: bool = False
    """True: call rewards in the training process, for a debugger. There is then no deadline."""
    max_failure_share: float = Field(default=0.25, ge=0, le=1)
    """The run stops when rewards fail on more than this share of a step's samples."""
    special_tokens: bool = True
    """Rewards read the special tokens that mark a reply's parts, such as `<|channel|>`. False: they read none."""
