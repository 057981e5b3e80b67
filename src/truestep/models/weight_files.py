"""Weights as safetensors files, and an adapter's under the names that `peft` gives them."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def peft_name(name: str) -> str:
    return f"base_model.model.{name.replace('.default', '')}"


def write_adapter_weights(weights: Iterable[tuple[str, Tensor]], file: Path) -> None:
    write_tensors({peft_name(name): weight for name, weight in weights}, file)


def write_tensors(tensors: Mapping[str, Tensor], file: Path) -> None:
    # Copies, since safetensors refuses tensors that share memory, as the parts of a fused weight do.
    copies = {name: torch.empty(t.shape, dtype=t.dtype).copy_(t) for name, t in tensors.items()}
    save_file(copies, file, metadata={"format": "pt"})
