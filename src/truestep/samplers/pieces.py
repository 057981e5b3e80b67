"""Joins what was drawn in several requests: an episode's turns, or a turn before and after new weights."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from truestep.records import Prompt, Rollout, Support


def end_to_end(prompt: Prompt, pieces: Sequence[Rollout]) -> Rollout:
    """Without routes, which go by the sequence that was read."""
    versions = torch.cat([piece.token_versions for piece in pieces])
    return Rollout(
        prompt,
        torch.cat([piece.ids for piece in pieces]),
        torch.cat([piece.logprobs for piece in pieces]),
        _joined([piece.support for piece in pieces if piece.support]),
        pieces[-1].finish_reason,
        pieces[0].weight_version,
        versions=versions if versions[0] != versions[-1] else None,
    )


def _joined(supports: list[Support]) -> Support | None:
    if not supports:
        return None
    sizes = torch.cat([support.sizes for support in supports])
    return Support(torch.cat([support.ids for support in supports]), F.pad(sizes.cumsum(0), (1, 0)))
