"""How a mixture of experts routed a step's sampled tokens."""

from collections.abc import Iterable

import torch
from torch import Tensor

from truestep.records import RouterTally


def router_metrics(tallies: Iterable[RouterTally], replayed: bool) -> dict[str, float]:
    """From every rank's tally, on the CPU. Ranks that repeat each other's tokens alter no share."""
    whole = RouterTally()
    for tally in tallies:
        for (kind, place), values in tally.sums.items():
            whole.add(kind, place, values.double())

    def by_layer(kind: str) -> list[Tensor]:
        return [values for (its_kind, _), values in whole.sums.items() if its_kind == kind]

    if not whole.sums:
        return {}
    loads = torch.stack(by_layer("load"))  # [L, E]
    metrics = {
        "expert_load_max": (loads.amax(1) / loads.mean(1)).mean(),
        "expert_idle_share": (loads == 0).double().mean(),
    }
    if replayed:
        metrics["route_mismatch_share"] = torch.stack(by_layer("mismatches")).sum() / loads.sum()
    if losses := by_layer("losses"):
        aux, z, sequences = torch.stack(losses).sum(0)
        metrics |= {"router_aux_loss": aux / sequences, "router_z_loss": z / sequences}
    return {name: value.item() for name, value in metrics.items()}
