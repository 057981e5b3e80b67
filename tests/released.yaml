# What users' programs, recipes and stored runs rely on, for test_released.py. Add to it; never change or remove.
# The values are those of release 0.1.0, but for those marked "later".

functions:
  truestep.train: recipe, overrides=(), *, rewards=None, train_rows=None, eval_rows=None, allow_change=()
  # Later: `completions`, and the keywords of `build`.
  truestep.evaluate: recipe, overrides=(), *, rewards=None, eval_rows=None, completions=None
  truestep.build: recipe, overrides=(), *, rewards=None, train_rows=None, allow_change=()
  truestep.Request: prompt, samples, seed
  truestep.Observation: content=None, reward=None, done=False # later
  # Later. Their fields and arguments are TRL's, which compat/test_trl_config.py compares.
  truestep.trl.GRPOConfig: output_dir=None
  truestep.trl.GRPOTrainer: >-
    model, reward_funcs=None, args=None, train_dataset=None, eval_dataset=None, processing_class=None,
    reward_processing_classes=None, callbacks=None, optimizers=(None, None), quantization_config=None, peft_config=None,
    tools=None, rollout_func=None, environment_factory=None, tokenizer=None
  truestep.rewards.boxed_format: completions, **columns
  truestep.rewards.by_data_source: completions, data_source, **columns
  truestep.rewards.exact_match: completions, **columns
  truestep.rewards.geo3k: completions, **columns
  truestep.rewards.gsm8k: completions, **columns
  truestep.rewards.gsm8k_format: completions, **columns
  truestep.rewards.gsm8k_strict: completions, **columns
  truestep.rewards.math: completions, **columns
  truestep.rewards.regex_format: completions, pattern, **columns
  truestep.rewards.think_format: completions, **columns

parts:
  prompts: rows
  text: rollout
  save: folder
  close: ""
  sampler.submit: requests, sampling
  sampler.collect: ticket
  sampler.load_weights: weights, version
  algorithm.examples: groups, rewards
  algorithm.loss: examples
  engine.forward_backward: examples, loss
  engine.step: lr
  engine.discard_gradients: ""
  engine.weights: ""
  data.take: count # later, as are those below
  rollouts.generate: rows, step
  rollouts.score: groups, step
  rollouts.resample: groups, step
  algorithm.advantages: groups
  render: rows
  update: groups, step
  checkpoints.resume: ""
  checkpoints.save: step

given: # to a user's rewards and loss
  batch: prompts completions texts completion_ids trainer_state log_metric log_extra answer
  trainer_state: global_step max_steps
  single: ground_truth data_source extra_info
  tokens: logprobs old_logprobs advantages ratio
  config: name clip_low clip_high dual_clip tau_positive tau_negative

commands:
  train: --allow-change
  check: --allow-change
  eval: --completions # later
  report: --output -o
  export: --merge --bf16
  recipes: ""
  verl: --print --allow-change
  serve: --state --port --host --alias # later: --alias
  selftest: --device --dtype --out # later

bundled_recipes: >
  quickstart grpo-gsm8k grpo-qwen3-8b-ascend distill-quickstart distill-vision-quickstart distill-gsm8k
  distill-gsm8k-megatron distill-geo3k distill-geo3k-megatron agent-quickstart

