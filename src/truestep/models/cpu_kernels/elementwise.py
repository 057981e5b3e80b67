"""Gives a layer's norms and its SwiGLU to our kernels, where they are written as most families write them."""

import contextlib
import dis
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.activations import SiLUActivation

from truestep.models.cpu_kernels import Kernels, kernels_for
from truestep.models.layers import wrapped_forwards

_RMS_NORM = "dtype to torch float32 pow mean rsqrt variance_epsilon weight + * *"
_MLP = "down_proj act_fn gate_proj up_proj *"


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.kernels, ctx.epsilon = kernels, epsilon
        return _rms_norm(kernels, inputs, weight, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), threads = ctx.saved_tensors, torch.get_num_threads()
        to_inputs, to_weight = torch.empty_like(inputs), weight.new_zeros(threads, len(weight))
        tensors, rows = (to_inputs, to_weight, to_outputs.contiguous(), inputs, weight), inputs.numel() // len(weight)
        ctx.kernels.library.rms_norm_backward(*(x.data_ptr() for x in tensors), ctx.epsilon, rows, len(weight), threads)
        return None, to_inputs, to_weight.sum(0), None


class SwiGlu(torch.autograd.Function):
    """With the weight of the layer that follows, its product too. That layer's input is then not kept."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, gate: Tensor, up: Tensor, down: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, down)
        ctx.kernels, gated = kernels, _swiglu(kernels, gate, up)
        return gated if down is None else gated @ down.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, down), to_down = ctx.saved_tensors, None
        if ctx.needs_input_grad[3]:
            to_down = to_outputs.flatten(0, -2).T @ _swiglu(ctx.kernels, gate, up).flatten(0, -2)
        to_gated = to_outputs.contiguous() if down is None else to_outputs @ down
        tensors = torch.empty_like(gate), torch.empty_like(up), to_gated, gate, up
        ctx.kernels.library.swiglu_backward(*(x.data_ptr() for x in tensors), gate.numel(), torch.get_num_threads())
        return None, *tensors[:2], to_down


class FusedLayers:
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._parts = {
            layer: [(part, own) for part in layer.modules() if (own := _forward_for(part))] for layer in layers
        }

    def active(self, read: Tensor | None) -> contextlib.ExitStack:
        """Each layer swaps its own parts, so that it also does when it is recomputed.

        `read` has the places whose states are wanted. The last layer's MLP then leaves the others out.
        """
        stack, by_layer = contextlib.ExitStack(), dict(self._parts)
        if read is not None and (last := next(reversed(by_layer), None)):
            by_layer[last] = [  # an expert lies deeper, and gets only its own tokens
                (part, partial(_at, read, part) if own.func is _mlp and part in last.children() else own)
                for part, own in by_layer[last]
            ]
        for layer, parts in by_layer.items():
            stack.enter_context(wrapped_forwards([layer], partial(_with_parts, parts)))
        return stack


def _with_parts(parts: list[tuple[nn.Module, Any]], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    swapped = [(vars(part), own) for part, own in parts if "forward" not in vars(part)]
    for attributes, own in swapped:
        attributes["forward"] = own
    try:
        return forward(*args, **kwargs)
    finally:
        for attributes, _ in swapped:
            del attributes["forward"]


def _forward_for(part: nn.Module) -> partial[Tensor] | None:
    outline = _outline(type(part).forward)
    if outline == _RMS_NORM:
        return partial(_norm, part)
    return partial(_mlp, part) if outline == _MLP and type(part.act_fn) in (nn.SiLU, SiLUActivation) else None


@cache
def _outline(forward: Any) -> str:
    """The names and operators in its code. A probe alone would miss a clamp that only large values meet."""
    if not (code := getattr(forward, "__code__", None)):
        return ""
    return " ".join([*code.co_names, *(one.argrepr for one in dis.get_instructions(code) if one.opname == "BINARY_OP")])


def _norm(norm: Any, inputs: Tensor) -> Tensor:
    weight = norm.weight
    if not ((kernels := kernels_for(inputs, weight)) and weight.shape == inputs.shape[-1:]):
        return type(norm).forward(norm, inputs)
    return (RmsNorm.apply if torch.is_grad_enabled() else _rms_norm)(kernels, inputs, weight, norm.variance_epsilon)


def _mlp(mlp: Any, inputs: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(inputs), mlp.up_proj(inputs)
    if not ((kernels := kernels_for(gate, up)) and gate.shape == up.shape):
        return mlp.down_proj(mlp.act_fn(gate) * up)
    if not torch.is_grad_enabled():
        return mlp.down_proj(_swiglu(kernels, gate, up))
    if _is_bare(mlp.down_proj) and "forward" not in vars(mlp.down_proj):
        return SwiGlu.apply(kernels, gate, up, mlp.down_proj.weight)
    return mlp.down_proj(SwiGlu.apply(kernels, gate, up, None))


def _at(places: Tensor, mlp: Any, inputs: Tensor) -> Tensor:
    """Zeros elsewhere. An adapter may go by a token's place."""
    if not all(map(_is_bare, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))):
        return _mlp(mlp, inputs)
    outputs = _mlp(mlp, inputs.index_select(1, places))
    return outputs.new_zeros(inputs.shape).index_copy(1, places, outputs)


def _is_bare(layer: Any) -> bool:
    """Whether it is its weight's product and nothing else."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    return type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and layer.bias is None and not has_hooks


def _rms_norm(kernels: Kernels, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    outputs, width = torch.empty_like(inputs), inputs.shape[-1]
    pointers = outputs.data_ptr(), inputs.data_ptr(), weight.data_ptr()
    kernels.library.rms_norm(*pointers, epsilon, inputs.numel() // width, width, torch.get_num_threads())
    return outputs


def _swiglu(kernels: Kernels, gate: Tensor, up: Tensor) -> Tensor:
    outputs = torch.empty_like(gate)
    kernels.library.swiglu(outputs.data_ptr(), gate.data_ptr(), up.data_ptr(), gate.numel(), torch.get_num_threads())
    return outputs
