"""A head that is split by vocabulary. Ranks exchange only the logits of supports, and all get the same log-probs.

All ranks build the same graph whichever ids they hold, so that their collectives meet in the backward pass too.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region as used_by_all
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as summed
from torch import Tensor

from truestep.models.chunks import HeadSizes
from truestep.models.head import picked_product, wide_product
from truestep.models.logprobs import LogprobHead
from truestep.models.values import values_of
from truestep.models.vocabulary import IMPOSSIBLE, Vocabulary
from truestep.system.devices import device_limits


class VocabParallelHead(LogprobHead):
    """This rank's columns of the logits, and one more, impossible, that stands for every id held elsewhere."""

    def __init__(self, weight: Tensor, vocabulary: Vocabulary, factors: tuple[Tensor, Tensor] | None = None) -> None:
        """`factors` are an adapter's, whole."""
        first = parallel_state.get_tensor_model_parallel_rank() * len(weight)
        self._vocabulary, self._held, self._weight = vocabulary, slice(first, first + len(weight)), weight
        self._elsewhere = len(range(vocabulary.size)[self._held])
        rows = torch.arange(vocabulary.size, device=weight.device) - first
        self._columns = rows.masked_fill((rows < 0) | (rows >= self._elsewhere), self._elsewhere)  # [V]
        self._special, self._factors = vocabulary.on(weight.device), factors
        if factors:
            own = factors[1][self._held]
            self._factors = factors[0], F.pad(own, (0, 0, 0, len(weight) - len(own)))

    def sizes(self, picked_row: int) -> HeadSizes:
        return HeadSizes(device_limits(self._weight.device).logits_per_chunk, len(self._weight), picked_row)

    def logits(self, hidden: Tensor, temperature: float) -> Tensor:
        logits = self._sum_of_parts(hidden, wide_product)[:, : self._elsewhere]
        logits = F.pad(logits if temperature == 1 else logits / temperature, (0, 1), value=IMPOSSIBLE)
        return logits.index_fill_(1, self._columns[self._special.banned], IMPOSSIBLE)

    def picked_logits(self, hidden: Tensor, ids: Tensor, among: Tensor | None) -> Tensor:
        """As `picked_product`. For an id held elsewhere it computes the nearest row, and drops that."""

        def rows(of: Tensor) -> Tensor:
            return (of - self._held.start).clamp(0, len(self._weight) - 1)

        product = partial(picked_product, ids=rows(ids), among=None if among is None else rows(among))
        logits = self._sum_of_parts(hidden, product)
        return summed(logits.masked_fill(self._columns[ids] == self._elsewhere, 0))

    def values(self, hidden: Tensor) -> Tensor:
        """Every rank has a critic's one row, and answers for an equal share of the gradients."""
        return summed(
            values_of(hidden, used_by_all(self._weight)) / parallel_state.get_tensor_model_parallel_world_size()
        )

    def pick(self, values: Tensor, ids: Tensor) -> Tensor:
        columns = self._columns[ids]
        return summed(values.gather(1, columns).masked_fill(columns == self._elsewhere, 0))

    def pooled(self, logprobs: Tensor) -> Tensor:
        if not self._vocabulary.pools_ends:
            return logprobs
        ends = self._special.ends
        ending = used_by_all(self.pick(logprobs, ends.expand(len(logprobs), -1)).logsumexp(1, keepdim=True))
        first = self._columns[ends[:1]]
        ending = ending.masked_fill(first == self._elsewhere, IMPOSSIBLE)
        return logprobs.index_fill(1, self._columns[ends], IMPOSSIBLE).index_copy(1, first, ending)

    def log_softmax(self, logits: Tensor) -> Tensor:
        shifted = logits - _largest(logits)
        return shifted - used_by_all(summed(shifted.exp().sum(1, keepdim=True))).log()

    def tail(self, logprobs: Tensor, ids: Tensor) -> Tensor:
        others = logprobs.scatter(1, self._columns[ids], IMPOSSIBLE)
        largest = _largest(others)
        return largest[:, 0] + summed((others - largest).exp().sum(1)).log()

    def summed(self, over_own_ids: Tensor) -> Tensor:
        return summed(over_own_ids)

    def divergence(self, function: Callable[[Tensor, Tensor], Tensor], student: Tensor, teacher: Tensor) -> Tensor:
        """It is a sum over ids, so the ranks' parts add up."""
        return summed(function(student[:, :-1], teacher[:, self._held]))

    def _sum_of_parts(self, hidden: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        if not self._factors:
            return product(hidden, self._weight)
        down, up = self._factors
        return product(hidden, self._weight) + product(F.linear(hidden.to(down.dtype), down), up)


def _largest(values: Tensor) -> Tensor:
    largest = values.detach().amax(1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=parallel_state.get_tensor_model_parallel_group())
    return largest
