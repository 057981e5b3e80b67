"""Records and replays routers' choices of experts, by standing in for the one `topk` in each router's own code."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truestep.models.compiling import varying
from truestep.models.layers import wrapped_forwards
from truestep.system.devices import send

FREE = -1  # in place of an expert: the router chooses


@dataclass(frozen=True)
class Routers:
    """What a probe found. L counts the layers that have one."""

    kind: type[nn.Module]
    layers: tuple[int, ...]
    experts: int
    top_k: int
    is_sigmoid: bool  # else its scores are a softmax

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.experts <= 256 else torch.int16

    def among_first(self, layers: int) -> "Routers":
        return replace(self, layers=tuple(number for number in self.layers if number < layers))

    def free(self, tokens: int) -> Tensor:
        return torch.full((tokens, len(self.layers), self.top_k), FREE, dtype=torch.int16)

    def in_layer(self, layer: nn.Module) -> list[nn.Module]:
        return [part for part in layer.modules() if isinstance(part, self.kind)]


class _TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class Choice(TorchFunctionMode):
    """Of one router in one call. Only the indices are replaced, so the router weighs them, and gets its gradient."""

    logits: Tensor  # [N, E]
    own: Tensor  # [N, K], which the router would have taken
    taken: Tensor

    def __init__(self, experts: int, given: Tensor | None) -> None:
        super().__init__()
        self._experts, self._given = experts, given
        self._masked: Tensor | None = None
        self._unmasked: Tensor | None = None

    def take(self, own: Tensor) -> Tensor:
        self.own = own
        self.taken = own if self._given is None else torch.where(self._given == FREE, own, self._given)
        return self.taken

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.linear and result.shape[-1] == self._experts:
            self.logits = result.reshape(-1, self._experts)
        elif function in (torch.masked_fill, Tensor.masked_fill):  # a given expert may lie in a group that is masked
            self._masked, self._unmasked = result, args[0]
        elif is_choice(function, args, self._experts):
            scores, taken = self._unmasked if args[0] is self._masked else args[0], self.take(result[1])
            return _TopK(torch.gather(scores, 1, taken), taken)  # type: ignore[arg-type]
        return result


def is_choice(function: Any, args: Sequence[Any], experts: int) -> bool:
    return function in (torch.topk, Tensor.topk) and args[0].ndim == 2 and args[0].shape[1] == experts


class Routing:
    """The choices of one forward call."""

    def __init__(self, routers: Routers, given: Tensor | None = None, device: torch.device | None = None) -> None:
        """given: [N, L, K]"""
        self.routers = routers
        self._given = None if given is None else send(given, device or given.device)
        self._choices: dict[int, Choice] | None = {}

    def choice(self, place: int) -> Choice:
        """For the router at that place among the L."""
        given = None if self._given is None else varying(self._given[:, place].long(), 0)
        choice = Choice(self.routers.experts, given)
        if self._choices is not None:
            self._choices[place] = choice
        return choice

    def finish(self) -> dict[int, Choice]:
        """By place. What is recomputed later is not kept: its graph holds this object, so neither would be freed."""
        choices, self._choices = self._choices or {}, None
        return choices

    def recorded(self) -> Tensor:
        """[N, L, K]"""
        return torch.stack([choice.taken for choice in self.finish().values()], dim=1).to(self.routers.dtype)

    def in_layers(self, layers: Sequence[nn.Module]) -> contextlib.ExitStack:
        """Of a `transformers` model. Each layer brings its routes along, also when it is recomputed."""

        def run(place: int, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            router: Any = self.routers.in_layer(layer)[0]
            kind: Any = type(router)
            router.__class__, router.truestep_choice = _choosing(kind), self.choice(place)
            try:
                return forward(*args, **kwargs)
            finally:
                router.__class__, router.truestep_choice = kind, None

        stack = contextlib.ExitStack()
        for place, number in enumerate(self.routers.layers):
            stack.enter_context(wrapped_forwards([layers[number]], partial(run, place, layers[number])))
        return stack


@cache
def _choosing(kind: Any) -> type:
    """A class, since the compiler would take a wrapped `forward` for another function in each layer."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.truestep_choice:
            return kind.forward(self, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})
