"""GRPO and distillation on a few samples, with the loss written out for the model's own forward."""

import naive
import torch
import toy

from truestep.algorithms.choice import build_algorithm
from truestep.recipes.load import load_recipe
from truestep.records import Prompt, Rollout

QUESTIONS = ["one", "a rather longer question"]
REWARDS = [[0.0, 1.0, 0.3], [2.0, -1.0, 0.5]]
ROLLOUT = {"max_new_tokens": 9, "temperature": 0.7, "top_k": 30, "top_p": 0.9, "stop_ids": toy.STOP_IDS}
ROWS = [{"prompt": "one"}, {"prompt": "a longer question"}]
DISTILLING = {"max_new_tokens": 6, "temperature": 0.8, "top_k": 30, "top_p": 0.9, "stop_ids": toy.STOP_IDS}
PROMPT = Prompt(torch.tensor([1]))


def naive_loss(module, examples, temperature=0.7, replay=True):
    total = 0
    for example in examples:
        logprobs = naive.logprobs(module, example, temperature, replay)
        total = total - (example.advantages * (logprobs - logprobs.detach()).exp()).sum()
    return total / sum(len(example.ids) for example in examples)


def grpo_examples(parts):
    return naive.flat(parts.algorithm.examples(naive.sample(parts, QUESTIONS), REWARDS))


def distilling(student, teacher, rollout=DISTILLING, **algorithm):
    teacher = {"path": teacher} if isinstance(teacher, str) else teacher
    return naive.build(student, teacher=teacher, rollout=rollout, algorithm={"name": "distill"} | algorithm)


def taught(parts, rows=ROWS, rewards=None, samples=2):
    groups = parts.teacher.score(naive.sample(parts, rows, samples))
    return naive.flat(parts.algorithm.examples(groups, rewards or [[None] * samples] * len(rows)))


def algorithm(name="grpo", max_new_tokens=10, **settings):
    recipe = {"algorithm": {"name": name} | settings, "rollout": {"max_new_tokens": max_new_tokens}}
    settings = load_recipe(recipe)
    return build_algorithm(settings.algorithm, settings.rollout)


def rollout(length=1, reason="stop"):
    return Rollout(PROMPT, torch.ones(length).long(), torch.zeros(length).double(), None, reason)


def advantages_of(algorithm, rewards, lengths=None):
    groups = [[rollout(lengths[g][i] if lengths else 1) for i in range(len(r))] for g, r in enumerate(rewards)]
    return [example.advantages[0].item() for group in algorithm.examples(groups, rewards) for example in group]