defaults:
  - given: {}
    gives:
      model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, device: auto, dtype: auto, trust_remote_code: false,
        processor_kwargs: {}, lora: null, freeze_vision: false}
      teacher: null
      data: {train: null, eval: null, columns: {}, encoding: null, system: null, instruction: null, chat_template: true,
        template_kwargs: {}, shuffle: true, max_prompt_tokens: 1024, max_sequence_tokens: 4096}
      rewards: []
      scoring: {workers: null, in_process: false, max_failure_share: 0.25}
      rollout: {max_new_tokens: 256, temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, stop_ids: [], stop: [],
        prompts_per_step: 8, samples_per_prompt: 8, replay: true}
      algorithm: &grpo
        <<: &on_policy {updates_per_step: 1, epochs_per_step: 1, aggregation: token-mean, advantage: grpo,
          whiten: false, clip_low: 0.2, clip_high: 0.2, dual_clip: null, kl_coef: 0.0, kl_estimator: k3,
          entropy_coef: 0.0, old_logprobs: trainer, importance_weights: null, importance_cap: 2.0,
          importance_band: null, mask_truncated: false}
        name: grpo
        loss: ppo
        tau_positive: 1.0
        tau_negative: 1.05
        resample_attempts: 0
        overlong_penalty: 0.0
        overlong_buffer: null
      optimizer: {lr: 1.0e-06, betas: [0.9, 0.999], eps: 1.0e-08, weight_decay: 0.0, max_grad_norm: 1.0,
        schedule: constant, warmup_steps: 0, schedule_steps: null, min_lr: 0.0}
      engine: {name: torch, data_parallel: auto, tensor_parallel: 1, pipeline_parallel: 1, sequence_parallel: auto,
        offload: false, tokens_per_pass: auto, gradient_checkpointing: auto, options: {}}
      sampler: {name: builtin, max_rows: auto}
      cluster: {address: null, nodes: 1, timeout_minutes: 120}
      eval: {every: 0, samples: 1, temperature: 0.0, max_rows: null}
      checkpoint: {every: 20, every_minutes: null, keep_last: 2, keep_best: 1}
      log: {supports: false, max_samples: 256, trackers: []}
      steps: 100
      epochs: null
      seed: 0
  - given: {model: {lora: {}}, rewards: [gsm8k], data: {train: {hub: a/b}}, epochs: 2}
    gives:
      model: {lora: {rank: 32, alpha: 64, targets: all-linear}}
      rewards: [{fn: gsm8k, name: null, weight: 1.0, kwargs: {}, timeout: 60.0, form: auto, whole_batch: false}]
      data: {train: {hub: a/b, config: null, split: train}}
      steps: null
  - given: &distilling {algorithm: {name: distill}, teacher: {path: a/b}}
    gives:
      rollout: {samples_per_prompt: 1}
      algorithm: {<<: *on_policy, name: distill, loss: forward_kl_topk, policy_gradient: false, min_logprob: -10.0,
        max_loss: 10.0, beta: 0.5, distill_coef: 1.0, reward_coef: 0.0}
      teacher: &teacher {name: local, path: a/b, device: auto, dtype: auto, trust_remote_code: false,
        processor_kwargs: {}, top_k: 64, temperature: 1.0, prompt: same, serves: [], column: data_source}
  - given: &served {algorithm: {name: distill}, teacher: {path: a/b, name: vllm}, sampler: {name: vllm}}
    gives:
      sampler:
        <<: &server {name: vllm, url: null, devices: [], tensor_parallel: 1, memory_share: null, install: null,
          args: [], timeout: 1800}
        colocate: false
        max_staleness: 0
        transfer: folder
        folder: null
      teacher: {<<: [*server, *teacher]}
  - given: {sampler: {name: vllm, max_staleness: 1}}
    gives: {algorithm: {importance_weights: token}}
  - given: {algorithm: {name: dr_grpo}}
    gives: {algorithm: {<<: *grpo, name: dr_grpo, advantage: centered, aggregation: seq-mean-token-sum-norm}}
  - given: {algorithm: {name: dapo}}
    gives:
      algorithm: {<<: *grpo, name: dapo, clip_high: 0.28, dual_clip: 10.0, resample_attempts: 3, overlong_penalty: 1.0}
  - given: {algorithm: {name: gspo}}
    gives:
      algorithm: {<<: *grpo, name: gspo, loss: gspo, clip_low: 3.0e-4, clip_high: 4.0e-4,
        aggregation: seq-mean-token-mean}
  - given: {algorithm: {name: cispo}}
    gives: {algorithm: {<<: *grpo, name: cispo, loss: cispo, clip_low: 10.0}}
  - given: {algorithm: {name: sapo}}
    gives: {algorithm: {<<: *grpo, name: sapo, loss: sapo, aggregation: seq-mean-token-mean}}
  - given: {algorithm: {name: rloo}}
    gives: {algorithm: {<<: *grpo, name: rloo, advantage: leave_one_out}}
  - given: {algorithm: {name: reinforce_pp}}
    gives: {algorithm: {<<: *grpo, name: reinforce_pp, advantage: reward, whiten: true}}
  - given: {algorithm: {name: sft}}
    gives: {algorithm: {name: sft, updates_per_step: 1, epochs_per_step: 1}}
  - given: {algorithm: {name: dpo}}
    gives: {algorithm: {name: dpo, updates_per_step: 1, epochs_per_step: 1, beta: 0.1}}
  - given: {} # later
    gives: {data: {prompt: null, reading_version: 2}, scoring: {special_tokens: true}}
  - given: {algorithm: {name: distill}, teacher: {path: a/c}} # later
    gives: {model: {compile: true}, teacher: {compile: true}}
  - given: {algorithm: {name: distill}, teacher: {path: a/d}, data: {train: {hub: a/b}}} # later
    gives: {model: {revision: null}, teacher: {revision: null}, data: {train: {revision: null}}}
  - given: {seed: 0} # later
    gives:
      environment: {tools: [], factory: null, respond: null, format: auto, examples: [], date: "2026-01-01", max_turns: 8,
        max_tokens: null, max_reply_characters: 8000, timeout: 60.0, max_error_share: 0.9, concurrency: 512, workers: 8,
        in_process: false, schedule: overlap}
  - given: {algorithm: {name: distill}, teacher: {path: a/e, name: vllm}, sampler: {name: vllm}} # later
    gives:
      model: {override_config: {}}
      rollout: {replay_routes: auto}
      algorithm: {router_aux_coef: 0.0, router_z_coef: 0.0, importance_normalize: false, reject: {}}
      engine: {context_parallel: 1, expert_parallel: 1}
      sampler: {nodes: 0}
      teacher: {nodes: 0, override_config: {}}
  - given: {algorithm: {name: ppo}, model: {lora: {}}, rewards: [{model: a/f}, {judge: "http://a", model: b, rubric: c}]} # later
    gives:
      algorithm: {gamma: 1.0, lam: 1.0, whiten: true, reward_kl_coef: 0.0, reward_kl_estimator: k1, reward_kl_target: null,
        reward_kl_horizon: 10000}
      critic: {path: null, revision: null, lora: model, lr: 1.0e-5, warmup_steps: 0, clip: 0.5}
      model: {quantize: null, lora: {modules_to_save: [], dora: false, rslora: false}}
      optimizer: {name: adamw}
      rewards:
        - {label: null, reads: conversation, truncate: false, name: null, weight: 1.0, revision: null, device: auto,
          dtype: auto, trust_remote_code: false}
        - {scale: null, columns: [], api_key_env: OPENAI_API_KEY, concurrency: 8, name: null, weight: 1.0, kwargs: {}, timeout: 60.0}
  - given: {algorithm: {name: distill}, teacher: [{path: a/g}, {name: self, context: hint}]} # later
    gives: {teacher: [{align: ids, quantize: null}, {weights: start, ema_rate: 0.05, success_reward: null, top_k: 64}]}

