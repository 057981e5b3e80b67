"""An engine's weights, under the names and in the files that vLLM loads."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from truestep.models.config import LoraConfig
from truestep.models.weight_files import ADAPTER_WEIGHTS, write_adapter_weights, write_tensors

Weights = Iterable[tuple[str, Tensor]]

_BYTES_AT_ONCE = 2**29


def checkpoint_chunks(trained: Weights, module: Any, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    """The whole model as its checkpoint names and shapes it, a few layers at a time. `module` has the frozen rest.

    A server that has slept has forgotten the frozen weights too.
    """
    chunk: dict[str, Tensor] = {}
    for _, layer in groupby(_with_frozen(trained, module, dtype), key=lambda item: _layer_of(item[0])):
        chunk |= revert_weight_conversion(module, dict(layer))
        if sum(tensor.nbytes for tensor in chunk.values()) >= _BYTES_AT_ONCE:
            yield chunk
            chunk = {}
    if chunk:
        yield chunk


def write_model(chunks: Iterable[dict[str, Tensor]], folder: Path) -> None:
    for number, chunk in enumerate(chunks, 1):
        write_tensors(chunk, folder / f"model-{number:05}.safetensors")


def write_adapter(weights: Weights, config: LoraConfig, folder: Path) -> None:
    write_adapter_weights((tensors := dict(weights)).items(), folder / ADAPTER_WEIGHTS)
    targets = sorted({name.rpartition(".lora_")[0] for name in tensors})
    settings = {"peft_type": "LORA", "r": config.rank, "lora_alpha": config.plain_alpha, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"bias": "none", "task_type": "CAUSAL_LM"}))


def _with_frozen(trained: Weights, module: Any, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    unique = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    frozen = {name: tensor for name, tensor in module.state_dict().items() if name in unique}
    for name, weight in trained:
        del frozen[name]
        yield name, weight
    for name, tensor in frozen.items():
        yield name, tensor.to(dtype) if tensor.dtype == module.dtype else tensor


def _layer_of(name: str) -> str:
    """A checkpoint may fuse several weights of one layer, so those are converted together."""
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name
