"""Arguments as verl's users write them. `@` is short for `actor_rollout_ref.`."""

import shlex

from truestep.compat.verl.translate import translate


def words(text):
    return shlex.split(text.replace("@", "actor_rollout_ref."))


GRPO = """
    algorithm.adv_estimator=grpo data.train_files=train.parquet data.val_files=test.parquet @model.path=some/model
    data.train_batch_size=64 data.max_response_length=100 data.filter_overlong_prompts=True
    @actor.ppo_mini_batch_size=16 @rollout.name=vllm @rollout.n=4 trainer.n_gpus_per_node=8
"""
TEACHER = "distillation.teacher_models.teacher_model"
LOSS = "distillation.distillation_loss"
DISTILL = f"distillation.enabled=True {TEACHER}.model_path=some/teacher {LOSS}.use_task_rewards=False"


def translated(text="", has_vllm=True):
    return translate(words(f"{GRPO} {text}"), has_vllm)


def _ascend_distillation(student, teacher, data, batch, prompt, response, parallel):
    return f"""
        algorithm.adv_estimator=grpo algorithm.use_kl_in_reward=False model_engine=megatron
        data.train_files=~/data/{data}/train.parquet data.val_files=~/data/{data}/test.parquet
        data.train_batch_size={batch} data.max_prompt_length={prompt} data.max_response_length={response}
        data.filter_overlong_prompts=True data.truncation=error
        @model.path={student} @model.use_remove_padding=True
        @actor.optim.lr=1e-6 @actor.ppo_mini_batch_size={batch} @actor.use_kl_loss=False
        @actor.megatron.tensor_model_parallel_size={parallel} @actor.megatron.pipeline_model_parallel_size=1
        @actor.megatron.use_mbridge=True @actor.megatron.vanilla_mbridge=True
        @rollout.name=vllm @rollout.n=1 @rollout.tensor_model_parallel_size={parallel}
        @rollout.max_model_len={prompt + response + 1}
        trainer.balance_batch=True 'trainer.logger=["console"]' trainer.project_name=opd trainer.experiment_name={data}
        trainer.n_gpus_per_node=2 trainer.nnodes=1 trainer.total_epochs=15 trainer.total_training_steps=100
        distillation.enabled=True distillation.n_gpus_per_node=2 distillation.nnodes=1
        {TEACHER}.model_path={teacher} {TEACHER}.inference.name=vllm
        {TEACHER}.inference.tensor_model_parallel_size={parallel}
        {TEACHER}.inference.max_model_len={prompt + response + 1}
        {LOSS}.topk=64 {LOSS}.use_task_rewards=False {LOSS}.loss_max_clamp=10.0 {LOSS}.log_prob_min_clamp=-10.0
    """


