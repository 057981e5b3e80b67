"""Where Megatron's parameters lie in Hugging Face's tensors.

This one map serves loading, saving and streaming, for whole parameters and for the optimizer's flat parts of them.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep.engines.storage import Shard
from truestep.errors import UserError

Shapes = Mapping[str, tuple[int, ...]]
Shards = Iterable[tuple[str, Shard]]  # a name may come several times

_REPLICATED = {
    "input_layernorm.weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.kv_layernorm.weight": "self_attn.kv_a_layernorm.weight",
    "self_attention.linear_q_down_proj.weight": "self_attn.q_a_proj.weight",
    "self_attention.linear_kv_down_proj.weight": "self_attn.kv_a_proj_with_mqa.weight",
    "mlp.router.weight": "mlp.gate.weight",
    # Transformer Engine makes a norm part of the next linear layer.
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
}
_SPLIT_BY_COLUMN = {
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
    "mlp.shared_experts.linear_fc2.weight": "mlp.shared_experts.down_proj.weight",
}
_SPLIT_BY_ROW = {
    "mlp.linear_fc1.weight": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.shared_experts.linear_fc1.weight": ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
    "self_attention.linear_q_proj.weight": ("self_attn.q_proj",),
    "self_attention.linear_q_up_proj.weight": ("self_attn.q_b_proj",),
    "self_attention.linear_kv_up_proj.weight": ("self_attn.kv_b_proj",),
}
# One by one, or as Transformer Engine names them in a grouped product.
_OF_AN_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?linear_fc([12])\.weight(\d*)")


@dataclass(frozen=True)
class TensorSlice:
    """A block of one Hugging Face tensor."""

    name: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    whole_shape: tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    parameter: nn.Parameter
    slices: list[TensorSlice]  # end to end in the parameter's memory; what follows them is padding
    is_copy: bool  # another rank of this replica holds the same values, and answers for them

    def shards(self, values: Tensor, start: int = 0) -> Iterator[tuple[str, Shard]]:
        """Views of `values`, which stand for the flattened parameter's elements from `start` on."""
        flat, first = values.detach().view(-1), 0
        for one in self.slices:
            end = first + math.prod(one.shape)
            low, high = max(first, start), min(end, start + len(flat))
            if low < high:
                for block, within in _blocks(flat[low - start : high - start], low - first, one.shape):
                    offsets = tuple(a + b for a, b in zip(one.offsets, within, strict=True))
                    yield one.name, Shard(block, offsets, one.whole_shape)
            first = end