choices:
  - {key: model.dtype, values: [auto, fp32, bf16, fp64, float32, bfloat16, float64]}
  - {key: model.dtype, values: [fp16, float16]} # later
  - key: algorithm.aggregation
    values: [token-mean, token-sum, seq-mean-token-sum, seq-mean-token-mean, seq-mean-token-sum-norm]
  - {key: algorithm.kl_estimator, values: [k1, k2, k3, abs, k1+, k2+, k3+, abs+, kl, mse, low_var_kl]}
  - {key: algorithm.old_logprobs, values: [trainer, sampler]}
  - {key: algorithm.importance_weights, values: [token, sequence]}
  - key: algorithm.loss
    values: [forward_kl_topk, forward_kl, reverse_kl, jsd, k1, k2, k3, abs]
    given: {algorithm: {name: distill, policy_gradient: true}, teacher: {path: a/b}}
  - {key: teacher.prompt, values: [same, own], given: *distilling}
  - {key: rewards.0.form, values: [auto, trl, verl], given: {rewards: [gsm8k]}}
  - {key: optimizer.schedule, values: [constant, linear, cosine]}
  - {key: engine.name, values: [torch, megatron, mindspeed_llm]}
  - {key: sampler.transfer, values: [folder, broadcast], given: *served}
  - {key: log.trackers, values: [[tensorboard, wandb]]}

