# twinkle's mask-replay experiment at full size: Qwen3.5-4B on GSM8K, with LoRA. Needs a GPU.
model:
  path: Qwen/Qwen3.5-4B
  lora: {rank: 32, alpha: 64, targets: all-linear}
  freeze_vision: true
data:
  train: {hub: openai/gsm8k, config: main, split: train}
  eval: {hub: openai/gsm8k, config: main, split: test}
  instruction: Work it out step by step, then give the final number after "####".
rewards: [gsm8k, gsm8k_format]  # accuracy and format, from 0 to 2 together
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 4096
  temperature: 1.0
  top_p: 0.95
algorithm:
  name: grpo
  updates_per_step: 8
  aggregation: seq-mean-token-mean
  old_logprobs: sampler
optimizer:
  lr: 1.0e-5
  schedule: cosine
eval: {max_rows: 256}
steps: 25  # 200 updates
