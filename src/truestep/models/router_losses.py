"""What is made of a micro-batch's choices of experts: their tally, and the routers' auxiliary and z losses.

Both losses are means over one sequence's tokens, so that no cut into micro-batches or ranks changes them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.models.attention import at_least_fp32
from truestep.models.routing import Choice, Routers, Routing
from truestep.records import ForwardOptions, RouterTally
from truestep.system.devices import send


@dataclass(frozen=True)
class Places:
    """In a micro-batch's row of tokens."""

    paths: Sequence[np.ndarray]  # of each sequence
    predicting: Tensor  # of those that predict a completion's tokens
    length: int
    held: slice  # by this rank
    summed: Callable[[Tensor], Tensor] = lambda counts: counts  # over the ranks that hold the others


@dataclass(frozen=True)
class RouterWatch:
    tally: RouterTally | None = None
    weights: tuple[float, float] = (0, 0)  # of a sequence's auxiliary loss and z loss, with any loss scale

    @classmethod
    def of(cls, options: ForwardOptions, loss_scale: float = 0) -> "RouterWatch":
        """Without a scale, it adds no loss."""
        aux, z = options.router_weights
        return cls(options.router_tally, (aux * loss_scale, z * loss_scale))

    def see(self, routing: Routing, places: Places, output: Tensor) -> Tensor:
        """Gives `output` back. A backward pass through it then also adds the losses' gradient."""
        choices, routers = routing.finish(), routing.routers
        if self.tally and choices:
            uses = send(torch.bincount(places.predicting, minlength=places.length)[places.held], output.device)
            for place, choice in choices.items():
                self.tally.add("load", place, _chosen(choice, routers).mul(uses[:, None]).sum(0))
                is_same = (choice.taken[:, :, None] == choice.own[:, None]).any(2)
                self.tally.add("mismatches", place, (~is_same * uses[:, None]).sum())
        if not (any(self.weights) and choices):
            return output
        shares, total = send(_shares(places), output.device), output.new_zeros((), dtype=torch.float32)
        for place, choice in choices.items():
            aux, z = _losses(choice, routers, shares, places.summed)
            total = total + self.weights[0] * aux + self.weights[1] * z
            if self.tally:
                self.tally.add("losses", place, torch.stack([aux, z, shares.sum().to(aux.dtype)]).detach())
        return _WithLoss.apply(output, total) if total.requires_grad else output


def _shares(places: Places) -> Tensor:
    """[B, held tokens]: what each token counts in each sequence's mean."""
    shares = np.zeros((len(places.paths), places.length), dtype=np.float32)
    for its, path in zip(shares, places.paths, strict=True):
        its[path] = 1 / len(path)
    return torch.from_numpy(shares[:, places.held])


def _chosen(choice: Choice, routers: Routers) -> Tensor:
    """[N, E], 0 or 1"""
    return choice.taken.new_zeros(len(choice.taken), routers.experts).scatter_(1, choice.taken, 1)


def _losses(
    choice: Choice, routers: Routers, shares: Tensor, summed: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Summed over the sequences. The first is the Switch Transformer's, which is 1 at an even load."""
    logits = at_least_fp32(choice.logits)
    scores = logits.sigmoid() if routers.is_sigmoid else logits.softmax(1)
    shares = shares.to(logits.dtype)
    loads = summed(shares @ _chosen(choice, routers).to(logits.dtype)) * (routers.experts / routers.top_k)
    aux = (loads * (shares @ (scores / scores.sum(1, keepdim=True)))).sum()
    return aux, (shares @ logits.logsumexp(1).square()).sum()


class _WithLoss(torch.autograd.Function):
    """A stage of a pipeline has no loss to add to."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor) -> Tensor:
        ctx.one = torch.ones_like(loss)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        return gradients[0], ctx.one
