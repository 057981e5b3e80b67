"""Measures rows before training, and drops those that are too long. Nothing is ever cut."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from truestep.data.render import Estimate, Renderer
from truestep.data.rowset import IRREGULAR, RowSet
from truestep.data.targets import Kind
from truestep.errors import UserError

logger = logging.getLogger(__name__)

_BATCH_ROWS, _BATCH_BYTES = 128, 2**21
_SAMPLE = 10_000  # rows of a large set that are measured however short they are


@dataclass(frozen=True)
class Lengths:
    """In tokens, after the template and with images expanded."""

    rows: int  # before dropping, as are `median` and `longest`
    dropped: int
    median: int
    longest: int
    longest_kept: int  # or more
    longest_is_estimated: bool = False


def drop_overlong(
    rows: RowSet, renderer: Renderer, limit: int, kind: Kind, context: float = math.inf
) -> tuple[RowSet, Lengths]:
    """`context` is what the models leave for a prompt. A length that is only bounded stays within it."""
    tokens, is_measured, most = np.zeros(len(rows), dtype=np.int64), np.zeros(len(rows), dtype=bool), 0

    def measure(wanted: np.ndarray) -> None:
        nonlocal most
        indices, start = np.flatnonzero(wanted & ~is_measured), 0
        for batch in rows.select(indices).batches(_BATCH_ROWS, _BATCH_BYTES) if len(indices) else ():
            tokens[indices[start : start + len(batch)]] = sizes = renderer.measure(list(batch), kind, limit)
            start, most = start + len(batch), max(most, *sizes)
        is_measured[indices] = True

    is_sample = np.ones(len(rows), dtype=bool)
    if kind == "prompt" and len(rows) > 2 * _SAMPLE:
        is_sample = np.random.default_rng(0).random(len(rows)) < _SAMPLE / len(rows)
        forms, in_bytes = rows.outlines()
        firsts = np.isin(np.arange(len(rows)), [*np.unique(forms, return_index=True)[1], in_bytes.argmax()])
        measure(is_sample | firsts | (forms == IRREGULAR))
        bounds = _bounds(forms, in_bytes, tokens, is_measured)
        measure(bounds > min(limit, context))
        tokens[~is_measured] = bounds[~is_measured]
    else:
        measure(is_sample)
    about = "about " if isinstance(most, Estimate) else ""
    key = "data.max_prompt_tokens" if kind == "prompt" else "data.max_sequence_tokens"
    kept = np.flatnonzero(tokens <= limit)
    longest, dropped = int(tokens[is_measured].max()), len(rows) - len(kept)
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
    is_estimated = bool(about) or not is_measured.all()
    lengths = Lengths(
        len(rows), dropped, int(np.median(tokens[is_sample])), longest, int(tokens[kept].max()), is_estimated
    )
    return rows.select(kept), lengths


def _bounds(forms: np.ndarray, lengths: np.ndarray, tokens: np.ndarray, is_measured: np.ndarray) -> np.ndarray:
    """A text has no more tokens than bytes, and a template adds no more than any whole prompt of that form has."""
    shortest = np.full(forms.max() + 1, np.iinfo(np.int32).max)
    np.minimum.at(shortest, forms[is_measured], tokens[is_measured])
    bounds = shortest[forms] + lengths
    holds = (tokens <= bounds)[is_measured & (forms != IRREGULAR)].all()  # not if the template repeats the text
    return bounds if holds else np.full_like(bounds, np.iinfo(np.int64).max)
