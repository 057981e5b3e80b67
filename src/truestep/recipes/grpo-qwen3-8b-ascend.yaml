# GRPO for Qwen3-8B on GSM8K, on MindSpeed-LLM (tensor 4 x pipeline 2) and vLLM-Ascend. Needs eight Ascend NPUs.
model:
  path: Qwen/Qwen3-8B
data:
  train: {hub: openai/gsm8k, config: main, split: train}
  eval: {hub: openai/gsm8k, config: main, split: test}
  instruction: Work it out step by step, then give the final number after "####".
  max_prompt_tokens: 2048
rewards: [gsm8k_strict]
rollout:  # untruncated, so it needs no masks from the server
  prompts_per_step: 16
  samples_per_prompt: 8
  max_new_tokens: 2048
algorithm:
  name: grpo
  dual_clip: 3
  kl_coef: 0.001
optimizer:
  lr: 1.0e-6
  weight_decay: 0.01
engine: {name: mindspeed_llm, data_parallel: 1, tensor_parallel: 4, pipeline_parallel: 2}
sampler:
  name: vllm
  install: /opt/vllm-ascend  # its own environment, as docs/ascend.md makes it
  colocate: true
  tensor_parallel: 4
  memory_share: 0.5
eval: {temperature: 1.0}
epochs: 15
seed: 42
