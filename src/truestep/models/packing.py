"""Cuts rollouts into micro-batches by a token budget, in which what sequences share is computed once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.models.language_model import LanguageModel
from truestep.models.prefix_tree import Input, PrefixTree, pack, packed_size
from truestep.models.router_losses import Places, RouterWatch
from truestep.models.routing import Routers
from truestep.models.vision import continued_positions, has_multi_axis_positions, prompt_positions
from truestep.records import Prompt, Rollout, Transcript
from truestep.system.devices import is_cpu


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
    if any(rollout.episode or rollout.routes for rollout in rollouts):
        return packed_size(_inputs(_transcripts(rollouts)))
    prompts = {rollout.prompt for rollout in rollouts}
    return sum(len(prompt.ids) for prompt in prompts) + sum(len(rollout.ids) - 1 for rollout in rollouts)


def hidden_states(model: LanguageModel, rollouts: Sequence[Rollout], watch: RouterWatch | None = None) -> Tensor:
    """[N, H]: the hidden state that predicts each completion token, the rollouts end to end."""
    layout, positions, split = None, None, model.split
    if model.features.shared_prompts:
        tree, index = pack_rollouts(model.module, rollouts)
        tree, whole_layout = model.lay_out(tree)
        length, held, paths, layout = len(tree), split.held(len(tree)), tree.paths, split.attending(whole_layout)
        images = split.images(model.images.encode(tree.prompts), tree.ids, model.module.config)
        ids, positions = tree.ids[None, held], tree.positions[:, None, held]
    else:
        ids, positions, prompts, paths, index = _padded(model.module, _transcripts(rollouts))
        length, held, images = ids.numel(), slice(None), model.images.encode(prompts)
    routing = model.routing(given_routes(model.routers, rollouts, paths, length)[held] if model.routers else None)
    read = index.unique() if layout and split.size == 1 and is_cpu(model.device) else None
    hidden = split.picked(model.forward(ids, positions, images, layout, routing, read)[0].flatten(0, 1), index)
    places = Places(paths, index, length, held, split.summed)
    return (watch or RouterWatch()).see(routing, places, hidden) if routing else hidden


def given_routes(routers: Routers, rollouts: Sequence[Rollout], paths: Sequence[np.ndarray], length: int) -> Tensor:
    """[length, L, K] for a row in which the rollouts' transcripts lie along these paths."""
    given = routers.free(length)
    for transcript, path in zip(_transcripts(rollouts), paths, strict=True):
        if transcript.routes:
            given.numpy()[path] = transcript.routes.whole().numpy()
    return given


def pack_rollouts(module: Any, rollouts: Sequence[Rollout]) -> tuple[PrefixTree, Tensor]:
    """Also the place in the tree that predicts each completion token, [N]."""
    transcripts = _transcripts(rollouts)
    tree = pack(module, _inputs(transcripts))
    places = [path[one.places.numpy() - 1] for path, one in zip(tree.paths, transcripts, strict=True)]
    return tree, torch.from_numpy(np.concatenate(places))


def _transcripts(rollouts: Sequence[Rollout]) -> list[Transcript]:
    return [transcript for rollout in rollouts for transcript in rollout.transcripts]


def _inputs(transcripts: Sequence[Transcript]) -> list[Input]:
    """A row holds a prompt's images whole, so one whose samples disagree on its routes becomes several."""
    copies: dict[tuple[Prompt, bytes], Prompt] = {}

    def prompt_of(one: Transcript) -> Prompt:
        if not (one.routes and one.prompt.vision):
            return one.prompt
        return copies.setdefault((one.prompt, one.routes.digests[: len(one.prompt.ids)].tobytes()), replace(one.prompt))

    return [Input(prompt_of(one), one.ids[:-1], one.routes) for one in transcripts]


def _padded(
    module: Any, transcripts: Sequence[Transcript]
) -> tuple[Tensor, Tensor | None, list[Prompt], list[np.ndarray], Tensor]:
    """One row per sequence. Padding goes on the right, where no causal model can see it, so no mask is needed."""
    rows = [torch.cat([one.prompt.ids, one.ids]) for one in _inputs(transcripts)]
    ids, prompts, positions = pad_sequence(rows, batch_first=True), [one.prompt for one in transcripts], None
    width = ids.shape[1]
    if has_multi_axis_positions(module):
        starts = [prompt_positions(module, prompt) for prompt in prompts]
        positions = torch.stack([continued_positions(start, width - start.shape[1]) for start in starts], dim=1)
    paths = [number * width + np.arange(len(row)) for number, row in enumerate(rows)]
    index = torch.cat([number * width + one.places - 1 for number, one in enumerate(transcripts)])
    return ids, positions, prompts, paths, index
