"""Cuts two spellings of one text wherever both end a token."""

import os
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple


class Chunk(NamedTuple):
    ours: range  # of tokens
    theirs: range
    is_same: bool  # in its bytes


def chunks_of(ours: Sequence[bytes], theirs: Sequence[bytes]) -> list[Chunk]:
    """Of each side's tokens. If the texts differ in length, all from the first difference to the last is one chunk."""
    texts = b"".join(ours), b"".join(theirs)
    shift, shortest = len(texts[1]) - len(texts[0]), min(map(len, texts))
    head = len(os.path.commonprefix(texts)) if shift else shortest  # noqa: RUF071 (by byte, as meant)
    tail = min(len(os.path.commonprefix([text[::-1] for text in texts])), shortest - head)  # noqa: RUF071
    their_ends = {end: count for count, end in enumerate(accumulate(map(len, theirs)), 1)}
    cuts = [(0, 0)]
    for count, end in enumerate(accumulate(map(len, ours)), 1):
        theirs_so_far = their_ends.get(end if end <= head else end + shift if end >= len(texts[0]) - tail else -1, 0)
        if count == len(ours) or theirs_so_far > cuts[-1][1]:
            cuts.append((count, len(theirs) if count == len(ours) else theirs_so_far))
    spans = ((range(a, c), range(b, d)) for (a, b), (c, d) in pairwise(cuts))
    return [
        Chunk(x, y, b"".join(ours[x.start : x.stop]) == b"".join(theirs[y.start : y.stop]) != b"") for x, y in spans
    ]