@dataclass(frozen=True)
class Placer:
    shapes: Shapes
    decoder: str  # what the names of the decoder's tensors start with
    rank: int  # among those that share each layer
    ranks: int
    first_expert: int = 0  # of those that this rank holds

    def place_gpt(self, gpt: Any) -> list[Placement]:
        placements = []
        embedding = f"{self.decoder}.embed_tokens.weight"
        tied = gpt.share_embeddings_and_output_weights
        if gpt.pre_process:
            placements.append(self._vocabulary(gpt.embedding.word_embeddings.weight, embedding))
        for layer in gpt.decoder.layers:
            prefix = f"{self.decoder}.layers.{layer.layer_number - 1}."
            groups = gpt.config.num_query_groups
            placements += [self._in_layer(p, name, prefix, groups) for name, p in layer.named_parameters()]
        if gpt.post_process:
            placements.append(self.replicated(gpt.decoder.final_layernorm.weight, f"{self.decoder}.norm.weight"))
            if hasattr(gpt.output_layer, "weight") and not (tied and gpt.pre_process):
                placements.append(
                    self._vocabulary(gpt.output_layer.weight, embedding if tied else "lm_head.weight", tied)
                )
        placed = {placement.parameter for placement in placements}
        for name, parameter in gpt.named_parameters():
            if parameter not in placed:
                raise _foreign(name)
        return placements

    def replicated(self, parameter: nn.Parameter, name: str) -> Placement:
        shape = self.shapes[name]
        return Placement(parameter, [TensorSlice(name, shape, (0,) * len(shape), shape)], is_copy=self.rank > 0)

    def _in_layer(self, parameter: nn.Parameter, name: str, prefix: str, groups: int) -> Placement:
        if name == "self_attention.q_layernorm.weight" and f"{prefix}self_attn.q_a_layernorm.weight" in self.shapes:
            return self.replicated(parameter, f"{prefix}self_attn.q_a_layernorm.weight")
        if name in _REPLICATED:
            return self.replicated(parameter, prefix + _REPLICATED[name])
        module, _, kind = name.rpartition(".")
        if name in _SPLIT_BY_COLUMN:
            whole = prefix + _SPLIT_BY_COLUMN[name]
            offsets: tuple[int, ...] = (0, self.rank * parameter.shape[1])
            slices = [TensorSlice(whole, tuple(parameter.shape), offsets, self.shapes[whole])]
        elif name in _SPLIT_BY_ROW:
            slices = [self._rows(f"{prefix}{part}.weight", self.rank, self.ranks) for part in _SPLIT_BY_ROW[name]]
        elif found := _OF_AN_EXPERT.fullmatch(name):
            whole = f"{prefix}mlp.experts.{'gate_up' if found[2] == '1' else 'down'}_proj"
            assert self.shapes[whole][1:] == parameter.shape, whole
            offsets = (self.first_expert + int(found[1] or found[3]), 0, 0)
            slices = [TensorSlice(whole, (1, *parameter.shape), offsets, self.shapes[whole])]
        elif module == "self_attention.linear_qkv" and f"{prefix}self_attn.q_proj.{kind}" in self.shapes:
            own = range(self.rank * groups // self.ranks, (self.rank + 1) * groups // self.ranks)
            slices = [self._rows(f"{prefix}self_attn.{x}_proj.{kind}", group, groups) for group in own for x in "qkv"]
        elif not parameter.numel():  # Transformer Engine's stand-in for a missing bias
            slices = []
        else:
            raise _foreign(name)
        assert sum(math.prod(one.shape) for one in slices) == parameter.numel(), name
        return Placement(parameter, slices, is_copy=False)

    def _rows(self, name: str, part: int, parts: int) -> TensorSlice:
        rows, *rest = self.shapes[name]
        return TensorSlice(name, (rows // parts, *rest), (part * rows // parts, *[0] * len(rest)), self.shapes[name])

    def _vocabulary(self, parameter: nn.Parameter, name: str, is_copy: bool = False) -> Placement:
        (rows, width), first = self.shapes[name], self.rank * len(parameter)
        own = min(len(parameter), max(0, rows - first))
        return Placement(parameter, [TensorSlice(name, (own, width), (first, 0), (rows, width))], is_copy)


def fill(shards: Shards, read: Callable[[str], Tensor]) -> None:
    """Copies only the blocks that are asked for, so the tensors may be mapped from a file."""
    for name, blocks in by_name(shards).items():
        whole = read(name)
        for shard in blocks:
            shard.block.copy_(shard.region(whole))


def assemble(
    shards: Shards, like: Mapping[str, Tensor], group_of: Callable[[str], Any], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, one at a time, on all ranks of each one's group. Between them, those give each block once."""
    own = by_name(shards)
    for name, tensor in like.items():
        whole = torch.zeros_like(tensor, device=device)
        for shard in own.get(name, ()):
            shard.region(whole).copy_(shard.block)
        dist.all_reduce(whole, group=group_of(name))
        yield name, whole


def by_name(shards: Shards) -> dict[str, list[Shard]]:
    grouped = defaultdict(list)
    for name, shard in shards:
        grouped[name].append(shard)
    return dict(grouped)


def _blocks(flat: Tensor, start: int, shape: tuple[int, ...]) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """A run of elements as blocks with their offsets: the end of one row, whole rows, and the start of another."""
    row = math.prod(shape[1:])
    while len(flat):
        index, within = divmod(start, row)
        if within or len(flat) < row:
            count = min(len(flat), row - within)
            for block, offsets in _blocks(flat[:count], within, shape[1:]):
                yield block[None], (index, *offsets)
        else:
            count = len(flat) // row * row
            yield flat[:count].view(-1, *shape[1:]), (index, *[0] * len(shape[1:]))
        flat, start = flat[count:], start + count


def _foreign(name: str) -> UserError:
    return UserError(f"engine.options: they add the weight {name}, which the model lacks. Remove the one that does.")
