"""Goes through a pass's tokens in chunks, so that no tokens-by-vocabulary tensor outlives its chunk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from truestep.modeling.vocabulary import IMPOSSIBLE
from truestep.records import Example, Scores, Support, TeacherScores


@dataclass(frozen=True)
class Span:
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


def score_in_chunks(
    score: Callable[[list[Span], Tensor], dict[str, Tensor]], hidden: Tensor, examples: Sequence[Example], tokens: int
) -> list[Scores]:
    """hidden: [N, H]. `score` gives the fields of `Scores` for one chunk, and runs again in the backward pass."""
    recomputes = torch.is_grad_enabled() and len(hidden) > tokens
    chunks = []
    for states, spans in zip(hidden.split(tokens), _chunks(examples, tokens), strict=True):
        compute = partial(score, spans)
        chunks.append(checkpoint(compute, states, use_reentrant=False) if recomputes else compute(states))

    lengths = [len(example.ids) for example in examples]
    fields = {name: torch.cat([chunk[name] for chunk in chunks]).cpu().split(lengths) for name in chunks[0]}
    return [Scores(**{name: parts[i] for name, parts in fields.items()}) for i in range(len(examples))]


def joined(spans: Sequence[Span], device: torch.device, read: Callable[[Span], Tensor]) -> Tensor:
    return torch.cat([read(span).to(device) for span in spans])


def within_supports(logits: Tensor, spans: Sequence[Span], columns: Tensor) -> Tensor:
    """The replay: each token's logits, with all but its support made impossible. `columns` [V] gives each id's."""
    allowed = torch.zeros_like(logits, dtype=torch.bool)
    owners = torch.repeat_interleave(joined(spans, logits.device, lambda span: span.support.sizes))
    allowed[owners, columns[joined(spans, logits.device, lambda span: span.support.ids)]] = True
    return torch.where(allowed, logits, IMPOSSIBLE)


def ids_in_supports(examples: Sequence[Example], size: int) -> Tensor:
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


def _chunks(examples: Sequence[Example], size: int) -> Iterator[list[Span]]:
    spans, room = [], size
    for example in examples:
        start = 0
        while start < len(example.ids):
            stop = min(len(example.ids), start + room)
            spans.append(Span(example, slice(start, stop)))
            room -= stop - start
            start = stop
            if not room:
                yield spans
                spans, room = [], size
    if spans:
        yield spans
