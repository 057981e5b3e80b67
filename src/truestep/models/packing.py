"""Cuts rollouts into micro-batches by a token budget, in which what sequences share is computed once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.models.language_model import LanguageModel
from truestep.models.prefix_tree import PrefixTree, pack
from truestep.models.vision import continued_positions, has_multi_axis_positions, prompt_positions
from truestep.records import Rollout
from truestep.system.devices import send


def plan_micro_batches(
    rollouts: Sequence[Rollout], budget: int, shared: bool, whole_groups: bool = False
) -> list[list[int]]:
    """Indices of the rollouts in each micro-batch. Only a group over the budget is cut, between completions."""

    def fits(indices: list[int]) -> bool:
        return micro_batch_tokens([rollouts[i] for i in indices], shared) <= budget

    batches: list[list[int]] = []
    for group in by_group(rollouts):
        for piece in [group] if whole_groups or fits(group) else [[index] for index in group]:
            if batches and fits(batches[-1] + piece):
                batches[-1] += piece
            else:
                batches.append(piece)
    return batches


def by_group(rollouts: Sequence[Rollout]) -> list[list[int]]:
    """Indices of the rollouts in each group."""
    groups: dict[int, list[int]] = {}
    for index, rollout in enumerate(rollouts):
        groups.setdefault(rollout.group, []).append(index)
    return list(groups.values())


def micro_batch_tokens(rollouts: Sequence[Rollout], shared: bool) -> int:
    """The most positions that a micro-batch computes. A completion's last token predicts nothing, so it is no input."""
    if not shared:
        return len(rollouts) * max(len(rollout.prompt.ids) + len(rollout.ids) - 1 for rollout in rollouts)
    prompts = {rollout.prompt for rollout in rollouts}
    return sum(len(prompt.ids) for prompt in prompts) + sum(len(rollout.ids) - 1 for rollout in rollouts)


def hidden_states(model: LanguageModel, rollouts: Sequence[Rollout]) -> Tensor:
    """[N, H]: the hidden state that predicts each completion token, the rollouts end to end."""
    if model.features.shared_prompts:
        tree, index = pack_rollouts(model.module, rollouts)
        tree, layout = model.lay_out(tree)
        hidden, _ = model.forward(tree.ids[None], tree.positions[:, None], model.images.encode(tree.prompts), layout)
    else:
        hidden, index = _run_padded(model, rollouts)
    return hidden.flatten(0, 1).index_select(0, send(index, model.device))


def pack_rollouts(module: Any, rollouts: Sequence[Rollout]) -> tuple[PrefixTree, Tensor]:
    """Also the place in the tree that predicts each completion token, [N]."""
    tree = pack(module, [(rollout.prompt, rollout.ids[:-1]) for rollout in rollouts])
    places = [path[len(rollout.prompt.ids) - 1 :] for path, rollout in zip(tree.paths, rollouts, strict=True)]
    return tree, torch.from_numpy(np.concatenate(places))


def _run_padded(model: LanguageModel, rollouts: Sequence[Rollout]) -> tuple[Tensor, Tensor]:
    """One row per sequence. Padding goes on the right, where no causal model can see it, so no mask is needed."""
    rows = [torch.cat([rollout.prompt.ids, rollout.ids[:-1]]) for rollout in rollouts]
    ids = pad_sequence(rows, batch_first=True)
    width = ids.shape[1]
    positions = None
    if has_multi_axis_positions(model.module):
        starts = [prompt_positions(model.module, rollout.prompt) for rollout in rollouts]
        positions = torch.stack([continued_positions(start, width - start.shape[1]) for start in starts], dim=1)
    hidden, _ = model.forward(ids, positions, model.images.encode([rollout.prompt for rollout in rollouts]))
    index = [row * width + len(e.prompt.ids) - 1 + torch.arange(len(e.ids)) for row, e in enumerate(rollouts)]
    return hidden, torch.cat(index)
