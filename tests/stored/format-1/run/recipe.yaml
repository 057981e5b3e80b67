model:
  path: /stored/base
  device: cpu
  dtype: auto
  trust_remote_code: false
  processor_kwargs: {}
  lora: null
  freeze_vision: false
teacher: null
data:
  train: /stored/rows.jsonl
  eval: 0.25
  columns: {}
  encoding: null
  system: null
  instruction: null
  chat_template: true
  template_kwargs: {}
  shuffle: true
  max_prompt_tokens: 1024
  max_sequence_tokens: 4096
rewards:
- fn: /stored/reward.py:low_ids
  name: null
  weight: 1.0
  kwargs: {}
  timeout: 60.0
  whole_batch: false
scoring:
  workers: null
  in_process: false
  max_failure_share: 0.25
rollout:
  max_new_tokens: 3
  temperature: 1.0
  top_k: 40
  top_p: 1.0
  min_p: 0.0
  stop_ids: []
  stop: []
  prompts_per_step: 2
  samples_per_prompt: 3
  replay: true
algorithm:
  name: grpo
  updates_per_step: 1
  epochs_per_step: 1
  aggregation: token-mean
  advantage: grpo
  whiten: false
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  kl_coef: 0.1
  kl_estimator: k3
  entropy_coef: 0.0
  old_logprobs: trainer
  importance_weights: null
  importance_cap: 2.0
  importance_band: null
  mask_truncated: false
  loss: ppo
  tau_positive: 1.0
  tau_negative: 1.05
  resample_attempts: 0
  overlong_penalty: 0.0
  overlong_buffer: null
optimizer:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: cosine
  warmup_steps: 0
  schedule_steps: 4
  min_lr: 0.0
engine:
  name: torch
  data_parallel: auto
  tensor_parallel: 1
  pipeline_parallel: 1
  tokens_per_pass: auto
  gradient_checkpointing: auto
  options: {}
sampler:
  name: builtin
  max_rows: auto
eval:
  every: 0
  samples: 1
  temperature: 0.0
  max_rows: null
checkpoint:
  every: 20
  every_minutes: null
  keep_last: 2
  keep_best: 1
log:
  supports: false
  max_samples: 256
  trackers: []
steps: 2
epochs: null
seed: 0
output: /stored/run