advantages_and_losses: [[grpo, ppo], [centered, gspo], [leave_one_out, cispo], [reward, sapo]]

on_resume:
  - given: {rewards: [gsm8k], model: {lora: {}}}
    free: >
      steps=7 epochs=2 output=other engine.name=megatron engine.tokens_per_pass=64 sampler.name=vllm sampler.max_rows=2
      cluster.timeout_minutes=1 log.supports=true checkpoint.every=1 scoring.workers=1 eval.every=2 model.device=cpu
      rewards.0.timeout=5 data.encoding=gbk
    needs_allowing: >
      seed=1 model.path=a/b model.dtype=bf16 model.trust_remote_code=true model.lora.alpha=1 data.train=a.csv
      data.eval=0.5 data.system=Hi data.shuffle=false data.max_prompt_tokens=9 rewards.0.fn=math rewards.0.weight=2
      rewards.0.whole_batch=true rollout.top_k=2 rollout.replay=false algorithm.kl_coef=1 optimizer.lr=1
      optimizer.schedule_steps=9 eval.samples=2 eval.temperature=1 eval.max_rows=2
  - given: *distilling
    free: teacher.name=vllm teacher.device=cpu
    needs_allowing: >
      teacher.path=a/c teacher.dtype=bf16 teacher.top_k=2 teacher.temperature=2 teacher.prompt=own teacher.column=a
  - given: {algorithm: {name: distill}, teacher: {path: a/b, name: vllm, devices: [0, 1]}}
    free: >
      teacher.devices=[2] teacher.tensor_parallel=2 teacher.memory_share=0.5 teacher.install=venv teacher.args=[a]
      teacher.timeout=1
    needs_allowing: teacher.top_k=2
  - given: *served
    free: teacher.url=http://node1.invalid:8000 sampler.transfer=broadcast
    needs_allowing: algorithm.loss=k3
  - given: {algorithm: {name: distill}, teacher: {path: a/c}} # later
    free: model.compile=false teacher.compile=false
    needs_allowing: model.dtype=fp16

# Beside these, samplers/test_vllm_runs.py has the three metrics of stale samples.
metrics: # later: reward_std
  grpo: >
    step epoch lr reward_mean reward_mean/batch batch/logged single/acc unscored reward_failures reward_timeouts
    no_signal_share loss grad_norm updates skipped_updates clip_share kl_mean entropy_mean importance_weight_mean
    importance_capped_share masked_share masked_sequence_share prompt_tokens completion_tokens completion_length_mean
    truncated_share support_size_mean support_singleton_share importance_ratio_mean logp_diff_mean logp_diff_abs_mean
    logp_diff_abs_max logp_diff_choice_abs_mean logp_diff_tokens step_seconds sample_seconds score_seconds
    update_seconds sync_seconds eval_reward_mean eval_reward_mean/batch eval_reward_stderr eval_rows eval_unscored
    eval_truncated_share eval_seconds eval_era eval_reward_mean/set/one eval_rows/set/two
    reward_std reward_std/batch
  distill: divergence student_mass teacher_mass loss reward_mean eval_divergence eval_divergence_stderr
  sft: >
    step epoch lr prompt_tokens completion_tokens loss grad_norm updates skipped_updates render_seconds update_seconds
    sync_seconds step_seconds eval_loss eval_loss_stderr eval_rows eval_seconds
  dpo: loss preference_accuracy render_seconds eval_loss eval_loss_stderr eval_preference_accuracy
  fp16: loss_scale # later
  experts: route_mismatch_share expert_load_max expert_idle_share router_aux_loss router_z_loss rejected_share # later
  ppo: value_loss value_grad_norm value_clip_share value_mean explained_variance reward_kl_mean reward_kl_coef # later

