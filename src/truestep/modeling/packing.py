"""Cuts examples into passes by a token budget, and runs a pass so that each of its prompts is computed once."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.modeling.attention import Packed
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.vision import has_multi_axis_positions, prompt_positions
from truestep.records import Example, Prompt


def plan_passes(examples: Sequence[Example], budget: int, shared: bool, whole_groups: bool = False) -> list[list[int]]:
    """Indices of the examples in each pass. Only a group over the budget is cut, and then between completions."""

    def fits(indices: list[int]) -> bool:
        return pass_tokens([examples[i] for i in indices], shared) <= budget

    passes: list[list[int]] = []
    for group in by_prompt(examples):
        for piece in [group] if whole_groups or fits(group) else [[index] for index in group]:
            if passes and fits(passes[-1] + piece):
                passes[-1] += piece
            else:
                passes.append(piece)
    return passes


def by_prompt(examples: Sequence[Example]) -> list[list[int]]:
    """Indices of the examples in each group."""
    groups: dict[Prompt, list[int]] = {}
    for index, example in enumerate(examples):
        groups.setdefault(example.prompt, []).append(index)
    return list(groups.values())


def pass_tokens(examples: Sequence[Example], shared: bool) -> int:
    """The most positions that a pass computes. A completion's last token predicts nothing, so it is no input."""
    if not shared:
        return len(examples) * max(len(example.prompt.ids) + len(example.ids) - 1 for example in examples)
    prompts = {example.prompt for example in examples}
    return sum(len(prompt.ids) for prompt in prompts) + sum(len(example.ids) - 1 for example in examples)


def shared_opening(prompts: Sequence[Prompt]) -> int:
    """How many tokens begin all of these, such as a template's and a system message's. Each keeps its last."""
    if len(prompts) < 2 or any(prompt.vision for prompt in prompts):  # equal placeholders hide different images
        return 0
    longest = min(len(prompt.ids) for prompt in prompts) - 1
    ids = torch.stack([prompt.ids[:longest] for prompt in prompts])
    return int((ids == ids[0]).all(0).cumprod(0).sum())


def predicting_states(model: LanguageModel, examples: Sequence[Example]) -> Tensor:
    """[N, H]: the hidden state that predicts each completion token, the examples end to end."""
    hidden, index = (run_packed if model.features.shared_prompts else _run_padded)(model, examples)
    return hidden.flatten(0, 1).index_select(0, index.to(model.device))


def run_packed(model: LanguageModel, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    ids, positions, index, groups = [], [], [], []
    prompts = [prompt for prompt, _ in groupby(example.prompt for example in examples)]
    opening, end = shared_opening(prompts), 0
    for prompt, members in groupby(examples, key=lambda example: example.prompt):
        own_positions, first = prompt_positions(model.module, prompt), opening if end else 0
        ids.append(prompt.ids[first:])
        positions.append(own_positions[:, first:])
        groups.append([len(prompt.ids)])
        end += len(prompt.ids) - first
        prompt_end = torch.tensor([end - 1])
        for example in members:
            inputs = example.ids[:-1]
            ids.append(inputs)
            positions.append(_continued(own_positions, len(inputs)))
            index += [prompt_end, torch.arange(end, end + len(inputs))]
            groups[-1] += [len(inputs)] if len(inputs) else []
            end += len(inputs)
    hidden, _ = model.forward(
        torch.cat(ids)[None],
        torch.cat(positions, dim=1)[:, None],
        model.images.encode(prompts),
        truestep_layout=Packed(groups, opening),
    )
    return hidden, torch.cat(index)


def _run_padded(model: LanguageModel, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """One row per sequence. Padding goes on the right, where no causal model can see it, so no mask is needed."""
    rows = [torch.cat([example.prompt.ids, example.ids[:-1]]) for example in examples]
    ids = pad_sequence(rows, batch_first=True)
    width = ids.shape[1]
    positions = None
    if has_multi_axis_positions(model.module):
        starts = [prompt_positions(model.module, example.prompt) for example in examples]
        positions = torch.stack([torch.cat([p, _continued(p, width - p.shape[1])], dim=1) for p in starts], dim=1)
    hidden, _ = model.forward(ids, positions, model.images.encode([example.prompt for example in examples]))
    index = [row * width + len(e.prompt.ids) - 1 + torch.arange(len(e.ids)) for row, e in enumerate(examples)]
    return hidden, torch.cat(index)


def _continued(positions: Tensor, count: int) -> Tensor:
    """[A, P] -> [A, count]"""
    return (positions.max() + 1 + torch.arange(count)).expand(len(positions), -1)
