"""Computes what all of an update's sequences begin with once, where those take several micro-batches.

Each micro-batch attends to copies of the trunk's keys and values, whose gradients add up and then go back together.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from truestep.models.attention import Layout, PerLayer, Style, at_least_fp32
from truestep.models.attention.branches import BranchLayout
from truestep.models.language_model import LanguageModel
from truestep.models.packing import pack_rollouts
from truestep.models.prefix_tree import common_length, pack
from truestep.records import Prompt, Rollout
from truestep.system.devices import send

_SHORTEST = 64  # tokens that are worth a pass of their own


def trunk_ids(rollouts: Sequence[Rollout]) -> Tensor | None:
    """Of a trunk that is worth it. None of them predicts a sampled token."""
    transcripts = [transcript for rollout in rollouts for transcript in rollout.transcripts]
    ids = transcripts[0].prompt.ids
    for transcript in transcripts:
        shared = min(common_length(ids.numpy(), transcript.prompt.ids.numpy()), transcript.start - 1)
        ids = ids[: 0 if transcript.prompt.vision else shared]
    return ids if len(ids) >= _SHORTEST else None


class Trunk:
    def __init__(self, model: LanguageModel, ids: Tensor) -> None:
        self._model, self._length = model, len(ids)
        tree = pack(model.module, [(Prompt(ids), ids[:0])])
        noting = _Noting(BranchLayout(tree), [])
        model.forward(tree.ids[None], tree.positions[:, None], layout=noting)
        self._computed = noting.keys_and_values
        self._copies = [at_least_fp32(x.detach()).requires_grad_(x.requires_grad) for x in self._computed]

    def hidden_states(self, rollouts: Sequence[Rollout]) -> Tensor:
        """As `packing.hidden_states`."""
        model, length = self._model, self._length
        tree, index = pack_rollouts(model.module, rollouts)
        branches, copies = BranchLayout(tree, known=length), zip(self._copies[::2], self._copies[1::2], strict=True)
        layout = PerLayer([_AfterTrunk(branches, key, value) for key, value in copies])
        hidden, _ = model.forward(tree.ids[None, length:], tree.positions[:, None, length:], layout=layout)
        return hidden[0].index_select(0, send(index - length, model.device))

    def backward(self) -> None:
        pairs = zip(self._computed, self._copies, strict=True)
        if gradients := {x: copy.grad.to(x.dtype) for x, copy in pairs if copy.grad is not None}:
            torch.autograd.backward(list(gradients), list(gradients.values()))


@dataclass
class _Noting:
    layout: Layout
    keys_and_values: list[Tensor]  # by turns, layer after layer
    compiles: bool = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        self.keys_and_values += [key, value]
        return self.layout.attend(query, key, value, style)


@dataclass
class _AfterTrunk:
    layout: Layout
    key: Tensor
    value: Tensor
    compiles: bool = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        key, value = (torch.cat([past.to(x.dtype), x], dim=2) for past, x in ((self.key, key), (self.value, value)))
        return self.layout.attend(query, key, value, style)