sample_fields: >
  group origin prompt prompt_ids completion completion_ids tokens logprobs support_sizes supports reward rewards extras
  advantage finish_reason

# Those of 0.1.0 are in stored/format-1.
features: fp32_residual flex_attention paged_kernel compiled_layers cuda_graphs # later

reward_fingerprints:
  boxed_format: e25202b6337735a31e64eb5c191d2c87c5a1357cd18112ad6abbe37d1a8e2f88
  by_data_source: 25ef56dd3f9c3f53c2d792d35c128113abc4af6ce6bcab37608d4b9e5c36e8e2
  exact_match: e716cfa5e146e322c9fed5c8a5e65580b9a6bcc5b8aa4def39d6f86264556809
  geo3k: 3f9747d3d3620e8f0c9b8df62151bdc359e83d1838025738503edf9650549c4d
  gsm8k: 6ebceb025a691e6852b91a627267147a65996bdc4423b2a56768e64859103d5e
  gsm8k_format: cff0b6fc1a8900f7cf57b24f65a2c819bb66c0a6e0da3247a57dfe6fbe34205c
  gsm8k_strict: 04874c19bc9093fd0a031c03d52f194be5c146d458a94db51a5d70d8139baf33
  math: c0e90e436e0ecc4de15636cbd0338d4687429319b39314e917d56ec1a42f4a1e
  regex_format: 3bb10b54aa1949cf83e76c626ec87ea3715fd82d33e1e730e8e3ea756659168c
  think_format: 343aacfb087bac3b8c4294e394b235c3bc2b323e2b60dd88de6a1f746fb6e3be
own_function_fingerprints:
  - a43a80a9264a7eb7800f894bc6b3e66b7df5f81e68a95f89a111be526471ec5d
  - 4ca1e3935bf5bd689cef2d3272c587029f2ef65298cc42e905ebae7bb31063ee
checkpoint_fingerprint: 1243aeb1e875e20d5cb132c59e01c5de452c92c64b215065928df7ef770964dc
task_fingerprints:
  arithmetic:
    data.train: a9834dfad7c10eb7e84a92e3b3ec31e556f0f35d06df620553d77ac1e93cd16d
    data.eval: 668dd1275a1d1cc763cd468c3a4647f484663ed2562334b7d23fa5182faa20ae
  shapes:
    data.train: 69d347537fbabdc5d4bbefc8a0d37c853205a61f1f6a4270d57ab957cf37320c
    data.eval: 3d342a7305e29173a4c93f5a03d9cd28f6ed39bde6ed75289f04b830e124fba7
  colours:
    data.train: ddb28017c1f7b5cbdfce606e5a297a166f10970c5a6583d797b104c8bdab69a7
    data.eval: 8e05c994c84e274ae63588eb95fbe5f4ca50e9917b253f89fcefce05d2df5648
row_fingerprints:
  data.train: 976e70773993dccac83a39c6eead8c6b5fc8ee1a8e890048b013232f53934011
  data.eval: 750dff6c1610df0882b5577b3c80479c4bad8a51ad870d7811e1d341272ca43e
