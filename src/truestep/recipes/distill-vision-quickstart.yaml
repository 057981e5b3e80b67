# SmolVLM-256M learns from SmolVLM-500M to describe generated pictures, on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision: true
  processor_kwargs: {do_image_splitting: false}
teacher:
  path: HuggingFaceTB/SmolVLM-500M-Instruct
  processor_kwargs: {do_image_splitting: false}
data:
  train: {task: captions}
  eval: {task: captions}
rollout:
  prompts_per_step: 2
  samples_per_prompt: 8  # encoding a picture costs far more than a completion
  max_new_tokens: 16
algorithm:
  name: distill
  loss: k1
  policy_gradient: true
optimizer:
  lr: 1.5e-5
  schedule: linear
eval: {max_rows: 64}
steps: 18
checkpoint: {every: 0, keep_best: 0}
