"""The head that makes a critic of a language model."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from truestep.models.attention import at_least_fp32
from truestep.models.config import PretrainedConfig
from truestep.models.hub import local_copy

_OF_A_CLASSIFIER = "score.weight"


class ValueHead(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return values_of(hidden, self.weight)


def values_of(hidden: Tensor, weight: Tensor) -> Tensor:
    """[..., H], [1, H] -> [..., 1], in fp32 or wider."""
    return F.linear(wide := at_least_fp32(hidden), weight.to(wide.dtype))


def add_value_head(module: Any, config: PretrainedConfig) -> None:
    """It starts as the classifier's head that the files hold, or else at 0, so that no advantage starts as noise."""
    replaced = module.get_output_embeddings().weight
    head = ValueHead(replaced.shape[1], 1, bias=False, device="meta")
    head.weight = nn.Parameter(at_least_fp32(replaced.new_zeros(head.weight.shape)))
    for path in () if replaced.is_meta else Path(local_copy(config, weights=True)).glob("*.safetensors"):
        with safe_open(path, "pt") as file, torch.no_grad():
            if _OF_A_CLASSIFIER in list(file.keys()) and (row := file.get_tensor(_OF_A_CLASSIFIER)).shape[0] == 1:
                head.weight.copy_(row)
    module.set_output_embeddings(head)
