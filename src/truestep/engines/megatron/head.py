"""`modeling.scoring` for a head that is split by vocabulary. Ranks exchange a few numbers per token, never logits.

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
from truestep.modeling.attention import at_least_fp32
from truestep.modeling.chunks import Span, ids_in_supports, joined, score_in_chunks, within_supports
from truestep.modeling.vocabulary import IMPOSSIBLE, Vocabulary
from truestep.records import Example, Needs, Scores


def score_split(
    weight: Tensor, vocabulary: Vocabulary, hidden: Tensor, examples: Sequence[Example], needs: Needs
) -> list[Scores]:
    """weight: this rank's rows of the head. hidden: [N, H]. Every rank gets the same scores, on the CPU."""
    in_supports = ids_in_supports(examples, vocabulary.size) if needs.replay else None
    wanted = None if needs.teacher else in_supports
    share = _Share(weight, vocabulary, wanted)
    widest = len(weight) if wanted is None else min(len(weight), int(wanted.sum()))
    tokens = max(1, appetite(hidden.device).logits_per_chunk // widest)
    return score_in_chunks(partial(_score_chunk, share, needs), hidden, examples, tokens)


class _Share:
    """This rank's columns of the logits, and one more, impossible, that stands for every id held elsewhere."""

    def __init__(self, weight: Tensor, vocabulary: Vocabulary, wanted: Tensor | None) -> None:
        """wanted: [V] bool, or None for all."""
        first = parallel_state.get_tensor_model_parallel_rank() * len(weight)
        self.vocabulary, self.held = vocabulary, slice(first, first + len(weight))
        ids = torch.arange(vocabulary.size)[self.held]
        ids = (ids if wanted is None else ids[wanted[self.held]]).to(weight.device)
        self._weight = weight[: len(ids)] if wanted is None else weight.index_select(0, ids - first)
        self._elsewhere = len(ids)
        self.columns = torch.full((vocabulary.size,), len(ids), device=weight.device)  # [V]
        self.columns[ids] = torch.arange(len(ids), device=weight.device)
        self._banned = self.columns[list(vocabulary.banned if wanted is None else ())]

    def logits(self, hidden: Tensor, temperature: float) -> Tensor:
        logits = at_least_fp32(F.linear(hidden, self._weight))
        logits = F.pad(logits if temperature == 1 else logits / temperature, (0, 1), value=IMPOSSIBLE)
        return logits.index_fill_(1, self._banned, IMPOSSIBLE)

    def pick(self, logprobs: Tensor, ids: Tensor) -> Tensor:
        """[N, columns], [N, K] -> [N, K]"""
        columns = self.columns[ids]
        return summed(logprobs.gather(1, columns).masked_fill(columns == self._elsewhere, 0))

    def pooled(self, logprobs: Tensor) -> Tensor:
        """As `Vocabulary.pool_logprobs`."""
        if not self.vocabulary.pools_ends:
            return logprobs
        ends = torch.tensor(self.vocabulary.end_ids, device=logprobs.device)
        ending = used_by_all(self.pick(logprobs, ends.expand(len(logprobs), -1)).logsumexp(1, keepdim=True))
        first = self.columns[ends[:1]]
        ending = ending.masked_fill(first == self._elsewhere, IMPOSSIBLE)
        return logprobs.index_fill(1, self.columns[ends], IMPOSSIBLE).index_copy(1, first, ending)


def _score_chunk(share: _Share, needs: Needs, spans: list[Span], hidden: Tensor) -> dict[str, Tensor]:
    logits, of_spans = share.logits(hidden, needs.temperature), partial(joined, spans, hidden.device)
    ids = of_spans(lambda span: span.example.ids[span.tokens])[:, None]
    sampled = _log_softmax(within_supports(logits, spans, share.columns) if needs.replay else logits)
    scores = {"logprobs": share.pick(sampled, ids)[:, 0]}
    if needs.entropy:
        scores["entropy"] = summed(-(sampled.exp() * sampled).sum(1))
    if needs.teacher:
        whole = share.pooled(_log_softmax(logits) if needs.replay else sampled)
        scores["vocabulary_logprobs"] = share.pick(whole, share.vocabulary.pool_ids(ids))[:, 0]
        if spans[0].teacher.top_ids is not None:
            top_ids = of_spans(lambda span: span.teacher.top_ids[span.tokens])  # type: ignore[index]
            scores["top_logprobs"] = share.pick(whole, top_ids)
            scores["tail_logprobs"] = _logsumexp(whole.scatter(1, share.columns[top_ids], IMPOSSIBLE))
        if needs.divergence:  # a sum over ids, so the ranks' parts add up
            teacher = of_spans(lambda span: span.teacher.all_logprobs(span.tokens)[:, share.held])  # type: ignore[misc]
            scores["divergence"] = summed(needs.divergence(whole[:, :-1], teacher))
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
