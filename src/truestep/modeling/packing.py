"""Cuts examples into passes by a token budget, and runs a pass so that what its sequences share is computed once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.launch.devices import send
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.prefix_tree import PrefixTree, pack
from truestep.modeling.vision import continued_positions, has_multi_axis_positions, prompt_positions
from truestep.records import Example


def plan_passes(examples: Sequence[Example], budget: int, shared: bool, whole_groups: bool = False) -> list[list[int]]:
    """Indices of the examples in each pass. Only a group over the budget is cut, and then between completions."""

    def fits(indices: list[int]) -> bool:
        return pass_tokens([examples[i] for i in indices], shared) <= budget

    passes: list[list[int]] = []
    for group in by_group(examples):
        for piece in [group] if whole_groups or fits(group) else [[index] for index in group]:
            if passes and fits(passes[-1] + piece):
                passes[-1] += piece
            else:
                passes.append(piece)
    return passes


def by_group(examples: Sequence[Example]) -> list[list[int]]:
    """Indices of the examples in each group."""
    groups: dict[int, list[int]] = {}
    for index, example in enumerate(examples):
        groups.setdefault(example.group, []).append(index)
    return list(groups.values())


def pass_tokens(examples: Sequence[Example], shared: bool) -> int:
    """The most positions that a pass computes. A completion's last token predicts nothing, so it is no input."""
    if not shared:
        return len(examples) * max(len(example.prompt.ids) + len(example.ids) - 1 for example in examples)
    prompts = {example.prompt for example in examples}
    return sum(len(prompt.ids) for prompt in prompts) + sum(len(example.ids) - 1 for example in examples)


def predicting_states(model: LanguageModel, examples: Sequence[Example]) -> Tensor:
    """[N, H]: the hidden state that predicts each completion token, the examples end to end."""
    if model.features.shared_prompts:
        tree, index = pack_examples(model.module, examples)
        tree, layout = model.lay_out(tree)
        hidden, _ = model.forward(tree.ids[None], tree.positions[:, None], model.images.encode(tree.prompts), layout)
    else:
        hidden, index = _run_padded(model, examples)
    return hidden.flatten(0, 1).index_select(0, send(index, model.device))


def pack_examples(module: Any, examples: Sequence[Example]) -> tuple[PrefixTree, Tensor]:
    """Also the place in the tree that predicts each completion token, [N]."""
    tree = pack(module, [(example.prompt, example.ids[:-1]) for example in examples])
    places = [path[len(example.prompt.ids) - 1 :] for path, example in zip(tree.paths, examples, strict=True)]
    return tree, torch.from_numpy(np.concatenate(places))


def _run_padded(model: LanguageModel, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """One row per sequence. Padding goes on the right, where no causal model can see it, so no mask is needed."""
    rows = [torch.cat([example.prompt.ids, example.ids[:-1]]) for example in examples]
    ids = pad_sequence(rows, batch_first=True)
    width = ids.shape[1]
    positions = None
    if has_multi_axis_positions(model.module):
        starts = [prompt_positions(model.module, example.prompt) for example in examples]
        positions = torch.stack([continued_positions(start, width - start.shape[1]) for start in starts], dim=1)
    hidden, _ = model.forward(ids, positions, model.images.encode([example.prompt for example in examples]))
    index = [row * width + len(e.prompt.ids) - 1 + torch.arange(len(e.ids)) for row, e in enumerate(examples)]
    return hidden, torch.cat(index)
