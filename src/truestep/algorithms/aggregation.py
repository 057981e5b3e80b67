"""How the per-token losses of an update become one number."""

from collections.abc import Callable, Sequence

from torch import Tensor

from truestep.algorithms.config import Aggregation
from truestep.records import Example


def aggregator(mode: Aggregation, examples: Sequence[Example], max_new_tokens: int) -> Callable[[Tensor], Tensor]:
    """Maps one sequence's losses [T] to its share of the update's loss, so that shares add up over any cut."""
    denominator = {
        "token-mean": sum(int(example.trained.sum()) for example in examples),
        "token-sum": 1,
        "seq-mean-token-sum": len(examples),
        "seq-mean-token-mean": len(examples),
        "seq-mean-token-sum-norm": len(examples) * max_new_tokens,
    }[mode]

    def share(losses: Tensor) -> Tensor:
        return losses.sum() / max(1, denominator * (len(losses) if mode == "seq-mean-token-mean" else 1))

    return share
