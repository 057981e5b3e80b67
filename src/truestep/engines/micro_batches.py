"""Balances an update's examples over data-parallel replicas, and brings their results together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from truestep.launch.devices import fetch
from truestep.launch.ranks import Ranks
from truestep.modeling.packing import by_group, pass_tokens, plan_passes
from truestep.records import Example, Prompt, Scores


def balance_micro_batches(
    examples: Sequence[Example], replicas: int, budget: int, shared: bool, whole_groups: bool
) -> list[list[list[int]]]:
    """Per replica, per pass, the indices of its examples. All replicas get as many passes, some of them empty.

    Groups stay whole, and go to the replica with the fewest tokens so far, the largest first.
    """
    sized = [(pass_tokens([examples[index] for index in group], shared), group) for group in by_group(examples)]
    shares: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for tokens, group in sorted(sized, key=lambda pair: -pair[0]):
        lightest = loads.index(min(loads))
        shares[lightest] += group
        loads[lightest] += tokens

    planned = [
        [[share[i] for i in some] for some in plan_passes([examples[i] for i in share], budget, shared, whole_groups)]
        for share in shares
    ]
    return [passes + [[]] * (max(map(len, planned)) - len(passes)) for passes in planned]


def dummy_example() -> Example:
    """What an empty pass computes, so that its rank joins every collective."""
    return Example(Prompt(torch.zeros(2, dtype=torch.long)), torch.zeros(1, dtype=torch.long))


class Results:
    """What an engine's passes give. It stays on the device until all have been launched, so that no pass waits."""

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._scores: dict[int, Scores] = {}

    def add(self, indices: Sequence[int], scores: Sequence[Scores], loss: Tensor | None = None) -> None:
        self._scores.update(zip(indices, map(Scores.detach, scores), strict=True))
        self._losses += [] if loss is None else [loss.detach()]

    def gather(self, ranks: Ranks, is_replica_leader: bool) -> tuple[float, list[Scores]]:
        """The loss and all examples' scores, in order, from one rank of each replica."""
        results = [result for result in ranks.gather(self._read() if is_replica_leader else None) if result]
        merged = {index: one for _, its_scores in results for index, one in its_scores.items()}
        return sum(its_loss for its_loss, _ in results), [merged[index] for index in range(len(merged))]

    def _read(self) -> tuple[float, dict[int, Scores]]:
        """The loss, and the scores by their examples' indices, on the CPU after one wait. None of them is a view."""
        fields = [(i, name, x) for i, one in self._scores.items() for name, x in vars(one).items() if x is not None]
        flat = [torch.cat([values.flatten() for *_, values in fields])] if fields else []
        copies = fetch([*self._losses, *flat])
        scores: dict[int, dict[str, Tensor]] = {index: {} for index in self._scores}
        parts = copies[-1].split([values.numel() for *_, values in fields]) if fields else ()
        for (index, name, values), part in zip(fields, parts, strict=True):
            scores[index][name] = part.view(values.shape).clone()
        loss = sum(value.item() for value in copies[: len(self._losses)])
        return float(loss), {index: Scores(**its) for index, its in scores.items()}
