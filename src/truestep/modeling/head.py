"""From hidden states to logits: all of them, or only some rows of the output head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.modeling.attention import at_least_fp32

Logits = Callable[[Tensor], Tensor]  # [N, H] -> [N, rows], in fp32 or wider


class Head(Protocol):
    def rows(self, ids: Tensor | slice) -> Logits:
        """Selects rows once, so that many chunks of tokens can use them."""


@dataclass(frozen=True)
class LinearHead:
    """Reads the output layer's weights, and a LoRA adapter's on it, so that only the selected rows are computed."""

    layer: Any
    scale: float
    softcap: float | None
    sparse: bool = False  # as for an embedding: the weight's gradient holds only the selected rows

    @classmethod
    def of(cls, module: Any) -> "LinearHead":
        config = module.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(module.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))

    def rows(self, ids: Tensor | slice) -> Logits:
        layer = self.layer
        if isinstance(ids, slice):
            return lambda hidden: self._finish(at_least_fp32(layer(hidden)[:, ids]))
        weight = F.embedding(ids, layer.weight, sparse=True) if self.sparse else layer.weight.index_select(0, ids)
        bias = None if layer.bias is None else layer.bias.index_select(0, ids)
        adapters = [] if getattr(layer, "disable_adapters", True) else layer.active_adapters
        low_rank = [(layer.lora_A[a], layer.lora_B[a].weight.index_select(0, ids) * layer.scaling[a]) for a in adapters]

        def logits(hidden: Tensor) -> Tensor:
            result = at_least_fp32(F.linear(hidden, weight, bias))
            for down, up in low_rank:
                result = result + F.linear(down(hidden.to(up.dtype)), up)
            return self._finish(result)

        return logits

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


@dataclass(frozen=True)
class OwnHead:
    """For a head that `LinearHead` does not reproduce: the model's own code computes every row."""

    all_logits: Logits

    def rows(self, ids: Tensor | slice) -> Logits:
        return lambda hidden: at_least_fp32(self.all_logits(hidden)[:, ids])
