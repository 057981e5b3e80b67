"""A model whose weights stay in their files, which are mapped into memory: the ranks of a node share those pages."""

import contextlib
import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import core_model_loading
from transformers.core_model_loading import WeightConverter

Read = Callable[[], Tensor]


@dataclass(frozen=True)
class Mapped:
    """Checkpoints store experts one by one, and fusing them copies. So all layers show the first one's, until asked."""

    module: Any
    deferred: dict[Tensor, Read]  # by parameter
    packed: dict[Tensor, Any] = field(default_factory=dict)  # those of them that the files hold in 4 bits

    def read(self, parameter: Tensor) -> Tensor:
        return self.deferred[parameter]() if parameter in self.deferred else parameter.detach()

    def fill(self, part: nn.Module) -> None:
        for parameter in (parameter for parameter in part.parameters() if parameter in self.deferred):
            parameter.data = self.deferred.pop(parameter)()


def under_plain_names(module: Any) -> Any:
    """For `transformers`' converters, which look parameters up by the names that they have without an adapter."""
    view, named = copy.copy(module), module.named_parameters(remove_duplicate=False)
    view.get_parameter = {name.replace(".base_layer", ""): parameter for name, parameter in named}.__getitem__
    return view


@contextlib.contextmanager
def fusing_deferred() -> Iterator[dict[str, Read]]:
    """Around `from_pretrained`. Yields how to read each weight that it did not fuse, by name."""
    deferred: dict[str, Read] = {}
    first: dict[str, Tensor] = {}
    convert = WeightConverter.convert

    def defer(converter: Any, name: str, **options: Any) -> Any:
        if "expert" not in name or len(converter.target_patterns) > 1:
            return convert(converter, name, **options)
        sources, options["model"] = converter.materialize_tensors(), under_plain_names(options["model"])

        def read() -> Any:
            converter.collected_tensors = defaultdict(list, {key: list(parts) for key, parts in sources.items()})
            (fused,) = convert(converter, name, **options).values()
            return (fused[0] if isinstance(fused, list) else fused).detach()  # a Parameter would become every layer's

        kind = re.sub(r"\d+", "", name) + str([[part.shape for part in parts] for parts in sources.values()])
        if kind in first:
            deferred[name] = read
        else:
            first[kind] = read()
        return {name: first[kind]}

    with mock.patch.object(WeightConverter, "convert", defer):
        yield deferred


@contextlib.contextmanager
def never_rounding() -> Iterator[None]:
    """Around `from_pretrained`, which casts all to one dtype. Some checkpoints in bf16 keep a few weights in fp32."""

    def read(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = stored[...]
        return tensor.to(device, dtype and torch.promote_types(dtype, tensor.dtype))

    with mock.patch.object(core_model_loading, "_materialize_copy", read):
        yield
