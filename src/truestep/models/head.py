"""From hidden states to logits in fp32 or wider: all of them, or only those of each token's own ids."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.system.devices import is_cpu, is_cuda

Logits = Callable[[Tensor], Tensor]  # [N, H] -> [N, rows of the head]

_WIDENED_AT_ONCE = 2**21  # weights, which then stay in a CPU's cache


@dataclass(frozen=True)
class LinearHead:
    """Reads the output layer's weights, and a LoRA adapter's on it."""

    layer: Any
    scale: float
    softcap: float | None
    sparse: bool = False  # as for an embedding: the weight's gradient holds only the rows that were picked

    @classmethod
    def of(cls, module: Any) -> "LinearHead":
        config = module.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(module.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))

    def whole(self, hidden: Tensor) -> Tensor:
        """[N, H] -> [N, rows]"""
        if hidden.dtype.itemsize >= 4:
            return self._finish(self.layer(hidden))
        return self._finish(self._sum_of_parts(hidden, wide_product, self.layer.bias))

    def picked(self, hidden: Tensor, ids: Tensor, among: Tensor | None = None) -> Tensor:
        """As `picked_product`."""

        def product(inputs: Tensor, weight: Tensor) -> Tensor:
            return picked_product(inputs, weight, ids, among, self.sparse and weight is self.layer.weight)

        return self._finish(
            self._sum_of_parts(hidden, product, None if self.layer.bias is None else self.layer.bias[ids])
        )

    def _sum_of_parts(self, hidden: Tensor, product: Callable[[Tensor, Tensor], Tensor], bias: Tensor | None) -> Tensor:
        layer = self.layer
        logits = product(hidden, layer.weight)
        for name in layer.active_adapters if hasattr(layer, "lora_A") and not layer.disable_adapters else []:
            down, up = layer.lora_A[name], layer.lora_B[name].weight
            logits = logits + product(down(hidden.to(up.dtype)) * layer.scaling[name], up)
        return logits if bias is None else logits + bias

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


def picked_product(hidden: Tensor, weight: Tensor, ids: Tensor, among: Tensor | None, sparse: bool = False) -> Tensor:
    """[N, H], [V, H], [N, K] -> [N, K]: each token times its own rows.

    Where those are many, one product with the rows `among` which they all are, sorted, is less work.
    """
    if among is None:
        return wide_product(hidden[:, None], F.embedding(ids, weight, sparse=sparse))[:, 0]
    return wide_product(hidden, F.embedding(among, weight, sparse=sparse)).gather(1, torch.searchsorted(among, ids))


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """[..., M, H], [..., K, H] -> [..., M, K], in fp32 or wider: bf16 would round a logit of 20 by up to 0.06."""
    return left.to(right.dtype) @ right.mT if right.dtype.itemsize >= 4 else _WideProduct.apply(left, right)


class _WideProduct(torch.autograd.Function):
    """torch's own, with `out_dtype`, has no derivative and runs only on CUDA."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        if is_cuda(left.device):
            return (torch.mm if left.ndim == 2 else torch.bmm)(left, right.mT, out_dtype=torch.float32)
        if left.ndim == 3:
            return left.float() @ right.float().mT
        at_once = _WIDENED_AT_ONCE * (1 if is_cpu(left.device) else 64)
        wide, blocks = left.float(), right.split(max(1, at_once // right.shape[1]))
        return torch.cat([wide @ block.float().T for block in blocks], dim=1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        gradient, (for_left, for_right) = gradients[0].to(left.dtype), ctx.needs_input_grad
        return gradient @ right if for_left else None, gradient.mT @ left if for_right else None
