# GRPO with mask replay teaches SmolLM2-135M-Instruct small sums, in minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {task: arithmetic}
  eval: {task: arithmetic}  # as data.eval, a task gives its held-out problems
  system: You are a calculator. Answer briefly.
rewards: [gsm8k]
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 16
  temperature: 0.8
  top_k: 64
  top_p: 0.95
optimizer:
  lr: 4.0e-6
steps: 20
checkpoint: {every: 0, keep_best: 0}  # only the last, as each is 1.6 GB
