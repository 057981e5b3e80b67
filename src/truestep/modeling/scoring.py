"""Log-probs of completions, from hidden states. They stay on the device."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from truestep.modeling.chunks import Chunk, HeadSizes, picked_row_size, score_in_chunks
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.vocabulary import IMPOSSIBLE
from truestep.records import Example, Needs, Scores


def score_states(model: LanguageModel, hidden: Tensor, examples: Sequence[Example], needs: Needs) -> list[Scores]:
    """hidden: [N, H]"""
    if needs.scorer:
        return needs.scorer(hidden, examples)
    size, picked_row = model.vocabulary.size, picked_row_size(hidden.shape[1]) if model.head else None
    sizes = HeadSizes(model.tokens_per_chunk(size) * size, size, picked_row)
    return score_in_chunks(partial(_score_chunk, model, needs), hidden, examples, needs, sizes, size)


def cut_for_head(model: LanguageModel, examples: Sequence[Example], needs: Needs) -> list[list[Example]]:
    """Runs of examples whose logits fit in one chunk each. Where there are no such runs, all examples in one."""
    room = model.tokens_per_chunk(model.vocabulary.size)
    is_narrow = needs.replay and not needs.teacher and model.head
    if is_narrow or needs.scorer or needs.whole_groups or any(len(example.ids) > room for example in examples):
        return [list(examples)]
    runs: list[list[Example]] = [[]]
    for example in examples:
        if sum(len(member.ids) for member in (*runs[-1], example)) > room:
            runs.append([])
        runs[-1].append(example)
    return runs


def top_and_tail(logprobs: Tensor, top_ids: Tensor) -> tuple[Tensor, Tensor]:
    """[N, V], [N, K] -> the log-probs of those ids [N, K], and of all the others together [N]."""
    return logprobs.gather(1, top_ids), logprobs.scatter(1, top_ids, IMPOSSIBLE).logsumexp(1)


def _score_chunk(model: LanguageModel, needs: Needs, chunk: Chunk, hidden: Tensor) -> dict[str, Tensor]:
    vocabulary, supports = model.vocabulary, chunk.supports
    if supports and chunk.picks and model.head:
        sampled, logprobs = supports.replay(model.head.picked(hidden, supports.ids(), chunk.among) / needs.temperature)
    elif supports:
        logits = model.logits(needs.temperature)(hidden)
        sampled, logprobs = supports.replay(logits.gather(1, supports.ids()))
    else:
        sampled = model.logits(needs.temperature)(hidden).log_softmax(1)
        logprobs = sampled.gather(1, chunk.ids)[:, 0]
    scores = {"logprobs": logprobs}
    if needs.entropy:
        scores["entropy"] = -(sampled.exp() * sampled).sum(1)
    if needs.teacher:
        whole = vocabulary.pool_logprobs(logits.log_softmax(1) if supports else sampled)
        scores["vocabulary_logprobs"] = whole.gather(1, vocabulary.pool_ids(chunk.ids))[:, 0]
        if chunk.top_ids is not None:
            scores["top_logprobs"], scores["tail_logprobs"] = top_and_tail(whole, chunk.top_ids)
        if needs.divergence:
            scores["divergence"] = needs.divergence(whole, chunk.teacher_logprobs())
    return scores
