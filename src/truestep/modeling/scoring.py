"""Log-probs of completions, from hidden states."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from truestep.modeling.chunks import Span, ids_in_supports, joined, score_in_chunks, within_supports
from truestep.modeling.head import Logits
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.vocabulary import IMPOSSIBLE, Vocabulary
from truestep.records import Example, Needs, Scores


def score_states(model: LanguageModel, hidden: Tensor, examples: Sequence[Example], needs: Needs) -> list[Scores]:
    """hidden: [N, H]. The scores are on the CPU, where a loss's many small operations are cheapest."""
    if needs.scorer:
        return needs.scorer(hidden, examples)
    size = model.vocabulary.size
    in_supports = ids_in_supports(examples, size).to(model.device) if needs.replay else None
    if in_supports is None or needs.teacher:
        logits, columns, width = model.logits(needs.temperature), torch.arange(size, device=model.device), size
    else:
        rows = model.head.rows(in_supports.nonzero()[:, 0])
        logits, columns = (lambda states: rows(states) / needs.temperature), in_supports.cumsum(0) - 1
        width = int(in_supports.sum()) if model.features.support_head else size
    score = partial(_score_chunk, logits, columns, model.vocabulary, needs)
    return score_in_chunks(score, hidden, examples, model.tokens_per_chunk(width))


def cut_for_head(model: LanguageModel, examples: Sequence[Example], needs: Needs) -> list[list[Example]]:
    """Runs of examples whose logits fit in one chunk each. Where there are no such runs, all examples in one."""
    room = model.tokens_per_chunk(model.vocabulary.size)
    is_narrow = needs.replay and not needs.teacher and model.features.support_head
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


def _score_chunk(
    head: Logits, columns: Tensor, vocabulary: Vocabulary, needs: Needs, spans: list[Span], hidden: Tensor
) -> dict[str, Tensor]:
    """`columns` [V] gives each id's column in the head's logits."""

    logits, of_spans = head(hidden), partial(joined, spans, hidden.device)
    ids = of_spans(lambda span: span.example.ids[span.tokens])[:, None]
    sampled = (within_supports(logits, spans, columns) if needs.replay else logits).log_softmax(1)
    scores = {"logprobs": sampled.gather(1, columns[ids])[:, 0]}
    if needs.entropy:
        scores["entropy"] = -(sampled.exp() * sampled).sum(1)
    if needs.teacher:
        whole = vocabulary.pool_logprobs(logits.log_softmax(1) if needs.replay else sampled)
        scores["vocabulary_logprobs"] = whole.gather(1, vocabulary.pool_ids(ids))[:, 0]
        if spans[0].teacher.top_ids is not None:
            top_ids = of_spans(lambda span: span.teacher.top_ids[span.tokens])  # type: ignore[index]
            scores["top_logprobs"], scores["tail_logprobs"] = top_and_tail(whole, top_ids)
        if needs.divergence:
            teacher = of_spans(lambda span: span.teacher.all_logprobs(span.tokens))  # type: ignore[misc]
            scores["divergence"] = needs.divergence(whole, teacher)
    return scores
