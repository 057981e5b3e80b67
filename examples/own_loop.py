"""GRPO with mask replay as a loop of your own, from the parts that `train` uses.

python examples/own_loop.py [key=value ...]
"""

import random
import sys
from pathlib import Path
from statistics import fmean

import truestep

output = Path("runs/own-loop/model")
if output.exists():
    sys.exit(f"{output} exists already. Move it away first.")

parts = truestep.build("quickstart", sys.argv[1:])
recipe, sampler, algorithm, engine = parts.recipe, parts.sampler, parts.algorithm, parts.engine
chance = random.Random(recipe.seed)

for step in range(1, recipe.steps + 1):
    terms = [(chance.randint(1, 30), chance.randint(1, 30)) for _ in range(recipe.rollout.prompts_per_step)]
    prompts = parts.prompts([{"question": f"What is {a} + {b}?"} for a, b in terms])

    requests = [truestep.Request(p, recipe.rollout.samples_per_prompt, seed=(step, i)) for i, p in enumerate(prompts)]
    groups = sampler.collect(sampler.submit(requests, recipe.rollout))

    rewards = [
        truestep.rewards.gsm8k(completions=[parts.text(rollout) for rollout in group], answer=[a + b] * len(group))
        for group, (a, b) in zip(groups, terms, strict=True)
    ]
    examples = [example for group in algorithm.examples(groups, rewards) for example in group]

    engine.forward_backward(examples, algorithm.loss(examples))
    grad_norm = engine.step(recipe.optimizer.lr)
    sampler.load_weights(engine.weights(), version=step)
    print(f"step {step}: reward {fmean(map(fmean, rewards)):.2f}, gradient norm {grad_norm:.2f}")

parts.save(output)
