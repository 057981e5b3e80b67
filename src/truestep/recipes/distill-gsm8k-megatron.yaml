# distill-gsm8k on Megatron and vLLM. Needs four GPUs: two for the student, two for the teacher.
model:
  path: Qwen/Qwen2.5-0.5B
teacher:
  name: vllm
  path: Qwen/Qwen2.5-3B-Instruct
  top_k: 64
  devices: [2, 3]
  tensor_parallel: 2
  memory_share: 0.8
  args: [--enforce-eager]
data:
  train: {hub: openai/gsm8k, config: main, split: train}
  eval: {hub: openai/gsm8k, config: main, split: test}
  instruction: Work it out step by step, then give the final number after "####".
  max_prompt_tokens: 256
# Only reported. The strict rule also measures the format, and the lenient one only the number.
rewards: [gsm8k_strict, {fn: gsm8k, weight: 0}]
rollout:
  prompts_per_step: 24
  samples_per_prompt: 1
  max_new_tokens: 1024
algorithm:
  name: distill
  loss: forward_kl_topk
  policy_gradient: false
  min_logprob: -10
  max_loss: 10
optimizer:
  lr: 1.0e-6
  weight_decay: 0.01
engine: {name: megatron, data_parallel: 1, tensor_parallel: 2}
sampler: {name: vllm, colocate: true, tensor_parallel: 2, memory_share: 0.6}
checkpoint: {every: 50}
steps: 100
seed: 42
