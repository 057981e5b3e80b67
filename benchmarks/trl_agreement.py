"""Compares advantages, losses and gradients with those of the installed TRL, wherever the definitions are the same.

    python benchmarks/trl_agreement.py

TRL's own trainers sample, score and differentiate a tiny model; truestep is then given the same ids and rewards.
It exits with 1 if anything differs by more than the tolerance.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import torch
import trl
from tiny_models import save_model
from trl.experimental.gkd import GKDTrainer

import truestep
from truestep.algorithms.divergences import jsd
from truestep.records import Prompt, Rollout

TOLERANCE = 1e-4
SAMPLES, NEW_TOKENS = 4, 12
ROWS = [{"prompt": [{"role": "user", "content": text}]} for text in ("one", "a longer one")]
COMMON = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
POLICY_CASES = {
    "grpo": ({}, {"loss_type": "dapo"}),
    "grpo, mean of sequence means": ({"aggregation": "seq-mean-token-mean"}, {"loss_type": "grpo"}),
    "grpo, with k3": ({"kl_coef": 0.5}, {"beta": 0.5, "use_bias_correction_kl": False}),
    "dr_grpo": ({"name": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": ({"name": "dapo", "overlong_penalty": 0}, {"epsilon_high": 0.28}),
    "gspo": (
        {"name": "gspo", "clip_low": 0.1, "clip_high": 0.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.1},
    ),
    "cispo": ({"name": "cispo"}, {"loss_type": "cispo", "epsilon_high": 1.2}),
    "sapo": ({"name": "sapo"}, {"loss_type": "sapo"}),
}


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Widely spread, so that TRL's 1e-4 and our 1e-6 beside the standard deviation do not show."""
    return [100.0 * (sum(ids) % 101) for ids in completion_ids]


