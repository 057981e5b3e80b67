"""Takes what all of an update's sequences begin with out of their micro-batches, where there are several.

Each micro-batch attends to copies of the trunk's keys and values, whose gradients add up and then go back together.
The trunk's forward pass is repeated for that, so that its activations never stand beside a micro-batch's.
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
        self._model, self._ids = model, ids
        with torch.no_grad():
            self._copies = [at_least_fp32(x).requires_grad_() for x in self._keys_and_values()]

    def __len__(self) -> int:
        return len(self._ids)

    def hidden_states(self, rollouts: Sequence[Rollout]) -> Tensor:
        """As `packing.hidden_states`."""
        model, length = self._model, len(self)
        tree, index = pack_rollouts(model.module, rollouts)
        branches, copies = BranchLayout(tree, known=length), zip(self._copies[::2], self._copies[1::2], strict=True)
        layout = PerLayer([_AfterTrunk(branches, key, value) for key, value in copies])
        hidden, _ = model.forward(tree.ids[None, length:], tree.positions[:, None, length:], layout=layout)
        return hidden[0].index_select(0, send(index - length, model.device))

    def backward(self) -> None:
        pairs = zip(self._keys_and_values(), self._copies, strict=True)
        if gradients := {x: copy.grad.to(x.dtype) for x, copy in pairs if x.requires_grad and copy.grad is not None}:
            torch.autograd.backward(list(gradients), list(gradients.values()))

    def _keys_and_values(self) -> list[Tensor]:
        tree = pack(self._model.module, [(Prompt(self._ids), self._ids[:0])])
        noting = _Noting(BranchLayout(tree), [])
        self._model.forward(tree.ids[None], tree.positions[:, None], layout=noting)
        return noting.keys_and_values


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
