"""Measures every row before training, and drops those that are too long. Nothing is ever cut."""

import logging
from dataclasses import dataclass

import numpy as np

from truestep.data.render import Estimate, Renderer
from truestep.data.rowset import RowSet
from truestep.data.targets import Kind
from truestep.errors import UserError

logger = logging.getLogger(__name__)

_BATCH_ROWS, _BATCH_BYTES = 128, 2**21


@dataclass(frozen=True)
class Lengths:
    """In tokens, after the template and with images expanded."""

    rows: int  # before dropping, as are `median` and `longest`
    dropped: int
    median: int
    longest: int
    longest_kept: int
    longest_is_estimated: bool = False


def drop_overlong(rows: RowSet, renderer: Renderer, limit: int, kind: Kind) -> tuple[RowSet, Lengths]:
    tokens, start, most = np.empty(len(rows), dtype=np.int32), 0, 0
    for batch in rows.batches(_BATCH_ROWS, _BATCH_BYTES):
        tokens[start : start + len(batch)] = sizes = renderer.measure(list(batch), kind, limit)
        start, most = start + len(batch), max(most, *sizes)
    about = "about " if isinstance(most, Estimate) else ""
    key = "data.max_prompt_tokens" if kind == "prompt" else "data.max_sequence_tokens"
    kept = np.flatnonzero(tokens <= limit)
    longest, dropped = int(tokens.max()), len(rows) - len(kept)
    first_dropped = rows[int(np.argmax(tokens > limit))].origin if dropped else None
    if len(kept) == 0:
        raise UserError(
            f"All {len(rows):,} rows, from {first_dropped} on, are longer than {key} ({limit}): "
            f"they have {about}{tokens.min()} to {longest} tokens. Raise it."
        )
    if dropped:
        logger.warning(
            f"Dropped {dropped:,} of {len(rows):,} rows that are longer than {limit} tokens (the first: "
            f"{first_dropped}). To keep them all, raise {key} to {about}{longest}."
        )
    lengths = Lengths(len(rows), dropped, int(np.median(tokens)), longest, int(tokens[kept].max()), bool(about))
    return rows.select(kept), lengths
