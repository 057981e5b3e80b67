"""Loads a model straight into shards, one layer at a time, so that no rank ever holds it whole in fp32."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from truestep.engines.setup import EngineSetup
from truestep.engines.storage import Shard
from truestep.engines.torch.experts import SplitExperts
from truestep.errors import UserError
from truestep.models.attention.context import ContextSplit
from truestep.models.dora import start_dora
from truestep.models.language_model import LanguageModel
from truestep.models.layers import decoder_layers
from truestep.models.loading import cast_weights, load_mapped, prepare_mapped
from truestep.models.quantized import pack
from truestep.system.devices import can_pin_memory

_BY_OUTPUTS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_INPUTS = ("o_proj", "down_proj")
_PER_HEAD_NORMS = ("q_norm", "k_norm")


class ShardedModel(nn.Module):
    """Calling it with some work gathers the embedding, the head and the vision tower for the length of that work.

    Our heads read weights outside the model's own forward, and a rank with no image must still gather the tower.
    """

    def __init__(self, model: LanguageModel, experts: SplitExperts) -> None:
        super().__init__()
        self.model, self.module, self.experts = model, model.module, experts

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


@dataclass(frozen=True)
class Meshes:
    """Neighbouring ranks share a layer, and then a sequence or the experts."""

    shards: DeviceMesh  # all that hold the same part of a layer
    tensor: DeviceMesh
    context: DeviceMesh
    expert_shards: DeviceMesh  # all that hold the same experts
    experts: DeviceMesh

    @classmethod
    def of(cls, setup: EngineSetup) -> "Meshes":
        def mesh(**inner: int) -> DeviceMesh:
            shape = (setup.ranks.size // math.prod(inner.values()), *inner.values())
            made = init_device_mesh(setup.device.type, shape, mesh_dim_names=("data", *inner))
            for group in made.get_all_groups():
                group.set_timeout(setup.ranks.timeout)
            return made

        engine = setup.engine
        dense = mesh(tensor=engine.tensor_parallel)
        by_context = mesh(context=engine.context_parallel, tensor=engine.tensor_parallel)
        by_experts = mesh(experts=engine.expert_parallel)
        return cls(dense["data"], dense["tensor"], by_context["context"], by_experts["data"], by_experts["experts"])


def load_sharded(setup: EngineSetup, meshes: Meshes, trains: bool) -> Any:
    """A `ShardedModel`, with FSDP's methods."""
    mapped = load_mapped(setup.model)
    module = mapped.module.requires_grad_(trains)
    adapter = prepare_mapped(mapped, setup.model, setup.seed) if trains else None
    pack(mapped, setup.model, setup.device, setup.dtype)  # every rank keeps those whole
    model = _like(LanguageModel(module, setup.like.tokenizer, adapter), setup)
    model.split = ContextSplit.of(meshes.context.get_group())
    experts, shard = SplitExperts(module, meshes.experts, meshes.tensor), partial(_shard, setup, adapter is not None)
    module.get_input_embeddings().register_forward_hook(_with_gradient)
    for layer in decoder_layers(module):
        mapped.fill(layer)
        holders = experts.split(layer)
        cast_weights(layer, setup.dtype)
        if adapter:
            start_dora(layer)
        if meshes.tensor.size() > 1:
            _split_layer(layer, meshes.tensor)
        for holder in holders:
            shard(holder, meshes.expert_shards)
        shard(layer, meshes.shards)
    mapped.fill(root := ShardedModel(model, experts))
    cast_weights(root, setup.dtype)
    return shard(root, meshes.shards, keep_gathered=True)


def block_of(parameter: DTensor, block: Tensor) -> Shard:
    """`block` is laid out as this rank's part of `parameter`."""
    (chunk,) = parameter.__create_chunk_list__()
    return Shard(block, tuple(chunk.offsets), tuple(parameter.shape))


def is_repeated(parameter: DTensor) -> bool:
    """Whether all tensor-parallel ranks hold the same values. That axis, where there is one, is the mesh's last."""
    return parameter.device_mesh.ndim == 1 or parameter.placements[-1].is_replicate()


