"""Deals each layer's experts to ranks, by the model's own plan and with `transformers`' own dispatch."""

import re
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from truestep.engines.storage import Shard

DISPATCH, BY_EXPERT = "ep_dispatch_experts", "grouped_gemm"  # the styles of such a plan


def expert_plan(module: Any) -> dict[str, str]:
    """The style of each module and weight that it names."""
    patterns = {re.escape(name).replace(r"\*", r"\d+"): style for name, style in (module.ep_plan or {}).items()}
    names = (name for name, _ in (*module.named_parameters(), *module.named_modules()))
    return {name: style for name in names for pattern, style in patterns.items() if re.fullmatch(pattern, name)}


class SplitExperts:
    """Of one model. A rank's experts are plain weights to it, which FSDP shards between the ranks that repeat them."""

    def __init__(self, module: Any, sharing: DeviceMesh, tensor: DeviceMesh) -> None:
        self._module, self._sharing, self._tensor = module, sharing, tensor
        self._plan = expert_plan(module) if sharing.size() > 1 else {}

    def split(self, layer: nn.Module) -> list[nn.Module]:
        """Returns the layer's modules of experts."""
        inside = set(layer.modules())
        parts = self._module.named_modules()
        holders = {name: part for name, part in parts if part in inside and self._plan.get(name) == DISPATCH}
        for name, holder in holders.items():
            from transformers.distributed.expert_parallel import apply_expert_parallelism

            plan = {key: style for key, style in self._plan.items() if f"{key}.".startswith(f"{name}.")}
            apply_expert_parallelism(self._module, self._sharing, self._tensor, plan)
            for key, weight in list(holder.named_parameters()):
                assert isinstance(weight, DTensor)
                setattr(holder, key, nn.Parameter(weight.to_local().detach().clone(), weight.requires_grad))
        return list(holders.values())

    def placed(self, name: str, shard: Shard) -> Shard:
        """A block of this rank's experts, as one of all experts."""
        if name not in self._plan:
            return shard
        (first, *offsets), (own, *shape) = shard.offsets, shard.whole_shape
        first += own * self._sharing.get_local_rank()
        return replace(shard, offsets=(first, *offsets), whole_shape=(own * self._sharing.size(), *shape))

    def whole(self, name: str, own: Tensor) -> Tensor:
        if name not in self._plan:
            return own
        parts = [torch.empty_like(own) for _ in range(self._sharing.size())]
        dist.all_gather(parts, own.contiguous(), group=self._sharing.get_group())
        return torch.cat(parts)
