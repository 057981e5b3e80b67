"""Deals an update's examples to data-parallel replicas, and brings their results together."""

from collections.abc import Sequence

import torch

from truestep.engines.results import Results
from truestep.launch.ranks import Ranks
from truestep.modeling.packing import by_prompt, pass_tokens, plan_passes
from truestep.records import Example, Prompt, Scores


def deal_passes(
    examples: Sequence[Example], replicas: int, budget: int, shared: bool, whole_groups: bool
) -> list[list[list[int]]]:
    """Per replica, per pass, the indices of its examples. All replicas get as many passes, some of them empty.

    Groups stay whole, and go to the replica with the fewest tokens so far, the largest first.
    """
    sized = [(pass_tokens([examples[index] for index in group], shared), group) for group in by_prompt(examples)]
    hands: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for tokens, group in sorted(sized, key=lambda pair: -pair[0]):
        lightest = loads.index(min(loads))
        hands[lightest] += group
        loads[lightest] += tokens

    dealt = [
        [
            [hand[i] for i in indices]
            for indices in plan_passes([examples[i] for i in hand], budget, shared, whole_groups)
        ]
        for hand in hands
    ]
    most = max(map(len, dealt))
    return [passes + [[]] * (most - len(passes)) for passes in dealt]


def filler() -> Example:
    """What an empty pass computes, so that its rank joins every collective."""
    return Example.of(Prompt(torch.zeros(2, dtype=torch.long)), torch.zeros(1, dtype=torch.long))


def gather_results(ranks: Ranks, speaks: bool, own: Results) -> tuple[float, list[Scores]]:
    """The loss and all examples' scores, in order. One rank of each replica `speaks` for it."""
    results = [result for result in ranks.gather(own.read() if speaks else None) if result]
    merged = {index: one for _, its_scores in results for index, one in its_scores.items()}
    return sum(its_loss for its_loss, _ in results), [merged[index] for index in range(len(merged))]