def _like(model: LanguageModel, setup: EngineSetup) -> LanguageModel:
    like = setup.like
    if not like.features.support_head:
        raise UserError(
            f"model.path: only the own code of {setup.model.path} reproduces its output layer, so it cannot be "
            "sharded. Train it on one device: engine.data_parallel=1."
        )
    # Compiled layers are probed whole, and not with the hooks and the tensors of a split.
    is_split = setup.engine.tensor_parallel > 1 or setup.engine.expert_parallel > 1
    model.use(replace(like.features, compiled_layers=like.features.compiled_layers and not is_split))
    model.vocabulary, model.token_multiple = like.vocabulary, setup.token_multiple
    model.routers = like.routers
    if like.features.shared_prompts:
        model.attention_layers = like.attention_layers
    model.device, model.dtype = setup.device, setup.dtype
    return model


def _with_gradient(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    """FSDP reduces a layer sooner if its input has a gradient, and that must not depend on a rank having an image."""
    return output if output.requires_grad else output + output.new_zeros((), requires_grad=True)


def _split_layer(layer: nn.Module, mesh: DeviceMesh) -> None:
    plan: dict[str, ParallelStyle] = {}
    for name, part in layer.named_modules():
        kind, is_adapted = name.rpartition(".")[2], hasattr(part, "base_layer")
        if kind in _BY_OUTPUTS:
            paths = [f"{name}.base_layer", f"{name}.lora_B.default"] if is_adapted else [name]
            plan |= {path: ColwiseParallel() for path in paths}
        elif kind in _BY_INPUTS:
            paths = [f"{name}.base_layer", f"{name}.lora_A.default"] if is_adapted else [name]
            plan |= {path: RowwiseParallel() for path in paths}
        elif kind in _PER_HEAD_NORMS:  # a rank's copy sees only its own heads, so their gradients must be summed
            plan[name] = SequenceParallel(sequence_dim=2, use_local_output=True)
    trained = {name for name, parameter in layer.named_parameters() if parameter.requires_grad}
    parallelize_module(layer.to(mesh.device_type), mesh, plan, src_data_rank=None)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name in trained)


def _shard(setup: EngineSetup, is_adapted: bool, unit: nn.Module, mesh: DeviceMesh, keep_gathered: bool = False) -> Any:
    precision = MixedPrecisionPolicy(
        param_dtype=None if is_adapted else setup.dtype,  # an adapter computes in fp32, as on one device
        reduce_dtype=torch.promote_types(setup.dtype, torch.float32),
        cast_forward_inputs=False,
    )
    sharded: Any = fully_shard(
        unit,
        mesh=mesh,
        reshard_after_forward=not keep_gathered,
        mp_policy=precision,
        offload_policy=CPUOffloadPolicy(can_pin_memory(setup.device)) if setup.engine.offload else OffloadPolicy(),
    )
    # A loss has its denominator already, so replicas add up. A rank that has not used a weight adds zeros.
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    if hasattr(sharded, "set_reduce_scatter_unused_params"):
        sharded.set_reduce_scatter_unused_params(True, recurse=False)
    else:  # torch 2.11
        sharded.register_forward_hook(_start_gradients_at_zero, prepend=True)
    return sharded


def _start_gradients_at_zero(unit: nn.Module, _inputs: Any, output: Any) -> None:
    """Runs while the unit's weights are gathered. Their gradients are made when the backward pass reaches it."""
    inner = {
        p for part in unit.modules() if part is not unit and isinstance(part, FSDPModule) for p in part.parameters()
    }
    gathered = [parameter for parameter in unit.parameters() if parameter.requires_grad and parameter not in inner]

    def start(_gradient: Tensor) -> None:
        for parameter in gathered:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad

    first = output[0] if isinstance(output, tuple) else output
    if isinstance(first, Tensor) and first.requires_grad:
        first.register_hook(start)
