model: {path: ./base, device: cpu}
data: {train: rows.jsonl, eval: 0.25}
rewards: ["reward.py:low_ids"]
rollout: {prompts_per_step: 2, samples_per_prompt: 3, max_new_tokens: 3, top_k: 40}
algorithm: {kl_coef: 0.1}
optimizer: {lr: 1.0e-2, eps: 1.0e-4, schedule: cosine, schedule_steps: 4}
steps: 2
output: run
