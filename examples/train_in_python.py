"""`train` with rows in memory and a lambda as the reward: teaches a model to answer in few words.

python examples/train_in_python.py [key=value ...]
"""

import sys

import truestep

THINGS = ["cat", "river", "piano", "cloud", "bridge", "lemon", "violin", "desert", "ladder", "comet", "garden", "clock"]
rows = [{"question": f"What is a {thing}?"} for thing in THINGS]

recipe = {
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "rollout": {"prompts_per_step": 2, "samples_per_prompt": 8, "max_new_tokens": 32, "top_p": 0.95},
    "optimizer": {"lr": 5e-6},
    "steps": 10,
    "output": "runs/few-words",
}

result = truestep.train(
    recipe,
    sys.argv[1:],
    rewards=[lambda texts, **_: [-len(text) / 100 for text in texts]],
    train_rows=rows[:8],
    eval_rows=rows[8:],
)
print("held-out reward:", result.metrics[0]["eval_reward_mean"], "->", result.metrics[-1]["eval_reward_mean"])
