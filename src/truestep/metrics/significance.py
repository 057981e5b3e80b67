"""Whether two means differ beyond noise: Welch's test, which holds for few values too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev

FEWEST_ROWS = 6  # That five rows all move the same way happens by chance once in 16 times.
_MOST_FREEDOM = 1000  # Beyond it, Student's t is the normal distribution to three digits.


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float | None = None
    """The standard error."""
    count: float = math.inf
    """Of the values behind the mean."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        return cls(fmean(values), stdev(values) / math.sqrt(len(values)), len(values))


def margin(*estimates: Estimate) -> float | None:
    """Half the 95% interval of one mean, or of the difference between two independent ones."""
    known = [(one.error, one.count) for one in estimates if one.error is not None and one.count > 1]
    if len(known) < len(estimates):
        return None
    if not (total := math.hypot(*(error for error, _ in known))):
        return 0.0
    inverse_freedom = sum((error / total) ** 4 / (count - 1) for error, count in known)
    return total * _critical_t(max(1, int(1 / max(inverse_freedom, 1 / _MOST_FREEDOM) + 1e-9)))


@cache
def _critical_t(freedom: int) -> float:
    """With t = sqrt(freedom) tan(angle), the angle's density is a power of its cosine. Newton's method finds 95%."""
    angle = 0.0
    for _ in range(12):
        sin, cos = math.sin(angle), math.cos(angle)
        # Integrals of cos ** power, up to the angle and up to a right angle, each from the one two powers below.
        part, whole = (angle, math.pi / 2) if freedom % 2 else (sin, 1.0)
        for power in range(3 - freedom % 2, freedom, 2):
            part, whole = (cos ** (power - 1) * sin + (power - 1) * part) / power, whole * (power - 1) / power
        angle += (0.95 * whole - part) / cos ** (freedom - 1)
    return math.sqrt(freedom) * math.tan(angle)
