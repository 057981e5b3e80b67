"""Finds a mixture of experts' routers by what they compute, and tries replay on them."""

import contextlib
import logging
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from truestep.models.attention import Unsupported
from truestep.models.language_model import LanguageModel, reason_of
from truestep.models.layers import decoder_layers
from truestep.models.probes.fast_paths import TOLERANCE, as_loaded, own_states, probe_rollouts, relative_error
from truestep.models.routing import Routers, Routing, is_choice
from truestep.models.sizes import expert_count

logger = logging.getLogger(__name__)


@torch.no_grad()
def enable_route_replay(model: LanguageModel) -> None:
    if not (experts := expert_count(model.module.config)):
        return
    try:
        model.routers = _find_routers(model, experts)
        _check_replay(model, model.routers)
    except Exception as error:  # a router that was not written for this may fail in any way
        model.routers, model.declined["route_replay"] = None, reason_of(error)
        logger.info(f"This model runs without route replay: {model.declined['route_replay']}.")


def _find_routers(model: LanguageModel, experts: int) -> Routers:
    """A router is the innermost module around a `topk` of each token's scores for the experts."""
    layers, inside = decoder_layers(model.module), list[nn.Module]()
    found: list[tuple[int, nn.Module, int]] = []  # the layer, the router and k
    with_sigmoid: set[nn.Module] = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **kwargs or {})
            if inside and is_choice(function, args, experts):
                found.append((layers.index(inside[0]), inside[-1], result[1].shape[1]))
            elif inside and getattr(function, "__name__", "") == "sigmoid" and result.shape[-1] == experts:
                with_sigmoid.add(inside[-1])
            return result

    def leave(*_: object) -> None:
        inside.pop()

    with contextlib.ExitStack() as hooks, Watch():
        for part in (part for layer in layers for part in layer.modules()):
            hooks.enter_context(part.register_forward_pre_hook(lambda part, _: inside.append(part)))
            hooks.enter_context(part.register_forward_hook(leave))
        own_states(model, probe_rollouts(model, prompt_lengths=(5,), shared_prefix=0, tokens=2)[:1])
    if not found:
        raise Unsupported("no layer takes the top k of its tokens' scores for the experts")
    (_, first, top_k), numbers = found[0], tuple(number for number, _, _ in found)
    routers = Routers(type(first), numbers, experts, top_k, first in with_sigmoid)
    if len(set(numbers)) < len(numbers) or any(routers.in_layer(layers[n]) != [r] or k != top_k for n, r, k in found):
        raise Unsupported("its layers do not each choose once, and alike")
    return routers


def _check_replay(model: LanguageModel, routers: Routers) -> None:
    ids = probe_rollouts(model, prompt_lengths=(7,), shared_prefix=0, tokens=1)[0].prompt.ids[None]
    with as_loaded(model):
        free, _ = model.forward(ids, routing=(recording := Routing(routers)))
        own = recording.recorded().long()
        again, _ = model.forward(ids, routing=Routing(routers, own))
        moved, _ = model.forward(ids, routing=Routing(routers, (own + 1) % routers.experts))
    if not relative_error(again, free) <= TOLERANCE[model.dtype]:
        raise Unsupported("replaying its own routes changes its output")
    if routers.top_k < routers.experts and torch.equal(moved, free):
        raise Unsupported("its experts ignore the routes that are replayed")
