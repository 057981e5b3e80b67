"""Holds out a fraction of the training rows: whole prompts, each with its copies."""

import numpy as np

from truestep.data.corrections import Corrections
from truestep.data.order import permutation
from truestep.data.rowset import RowSet
from truestep.errors import UserError

_STREAM = (0, 1)  # seeds that no epoch's shuffle uses
_FEW = 10  # rows


def hold_out(rows: RowSet, fraction: float, seed: int, corrections: Corrections) -> tuple[RowSet, RowSet]:
    """The rows to train on, and the others. Rows that all have one prompt can only be split as rows."""
    count = max(1, round(fraction * len(rows)))
    if count >= len(rows):
        raise UserError(f"data.eval: holding out {fraction} of {len(rows)} rows leaves none to train on. Lower it.")
    _, firsts, prompts = np.unique(rows.prompt_digests(), return_index=True, return_inverse=True)
    if 1 < len(firsts) < len(rows) and corrections.makes("data.eval", "a prompt is held out with all its copies"):
        held = _whole_prompts(firsts, prompts, count, seed)
        if len(held) > 2 * count + _FEW:
            corrections.warn(
                "data.eval",
                f"{len(held):,} of {len(rows):,} rows are held out, far more than {fraction}, as a prompt goes with "
                "all its copies. To choose the rows yourself, give them as a file.",
            )
    else:
        held = permutation(len(rows), seed, *_STREAM)[:count]
    return rows.select(np.delete(np.arange(len(rows)), held)), rows.select(held)


def _whole_prompts(firsts: np.ndarray, prompts: np.ndarray, count: int, seed: int) -> np.ndarray:
    """About `count` rows. `prompts` has each row's prompt, and `firsts` each prompt's first row."""
    sizes = np.bincount(prompts)
    drawn = np.argsort(firsts)[permutation(len(firsts), seed, *_STREAM)]
    drawn = drawn[np.argsort(sizes[drawn] > count, kind="stable")]  # one that alone is too many comes last
    drawn = drawn[: 1 + np.abs(np.cumsum(sizes[drawn])[:-1] - count).argmin()]
    by_prompt, starts = np.argsort(prompts, kind="stable"), np.cumsum(sizes) - sizes
    taken = sizes[drawn]
    copies = np.arange(taken.sum()) - np.repeat(np.cumsum(taken) - taken, taken)
    # Each prompt comes once before any comes again, since `eval.max_rows` keeps the first rows.
    return by_prompt[np.repeat(starts[drawn], taken) + copies][np.argsort(copies, kind="stable")]
