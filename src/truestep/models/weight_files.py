"""Weights as safetensors files, and an adapter's under the names that `peft` gives them."""

import json
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import deserialize
from safetensors.torch import save, save_file
from torch import Tensor

ADAPTER_WEIGHTS = "adapter_model.safetensors"
FILE_BYTES = 50 * 10**9  # of a model, as `transformers` has it
_MOVED_AT_ONCE = 2**26


def peft_name(name: str) -> str:
    name = name.replace(".default", "").replace(".modules_to_save", "")
    return f"base_model.model.{name.replace('_magnitude_vector.weight', '_magnitude_vector')}"


def write_adapter_weights(weights: Iterable[tuple[str, Tensor]], file: Path) -> None:
    write_tensors({peft_name(name): weight for name, weight in weights}, file)


def write_tensors(tensors: Mapping[str, Tensor], file: Path) -> None:
    # Copies, since safetensors refuses tensors that share memory, as the parts of a fused weight do.
    copies = {name: torch.empty(t.shape, dtype=t.dtype).copy_(t) for name, t in tensors.items()}
    save_file(copies, file, metadata={"format": "pt"})


class ModelWriter:
    """Takes a model's tensors bit by bit. `safetensors` itself writes only what is all in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._headers = folder, list[dict[str, Any]]()
        self._written = 0  # to the last file

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if not self._headers or (self._written and self._written + tensor.nbytes > FILE_BYTES):
                self._headers, self._written = [*self._headers, {}], 0
            with self._data(len(self._headers) - 1).open("ab") as file:
                file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
            span, self._written = [self._written, self._written + tensor.nbytes], self._written + tensor.nbytes
            self._headers[-1][name] = {"dtype": _dtype_name(tensor.dtype), "shape": tensor.shape, "data_offsets": span}

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        count, files, total = len(self._headers), dict[str, str](), 0
        for number, header in enumerate(self._headers if kind is None else ()):
            name = "model.safetensors" if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
            files, total = files | dict.fromkeys(header, name), total + self._data(number).stat().st_size
            text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
            text += b" " * (-len(text) % 8)
            _put_before(self._data(number), len(text).to_bytes(8, "little") + text)
            self._data(number).rename(self._folder / name)
        if count > 1 and kind is None:
            index = {"metadata": {"total_size": total}, "weight_map": files}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _data(self, number: int) -> Path:
        return self._folder / f"part-{number}"


def _put_before(path: Path, header: bytes) -> None:
    """In place, from the end, so that it takes no more room on the disk."""
    size = path.stat().st_size
    with path.open("r+b") as file:
        for start in reversed(range(0, size, _MOVED_AT_ONCE)):
            file.seek(start)
            block = file.read(min(_MOVED_AT_ONCE, size - start))
            file.seek(start + len(header))
            file.write(block)
        file.seek(0)
        file.write(header)


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return deserialize(save({"one": torch.zeros(1, dtype=dtype)}))[0][1]["dtype"]
