# SmolVLM-256M learns from SmolVLM-500M to answer questions on generated pictures, on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision: true
  processor_kwargs: {do_image_splitting: false}
teacher:
  path: HuggingFaceTB/SmolVLM-500M-Instruct
  processor_kwargs: {do_image_splitting: false}
data:
  train: {task: colours}
  eval: {task: colours}
rollout:
  prompts_per_step: 2
  samples_per_prompt: 16  # encoding a picture costs far more than a completion
  max_new_tokens: 8
algorithm:
  name: distill
  loss: k1
  policy_gradient: true
optimizer:
  lr: 6.0e-6
  schedule: linear
eval: {max_rows: 64}
steps: 20
checkpoint: {every: 0, keep_best: 0}
