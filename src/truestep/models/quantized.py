"""Which of a model's weights are kept in 4 bits, and checkpoints that were saved quantised."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truestep.errors import UserError
from truestep.models.config import PretrainedConfig
from truestep.models.hub import local_copy
from truestep.models.mapped import Mapped
from truestep.models.nf4 import Packed, Site, put, sites
from truestep.models.stacking import EARLIER_STAGES, Stack

_UNPACKED_BY_TRANSFORMERS = ("fp8", "mxfp4")
_OF_ONE_EXPERT = re.compile(r"experts\.\d+\..*(quant_state|SCB)")
_PACKED = "packed.json"


def saved_format(config: PretrainedConfig) -> dict[str, Any]:
    """The `quantization_config` of its files, if they have one."""
    try:
        return dict(json.loads(Path(local_copy(config), "config.json").read_bytes())["quantization_config"])
    except (OSError, ValueError, LookupError, TypeError):  # what is wrong with the file is told where it is loaded
        return {}


def is_packed(config: PretrainedConfig) -> bool:
    return bool(config.quantize or saved_format(config).get("load_in_4bit") or _once_packed(config))


def note_packed(base: Mapped, merged: Path) -> None:
    """Beside a merged model's earlier stages: what their base held in 4 bits. Packing those again changes no value."""
    states = (
        (name, base.packed[weight].state) for name, weight in base.module.named_parameters() if weight in base.packed
    )
    kinds = {name.removesuffix(".weight"): [state.quant_type, state.blocksize] for name, state in states}
    (merged / EARLIER_STAGES / _PACKED).write_text(json.dumps(kinds), encoding="utf-8")


def _once_packed(config: PretrainedConfig) -> dict[str, Any]:
    file = Path(config.path, EARLIER_STAGES, _PACKED)
    return json.loads(file.read_bytes()) if file.is_file() else {}


def loading_format(config: PretrainedConfig, key: str) -> dict[str, Any]:
    """What `transformers` is told of the files. Raises if they cannot be read here."""
    saved = saved_format(config)
    remedy = f"Give the model that it was made from, with {key}.quantize=nf4."
    if saved.get("load_in_4bit") or saved.get("load_in_8bit"):
        for path in Path(local_copy(config)).glob("*.safetensors"):
            with suppress(SafetensorError), safe_open(path, "pt") as file:
                if any(map(_OF_ONE_EXPERT.search, list(file.keys()))):
                    raise UserError(f"{key}.path: {config.path} has experts that were quantised one by one. {remedy}")
    if not saved or saved.get("load_in_4bit") or saved.get("load_in_8bit"):
        return saved
    if (method := saved.get("quant_method")) in _UNPACKED_BY_TRANSFORMERS:
        return saved | {"dequantize": True}
    raise UserError(
        f"{key}.path: {config.path} is quantised with {method}, and only bitsandbytes, fp8 and mxfp4 can be read. "
        f"{remedy}"
    )


def with_plain_layers(mapped: Mapped) -> Mapped:
    """Of a model that bitsandbytes has loaded. As with experts, layers of one shape show one weight, until asked."""
    module, shown = mapped.module, dict[tuple[torch.Size, bool], Tensor]()
    with torch.device("meta"):
        plain = type(module)._from_config(module.config)
    for place, layer in list(module.named_modules()):
        if not type(layer).__module__.startswith("bitsandbytes"):
            continue
        new, state = plain.get_submodule(place), getattr(layer.weight, "quant_state", None)
        packed = state and Packed(layer.weight.data, state, torch.Size(state.shape))
        matrix = partial(_unpacked, packed) if packed else partial(_from_8_bits, layer.weight.data, layer.weight.SCB)
        read = partial(_transposed, matrix) if isinstance(new, Conv1D) else matrix
        if (kind := (new.weight.shape, isinstance(new, Conv1D))) not in shown:
            shown[kind] = read().to(module.dtype)
        new.weight, new.bias = nn.Parameter(shown[kind]), layer.bias
        module.set_submodule(place, new)
        mapped.deferred[new.weight] = read
        mapped.packed.update({new.weight: packed} if packed else {})
    module.hf_quantizer.remove_quantization_config(module)
    module.is_loaded_in_4bit = module.is_loaded_in_8bit = False
    return mapped


def to_pack(module: Any, config: PretrainedConfig) -> list[Site]:
    """From the config alone. `transformers` leaves experts as they are, so a checkpoint has packed none."""
    return [site for site in sites(module) if config.quantize or site.name == "weight"] if is_packed(config) else []


def pack(mapped: Mapped, config: PretrainedConfig, device: torch.device, dtype: torch.dtype) -> None:
    """One matrix at a time, so that neither the host nor the device ever holds them all unpacked."""
    for site, make in _packers(mapped, config, device):
        weight = site.weight
        put(site, make().to(device, dtype))
        mapped.deferred.pop(weight, None)
        weight.data = weight.new_empty(0)  # a copy that the loader made is freed now


def round_as_packed(mapped: Mapped, config: PretrainedConfig) -> None:
    """Reading a weight then gives the very values that a run computes with, in fp32."""
    before = Mapped(mapped.module, dict(mapped.deferred), mapped.packed)
    for site, make in _packers(before, config, torch.device("cpu")):
        mapped.deferred[site.weight] = partial(_rounded, site, make)


def _packers(mapped: Mapped, config: PretrainedConfig, device: torch.device) -> list[tuple[Site, Callable[[], Packed]]]:
    kinds = _once_packed(config)
    if not (config.quantize or mapped.packed or kinds):
        return []
    stack = Stack.read(Path(config.path))

    def make(site: Site, weight: Tensor) -> Packed:
        if weight in mapped.packed:
            return mapped.packed[weight]
        key, earlier = site.place if site.name == "weight" else f"{site.place}:{site.name}", None
        if stack and key in stack.down:
            down, up = (factors[key].to(device, torch.float32) for factors in (stack.down, stack.up))
            earlier = (down, up) if weight.ndim == 3 else (down[0], up[0])
        return Packed.of(site.oriented(mapped.read(weight)).to(device), earlier, *kinds.get(key, ()))

    chosen = (
        site for site in sites(mapped.module) if config.quantize or site.place in kinds or site.weight in mapped.packed
    )
    return [(site, partial(make, site, site.weight)) for site in chosen]


def _rounded(site: Site, make: Callable[[], Packed]) -> Tensor:
    return site.oriented(_unpacked(make())).contiguous()


def _unpacked(packed: Packed) -> Tensor:
    return packed.to(torch.device("cpu"), torch.float32).unpacked()


def _from_8_bits(codes: Tensor, largest: Tensor) -> Tensor:
    return codes * (largest.float() / 127)[:, None]


def _transposed(read: Callable[[], Tensor]) -> Tensor:
    return read().T.contiguous()
