"""Tinker's losses. All are sums over tokens: any averaging is in the client's weights or advantages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from truestep.algorithms.config import PolicyConfig
from truestep.algorithms.policy_losses import Tokens, cispo, ppo
from truestep.errors import UserError
from truestep.messages import shown

_LOW, _HIGH = "clip_low_threshold", "clip_high_threshold"  # bounds on the ratio itself
_DEFAULTS: dict[str, dict[str, float]] = {
    "cross_entropy": {},
    "importance_sampling": {},
    "ppo": {_LOW: 0.8, _HIGH: 1.2},
    "cispo": {_LOW: 0.0, _HIGH: 4.0},
    "dro": {"beta": 0.05},
}


@dataclass(frozen=True)
class TinkerLoss:
    name: str
    clipping: PolicyConfig
    beta: float = 0  # of the squared distance from the sampler's log-prob

    @classmethod
    def of(cls, name: str, config: Mapping[str, float | str]) -> "TinkerLoss":
        if name not in _DEFAULTS:
            raise UserError(
                f"The loss {shown(name)} is not supported. Use {', '.join(_DEFAULTS)}, or forward_backward_custom."
            )
        bounds = {_LOW: 0.0, _HIGH: math.inf} | _DEFAULTS[name]
        for key, value in config.items():
            if key not in _DEFAULTS[name]:
                takes = " and ".join(_DEFAULTS[name]) or "nothing"
                raise UserError(f"loss_fn_config: {name} takes {takes}. Remove {shown(key)}.")
            if isinstance(value, str):
                raise UserError(f"loss_fn_config: {key} is {shown(value)}. Give a number.")
            bounds[key] = value
        low, high = bounds[_LOW], bounds[_HIGH]
        if not 0 <= low <= high:
            raise UserError(f"loss_fn_config: {_LOW} is {low:g} and {_HIGH} is {high:g}. Keep 0 <= low <= high.")
        if not 0 <= (beta := bounds.get("beta", 0)) < math.inf:
            raise UserError(f"loss_fn_config: beta is {beta:g}. Give a finite number of at least 0.")
        return cls(name, PolicyConfig.model_construct(clip_low=1 - low, clip_high=high - 1, dual_clip=None), beta)

    @property
    def is_rl(self) -> bool:
        return self.name != "cross_entropy"

    def reaches(self, coefficients: Tensor, sampler_logprobs: Tensor | None) -> Tensor:
        """[N, K] each -> [N, K]: where it has a gradient. A prompt's tokens come with 0 in both."""
        if self.beta and sampler_logprobs is not None:
            return (coefficients != 0) | (sampler_logprobs != 0)
        return coefficients != 0

    def total(self, logprobs: Tensor, coefficients: Tensor, sampler_logprobs: Tensor | None) -> Tensor:
        """All [N, K]. The coefficients are the weights, or the advantages."""
        if sampler_logprobs is None:
            return -(coefficients.double() * logprobs.double()).sum()
        tokens = Tokens(logprobs.double(), sampler_logprobs.double(), coefficients.double())
        if self.name == "importance_sampling":
            return -(tokens.ratio * tokens.advantages).sum()
        if self.name == "dro":
            distance = (tokens.logprobs - sampler_logprobs) * self.reaches(coefficients, sampler_logprobs)
            return (self.beta / 2 * distance**2 - tokens.logprobs * tokens.advantages).sum()
        return (ppo if self.name == "ppo" else cispo)(tokens, self.clipping).sum()
