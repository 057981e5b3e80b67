"""The order of the training rows: a pure function of the position, so that a resumed run needs no other state."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from truestep.data.rowset import RowSet
from truestep.errors import UserError
from truestep.records import Row
from truestep.system.ranks import ONE_RANK, Ranks


@dataclass
class DataIterator:
    """A place in the endless stream of epochs over the training rows."""

    rows: Sequence[Row]
    seed: int
    shuffle: bool
    position: int = 0
    ranks: Ranks = ONE_RANK
    _given: Sequence[Row] = field(default=(), repr=False)

    def take(self, count: int) -> list[Row]:
        """Of that many, those that this rank holds."""
        if not (size := len(self.rows)):
            raise UserError("There are no rows to take. Set data.train, or give `build` train_rows.")
        places = [divmod(self.position + ahead, size) for ahead in range(count)]
        self.position += count

        def indices() -> list[int]:
            return [int(permutation(size, self.seed, epoch)[i]) if self.shuffle else i for epoch, i in places]

        self._given = (
            self.rows.dealt(indices, self.ranks) if isinstance(self.rows, RowSet) else [self.rows[i] for i in indices()]
        )
        return list(self._given)

    def has_just_given(self, rows: Sequence[Row]) -> bool:
        """These very rows, and in this order."""
        return len(rows) == len(self._given) and all(map(operator.is_, rows, self._given))


@lru_cache(maxsize=2)
def permutation(count: int, *seeds: int) -> np.ndarray:
    # RandomState, as NumPy promises that its stream never changes, and makes no such promise for Generator.
    order = np.random.RandomState(np.random.MT19937(seeds)).permutation(count)
    order.flags.writeable = False
    return order
