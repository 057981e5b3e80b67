"""Lays sequences out in one row, so that the tokens which they begin with alike stand in it once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.models.vision import continued_positions, prompt_positions
from truestep.records import Prompt, Routes


class Input(NamedTuple):
    """A sequence. It shares a token with another only as far as both took the same experts."""

    prompt: Prompt
    ids: Tensor  # that follow it
    routes: Routes | None = None


@dataclass(frozen=True)
class Branch:
    """A sequence that adds tokens to the row. They stand together, after those that the branch before it added."""

    path: np.ndarray  # the places in the row of all its tokens
    shared: int  # how many of those an earlier branch added


@dataclass(frozen=True)
class PrefixTree:
    """Depth first, so the token at q sees the token at k if k <= q < ends[k], at any depth."""

    ids: Tensor  # [N]
    positions: Tensor  # [A, N]
    branches: list[Branch]
    paths: list[np.ndarray]  # of each sequence, in the order that they were given
    prompts: list[Prompt]  # in the order of the row, which is that of their images

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def ends(self) -> np.ndarray:
        """[N]: the place just past the last token that follows each one in some sequence."""
        ends = np.empty(len(self), dtype=np.int32)
        for branch in self.branches:
            ends[branch.path] = branch.path[-1] + 1
        return ends

    @property
    def depths(self) -> np.ndarray:
        """[N]: how many tokens come before each one in its sequences."""
        return np.concatenate([np.arange(b.shared, len(b.path), dtype=np.int32) for b in self.branches])

    def padded(self, multiple: int, module: Any, least: int = 0) -> "PrefixTree":
        """The padding is one more branch, which shares nothing."""
        extra = -(-max(least, len(self)) // multiple) * multiple - len(self)
        if not extra:
            return self
        not_an_image = int(getattr(module.config, "image_token_id", None) == 0)
        return replace(
            self,
            ids=F.pad(self.ids, (0, extra), value=not_an_image),
            positions=F.pad(self.positions, (0, extra)),
            branches=[*self.branches, Branch(len(self) + np.arange(extra), 0)],
        )


def pack(module: Any, sequences: Sequence[tuple[Prompt, Tensor] | Input]) -> PrefixTree:
    """Sorted, each sequence shares the most with the one before."""
    starts = {prompt: prompt_positions(module, prompt) for prompt in dict.fromkeys(one[0] for one in sequences)}
    whole, keys = [torch.cat([prompt.ids, ids]) for prompt, ids, *_ in sequences], _keys(sequences)
    order = sorted(range(len(keys)), key=lambda index: keys[index].tobytes())

    ids, positions, branches, paths = [], [], [], {}
    size, path, before = 0, np.arange(0), np.arange(0)
    for index in order:
        shared, (prompt, following, *_) = common_length(before, keys[index]), sequences[index]
        added, before = len(keys[index]) - shared, keys[index]
        path = paths[index] = np.concatenate([path[:shared], size + np.arange(added)])
        if added:
            ids.append(whole[index][shared:])
            positions.append(continued_positions(starts[prompt], len(following))[:, shared:])
            branches.append(Branch(path, shared))
            size += added
    prompts = list(dict.fromkeys(sequences[index][0] for index in order))
    return PrefixTree(torch.cat(ids), torch.cat(positions, 1), branches, [paths[i] for i in sorted(paths)], prompts)


def packed_size(sequences: Sequence[Input]) -> int:
    keys = sorted(_keys(sequences), key=np.ndarray.tobytes)
    return sum(map(len, keys)) - sum(common_length(*pair) for pair in pairwise(keys))


def _keys(sequences: Sequence[tuple[Prompt, Tensor] | Input]) -> list[np.ndarray]:
    """Equal placeholders hide different images, so a prompt that has any shares only with itself."""
    numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(one[0] for one in sequences))}
    keys = []
    for prompt, ids, routes in (Input(*one) for one in sequences):
        keys.append(torch.cat([prompt.ids, ids]).numpy().astype(">i8"))  # whose bytes sort as its numbers do
        if routes:
            keys[-1] += routes.digests.astype(np.int64) << 31
        if prompt.vision:
            keys[-1][0] = -1 - numbers[prompt]
    return keys


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
