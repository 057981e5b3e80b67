# distill-geo3k on Megatron and vLLM. Needs four GPUs: two for the student, two for the teacher.
model:
  path: Qwen/Qwen3-VL-2B-Instruct
teacher:
  name: vllm
  path: Qwen/Qwen3-VL-4B-Instruct
  devices: [2, 3]
  memory_share: 0.2
  args: [--max-num-seqs=1, --max-num-batched-tokens=3073]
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
engine: {name: megatron, data_parallel: 2}
sampler:
  name: vllm
  colocate: true
  memory_share: 0.2
  args: [--max-num-seqs=128, --max-num-batched-tokens=3073]
eval: {every: 5}
checkpoint: {every: 20}
steps: 100
seed: 42
