"""This rank's part of a model: some of Megatron's layers or a share of each, and any vision tower in whole."""

import contextlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from truestep.engines.megatron.gpt import Attending, Blueprint, build_gpt
from truestep.engines.megatron.placement import Placer, fill
from truestep.engines.setup import EngineSetup
from truestep.models.attention import Layout, Style
from truestep.models.layers import recomputed, tower_layers, wrapped_forwards
from truestep.models.packing import pack_rollouts
from truestep.models.prefix_tree import PrefixTree
from truestep.models.vision import ImageEncoder, has_multi_axis_positions, parts_of, tower_modules
from truestep.records import Rollout
from truestep.system.devices import send


class Stage:
    def __init__(self, setup: EngineSetup, blueprint: Blueprint, module: Any, trained: bool) -> None:
        """`module` is the Hugging Face model. It gives up its vision tower, and its other weights are only read."""
        self.module, self.device, self._like = module.eval(), setup.device, setup.like
        self.gpt = build_gpt(setup, blueprint).requires_grad_(trained)
        self._rank, self._ranks = parallel_state.get_tensor_model_parallel_rank(), setup.engine.tensor_parallel
        self._splits_tokens = blueprint.config.sequence_parallel
        self._token_multiple = math.lcm(setup.token_multiple, self._ranks if self._splits_tokens else 1)

        decoder = module.get_decoder()
        self._rotary, self._padding_id = decoder.rotary_emb.to(setup.device), decoder.embed_tokens.padding_idx
        # Where `transformers` scales the rotations, it scales queries and keys alike.
        scale = self._rotary.attention_scaling**2
        attentions = [layer.self_attn for layer in decoder.layers]
        self._styles = [Style(one.scaling * scale, getattr(one, "sliding_window", None), None) for one in attentions]

        names = {parameter: name for name, parameter in module.named_parameters()}
        start = {name: parameter.detach() for parameter, name in names.items()}
        prefix = next(name for name, part in module.named_modules() if part is decoder)
        placer = Placer({name: tuple(x.shape) for name, x in start.items()}, prefix, self._rank, self._ranks)
        self.placements = placer.place_gpt(self.gpt)
        for placement in self.placements:
            fill(placement.shards(placement.parameter.detach().zero_()), start)

        self.gpt.tower = _as_tower(tower_modules(module), setup, trained and not setup.model.freeze_vision)
        self.placements += [placer.replicated(p, names[p]) for p in self.gpt.tower.parameters()]
        self.images = ImageEncoder(module)

    @property
    def head_weight(self) -> Tensor:
        tied = self.gpt.share_embeddings_and_output_weights
        return self.gpt.shared_embedding_or_output_weight() if tied else self.gpt.output_layer.weight

    def run(self, rollouts: Sequence[Rollout], recompute: bool) -> Tensor:
        """What the next stage takes, or on the last stage the states that predict each completion token, [N, H]."""
        tree, index = pack_rollouts(self.module, rollouts)
        tree, layout = self._like.lay_out(tree, self.device, self._token_multiple)
        with wrapped_forwards(self._recomputable if recompute else [], recomputed):
            hidden = self._forward(tree, layout)
        if not self.gpt.post_process:
            return hidden
        index = send(index, self.device)
        # Each rank's share of the head gives these states a share of their gradient.
        if self._splits_tokens:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden)[index, 0]
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden[index, 0])

    def _forward(self, tree: PrefixTree, layout: Layout) -> Tensor:
        """-> [N, 1, H], and under sequence parallelism this rank's part of that."""
        ids, positions = send(tree.ids[None], self.device), send(tree.positions[:, None], self.device)
        images = self.images.encode(tree.prompts)
        hidden = self._embed(ids) if self.gpt.pre_process else None
        with contextlib.ExitStack() as hooks:
            if images:
                assert hidden is not None
                is_image = ids[0] == self.module.config.image_token_id
                hidden = torch.where(self._own(is_image), self._spread(images.pooler_output, is_image), hidden)
                for layer, level in zip(self.gpt.decoder.layers, images.deepstack_features or (), strict=False):
                    hooks.enter_context(layer.register_forward_hook(partial(_add, self._spread(level, is_image))))
            attending = Attending(layout, self._styles)
            return self.gpt.decoder(hidden, attending, rotary_pos_emb=self._angles(positions))

    def _embed(self, ids: Tensor) -> Tensor:
        hidden = self.gpt.embedding(input_ids=ids, position_ids=None)
        if self._padding_id is None:
            return hidden
        # `transformers` never trains this row as an input, though many models end each turn with it.
        return torch.where(self._own(ids[0] == self._padding_id), hidden.detach(), hidden)

    def _angles(self, positions: Tensor) -> Tensor:
        """[A, 1, N] -> [N, 1, 1, D], from the model's own code, which knows its scaling and how its axes interleave."""
        fp32 = torch.empty(0, device=self.device, dtype=torch.float32)
        cos, sin = self._rotary(fp32, positions if has_multi_axis_positions(self.module) else positions[0])
        return torch.atan2(sin, cos)[0, :, None, None]

    def _own(self, flags: Tensor) -> Tensor:
        """[N] -> [this rank's tokens, 1, 1]"""
        return (flags.chunk(self._ranks)[self._rank] if self._splits_tokens else flags)[:, None, None]

    def _spread(self, level: Any, is_image: Tensor) -> Tensor:
        """Image features at their tokens and 0 elsewhere, [this rank's tokens, 1, H]."""
        features = torch.cat(parts_of(level))
        spread = features.new_zeros(len(is_image), features.shape[1]).index_put((is_image,), features)[:, None]
        return tensor_parallel.scatter_to_sequence_parallel_region(spread) if self._splits_tokens else spread

    @property
    def _recomputable(self) -> list[nn.Module]:
        """Megatron's own recomputation takes only tensors for a mask, and is on for every micro-batch or none."""
        return [*self.gpt.decoder.layers, *tower_layers(self.module)]


def _as_tower(parts: list[nn.Module], setup: EngineSetup, trained: bool) -> nn.Module:
    tower = nn.ModuleList(parts).requires_grad_(trained)
    for parameter in tower.parameters():  # its buffers stay in fp32, as `transformers` loads them
        parameter.data = parameter.data.to(setup.device, setup.dtype, copy=True)
        # Every rank computes the whole gradient, but an accelerator's rounding would let the copies drift apart.
        parameter.average_gradients_across_tp_domain = True  # type: ignore[attr-defined]
    return tower.to(setup.device)


def _add(features: Tensor, _layer: nn.Module, _inputs: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    return output[0] + features, output[1]
