"""Loss scaling: in fp16, the small gradients of a mean over many tokens would round to 0."""

import logging
import math
from dataclasses import dataclass

import torch

logger = logging.getLogger(__name__)

_FIRST, _SMALLEST, _LARGEST = 2.0**14, 2.0**-4, 2.0**24
_BACKOFF, _UPDATES_TO_DOUBLE = 8, 100


@dataclass
class LossScale:
    """What a loss is multiplied by before its backward pass. A power of two, so that undoing it is exact."""

    adapts: bool = False
    value: float = 1.0
    clean_updates: int = 0  # at this value
    overflows: int = 0  # in a row. Above 0, the last update changed nothing, and is worth computing again

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> "LossScale":
        return cls(True, _FIRST) if dtype == torch.float16 else cls()

    def settle(self, scaled_norm: float, limit: float | None) -> tuple[float, float]:
        """Once for each update. -> the gradient's true norm, and the factor that unscales it and clips it."""
        norm = scaled_norm / self.value
        factor = (limit / norm if limit and norm > limit else 1) / self.value
        if self.adapts:
            self._adapt(math.isfinite(norm))
        return norm, factor

    def _adapt(self, is_finite: bool) -> None:
        if is_finite:
            self.overflows, self.clean_updates = 0, (self.clean_updates + 1) % _UPDATES_TO_DOUBLE
            self.value = self.value if self.clean_updates else min(2 * self.value, _LARGEST)
        elif self.value / _BACKOFF >= _SMALLEST:
            self.value, self.overflows, self.clean_updates = self.value / _BACKOFF, self.overflows + 1, 0
            logger.warning(
                f"A gradient overflowed in fp16, and has to be computed again, at a scale of {self.value:g}."
            )
        else:  # so the scale was not the cause, and later updates need it back
            self.value, self.overflows = self.value * _BACKOFF**self.overflows, 0
