"""How the per-token losses of an update become one number."""

from collections.abc import Callable, Sequence

from torch import Tensor

from truestep.algorithms.config import Aggregation
from truestep.algorithms.trained_tokens import TrainedTokens
from truestep.records import Rollout
from truestep.system.ranks import ONE_RANK, Ranks


def aggregator(
    mode: Aggregation, rollouts: Sequence[Rollout], max_new_tokens: int, ranks: Ranks = ONE_RANK
) -> Callable[[Tensor, TrainedTokens], Tensor]:
    """Maps some sequences' losses [N] to their share of the update's loss, so that shares add up over any cut."""
    tokens = ranks.pooled(int(rollout.trained.sum()) for rollout in rollouts)
    denominator = {
        "token-mean": sum(tokens),
        "token-sum": 1,
        "seq-mean-token-sum": len(tokens),
        "seq-mean-token-mean": len(tokens),
        "seq-mean-token-sum-norm": len(tokens) * max_new_tokens,
    }[mode]

    def share(losses: Tensor, batch: TrainedTokens) -> Tensor:
        weighted = losses / batch.sequence_length if mode == "seq-mean-token-mean" else losses
        return weighted.sum() / max(1, denominator)

    return share
