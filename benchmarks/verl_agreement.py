"""Compares PPO's numbers with those of verl's own functions, on random samples with untrained tokens among them.

python benchmarks/verl_agreement.py VERL_CHECKOUT

The functions are taken from verl's files one by one, so none of its dependencies is needed.
"""

import ast
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from truestep.algorithms.choice import build_algorithm
from truestep.algorithms.config import PolicyConfig, PpoConfig
from truestep.algorithms.ppo import ValueRegression
from truestep.config import RolloutConfig
from truestep.records import ForwardOutput, Prompt, Rollout
from truestep.system.ranks import ONE_RANK
from truestep.training.kl_penalty import KlPenalty

SAMPLES, LONGEST, COEF = 24, 40, 0.05
AGGREGATIONS = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean")


def definitions(file: Path, **known: Any) -> SimpleNamespace:
    """Its functions and classes, without their decorators and annotations."""
    found = {"torch": torch, "np": np, **known}
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef) or (isinstance(node, ast.ClassDef) and node.name.endswith("Controller")):
            node.decorator_list = []
            exec(f"from __future__ import annotations\n{ast.unparse(node)}", found)
    return SimpleNamespace(**found)


def random_rollout() -> Rollout:
    """Its last token is trained: verl loses the reward otherwise. `old_logprobs` stand for the trainer's."""
    length = int(torch.randint(1, LONGEST, ()))
    trained, (values, old, reference) = torch.rand(length) < 0.7, torch.randn(3, length).double()
    trained[-1] = True
    fields = {"values": values, "old_logprobs": -old.abs(), "reference_logprobs": -reference.abs(), "trained": trained}
    return Rollout(
        Prompt(torch.zeros(1)), torch.zeros(length).long(), -old.abs(), reward=torch.randn(()).item(), **fields
    )


def padded(rollouts: list[Rollout], field: str) -> torch.Tensor:
    return pad_sequence([getattr(rollout, field).double() for rollout in rollouts], batch_first=True)


def differences(verl: SimpleNamespace, config: PolicyConfig) -> dict[str, float]:
    def forward(rollouts: list[Rollout], reference: bool) -> list[ForwardOutput]:
        return [ForwardOutput(r.reference_logprobs if reference else r.old_logprobs) for r in rollouts]

    given, penalty = (
        [random_rollout() for _ in range(SAMPLES)],
        KlPenalty(SimpleNamespace(forward=forward), config, ONE_RANK),
    )
    valued = given if config.uses_critic else [replace(rollout, values=None) for rollout in given]
    (ours,) = build_algorithm(config, RolloutConfig()).advantages(penalty.score([valued]))
    mask, values = padded(given, "trained"), padded(given, "values")
    kl = verl.kl_penalty(padded(given, "old_logprobs"), padded(given, "reference_logprobs"), config.reward_kl_estimator)
    rewards = -COEF * kl * mask
    for row, rollout in zip(rewards, given, strict=True):
        row[len(rollout.ids) - 1] += rollout.reward
    controller = verl.AdaptiveKLController(COEF, config.reward_kl_target, config.reward_kl_horizon)
    controller.update(verl.verl_F.masked_mean(kl, mask, axis=-1).mean().item(), SAMPLES)
    found = {"adapted coefficient": abs(COEF * penalty.state() / controller.value - 1)}
    if not isinstance(config, PpoConfig):
        theirs, _ = verl.compute_reinforce_plus_plus_outcome_advantage(rewards, mask, SimpleNamespace(gamma=1))
        return found | {"REINFORCE++'s advantages": ((padded(ours, "advantages") - theirs) * mask).abs().max().item()}
    theirs = verl.compute_gae_advantage_return(rewards, values, mask, config.gamma, config.lam)
    for field, expected in zip(("advantages", "returns"), theirs, strict=True):
        found[field] = ((padded(ours, field) - expected) * mask).abs().max().item()
    moved = (values + torch.randn(values.shape)).requires_grad_()
    outputs = [ForwardOutput(row[: len(rollout.ids)]) for row, rollout in zip(moved, given, strict=True)]
    loss = ValueRegression(0.5, config.aggregation, LONGEST, ONE_RANK).loss(ours).total(ours, outputs)
    expected, _ = verl.compute_value_loss(moved, theirs[1], values, mask, 0.5, config.aggregation)
    gradients = [torch.autograd.grad(value, moved)[0] for value in (loss, expected)]
    return found | {
        "value loss": abs(loss - expected).item(),
        "its gradient": (gradients[0] - gradients[1]).abs().max().item(),
    }


def main() -> None:
    checkout, largest = Path(sys.argv[1], "verl"), dict[str, float]()
    verl = definitions(
        checkout / "trainer/ppo/core_algos.py", verl_F=definitions(checkout / "utils/torch_functional.py")
    )
    torch.manual_seed(0)
    for trial in range(48):
        keys = {"reward_kl_coef": COEF, "reward_kl_target": 0.3, "reward_kl_horizon": 100}
        keys |= {"reward_kl_estimator": ("k1", "k2", "k3", "abs")[trial % 4], "aggregation": AGGREGATIONS[trial % 3]}
        gamma, lam = (1, 1) if trial < 12 else torch.rand(2).tolist()
        for config in (PpoConfig(gamma=gamma, lam=lam, **keys), PolicyConfig(name="reinforce_pp", **keys)):
            for name, difference in differences(verl, config).items():
                largest[name] = max(largest.get(name, 0), difference)
    for name, difference in largest.items():
        print(f"{name}: {difference:.0e}")


if __name__ == "__main__":
    main()
