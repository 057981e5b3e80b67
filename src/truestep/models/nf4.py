"""Frozen matrices in 4 bits, through bitsandbytes. Modules keep their names, so adapters and checkpoints do too."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truestep.models.layers import decoder_layers, recomputed
from truestep.plugins import import_bitsandbytes

BYTES_PER_WEIGHT = 0.5 + 4 / 64  # a code, and a share of its block's scale
_ROUTERS = ("gate", "router", "shared_expert_gate")


def _library() -> Any:
    return import_bitsandbytes("A model in 4 bits")


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix [outputs, inputs], or one for each expert."""

    codes: Tensor
    state: Any  # bitsandbytes' scales and sizes, of the rows of all experts as one matrix
    shape: torch.Size
    earlier: tuple[Tensor, Tensor] | None = None  # factors of what earlier adapters added, which 4 bits would erase

    @classmethod
    def of(
        cls, weight: Tensor, earlier: tuple[Tensor, Tensor] | None = None, kind: str = "nf4", block: int = 64
    ) -> Self:
        """`weight` includes `earlier`. The scales stay in fp32: quantised in turn, they would differ by device."""
        rest = weight.float() if earlier is None else weight.float() - earlier[1].mT @ earlier[0]
        codes, state = _library().functional.quantize_4bit(
            rest.flatten(0, -2).contiguous(), blocksize=block, quant_type=kind
        )
        return cls(codes, state, weight.shape, earlier)

    def __deepcopy__(self, _memo: Any) -> Self:
        return self

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        (state := copy.deepcopy(self.state)).to(device)
        state.dtype = dtype
        earlier = self.earlier and (self.earlier[0].to(device, dtype), self.earlier[1].to(device, dtype))
        return replace(self, codes=self.codes.to(device), state=state, earlier=earlier)

    def unpacked(self) -> Tensor:
        weight = _library().functional.dequantize_4bit(self.codes, self.state).view(self.shape)
        return weight if self.earlier is None else weight + self.earlier[1].mT @ self.earlier[0]


@dataclass(frozen=True)
class Site:
    """Of a matrix that may be packed."""

    place: str  # of its holder, in the model without adapters
    holder: Any
    name: str
    caller: Any  # the holder, or the outermost adapter around it

    @property
    def weight(self) -> Tensor:
        return getattr(self.holder, self.name)

    def oriented(self, weight: Tensor) -> Tensor:
        """From the holder's layout to that of `Packed`, or back."""
        return weight.mT if isinstance(self.holder, Conv1D) or getattr(self.holder, "is_transposed", False) else weight


def sites(module: Any) -> Iterator[Site]:
    """Linear layers and fused experts in the decoder's layers. Not the routers, where rounding changes choices."""
    in_layers = {part for layer in decoder_layers(module) for part in layer.modules()}
    for path, part in list(module.named_modules()):
        if part not in in_layers or any(word in path for word in (".lora_", ".modules_to_save", ".original_module")):
            continue
        place = path.replace(".base_layer", "")
        if type(part) in (nn.Linear, Conv1D):
            names = [] if place.rpartition(".")[2] in _ROUTERS or ".router." in place else ["weight"]
        else:
            names = [name for name, x in part.named_parameters(recurse=False) if x.ndim == 3 and "expert" in place]
        yield from (Site(place, part, name, module.get_submodule(place)) for name in names)


def put(site: Site, packed: Packed) -> None:
    """In place of the parameter."""
    holder = site.holder
    del holder._parameters[site.name]
    if isinstance(holder, nn.Linear | Conv1D):
        holder.packed, holder.multiply = packed, _library().matmul_4bit
        holder.__class__ = _PackedConv1D if isinstance(holder, Conv1D) else _PackedLinear
        return
    if not hasattr(holder, "packed"):
        holder.packed = {}
        site.caller.forward = partial(_run_experts, holder, site.caller.forward)
    holder.packed[site.name] = packed


class _Product:
    packed: Packed
    bias: Any
    multiply: Callable[..., Tensor]

    def forward(self, inputs: Tensor) -> Tensor:
        """The backward pass unpacks the matrix again, so none stays in memory."""
        packed, inputs = self.packed, inputs.to(self.packed.state.dtype)
        result = self.multiply(inputs, packed.codes, packed.state)
        if packed.earlier:
            result = result + inputs @ packed.earlier[0].T @ packed.earlier[1]
        return result if self.bias is None else result + self.bias


class _PackedLinear(_Product, nn.Linear):
    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.packed.unpacked()


class _PackedConv1D(_Product, Conv1D):
    @property
    def weight(self) -> Tensor:
        return self.packed.unpacked().T


def _run_experts(holder: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """They have their weights only while they run, and run again for the backward pass."""

    def with_weights(*args: Any, **kwargs: Any) -> Any:
        for name, packed in holder.packed.items():
            weight = packed.unpacked()
            weight = weight.mT.contiguous() if getattr(holder, "is_transposed", False) else weight
            holder._parameters[name] = nn.Parameter(weight, requires_grad=False)
        try:
            return forward(*args, **kwargs)
        finally:
            for name in holder.packed:
                del holder._parameters[name]

    return recomputed(with_weights, *args, **kwargs) if torch.is_grad_enabled() else with_weights(*args, **kwargs)
