"""Log-probs of completions, from hidden states, in chunks: no tokens-by-vocabulary tensor outlives its chunk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from truestep.modeling.head import Logits
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.vocabulary import IMPOSSIBLE, Vocabulary
from truestep.records import Example, Needs, Scores, Support, TeacherScores


@dataclass(frozen=True)
class _Span:
    """Some consecutive tokens of one example."""

    example: Example
    tokens: slice

    @property
    def support(self) -> Support:
        assert self.example.support is not None
        offsets = self.example.support.offsets[self.tokens.start : self.tokens.stop + 1]
        return Support(self.example.support.ids[offsets[0] : offsets[-1]], offsets - offsets[0])

    @property
    def teacher(self) -> TeacherScores:
        if self.example.teacher is None:
            raise ValueError("this loss needs a teacher's scores, and an example has none")
        return self.example.teacher


def score_states(model: LanguageModel, hidden: Tensor, examples: Sequence[Example], needs: Needs) -> list[Scores]:
    """hidden: [N, H]. The scores are on the CPU, where a loss's many small operations are cheapest."""
    if needs.scorer:
        return needs.scorer(hidden, examples)
    size = model.vocabulary.size
    in_supports = _ids_in_supports(examples, size).to(model.device) if needs.replay else None
    if in_supports is None or needs.teacher:
        logits, columns, width = model.logits(needs.temperature), torch.arange(size, device=model.device), size
    else:
        rows = model.head.rows(in_supports.nonzero()[:, 0])
        logits, columns = (lambda states: rows(states) / needs.temperature), in_supports.cumsum(0) - 1
        width = int(in_supports.sum()) if model.features.support_head else size

    tokens = model.tokens_per_chunk(width)
    chunks = []
    for states, spans in zip(hidden.split(tokens), _chunks(examples, tokens), strict=True):
        compute = partial(_score_chunk, spans, logits, columns, model.vocabulary, needs)
        recompute = states.requires_grad and len(hidden) > tokens
        chunks.append(checkpoint(compute, states, use_reentrant=False) if recompute else compute(states))

    lengths = [len(example.ids) for example in examples]
    fields = {name: torch.cat([chunk[name] for chunk in chunks]).cpu().split(lengths) for name in chunks[0]}
    return [Scores(**{name: parts[i] for name, parts in fields.items()}) for i in range(len(examples))]


def top_and_tail(logprobs: Tensor, top_ids: Tensor) -> tuple[Tensor, Tensor]:
    """[N, V], [N, K] -> the log-probs of those ids [N, K], and of all the others together [N]."""
    return logprobs.gather(1, top_ids), logprobs.scatter(1, top_ids, IMPOSSIBLE).logsumexp(1)


def _score_chunk(
    spans: list[_Span], head: Logits, columns: Tensor, vocabulary: Vocabulary, needs: Needs, hidden: Tensor
) -> dict[str, Tensor]:
    """`columns` [V] gives each id's column in the head's logits."""

    def joined(read: Callable[[_Span], Tensor | None]) -> Tensor:
        parts = [read(span) for span in spans]
        return torch.cat([part.to(hidden.device) for part in parts if part is not None])

    logits = head(hidden)
    ids = joined(lambda span: span.example.ids[span.tokens])[:, None]
    if needs.replay:
        allowed = torch.zeros_like(logits, dtype=torch.bool)
        owners = torch.repeat_interleave(joined(lambda span: span.support.sizes))
        allowed[owners, columns[joined(lambda span: span.support.ids)]] = True
        sampled = torch.where(allowed, logits, IMPOSSIBLE).log_softmax(1)
    else:
        sampled = logits.log_softmax(1)
    scores = {"logprobs": sampled.gather(1, columns[ids])[:, 0]}
    if needs.entropy:
        scores["entropy"] = -(sampled.exp() * sampled).sum(1)
    if needs.teacher:
        whole = vocabulary.pool_logprobs(logits.log_softmax(1) if needs.replay else sampled)
        scores["vocabulary_logprobs"] = whole.gather(1, vocabulary.pool_ids(ids))[:, 0]
        if spans[0].teacher.top_ids is not None:
            top_ids = joined(lambda span: span.teacher.top_ids[span.tokens])  # type: ignore[index]
            scores["top_logprobs"], scores["tail_logprobs"] = top_and_tail(whole, top_ids)
        if needs.divergence:
            teacher = joined(lambda span: span.teacher.all_logprobs(span.tokens))  # type: ignore[misc]
            scores["divergence"] = needs.divergence(whole, teacher)
    return scores


def _chunks(examples: Sequence[Example], size: int) -> Iterator[list[_Span]]:
    spans, room = [], size
    for example in examples:
        start = 0
        while start < len(example.ids):
            stop = min(len(example.ids), start + room)
            spans.append(_Span(example, slice(start, stop)))
            room -= stop - start
            start = stop
            if not room:
                yield spans
                spans, room = [], size
    if spans:
        yield spans


def _ids_in_supports(examples: Sequence[Example], size: int) -> Tensor:
    """[V] bool. Also checks every support: replaying a wrong one would train on another distribution, silently."""
    present = torch.zeros(size, dtype=torch.bool)
    for example in examples:
        support = example.support
        if support is None or len(support.sizes) != len(example.ids) or support.offsets[-1] != len(support.ids):
            raise ValueError("replay needs a support for every token, and a completion lacks some")
        supports = support.ids.numpy()
        bounds = support.offsets.tolist()
        for position, token in enumerate(example.ids.tolist()):
            if token not in supports[bounds[position] : bounds[position + 1]]:
                raise ValueError(f"token {token}, at position {position} of a completion, is outside its support")
        if supports.min() < 0 or supports.max() >= size:
            raise ValueError(f"a support holds an id outside the vocabulary of {size}")
        present.numpy()[supports] = True
    return present