# The settings of verl-ascend-recipe's `opd` and `grpo_mindspeed_llm` scripts, by the bundled recipe that they become.
ASCEND = {
    "distill-gsm8k-megatron": f"""
        {_ascend_distillation("Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-3B-Instruct", "gsm8k", 24, 256, 1024, parallel=2)}
        {LOSS}.loss_mode=forward_kl_topk {LOSS}.use_policy_gradient=False
        @actor.use_dynamic_bsz=True @actor.ppo_max_token_len_per_gpu=24576
        @rollout.log_prob_use_dynamic_bsz=True @rollout.log_prob_max_token_len_per_gpu=24576
        @rollout.gpu_memory_utilization=0.6 {TEACHER}.inference.gpu_memory_utilization=0.8
        trainer.save_freq=50 trainer.test_freq=-1
    """,
    "distill-geo3k-megatron": f"""
        {_ascend_distillation("Qwen/Qwen3-VL-2B-Instruct", "Qwen/Qwen3-VL-4B-Instruct", "geo3k", 128, 1024, 2048, 1)}
        {LOSS}.loss_mode=k1 {LOSS}.use_policy_gradient=True data.image_key=images data.shuffle=False
        @model.enable_gradient_checkpointing=True @model.use_fused_kernels=False @actor.use_torch_compile=True
        @actor.use_dynamic_bsz=False @actor.ppo_micro_batch_size_per_gpu=1 @actor.ppo_max_token_len_per_gpu=3072
        +@actor.optim.override_optimizer_config.optimizer_cpu_offload=True
        +@actor.optim.override_optimizer_config.optimizer_offload_fraction=1.0
        +@actor.optim.override_optimizer_config.use_precision_aware_optimizer=true
        @rollout.gpu_memory_utilization=0.20 @rollout.seed=42 @rollout.enforce_eager=False
        @rollout.log_prob_use_dynamic_bsz=False @rollout.log_prob_micro_batch_size_per_gpu=1
        @rollout.calculate_log_probs=False @rollout.max_num_seqs=128 @rollout.max_num_batched_tokens=3073
        {TEACHER}.inference.gpu_memory_utilization=0.20 {TEACHER}.inference.enforce_eager=False
        {TEACHER}.inference.max_num_seqs=1 {TEACHER}.inference.max_num_batched_tokens=3073
        trainer.save_freq=20 trainer.test_freq=5 trainer.val_before_train=True trainer.log_val_generations=5
    """,
    "grpo-qwen3-8b-ascend": """
        --config-path=config --config-name=ppo_trainer.yaml model_engine=mindspeed
        data.train_files=~/gsm8k/train.parquet data.val_files=~/gsm8k/test.parquet data.prompt_key=prompt
        data.train_batch_size=16 data.max_prompt_length=2048 data.max_response_length=2048
        data.filter_overlong_prompts=True data.truncation=left @model.path=Qwen/Qwen3-8B @model.use_remove_padding=True
        algorithm.adv_estimator=grpo algorithm.use_kl_in_reward=False algorithm.kl_ctrl.kl_coef=0.0
        @actor.use_torch_compile=False @actor.use_dynamic_bsz=False @actor.use_kl_loss=True @actor.kl_loss_coef=0.001
        @actor.entropy_coeff=0 @actor.ppo_epochs=1 @actor.ppo_micro_batch_size_per_gpu=1 @actor.optim.lr=1e-6
        @actor.ppo_max_token_len_per_gpu=4096 @actor.ppo_mini_batch_size=16
        @actor.mindspeed.tensor_model_parallel_size=4 @actor.mindspeed.pipeline_model_parallel_size=2
        @actor.mindspeed.param_offload=True @actor.mindspeed.optimizer_offload=True @actor.mindspeed.grad_offload=True
        @actor.mindspeed.use_mbridge=True @actor.mindspeed.vanilla_mbridge=True
        '@actor.mindspeed.llm_kwargs.spec=[mindspeed_llm.tasks.models.spec.qwen3_spec, layer_spec]'
        @actor.mindspeed.llm_kwargs.seq_length=4096 @actor.mindspeed.llm_kwargs.micro_batch_size=1
        +@actor.mindspeed.llm_kwargs.num_query_groups=8 +@actor.mindspeed.llm_kwargs.recompute_method=uniform
        +@actor.mindspeed.llm_kwargs.recompute_granularity=full +@actor.mindspeed.llm_kwargs.recompute_num_layers=1
        +@actor.mindspeed.llm_kwargs.overlap_grad_reduce=True +@actor.mindspeed.llm_kwargs.overlap_param_gather=True
        @ref.use_torch_compile=False @ref.log_prob_micro_batch_size_per_gpu=1 @ref.log_prob_use_dynamic_bsz=False
        @ref.log_prob_max_token_len_per_gpu=4096 @ref.mindspeed.tensor_model_parallel_size=4
        @ref.mindspeed.pipeline_model_parallel_size=2 @ref.mindspeed.param_offload=True
        @ref.mindspeed.use_mbridge=True @ref.mindspeed.vanilla_mbridge=True
        @rollout.name=sglang @rollout.n=8 @rollout.top_p=1.0 @rollout.top_k=-1 @rollout.temperature=1.0
        +@rollout.engine_kwargs.sglang.attention_backend=ascend +@rollout.engine_kwargs.sglang.enable_dp_attention=False
        +@rollout.engine_kwargs.sglang.chunked_prefill_size=-1 @rollout.enforce_eager=False
        @rollout.log_prob_micro_batch_size_per_gpu=1 @rollout.log_prob_use_dynamic_bsz=False
        @rollout.log_prob_max_token_len_per_gpu=4096 @rollout.gpu_memory_utilization=0.5
        @rollout.tensor_model_parallel_size=4 @rollout.data_parallel_size=1
        @rollout.val_kwargs.n=1 @rollout.val_kwargs.do_sample=True @rollout.val_kwargs.top_p=1.0
        @rollout.val_kwargs.top_k=-1 @rollout.val_kwargs.temperature=1.0
        'trainer.logger=["console"]' trainer.project_name=grpo trainer.experiment_name=qwen3 trainer.nnodes=1
        trainer.n_gpus_per_node=8 trainer.device=npu trainer.total_epochs=15 trainer.val_before_train=False
        trainer.test_freq=-1 trainer.save_freq=-1 trainer.default_local_dir=checkpoints
        global_profiler.tool=npu global_profiler.steps=null global_profiler.save_path=profiles
        @actor.profiler.enable=True @actor.profiler.ranks=[0] @actor.profiler.all_ranks=False
        @actor.profiler.tool_config.npu.discrete=True @actor.profiler.tool_config.npu.contents=[npu,cpu]
        @actor.profiler.tool_config.npu.level=level0 @actor.profiler.tool_config.npu.analysis=True
        @rollout.profiler.enable=True @rollout.profiler.ranks=[0] @rollout.profiler.all_ranks=False
    """,
}
