"""How a mixture of experts routed a step's sampled tokens."""

import torch

from truestep.records import RouterTally
from truestep.system.devices import fetch
from truestep.system.ranks import Ranks

_COLUMNS = {"mismatches": slice(0, 1), "losses": slice(1, 4), "load": slice(4, None)}


def router_metrics(tally: RouterTally, replayed: bool, ranks: Ranks) -> dict[str, float]:
    """Of all ranks' tallies. Ranks that repeat each other's tokens alter no share."""
    own = [(place + 1, len(sums)) for (kind, place), sums in tally.sums.items() if kind == "load"]
    layers, experts = max(ranks.gather(max(own, default=(0, 0))))
    if not layers:
        return {}
    table = torch.zeros(layers, _COLUMNS["load"].start + experts, dtype=torch.float64)
    for (kind, place), sums in zip(tally.sums, fetch(list(tally.sums.values())), strict=True):
        table[place, _COLUMNS[kind]] = sums
    ranks.add_up(table)
    loads, (aux, z, sequences) = table[:, _COLUMNS["load"]], table[:, _COLUMNS["losses"]].sum(0)  # [L, E]
    metrics = {
        "expert_load_max": (loads.amax(1) / loads.mean(1)).mean(),
        "expert_idle_share": (loads == 0).double().mean(),
    }
    if replayed:
        metrics["route_mismatch_share"] = table[:, _COLUMNS["mismatches"]].sum() / loads.sum()
    if sequences:
        metrics |= {"router_aux_loss": aux / sequences, "router_z_loss": z / sequences}
    return {name: value.item() for name, value in metrics.items()}
