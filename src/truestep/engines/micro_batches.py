"""Deals an update's rollouts to data-parallel replicas, and brings the outputs back to the ranks that hold those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest

import torch
from torch import Tensor

from truestep.models.attention.context import ContextSplit
from truestep.models.packing import by_group, micro_batch_tokens, plan_micro_batches
from truestep.records import ForwardOutput, Prompt, Rollout
from truestep.system.devices import fetch
from truestep.system.ranks import Ranks


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]
    rollouts: list[Rollout]  # none in one that only keeps its replica in time with the others
    most_tokens: int  # of the micro-batches that are computed with it, so that all of them recompute or none

    def for_head(self, hidden: Tensor, split: ContextSplit, whole_groups: bool) -> tuple["MicroBatch", Tensor]:
        """The part whose logits and loss this rank computes, of the ranks that share its sequences, and its states."""
        if split.size == 1 or not self.rollouts:
            return self, hidden
        units = by_group(self.rollouts) if whole_groups else [[place] for place in range(len(self.rollouts))]
        own = [place for unit in units[split.rank :: split.size] for place in unit]
        states = hidden.split([len(rollout.ids) for rollout in self.rollouts])
        part = MicroBatch([self.indices[at] for at in own], [self.rollouts[at] for at in own], self.most_tokens)
        return part, torch.cat([hidden[:0], *(states[at] for at in own)])


def balance(tokens: Sequence[int], replicas: int) -> list[list[int]]:
    """The groups of each replica. The largest goes first, to the replica with the fewest tokens so far."""
    shares: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for group in sorted(range(len(tokens)), key=lambda group: -tokens[group]):
        lightest = loads.index(min(loads))
        shares[lightest].append(group)
        loads[lightest] += tokens[group]
    return shares


class Deal:
    """Collective. Groups stay whole, and only their sizes are told to all ranks."""

    def __init__(self, rollouts: Sequence[Rollout], ranks: Ranks, replica_of: Sequence[int], shared: bool) -> None:
        """`replica_of` is by rank."""
        self._ranks, self._shared, self._count = ranks, shared, len(rollouts)
        own = [
            (rollouts[group[0]].group, ranks.rank, micro_batch_tokens([rollouts[at] for at in group], shared), group)
            for group in by_group(rollouts)
        ]
        groups = own if ranks.holds_all else sorted(one for its in ranks.gather(own) for one in its)
        shares = [
            [(groups[number][1], index) for number in share for index in groups[number][3]]
            for share in balance([tokens for _, _, tokens, _ in groups], max(replica_of) + 1)
        ]
        self._origins = shares[replica_of[ranks.rank]]  # of each rollout here: the rank that holds it, and its index
        if ranks.holds_all:
            self._rollouts = [rollouts[index] for _, index in self._origins]
        else:
            sent = _for_an_engine(rollouts)
            parcels = [{index: sent[index] for rank, index in share if rank == ranks.rank} for share in shares]
            received = ranks.exchange([parcels[replica] for replica in replica_of])
            self._rollouts = [received[rank][index] for rank, index in self._origins]

    def micro_batches(self, budget: int, whole_groups: bool) -> list[MicroBatch]:
        """Every rank gets as many."""
        planned = plan_micro_batches(self._rollouts, budget, self._shared, whole_groups)
        batches = [[self._rollouts[index] for index in indices] for indices in planned]
        sizes = self._ranks.gather([micro_batch_tokens(batch, self._shared) for batch in batches])
        most = [max(together) for together in zip_longest(*sizes, fillvalue=0)]
        return [MicroBatch(i or [], batch or [], tokens) for i, batch, tokens in zip_longest(planned, batches, most)]

    def collect(self, results: "Results", reports: bool) -> tuple[float, list[ForwardOutput]]:
        """The whole loss, and the outputs of this rank's own rollouts. Of ranks with equal results, one `reports`."""
        ranks, (loss, outputs) = self._ranks, results.read() if reports else (0.0, {})
        parcels: list[dict[int, ForwardOutput]] = [{} for _ in range(ranks.size)]
        for place, output in outputs.items():
            holder, index = self._origins[place]
            for parcel in parcels if ranks.holds_all else [parcels[holder]]:
                parcel[index] = output
        received = ranks.exchange([(loss, parcel) for parcel in parcels])
        merged = {index: output for _, parcel in received for index, output in parcel.items()}
        return sum(its_loss for its_loss, _ in received), [merged[index] for index in range(self._count)]


def _for_an_engine(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Without texts, rows and whatever rewards have noted."""
    bare = cache(lambda prompt: Prompt(prompt.ids, vision=prompt.vision))

    def stripped(rollout: Rollout) -> Rollout:
        episode = rollout.episode
        if episode:
            transcripts = [replace(one, prompt=bare(one.prompt)) for one in episode.transcripts]
            episode = replace(episode, transcripts=transcripts, messages=[], unread=(), outcomes={})
        return replace(rollout, prompt=bare(rollout.prompt), text="", rewards={}, extras={}, episode=episode)

    return list(map(stripped, rollouts))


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

    def read(self) -> tuple[float, dict[int, ForwardOutput]]:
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
