# SmolLM2-135M-Instruct learns small sums from 360M-Instruct, with no reward in the loss, on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  top_k: 64
data:
  train: {task: arithmetic}
  eval: {task: arithmetic}
  system: Answer with just the number.
rewards: [gsm8k]  # only reported
rollout:
  prompts_per_step: 16
  max_new_tokens: 16
algorithm:
  name: distill
  loss: forward_kl_topk
optimizer:
  lr: 5.0e-5
  schedule: linear
steps: 20
checkpoint: {every: 0, keep_best: 0}
