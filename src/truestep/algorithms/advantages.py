"""Advantages: from the rewards of one prompt's scored samples, [B] in fp64, to one number for each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from truestep.errors import UserError


def are_equal(rewards: Tensor) -> bool:
    """Up to rounding, as in 0.1 + 0.2 and 0.3. Dividing such a residue by its own spread would make it a signal."""
    return len(rewards) < 2 or bool(rewards.max() - rewards.min() <= 1e-12 * rewards.abs().max())


def centered(rewards: Tensor) -> Tensor:
    return torch.zeros_like(rewards) if are_equal(rewards) else rewards - rewards.mean()


def grpo(rewards: Tensor) -> Tensor:
    return torch.zeros_like(rewards) if are_equal(rewards) else (rewards - rewards.mean()) / (rewards.std() + 1e-6)


def leave_one_out(rewards: Tensor) -> Tensor:
    return centered(rewards) * len(rewards) / max(1, len(rewards) - 1)


def reward(rewards: Tensor) -> Tensor:
    return rewards


ADVANTAGES = {function.__name__: function for function in (grpo, centered, leave_one_out, reward)}


def group_advantages(advantage: Callable[[Tensor], Tensor], rewards: Sequence[float | None]) -> Tensor:
    """[B], where an unscored sample gets 0 and is no part of the others' baseline."""
    scored = [index for index, value in enumerate(rewards) if value is not None]
    result = torch.zeros(len(rewards), dtype=torch.float64)
    if scored:
        values = torch.as_tensor(advantage(torch.tensor([rewards[i] for i in scored], dtype=torch.float64)))
        if values.shape != (len(scored),) or not values.isfinite().all():
            raise UserError(
                f"algorithm.advantage gave {values.tolist()} for the rewards {[rewards[i] for i in scored]}. "
                "It must return one finite number per reward."
            )
        result[scored] = values.double()
    return result


def whiten(own: Sequence[tuple[float, int]], of_step: Sequence[tuple[float, int]]) -> list[float]:
    """Standardises sequences' advantages over a step's tokens. Each comes with its tokens; with none, it gets 0."""
    values, tokens = torch.tensor(of_step, dtype=torch.float64).reshape(-1, 2).T
    counted = values.repeat_interleave(tokens.long())
    if are_equal(counted):
        return [0.0] * len(own)
    mean, deviation = counted.mean().item(), (counted.var() + 1e-8).sqrt().item()
    return [(advantage - mean) / deviation if count else 0.0 for advantage, count in own]


def overlong_penalty(length: int, limit: int, buffer: int, factor: float) -> float:
    """DAPO's soft limit: from 0 at `limit - buffer` tokens up to `factor` at `limit`."""
    return factor * max(0, length - (limit - buffer)) / buffer
