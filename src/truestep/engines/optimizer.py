"""AdamW on fp32 masters. At RL's learning rates, a bf16 weight would round every update away."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from truestep.engines.config import OptimizerConfig
from truestep.models.attention import at_least_fp32
from truestep.plugins import import_bitsandbytes
from truestep.system.devices import widest_float
from truestep.system.loss_scale import LossScale

MOMENTS = ("exp_avg", "exp_avg_sq")
_FEWEST_IN_8_BITS = 4096  # bitsandbytes' own limit


class MasterOptimizer:
    def __init__(self, parameters: Mapping[str, Tensor], config: OptimizerConfig) -> None:
        self._config = config
        self._narrow = {name: p for name, p in parameters.items() if p.dtype.itemsize < 4}
        self.masters: dict[str, Tensor] = {
            name: at_least_fp32(p.detach()) if name in self._narrow else p for name, p in parameters.items()
        }
        for name, parameter in self._narrow.items():
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, self.masters[name]))

    @cached_property
    def _holders(self) -> dict[str, Any]:
        """By name, the AdamW that has each master."""
        config = self._config
        small = {name: x for name, x in self.masters.items() if has_small_moments(name, x, config)}
        others = {name: x for name, x in self.masters.items() if name not in small}
        holders = dict.fromkeys(others, new_adamw(others.values(), config)) if others else {}
        if small:
            adamw = import_bitsandbytes("optimizer.name: adamw_8bit").optim.AdamW8bit
            holders |= dict.fromkeys(small, adamw(small.values(), 1, config.betas, config.eps, config.weight_decay))
        return holders

    @property
    def _adamws(self) -> list[Any]:
        return list(dict.fromkeys(self._holders.values()))

    def reconfigure(self, config: OptimizerConfig) -> None:
        """For later steps. The moments stay."""
        self._config = config
        for adamw in self._adamws:
            adamw.param_groups[0].update(betas=config.betas, eps=config.eps, weight_decay=config.weight_decay)

    @torch.no_grad()
    def step(self, lr: float, scale: LossScale | None = None, norm: float | None = None) -> float:
        """On a loss times `scale`. `norm` is the whole gradient's, where the masters are only a part of the weights."""
        gradients = list(self.gradients().values())
        scaled_norm = gradient_norm(gradients) if norm is None else norm
        norm, factor = (scale or LossScale()).settle(scaled_norm, self._config.max_grad_norm)
        if norm and math.isfinite(norm):
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            for adamw in self._adamws:
                adamw.param_groups[0]["lr"] = lr
                adamw.step()
            self.copy_master_to_model()
        self.discard_gradients()
        return norm

    def gradients(self) -> dict[str, Tensor]:
        return {name: master.grad for name, master in self.masters.items() if master.grad is not None}

    def discard_gradients(self) -> None:
        for tensor in (*self.masters.values(), *self._narrow.values()):
            tensor.grad = None

    @torch.no_grad()
    def copy_master_to_model(self) -> None:
        """Rounds the masters into the weights that are computed with."""
        for name, parameter in self._narrow.items():
            parameter.copy_(self.masters[name])

    def tensors(self) -> list[Tensor]:
        """All that it holds between updates."""
        states = (state for adamw in self._adamws for state in adamw.state.values())
        return [*self.masters.values(), *(x for state in states for x in state.values() if isinstance(x, Tensor))]

    def state(self) -> dict[str, Tensor]:
        states = {name: adamw_state(self._holders[name], master) for name, master in self.masters.items()}
        return {f"{name}.{kind}": tensor for name, state in states.items() for kind, tensor in state.items()}


def new_adamw(masters: Iterable[Tensor], config: OptimizerConfig) -> torch.optim.AdamW:
    return torch.optim.AdamW(masters, betas=config.betas, eps=config.eps, weight_decay=config.weight_decay, fused=True)


def has_small_moments(name: str, weight: Tensor, config: OptimizerConfig) -> bool:
    """An embedding's rows differ too much in how often they have a gradient to share a scale."""
    is_by_token = re.search("embed|wte|wpe|lm_head", name)
    return config.name == "adamw_8bit" and weight.numel() >= _FEWEST_IN_8_BITS and not is_by_token


def adamw_state(adamw: Any, master: Tensor) -> dict[str, Tensor]:
    """The live tensors. A weight that has never had a gradient gets the state that AdamW would start it with."""
    state = adamw.state[master]
    if isinstance(adamw, torch.optim.AdamW):
        if not state:
            state["step"] = master.new_zeros((), dtype=torch.float32)
            state.update({kind: torch.zeros_like(master) for kind in MOMENTS})
        return state
    if not state:
        adamw.init_state(adamw.param_groups[0], master, 0, 0)
    state["step"] = torch.as_tensor(state["step"])  # it counts on in place
    return {kind: tensor for kind, tensor in state.items() if not kind.startswith("qmap")}


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """So that micro-batches add up in fp32."""
    assert parameter.grad is not None
    master.grad = parameter.grad.to(master.dtype) if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


def gradient_norm(gradients: list[Tensor]) -> float:
    if not gradients:
        return 0.0
    # Row by row: one fp32 sum over a whole embedding loses several digits.
    rows = [torch.linalg.vector_norm(torch.atleast_1d(gradient), dim=-1).flatten() for gradient in gradients]
    return torch.linalg.vector_norm(torch.cat(rows), dtype=widest_float(rows[0].device)).item()
