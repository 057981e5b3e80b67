"""Joins what was drawn in several requests: an episode's turns, or a turn before and after new weights."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from truestep.records import Prompt, Rollout, Routes, Support


def end_to_end(prompt: Prompt, pieces: Sequence[Rollout]) -> Rollout:
    """Without routes, which go by the sequence that was read."""
    versions = torch.cat([piece.token_versions for piece in pieces])
    return Rollout(
        prompt,
        torch.cat([piece.ids for piece in pieces]),
        torch.cat([piece.logprobs for piece in pieces]),
        _joined([piece.support for piece in pieces if piece.support]),
        pieces[-1].finish_reason,
        int(versions.min()),  # an agent's branches may have been drawn in any order
        versions=versions if versions.min() != versions.max() else None,
    )


def first_tokens(piece: Rollout, count: int) -> Rollout:
    """Of a piece as the sampler gave it."""
    support, routes = piece.support, piece.routes
    return Rollout(
        piece.prompt,
        piece.ids[:count],
        piece.logprobs[:count],
        support and Support(support.ids[: support.offsets[count]], support.offsets[: count + 1]),
        piece.finish_reason,
        piece.weight_version,
        routes=routes and Routes(routes.whole()[: len(piece.prompt.ids) + count - 1]),
        versions=None if piece.versions is None else piece.versions[:count],
    )


def _joined(supports: list[Support]) -> Support | None:
    if not supports:
        return None
    sizes = torch.cat([support.sizes for support in supports])
    return Support(torch.cat([support.ids for support in supports]), F.pad(sizes.cumsum(0), (1, 0)))
