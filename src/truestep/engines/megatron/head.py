"""`modeling.scoring` for a head that is split by vocabulary. Ranks exchange only the logits of supports.

All ranks build the same graph whichever ids they hold, so that their collectives meet in the backward pass too.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region as used_by_all
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as summed
from torch import Tensor

from truestep.launch.devices import appetite
from truestep.modeling.chunks import Chunk, HeadSizes, picked_row_size, score_in_chunks
from truestep.modeling.head import picked_product, wide_product
from truestep.modeling.vocabulary import IMPOSSIBLE, Vocabulary
from truestep.records import Example, Needs, Scores


def score_split(
    weight: Tensor, vocabulary: Vocabulary, hidden: Tensor, examples: Sequence[Example], needs: Needs
) -> list[Scores]:
    """weight: this rank's rows of the head. hidden: [N, H]. Every rank gets the same scores."""
    sizes = HeadSizes(appetite(hidden.device).logits_per_chunk, len(weight), picked_row_size(hidden.shape[1]))
    score = partial(_score_chunk, _Share(weight, vocabulary), needs)
    return score_in_chunks(score, hidden, examples, needs, sizes, vocabulary.size)


class _Share:
    """This rank's columns of the logits, and one more, impossible, that stands for every id held elsewhere."""

    def __init__(self, weight: Tensor, vocabulary: Vocabulary) -> None:
        first = parallel_state.get_tensor_model_parallel_rank() * len(weight)
        self.vocabulary, self.held, self._weight = vocabulary, slice(first, first + len(weight)), weight
        self._elsewhere = len(range(vocabulary.size)[self.held])
        rows = torch.arange(vocabulary.size, device=weight.device) - first
        self.columns = rows.masked_fill((rows < 0) | (rows >= self._elsewhere), self._elsewhere)  # [V]
        self._special = vocabulary.on(weight.device)

    def logits(self, hidden: Tensor, temperature: float) -> Tensor:
        logits = wide_product(hidden, self._weight)[:, : self._elsewhere]
        logits = F.pad(logits if temperature == 1 else logits / temperature, (0, 1), value=IMPOSSIBLE)
        return logits.index_fill_(1, self.columns[self._special.banned], IMPOSSIBLE)

    def picked_logits(self, hidden: Tensor, ids: Tensor, among: Tensor | None) -> Tensor:
        """As `picked_product`. For an id held elsewhere it computes the nearest row, and drops that."""

        def rows(of: Tensor) -> Tensor:
            return (of - self.held.start).clamp(0, len(self._weight) - 1)

        logits = picked_product(hidden, self._weight, rows(ids), None if among is None else rows(among))
        return summed(logits.masked_fill(self.columns[ids] == self._elsewhere, 0))

    def pick(self, logprobs: Tensor, ids: Tensor) -> Tensor:
        """[N, columns], [N, K] -> [N, K]"""
        columns = self.columns[ids]
        return summed(logprobs.gather(1, columns).masked_fill(columns == self._elsewhere, 0))

    def pooled(self, logprobs: Tensor) -> Tensor:
        """As `Vocabulary.pool_logprobs`."""
        if not self.vocabulary.pools_ends:
            return logprobs
        ends = self._special.ends
        ending = used_by_all(self.pick(logprobs, ends.expand(len(logprobs), -1)).logsumexp(1, keepdim=True))
        first = self.columns[ends[:1]]
        ending = ending.masked_fill(first == self._elsewhere, IMPOSSIBLE)
        return logprobs.index_fill(1, self.columns[ends], IMPOSSIBLE).index_copy(1, first, ending)


def _score_chunk(share: _Share, needs: Needs, chunk: Chunk, hidden: Tensor) -> dict[str, Tensor]:
    supports = chunk.supports
    if supports and chunk.picks:
        sampled, logprobs = supports.replay(
            share.picked_logits(hidden, supports.ids(), chunk.among) / needs.temperature
        )
    elif supports:
        logits = share.logits(hidden, needs.temperature)
        sampled, logprobs = supports.replay(share.pick(logits, supports.ids()))
    else:
        sampled = _log_softmax(share.logits(hidden, needs.temperature))
        logprobs = share.pick(sampled, chunk.ids)[:, 0]
    scores = {"logprobs": logprobs}
    if needs.entropy:
        entropy = -(sampled.exp() * sampled).sum(1)
        scores["entropy"] = entropy if supports else summed(entropy)  # every rank holds a whole support
    if needs.teacher:
        whole = share.pooled(_log_softmax(logits) if supports else sampled)
        scores["vocabulary_logprobs"] = share.pick(whole, share.vocabulary.pool_ids(chunk.ids))[:, 0]
        if chunk.top_ids is not None:
            scores["top_logprobs"] = share.pick(whole, chunk.top_ids)
            scores["tail_logprobs"] = _logsumexp(whole.scatter(1, share.columns[chunk.top_ids], IMPOSSIBLE))
        if needs.divergence:  # a sum over ids, so the ranks' parts add up
            scores["divergence"] = summed(needs.divergence(whole[:, :-1], chunk.teacher_logprobs()[:, share.held]))
    return scores


def _log_softmax(logits: Tensor) -> Tensor:
    shifted = logits - _largest(logits)
    return shifted - used_by_all(summed(shifted.exp().sum(1, keepdim=True))).log()


def _logsumexp(values: Tensor) -> Tensor:
    largest = _largest(values)
    return largest[:, 0] + summed((values - largest).exp().sum(1)).log()


def _largest(values: Tensor) -> Tensor:
    largest = values.detach().amax(1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=parallel_state.get_tensor_model_parallel_group())
    return largest
