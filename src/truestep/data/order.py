"""The order of the training rows: a pure function of the position, so that a resumed run needs no saved cursor."""

from functools import lru_cache

import numpy as np


def row_indices(count: int, start: int, size: int, seed: int, shuffle: bool) -> list[int]:
    """Positions `start` to `start + size` of the endless stream of epochs over `count` rows."""
    places = (divmod(position, count) for position in range(start, start + size))
    return [int(permutation(count, seed, epoch)[index]) if shuffle else index for epoch, index in places]


@lru_cache(maxsize=2)
def permutation(count: int, *seeds: int) -> np.ndarray:
    # RandomState, as NumPy promises that its stream never changes, and makes no such promise for Generator.
    order = np.random.RandomState(np.random.MT19937(seeds)).permutation(count)
    order.flags.writeable = False
    return order
