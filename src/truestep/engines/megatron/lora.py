"""`peft`'s adapters on Megatron's linear layers, which are split between ranks, and fuse several of the model's.

Every rank of a stage holds its adapters whole, under `peft`'s names. Each computes its part; gradients add up.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from truestep.engines.megatron.gpt import RepeatedLinear
from truestep.engines.megatron.placement import Placement, TensorSlice
from truestep.models.lora import lora_layers

_HEAD = "lm_head.weight"


class Adapters(nn.Module):
    def __init__(self, gpt: Any, placements: Sequence[Placement], module: Any, device: torch.device) -> None:
        super().__init__()
        self.is_on, self._splits_tokens = True, gpt.config.sequence_parallel
        layers = {f"{place}.weight": layer for place, _, layer in lora_layers(module)}
        slices = {placement.parameter: placement.slices for placement in placements}
        self._layers: dict[str, Any] = {}  # `peft`'s, by the name of the weight that each adapts
        for linear in gpt.decoder.modules():
            own = slices.get(getattr(linear, "weight", None), [])  # type: ignore[arg-type]
            if adapted := {one.name: layers[one.name] for one in own if one.name in layers}:
                self._layers |= adapted
                linear.register_forward_hook(partial(self._add, own))
        if gpt.post_process and _HEAD in layers:
            self._layers[_HEAD] = layers[_HEAD]
        factors = [(layer.lora_A["default"], layer.lora_B["default"]) for layer in self._layers.values()]
        self.factors = nn.ModuleList(factor for pair in factors for factor in pair).to(device)

    def of_head(self) -> tuple[Tensor, Tensor] | None:
        return self._factors(_HEAD) if self.is_on and _HEAD in self._layers else None

    def _add(self, slices: list[TensorSlice], linear: Any, inputs: tuple[Tensor, ...], output: Any) -> Any:
        if not self.is_on:
            return output
        with torch.autocast(inputs[0].device.type, enabled=False):
            if isinstance(linear, tensor_parallel.RowParallelLinear):
                change = self._by_inputs(slices[0], inputs[0].float())
            else:
                change = self._by_outputs(slices, inputs[0].float(), isinstance(linear, RepeatedLinear))
        return (output[0] + change).to(output[0].dtype), *output[1:]

    def _by_inputs(self, block: TensorSlice, inputs: Tensor) -> Tensor:
        down, up = self._factors(block.name)
        partial_sum = F.linear(F.linear(inputs, down.narrow(1, block.offsets[1], block.shape[1])), up)
        if self._splits_tokens:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(partial_sum)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(partial_sum)

    def _by_outputs(self, blocks: list[TensorSlice], inputs: Tensor, is_repeated: bool) -> Tensor:
        factors = {name: self._factors(name) for name in dict.fromkeys(b.name for b in blocks) if name in self._layers}
        if not self._splits_tokens:
            inputs = tensor_parallel.copy_to_tensor_model_parallel_region(inputs)
        narrow = F.linear(inputs, torch.cat([down for down, _ in factors.values()]))
        if self._splits_tokens and not is_repeated:
            narrow = tensor_parallel.gather_from_sequence_parallel_region(narrow)
        parts = dict(zip(factors, narrow.chunk(len(factors), dim=-1), strict=True))
        changes = [
            F.linear(parts[block.name], factors[block.name][1].narrow(0, block.offsets[0], block.shape[0]))
            if block.name in factors
            else narrow.new_zeros(*narrow.shape[:-1], block.shape[0])
            for block in blocks
        ]
        return torch.cat(changes, dim=-1)

    def _factors(self, name: str) -> tuple[Tensor, Tensor]:
        layer, used_by_all = self._layers[name], tensor_parallel.copy_to_tensor_model_parallel_region
        down, up = (used_by_all(factor["default"].weight) for factor in (layer.lora_A, layer.lora_B))
        return down, up * layer.scaling["default"]
