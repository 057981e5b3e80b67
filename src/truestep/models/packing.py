"""Cuts rollouts into micro-batches by a token budget, in which what sequences share is computed once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.models.language_model import LanguageModel
from truestep.models.prefix_tree import PrefixTree, pack, packed_size
from truestep.models.vision import continued_positions, has_multi_axis_positions, prompt_positions
from truestep.records import Prompt, Rollout, Transcript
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
        lengths = [len(transcript.sampled) - 1 for transcript in _transcripts(rollouts)]
        return len(lengths) * max(lengths)
    if any(rollout.episode for rollout in rollouts):
        return packed_size(_inputs(_transcripts(rollouts)))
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
    transcripts = _transcripts(rollouts)
    tree = pack(module, _inputs(transcripts))
    places = [path[one.places.numpy() - 1] for path, one in zip(tree.paths, transcripts, strict=True)]
    return tree, torch.from_numpy(np.concatenate(places))


def _transcripts(rollouts: Sequence[Rollout]) -> list[Transcript]:
    return [transcript for rollout in rollouts for transcript in rollout.transcripts]


def _inputs(transcripts: Sequence[Transcript]) -> list[tuple[Prompt, Tensor]]:
    return [(transcript.prompt, transcript.ids[:-1]) for transcript in transcripts]


def _run_padded(model: LanguageModel, rollouts: Sequence[Rollout]) -> tuple[Tensor, Tensor]:
    """One row per sequence. Padding goes on the right, where no causal model can see it, so no mask is needed."""
    transcripts = _transcripts(rollouts)
    ids = pad_sequence([torch.cat([prompt.ids, rest]) for prompt, rest in _inputs(transcripts)], batch_first=True)
    width = ids.shape[1]
    positions = None
    if has_multi_axis_positions(model.module):
        starts = [prompt_positions(model.module, transcript.prompt) for transcript in transcripts]
        positions = torch.stack([continued_positions(start, width - start.shape[1]) for start in starts], dim=1)
    hidden, _ = model.forward(ids, positions, model.images.encode([transcript.prompt for transcript in transcripts]))
    return hidden, torch.cat([row * width + transcript.places - 1 for row, transcript in enumerate(transcripts)])
