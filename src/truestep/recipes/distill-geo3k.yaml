# On-policy distillation at full size: Qwen3-VL-2B from Qwen3-VL-4B, on Geometry3K. Needs a GPU.
model:
  path: Qwen/Qwen3-VL-2B-Instruct
teacher:
  path: Qwen/Qwen3-VL-4B-Instruct
data:
  train: {hub: hiyouga/geometry3k, split: train}
  eval: {hub: hiyouga/geometry3k, split: test}
  instruction: First reason between <think> and </think>, then put the final answer in \boxed{}.
  shuffle: false
  max_prompt_tokens: 1024
rewards: [geo3k]  # only reported
rollout:
  prompts_per_step: 128
  samples_per_prompt: 1
  max_new_tokens: 2048
algorithm:
  name: distill
  loss: k1
  policy_gradient: true
  dual_clip: 3
  min_logprob: -10
  max_loss: 10
optimizer:
  lr: 1.0e-6
  weight_decay: 0.01
eval: {every: 5}
checkpoint: {every: 20}
steps: 100
seed: 42
