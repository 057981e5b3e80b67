"""Builds this rank's part of Megatron's GPT model, with our attention in its layers."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor, nn

from truestep.engines.megatron.check import read_options
from truestep.engines.megatron.settings import has_tied_head, padded_vocabulary, shared_settings
from truestep.engines.setup import EngineSetup
from truestep.errors import UserError
from truestep.models.attention import Layout, Style
from truestep.system.devices import is_cpu


@dataclass(frozen=True)
class Blueprint:
    config: Any  # a TransformerConfig
    layer_spec: Any
    final_norm: type | None = None  # None: Megatron's choice


@dataclass(frozen=True)
class Attending:
    """Given to the layers as their mask, which only our attention reads. So each micro-batch keeps its own."""

    layout: Layout
    styles: Sequence[Style]  # of all the model's layers


def megatron_blueprint(setup: EngineSetup) -> Blueprint:
    architecture, options = setup.like.module.config, read_options(setup.engine).model_dump()
    has_te = gpt_layer_specs.HAVE_TE and not is_cpu(setup.device)
    prefers_te = has_te and setup.dtype.itemsize == 2  # it would multiply fp32 in TF32
    options["transformer_impl"] = options["transformer_impl"] or ("transformer_engine" if prefers_te else "local")
    for name in ("transformer_impl", "apply_rope_fusion", "gradient_accumulation_fusion"):
        if options[name] in (True, "transformer_engine") and not has_te:
            raise UserError(f"engine.options.{name} needs Transformer Engine and a GPU. Install it, or remove this.")
    config = TransformerConfig(
        **shared_settings(architecture, setup.engine, setup.dtype),
        **options,
        layernorm_epsilon=architecture.get_text_config().rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        params_dtype=setup.dtype,
        pipeline_dtype=setup.dtype,
    )
    if config.transformer_impl == "transformer_engine":
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.qk_layernorm)
        return Blueprint(config, spec)
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = _Norm
    if config.qk_layernorm:
        attention = spec.submodules.self_attention.submodules
        attention.q_layernorm = attention.k_layernorm = _Norm
    return Blueprint(config, spec, _Norm)


def build_gpt(setup: EngineSetup, blueprint: Blueprint) -> Any:
    """Collective. Its weights are not set."""
    minutes = math.ceil(setup.ranks.timeout.total_seconds() / 60)
    _form_groups(dist.group.WORLD, setup.engine.tensor_parallel, setup.engine.pipeline_parallel, minutes)
    config, spec = blueprint.config, blueprint.layer_spec
    config.variable_seq_lengths = True  # as an argument it is refused, for the sake of experts
    config.deallocate_pipeline_outputs = False
    spec.submodules.self_attention.submodules.core_attention = _CoreAttention
    if blueprint.final_norm:
        spec = TransformerBlockSubmodules([spec] * get_num_layers_to_build(config), blueprint.final_norm)
    architecture = setup.like.module.config
    gpt = GPTModel(
        config=config,
        transformer_layer_spec=spec,
        vocab_size=padded_vocabulary(architecture, setup.engine),
        max_sequence_length=architecture.get_text_config().max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=has_tied_head(setup.like.module),
        position_embedding_type="none",  # Megatron's rotary table ignores position ids, so we bring the angles
    )
    return gpt.to(setup.device, setup.dtype)


@functools.lru_cache(maxsize=1)
def _form_groups(_world: Any, tensor_parallel: int, pipeline_parallel: int, timeout_minutes: int) -> None:
    """Megatron keeps its groups in globals, so a process has one layout at a time."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_parallel,
        pipeline_parallel,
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
