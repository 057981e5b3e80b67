"""A new algorithm in one file: only samples above their group's median are reinforced, under a soft trust region.

python examples/new_algorithm.py [key=value ...]

A recipe can name the same functions: `algorithm: {advantage: new_algorithm.py:above_median, loss: ...}`.
"""

import sys
from typing import Any

from torch import Tensor

import truestep


def above_median(rewards: Tensor) -> Tensor:
    """From the rewards of one prompt's samples to their advantages."""
    return (rewards > rewards.median()).double()


def soft_trust_region(tokens: Any, config: Any) -> Tensor:
    """A loss for each token of one completion. Under replay, `tokens.ratio` is over the sampled support."""
    return -tokens.advantages * tokens.ratio + (tokens.ratio - 1).square() / (2 * config.clip_high)


if __name__ == "__main__":
    algorithm = [f"algorithm.advantage={__file__}:above_median", f"algorithm.loss={__file__}:soft_trust_region"]
    truestep.train(
        "quickstart", [*algorithm, "algorithm.updates_per_step=2", "output=runs/above-median", *sys.argv[1:]]
    )
