"""Balances an update's rollouts over data-parallel replicas, and brings their results together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from truestep.models.packing import by_group, micro_batch_tokens, plan_micro_batches
from truestep.records import ForwardOutput, Prompt, Rollout
from truestep.system.devices import fetch
from truestep.system.ranks import Ranks


def balance_micro_batches(
    rollouts: Sequence[Rollout], replicas: int, budget: int, shared: bool, whole_groups: bool
) -> list[list[list[int]]]:
    """Per replica, per micro-batch, the indices of its rollouts. All replicas get as many, some of them empty.

    Groups stay whole, and go to the replica with the fewest tokens so far, the largest first.
    """
    sized = [(micro_batch_tokens([rollouts[index] for index in group], shared), group) for group in by_group(rollouts)]
    shares: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for tokens, group in sorted(sized, key=lambda pair: -pair[0]):
        lightest = loads.index(min(loads))
        shares[lightest] += group
        loads[lightest] += tokens

    planned = [
        [
            [share[i] for i in some]
            for some in plan_micro_batches([rollouts[i] for i in share], budget, shared, whole_groups)
        ]
        for share in shares
    ]
    return [batches + [[]] * (max(map(len, planned)) - len(batches)) for batches in planned]


def dummy_rollout() -> Rollout:
    """What an empty micro-batch computes, so that its rank joins every collective."""
    return Rollout(Prompt(torch.zeros(2, dtype=torch.long)), torch.zeros(1, dtype=torch.long))


class Results:
    """What an engine's micro-batches give. It stays on the device until all have been launched, so that none waits."""

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._outputs: dict[int, ForwardOutput] = {}

    def add(self, indices: Sequence[int], outputs: Sequence[ForwardOutput], loss: Tensor | None = None) -> None:
        self._outputs.update(zip(indices, map(ForwardOutput.detach, outputs), strict=True))
        self._losses += [] if loss is None else [loss.detach()]

    def gather(self, ranks: Ranks, is_replica_leader: bool) -> tuple[float, list[ForwardOutput]]:
        """The loss and all rollouts' outputs, in order, from one rank of each replica."""
        results = [result for result in ranks.gather(self._read() if is_replica_leader else None) if result]
        merged = {index: one for _, its_outputs in results for index, one in its_outputs.items()}
        return sum(its_loss for its_loss, _ in results), [merged[index] for index in range(len(merged))]

    def _read(self) -> tuple[float, dict[int, ForwardOutput]]:
        """The loss, and the outputs by their rollouts' indices, on the CPU after one wait. None of them is a view."""
        fields = [(i, name, x) for i, one in self._outputs.items() for name, x in vars(one).items() if x is not None]
        flat = [torch.cat([values.flatten() for *_, values in fields])] if fields else []
        copies = fetch([*self._losses, *flat])
        outputs: dict[int, dict[str, Tensor]] = {index: {} for index in self._outputs}
        parts = copies[-1].split([values.numel() for *_, values in fields]) if fields else ()
        for (index, name, values), part in zip(fields, parts, strict=True):
            outputs[index][name] = part.view(values.shape).clone()
        loss = sum(value.item() for value in copies[: len(self._losses)])
        return float(loss), {index: ForwardOutput(**its) for index, its in outputs.items()}
