"""This rank's part of a model: some of Megatron's layers or a share of each, and any vision tower in whole."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from truestep.engines.megatron.experts import choosing
from truestep.engines.megatron.gpt import Attending, Blueprint, build_gpt
from truestep.engines.megatron.lora import Adapters
from truestep.engines.megatron.placement import Placer, fill
from truestep.engines.setup import EngineSetup
from truestep.models.attention import Layout, Style
from truestep.models.attention.context import ContextSplit
from truestep.models.layers import recomputed, tower_layers, wrapped_forwards
from truestep.models.loading import load_mapped, prepare_for_training
from truestep.models.packing import given_routes, pack_rollouts
from truestep.models.prefix_tree import PrefixTree
from truestep.models.router_losses import Places, RouterWatch
from truestep.models.routing import Routing
from truestep.models.vision import ImageEncoder, has_multi_axis_positions, parts_of, tower_modules
from truestep.records import Rollout
from truestep.system.devices import send


class Stage:
    def __init__(self, setup: EngineSetup, blueprint: Blueprint, trained: bool) -> None:
        """The Hugging Face model gives up its vision tower and its adapters. Its other weights are only read."""
        self._mapped, self.device, self._like = load_mapped(setup.model), setup.device, setup.like
        self.module = module = self._mapped.module.eval().requires_grad_(trained)
        self._peft = prepare_for_training(module, setup.model, setup.seed) if trained else None
        self.gpt = build_gpt(setup, blueprint).requires_grad_(trained and not self._peft)
        self._rank, self._ranks = parallel_state.get_tensor_model_parallel_rank(), setup.engine.tensor_parallel
        self._splits_tokens = blueprint.config.sequence_parallel
        self.split = ContextSplit.of(parallel_state.get_context_parallel_group())
        self._token_multiple = math.lcm(setup.token_multiple, self.split.size * self._token_ranks)

        decoder = module.get_decoder()
        self._rotary, self._padding_id = decoder.rotary_emb.to(setup.device), decoder.embed_tokens.padding_idx
        self._is_latent = getattr(blueprint.config, "multi_latent_attention", False)
        self._styles = [self._style(layer.self_attn) for layer in decoder.layers]

        self.start = {name.replace(".base_layer", ""): parameter for name, parameter in module.named_parameters()}
        prefix = next(name for name, part in module.named_modules() if part is decoder)
        experts = (blueprint.config.num_moe_experts or 0) // setup.engine.expert_parallel
        shapes = {name: tuple(parameter.shape) for name, parameter in self.start.items()}
        placer = Placer(
            shapes, prefix, self._rank, self._ranks, experts * parallel_state.get_expert_model_parallel_rank()
        )
        self.placements = placer.place_gpt(self.gpt)
        fill((shard for one in self.placements for shard in one.shards(one.parameter.detach().zero_())), self.read)
        for layer in self.gpt.decoder.layers:
            gate: Any = getattr(decoder.layers[layer.layer_number - 1].mlp, "gate", None)
            if hasattr(gate, "e_score_correction_bias"):  # it stays as it is, so Megatron is not told of it
                layer.mlp.router.expert_bias = gate.e_score_correction_bias.to(setup.device, torch.float32)

        self.gpt.tower = _as_tower(tower_modules(module), setup)
        self.gpt.adapters = Adapters(self.gpt, self.placements, module, setup.device) if self._peft else nn.Module()
        names = {parameter: name for name, parameter in self.start.items()}
        repeated = [*self.gpt.tower.parameters(), *self.gpt.adapters.parameters()]
        if setup.model.has_value_head and self.gpt.post_process:
            self.gpt.output_layer = module.get_output_embeddings().to(setup.device)
            repeated.append(self.gpt.output_layer.weight)
        self.placements += [placer.replicated(parameter, names[parameter]) for parameter in repeated]
        self.images = ImageEncoder(module)

    def read(self, name: str) -> Tensor:
        """A weight that the run starts from."""
        return self._mapped.read(self.start[name])

    @property
    def head_weight(self) -> Tensor:
        tied = self.gpt.share_embeddings_and_output_weights
        return self.gpt.shared_embedding_or_output_weight() if tied else self.gpt.output_layer.weight

    def head_factors(self) -> tuple[Tensor, Tensor] | None:
        return self.gpt.adapters.of_head() if self._peft else None

    @contextlib.contextmanager
    def without_adapter(self) -> Iterator[None]:
        if not self._peft:
            raise ValueError("no reference model is kept; the recipe needs algorithm.kl_coef above 0, or LoRA")
        self.gpt.adapters.is_on = False
        try:
            with self._peft.disable_adapter():
                yield
        finally:
            self.gpt.adapters.is_on = True

    def run(self, rollouts: Sequence[Rollout], recompute: bool, watch: RouterWatch) -> Tensor:
        """What the next stage takes, or on the last stage the states that predict each completion token, [N, H]."""
        tree, index = pack_rollouts(self.module, rollouts)
        tree, layout = self._like.lay_out(tree, self.device, self._token_multiple)
        held, routers = self.split.held(len(tree)), self._like.routers
        count = (held.stop - held.start) // self._token_ranks
        own = slice(first := held.start + count * (self._rank % self._token_ranks), first + count)
        routing = (
            Routing(routers, given_routes(routers, rollouts, tree.paths, len(tree))[own], self.device)
            if routers
            else None
        )
        hidden = self._forward(tree, self.split.attending(layout), routing, recompute)
        if routing:
            hidden = watch.see(routing, Places(tree.paths, index, len(tree), own, self._summed), hidden)
        if not self.gpt.post_process:
            return hidden
        # Each rank's share of the head gives these states a share of their gradient.
        if self._splits_tokens:
            return self.split.picked(tensor_parallel.gather_from_sequence_parallel_region(hidden)[:, 0], index)
        return tensor_parallel.copy_to_tensor_model_parallel_region(self.split.picked(hidden[:, 0], index))

    @property
    def _token_ranks(self) -> int:
        return self._ranks if self._splits_tokens else 1

    def _summed(self, counts: Tensor) -> Tensor:
        """Over all ranks that hold some of a micro-batch's tokens."""
        return tensor_parallel.reduce_from_tensor_model_parallel_region(self.split.summed(counts))

    def _style(self, attention: Any) -> Style:
        """Where `transformers` scales the rotations of whole heads, it scales queries and keys alike."""
        scale = attention.scaling * (1 if self._is_latent else self._rotary.attention_scaling**2)
        of_all_layers = attention.config.sliding_window if attention.config.model_type == "mixtral" else None
        return Style(scale, getattr(attention, "sliding_window", of_all_layers), None)

    def _forward(self, tree: PrefixTree, layout: Layout, routing: Routing | None, recompute: bool) -> Tensor:
        """-> [this rank's tokens, 1, H]"""
        held = self.split.held(len(tree))
        ids, angles = (
            send(tree.ids[None, held], self.device),
            self._angles(send(tree.positions[:, None, held], self.device)),
        )
        with contextlib.ExitStack() as hooks:
            for layer in self.gpt.decoder.layers:
                hooks.enter_context(wrapped_forwards([layer], partial(self._run_layer, layer, routing, angles)))
            hooks.enter_context(wrapped_forwards(self._recomputable if recompute else [], recomputed))
            images = self.split.images(self.images.encode(tree.prompts), tree.ids, self.module.config)
            hidden = self._embed(ids) if self.gpt.pre_process else None
            if images:
                assert hidden is not None
                is_image = ids[0] == self.module.config.image_token_id
                hidden = torch.where(self._own(is_image), self._spread(images.pooler_output, is_image), hidden)
                for layer, level in zip(self.gpt.decoder.layers, images.deepstack_features or (), strict=False):
                    hooks.enter_context(layer.register_forward_hook(partial(_add, self._spread(level, is_image))))
            attending = Attending(layout, self._styles)
            return self.gpt.decoder(hidden, attending, rotary_pos_emb=None if self._is_latent else angles)

    def _run_layer(
        self,
        layer: Any,
        routing: Routing | None,
        angles: Tensor,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """With its micro-batch's routes and angles, also when it is recomputed while others are in flight."""
        with contextlib.ExitStack() as bound:
            if routing and (number := layer.layer_number - 1) in routing.routers.layers:
                bound.enter_context(choosing(layer.mlp.router, routing.choice(routing.routers.layers.index(number))))
            if self._is_latent:
                table = angles, self._rotary.attention_scaling
                bound.enter_context(wrapped_forwards([layer.self_attention.rotary_pos_emb], lambda *_, **__: table))
            return forward(*args, **kwargs)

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


def _as_tower(parts: list[nn.Module], setup: EngineSetup) -> nn.Module:
    tower = nn.ModuleList(parts)
    for parameter in tower.parameters():  # its buffers stay in fp32, as `transformers` loads them
        dtype = torch.float32 if setup.model.lora and parameter.requires_grad else setup.dtype
        parameter.data = parameter.data.to(setup.device, dtype, copy=True)
        # Every rank computes the whole gradient, but an accelerator's rounding would let the copies drift apart.
        parameter.average_gradients_across_tp_domain = True  # type: ignore[attr-defined]
    return tower.to(setup.device)


def _add(features: Tensor, _layer: nn.Module, _inputs: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    return output[0] + features, output[1]
