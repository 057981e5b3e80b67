# GRPO teaches SmolLM2-135M-Instruct to chain two tool calls, in minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {task: lockers}
  eval: {task: lockers}
environment:
  factory: truestep.environments.office:Office  # its methods boss and locker are the tools
  max_turns: 3
  max_tokens: 128
  examples:
    - {role: user, content: "What is the locker number of Tom's boss?"}
    - {role: assistant, content: 'boss(name="Tom")'}
    - {role: tool, content: Anna}
    - {role: assistant, content: 'locker(name="Anna")'}
    - {role: tool, content: "4821"}
    - {role: assistant, content: The answer is 4821.}
rewards: [gsm8k]  # reads the last number of the model's last turn
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 16
  temperature: 0.8
  top_k: 64
  top_p: 0.95
optimizer:
  lr: 4.0e-6
steps: 10
checkpoint: {every: 0, keep_best: 0}  # only the last, as each is 1.6 GB
