"""How far a student's distribution is from a teacher's, or a policy's from its reference. All take log-probs."""

import math

import torch
from torch import Tensor

from truestep.algorithms.config import KL_ALIASES
from truestep.models.vocabulary import IMPOSSIBLE


def estimate_kl(name: str, student: Tensor, teacher: Tensor, floor: float | None = None) -> Tensor:
    """[T] -> [T]: estimates the reverse KL from the sampled ids alone. With `+`, the gradient is k2's."""
    gap = _floored(student, floor) - _floored(teacher, floor)
    match KL_ALIASES.get(name.rstrip("+"), name.rstrip("+")):
        case "k1":
            value = gap
        case "k2":
            value = gap.square() / 2
        case "abs":
            value = gap.abs()
        case _:
            bounded = gap.clamp(-20, 20)
            value = (torch.expm1(-bounded) + bounded).clamp(max=10)
    if not name.endswith("+"):
        return value
    return value.detach() + (gap.square() - gap.square().detach()) / 2


def forward_kl_topk(student: Tensor, teacher: Tensor, floor: float | None = None) -> Tensor:
    """[T, K] -> [T]: the forward KL's terms for the teacher's top ids, not renormalised, so floored at 0."""
    student, teacher = _floored(student, floor), _floored(teacher, floor)
    terms = (teacher.exp() * (teacher - student)).sum(-1)
    return torch.where(terms < 0, 0.0, terms)


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """[T, outcomes] -> [T]. The outcomes are the vocabulary, or a top-k and its tail."""
    student, teacher = _floored(student), _floored(teacher)
    return (teacher.exp() * (teacher - student)).sum(-1)


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    return forward_kl(teacher, student)


def jsd(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """As in GKD, where the two ends are special cases and not limits."""
    if beta in (0, 1):
        return reverse_kl(student, teacher) if beta else forward_kl(student, teacher)
    mixture = torch.logaddexp(_floored(teacher) + math.log(beta), _floored(student) + math.log(1 - beta))
    return beta * forward_kl(mixture, teacher) + (1 - beta) * forward_kl(mixture, student)


def _floored(logprobs: Tensor, floor: float | None = None) -> Tensor:
    """Even with no floor, -inf is made finite, which gives 0 log 0 = 0 in value and in gradient."""
    return logprobs.clamp(min=IMPOSSIBLE if floor is None else floor)
