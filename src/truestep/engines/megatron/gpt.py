"""Builds this rank's part of Megatron's GPT model, with our attention in its layers."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn

from truestep.engines.megatron.check import read_options
from truestep.engines.megatron.experts import mend_experts_without_te
from truestep.engines.megatron.settings import (
    expert_settings,
    has_tied_head,
    latent_attention_settings,
    padded_vocabulary,
    shared_settings,
)
from truestep.engines.setup import EngineSetup
from truestep.errors import UserError
from truestep.models.attention import Layout, Style
from truestep.system.devices import is_cpu


@dataclass(frozen=True)
class Blueprint:
    config: Any  # a TransformerConfig
    layer_spec: Any
    final_norm: type | None = None  # None: Megatron's choice
    with_experts: Mapping[int, Any] = field(default_factory=dict)  # the spec of those layers, by their index


@dataclass(frozen=True)
class Attending:
    """Given to the layers as their mask, which only our attention reads. So each micro-batch keeps its own."""

    layout: Layout
    styles: Sequence[Style]  # of all the model's layers


def megatron_blueprint(setup: EngineSetup) -> Blueprint:
    architecture, options = setup.like.module.config, read_options(setup.engine).model_dump()
    has_te = gpt_layer_specs.HAVE_TE and not is_cpu(setup.device)
    text, routers = architecture.get_text_config(), setup.like.routers
    is_latent = architecture.model_type == "deepseek_v3"
    # It would multiply fp32 in TF32, and it hides the inputs of linear layers behind their norms.
    prefers_te = has_te and setup.dtype.itemsize == 2 and not (setup.model.lora or is_latent)
    options["transformer_impl"] = options["transformer_impl"] or ("transformer_engine" if prefers_te else "local")
    for name in ("transformer_impl", "apply_rope_fusion", "gradient_accumulation_fusion"):
        if options[name] in (True, "transformer_engine") and not has_te:
            raise UserError(f"engine.options.{name} needs Transformer Engine and a GPU. Install it, or remove this.")
    uses_te = options["transformer_impl"] == "transformer_engine"
    settings = shared_settings(architecture, setup.engine, setup.dtype) | options
    settings |= expert_settings(architecture, setup.engine) | {"moe_grouped_gemm": uses_te} if routers else {}
    config = (MLATransformerConfig if is_latent else TransformerConfig)(
        **settings | (latent_attention_settings(text) if is_latent else {}),
        context_parallel_size=setup.engine.context_parallel,
        layernorm_epsilon=text.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        params_dtype=setup.dtype,
        pipeline_dtype=setup.dtype,
    )
    if routers and not has_te:
        mend_experts_without_te(setup.device)
    with_experts = dict.fromkeys(routers.layers, _layer_spec(config, uses_te, routers.experts)) if routers else {}
    return Blueprint(
        config, _layer_spec(config, uses_te, None), None if uses_te and not routers else _Norm, with_experts
    )


def _layer_spec(config: Any, uses_te: bool, experts: int | None) -> Any:
    if uses_te:
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            num_experts=experts, moe_grouped_gemm=bool(experts), qk_layernorm=config.qk_layernorm
        )
    spec = gpt_layer_specs.get_gpt_layer_local_spec(
        num_experts=experts, multi_latent_attention=config.multi_latent_attention, normalization="RMSNorm"
    )
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = _Norm
    attention = spec.submodules.self_attention.submodules
    if config.multi_latent_attention:
        attention.q_layernorm = attention.kv_layernorm = _LatentNorm
    elif config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = _Norm
    return spec


def build_gpt(setup: EngineSetup, blueprint: Blueprint) -> Any:
    """Collective. Its weights are not set."""
    engine, minutes = setup.engine, math.ceil(setup.ranks.timeout.total_seconds() / 60)
    sizes = engine.tensor_parallel, engine.pipeline_parallel, engine.context_parallel
    _form_groups(dist.group.WORLD, *sizes, engine.expert_parallel if blueprint.with_experts else None, minutes)
    config, spec = blueprint.config, blueprint.layer_spec
    config.variable_seq_lengths = True  # as an argument it is refused, for the sake of experts
    config.deallocate_pipeline_outputs = False
    for one in (spec, *blueprint.with_experts.values()):
        one.submodules.self_attention.submodules.core_attention = _CoreAttention
    if blueprint.final_norm:
        own = range(first := get_transformer_layer_offset(config), first + get_num_layers_to_build(config))
        spec = TransformerBlockSubmodules([blueprint.with_experts.get(at, spec) for at in own], blueprint.final_norm)
    architecture = setup.like.module.config
    gpt = GPTModel(
        config=config,
        transformer_layer_spec=spec,
        vocab_size=padded_vocabulary(architecture, setup.engine),
        max_sequence_length=architecture.get_text_config().max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=has_tied_head(setup.like.module) and not setup.model.has_value_head,
        position_embedding_type="none",  # Megatron's rotary table ignores position ids, so we bring the angles
    )
    if setup.model.has_value_head:
        gpt.output_layer = nn.Module()  # the stage brings it
    for layer in gpt.decoder.layers if getattr(config, "multi_latent_attention", False) else ():
        _repeat_down_projections(layer.self_attention)
    for name, parameter in gpt.named_parameters():
        if ".mlp.experts." in name:  # without expert parallelism, Megatron would not sum them over tensor ranks
            parameter.allreduce = False
    return gpt.to(setup.device, setup.dtype)


@functools.lru_cache(maxsize=1)
def _form_groups(
    _world: Any, tensor: int, pipeline: int, context: int, experts: int | None, timeout_minutes: int
) -> None:
    """Megatron keeps its groups in globals, so a process has one layout at a time."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor,
        pipeline,
        context_parallel_size=context,
        expert_model_parallel_size=experts or 1,
        expert_tensor_parallel_size=1 if experts else None,
        distributed_timeout_minutes=timeout_minutes,
        create_gloo_process_groups=False,
    )
    initialize_rng_tracker(inference_rng_tracker=True)  # which tracks nothing: no dropout, and no random weights


class _CoreAttention(nn.Module):
    def __init__(self, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._index = layer_number - 1

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attending: Attending, **_: Any) -> Tensor:
        """[N, 1, heads, D] each -> [N, 1, heads * D]"""
        query, key, value = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        output = attending.layout.attend(query, key, value, attending.styles[self._index])
        return output.reshape(output.shape[1], 1, -1)


class _Norm(nn.RMSNorm):
    """Without Transformer Engine, Megatron's own refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class _LatentNorm(_Norm):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(config, hidden_size, 1e-6)  # `transformers` has this one here, whatever the config says


def _repeat_down_projections(attention: Any) -> None:
    """Split by columns, as Megatron has them, the rotary key gets only one rank's part of its gradient."""
    for name in ("linear_q_down_proj", "linear_kv_down_proj"):
        if split := getattr(attention, name, None):
            setattr(attention, name, whole := RepeatedLinear(split.input_size, split.output_size, bias=False))
            whole.weight.sequence_parallel = attention.config.sequence_parallel  # type: ignore[attr-defined]


class RepeatedLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Any:
        return super().forward(inputs), None