def error(ours: Any, theirs: Any) -> float:
    ours, theirs = (torch.as_tensor(x).detach().double().flatten() for x in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


def gradient(module: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def differences(parts: Any, examples: list[Rollout], trainer: Any, inputs: dict[str, Any]) -> dict[str, float]:
    theirs = trainer.compute_loss(trainer.model, inputs)
    theirs.backward()
    ours, _ = parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
    return {"loss": error(ours, theirs), "gradient": error(gradient(parts.model.module), gradient(trainer.model))}


def sampled_by(trainer_class: Any, config_class: Any, model: str, **settings: Any) -> tuple[Any, dict[str, Any]]:
    config = config_class(
        f"{model}/trl",
        num_generations=SAMPLES,
        per_device_train_batch_size=SAMPLES * len(ROWS),
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"sequence_bias": [[[1], 3.5]]},  # ends completions at different lengths
        **COMMON,
        **settings,
    )
    trainer = trainer_class(model, reward, args=config, train_dataset=datasets.Dataset.from_list(ROWS))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer, trainer._generate_and_score_completions([dict(row) for row in ROWS for _ in range(SAMPLES)])


def same_examples(parts: Any, inputs: dict[str, Any]) -> list[Rollout]:
    prompts, completions = (
        [ids[mask.bool()] for ids, mask in zip(inputs[f"{part}_ids"], inputs[f"{part}_mask"], strict=True)]
        for part in ("prompt", "completion")
    )
    groups = []
    for first in range(0, len(prompts), SAMPLES):
        prompt = Prompt(prompts[first])
        groups.append([Rollout(prompt, ids, ids * 0.0, None, "stop") for ids in completions[first : first + SAMPLES]])
    rewards = [reward([rollout.ids.tolist() for rollout in group]) for group in groups]
    return [example for group in parts.algorithm.examples(groups, rewards) for example in group]


def build(model: str, algorithm: dict[str, Any]) -> Any:
    return truestep.build({"model": {"path": model}, "algorithm": algorithm, "rollout": {"max_new_tokens": NEW_TOKENS}})


def compare_policy(model: str, ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, float]:
    trainer, inputs = sampled_by(trl.GRPOTrainer, trl.GRPOConfig, model, **theirs)
    parts = build(model, ours)
    examples = same_examples(parts, inputs)
    # Old and reference log-probs lie around the current ones, so that clipping and the KL are active.
    now = [scores.logprobs for scores in parts.engine.forward(examples, parts.algorithm.options)]
    old, reference = ([x + 0.4 * torch.randn_like(x) for x in now] for _ in range(2))
    for key, values in (("old_per_token_logps", old), ("ref_per_token_logps", reference)):
        width = inputs["completion_ids"].shape[1]
        inputs[key] = torch.stack([torch.nn.functional.pad(x, (0, width - len(x)), value=-5) for x in values])
    examples = [
        replace(e, old_logprobs=o, reference_logprobs=r) for e, o, r in zip(examples, old, reference, strict=True)
    ]
    advantages = error([example.advantages[0] for example in examples], inputs["advantages"])
    return {"advantages": advantages} | differences(parts, examples, trainer, inputs)


def compare_rloo(model: str) -> dict[str, float]:
    _, inputs = sampled_by(trl.RLOOTrainer, trl.RLOOConfig, model, beta=0.0)
    examples = same_examples(build(model, {"name": "rloo"}), inputs)
    return {"advantages": error([example.advantages[0] for example in examples], inputs["advantages"])}


def compare_supervised(model: str, name: str) -> dict[str, float]:
    replies = {"completion": "yes"} if name == "sft" else {"chosen": "yes", "rejected": "not at all"}
    rows = [row | {key: [{"role": "assistant", "content": text}] for key, text in replies.items()} for row in ROWS]
    trainer_class, config_class = (trl.SFTTrainer, trl.SFTConfig) if name == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    trainer = trainer_class(
        model, args=config_class(f"{model}/trl", **COMMON), train_dataset=datasets.Dataset.from_list(rows)
    )
    inputs = trainer.data_collator(list(trainer.train_dataset))
    is_trained = inputs["labels"] != -100 if name == "sft" else inputs["completion_mask"].bool()
    examples, prompts = [], {}
    for index in [0, 1] if name == "sft" else [0, 2, 1, 3]:  # TRL has all chosen replies, then all rejected ones
        ids, start = inputs["input_ids"][index], int(is_trained[index].int().argmax())
        examples.append(
            Rollout(prompts.setdefault(index % 2, Prompt(ids[:start])), ids[is_trained[index]], group=index % 2)
        )
    parts = build(model, {"name": name})
    scores = parts.engine.forward(examples, parts.algorithm.options)
    examples = [replace(e, reference_logprobs=s.logprobs) for e, s in zip(examples, scores, strict=True)]
    for module in (trainer.model, parts.model.module):
        module.lm_head.weight.data.mul_(1.5)  # away from the reference
    return differences(parts, examples, trainer, inputs)


def compare_jsd(beta: float) -> dict[str, float]:
    student, teacher = torch.randn(1, 5, 30, requires_grad=True), torch.randn(1, 5, 30)
    theirs = GKDTrainer.generalized_jsd_loss(student, teacher, beta=beta, reduction="sum")
    ours = jsd(student.log_softmax(-1), teacher.log_softmax(-1), beta).sum()
    return {
        "loss": error(ours, theirs),
        "gradient": error(*(torch.autograd.grad(x, student)[0] for x in (ours, theirs))),
    }


def comparisons(model: str) -> Iterator[tuple[str, dict[str, float]]]:
    for name, settings in POLICY_CASES.items():
        yield name, compare_policy(model, *settings)
    yield "rloo", compare_rloo(model)
    for name in ("sft", "dpo"):
        yield name, compare_supervised(model, name)
    for beta in (0.0, 0.3, 1.0):
        yield f"jsd, beta {beta}", compare_jsd(beta)


if __name__ == "__main__":
    agrees = True
    with tempfile.TemporaryDirectory() as folder:
        for case, errors in comparisons(save_model(folder)):
            agrees &= all(value < TOLERANCE for value in errors.values())
            print(f"{case:30}", ", ".join(f"{what} {value:.0e}" for what, value in errors.items()), flush=True)
    print(f"TRL {trl.__version__}: relative differences are {'all' if agrees else 'NOT all'} under {TOLERANCE:g}")
    sys.exit(not agrees)
