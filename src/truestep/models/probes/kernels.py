"""Compares the two attention kernels alone with torch's attention in fp32, on random inputs in the model's shapes.

A real model attends so sparsely that a kernel could skip many tokens, and its states would differ by little more than
rounding. Here every token counts, and the worst head of the worst token is judged.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from truestep.models.attention import LayerShape, Layout, Unsupported
from truestep.models.attention.branches import BranchLayout
from truestep.models.decoding.paged_cache import PagedCache
from truestep.models.decoding.step import COLUMNS, GROUP, LENGTH, LINE, PROMPT_LENGTH, plain_steps
from truestep.models.language_model import LanguageModel
from truestep.models.packing import pack_rollouts
from truestep.records import Rollout
from truestep.system.devices import send

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.04, torch.float16: 0.005}
_LENGTHS = ((2, 64, 65, 200), (2, 300, 700))  # of rows. With the second, the kernel splits their tokens


def check_flex_kernel(model: LanguageModel, rollouts: Sequence[Rollout]) -> None:
    tree, layout = model.lay_out(pack_rollouts(model.module, rollouts)[0])
    trains = any(weight.requires_grad for weight in model.module.parameters())
    for shape in dict.fromkeys(model.attention_layers):
        ours = [x.detach().requires_grad_(trains) for x in _inputs(model, shape, 1, len(tree))]
        wide = [x.detach().float().requires_grad_(trains) for x in ours]
        with torch.set_grad_enabled(trains):
            actual, expected = _attend(layout, ours, shape), _attend(BranchLayout(tree), wide, shape)
        _judge(model, actual, expected)
        if trains:
            direction = _random(model, *actual.shape)
            gradients = (
                torch.autograd.grad(actual, ours, direction),
                torch.autograd.grad(expected, wide, direction.float()),
            )
            for pair in zip(*gradients, strict=True):
                _judge(model, *pair)


@torch.inference_mode()
def check_paged_kernel(model: LanguageModel) -> None:
    from truestep.models.decoding.paged_kernel import kernel_steps  # imports Triton

    for shape in dict.fromkeys(model.attention_layers):
        for lengths in _LENGTHS:
            pages = np.split(np.random.default_rng(0).permutation(sum(lengths)) + 1, np.cumsum(lengths)[:-1])
            rows = np.zeros((len(lengths), COLUMNS), dtype=np.int64)
            rows[:, LENGTH] = rows[:, PROMPT_LENGTH] = np.array(lengths) - 1
            rows[:, GROUP] = range(len(lengths))
            ours, wide = (
                PagedCache([shape], len(lengths), sum(lengths), dtype, model.device)
                for dtype in (model.dtype, torch.float32)
            )
            for cache in (ours, wide):
                cache.find_free(sum(lengths))
                rows[:, LINE] = cache.open_lines(pages)
                cache.layers[0].keys.copy_(_random(model, *cache.layers[0].keys.shape, seed=4))
                cache.layers[0].values.copy_(_random(model, *cache.layers[0].values.shape, seed=5))
            new, on_device = _inputs(model, shape, len(lengths), 1), send(torch.tensor(rows), model.device)
            expected = _attend(plain_steps(wide, rows, on_device)[0], [x.float() for x in new], shape)
            _judge(model, _attend(kernel_steps(ours, on_device)[0], new, shape), expected)


def _attend(layout: Layout, inputs: Sequence[Tensor], shape: LayerShape) -> Tensor:
    query, key, value = inputs
    return layout.attend(query, key, value, shape.style)


def _inputs(model: LanguageModel, shape: LayerShape, rows: int, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value, [rows, heads, tokens, D], whose scores have a variance of 1."""
    query = _random(model, rows, tokens, shape.heads, shape.key_size, seed=1) / shape.style.scale / shape.key_size**0.5
    key = _random(model, rows, tokens, shape.key_heads, shape.key_size, seed=2)
    value = _random(model, rows, tokens, shape.key_heads, shape.value_size, seed=3)
    return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)


def _random(model: LanguageModel, *shape: int, seed: int = 0) -> Tensor:
    return send(torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(model.dtype), model.device)


@torch.no_grad()
def _judge(model: LanguageModel, actual: Tensor, expected: Tensor) -> None:
    sizes = expected.norm(dim=-1)
    error = float(((actual - expected).norm(dim=-1) / sizes.maximum(sizes.mean())).max())
    if not error <= _TOLERANCE[model.dtype]:
        raise Unsupported(f"its kernel differs from torch's attention by {error:.1g}")
