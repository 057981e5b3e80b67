"""The fields of `GRPOConfig` by what becomes of them. Those that `translate` reads itself are in none of the tables."""

from typing import Any

_OF_THE_TRAINER = """
    output_dir num_train_epochs max_steps gradient_accumulation_steps seed full_determinism use_cpu no_cuda tf32
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio max_grad_norm weight_decay
    optim optim_args optim_target_modules adam_beta1 adam_beta2 adam_epsilon
    logging_strategy logging_steps logging_first_step log_on_each_node logging_nan_inf_filter log_level
    log_level_replica disable_tqdm skip_memory_metrics report_to run_name project
    trackio_space_id trackio_bucket_id trackio_static_space_id
    eval_strategy evaluation_strategy eval_steps eval_delay eval_on_start do_train do_eval do_predict
    save_only_model save_strategy save_steps save_on_each_node save_total_limit enable_jit_checkpoint
    load_best_model_at_end metric_for_best_model greater_is_better restore_callback_states_from_checkpoint
    push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
    ddp_backend ddp_timeout local_rank use_cache
"""
_OF_OUR_STEP = """
    model_init_kwargs trust_remote_code resume_from_checkpoint shuffle_dataset num_generations_eval
    per_device_eval_batch_size reward_weights mask_truncated_completions
    epsilon epsilon_high delta sapo_temperature_neg sapo_temperature_pos
    vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg off_policy_mask_threshold top_entropy_quantile
    beta use_bias_correction_kl sync_ref_model ref_model_mixup_alpha ref_model_sync_steps entropy_coef
    router_aux_loss_coef log_completions num_completions_to_print log_unique_prompts wandb_log_unique_prompts
"""
APPLIED = {*_OF_THE_TRAINER.split(), *_OF_OUR_STEP.split()}
"""As they are: by transformers' Trainer, or by the other files here."""

BUILT_IN_SAMPLER = "truestep's own sampler draws from the very weights that are trained, and the gap is measured"
_BY_REASON = {
    BUILT_IN_SAMPLER: """
        use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host vllm_server_port
        vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size
        vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_clip_max
        vllm_importance_sampling_clip_min vllm_importance_sampling_cap vllm_device vllm_dtype vllm_max_model_len
        vllm_enable_prefix_caching cache_implementation use_transformers_continuous_batching
        transformers_continuous_batching_config use_transformers_paged""",
    "truestep packs micro-batches by tokens, recomputes activations where memory needs it, and has its own kernels": """
        gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs
        torch_compile torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config use_liger_loss
        unsloth_num_chunks pad_to_multiple_of torch_empty_cache_steps auto_find_batch_size""",
    "dropout is always off, logits are always in fp32, and evaluation computes as training does": """
        disable_dropout cast_lm_head_to_fp32 bf16_full_eval fp16_full_eval""",
    "each process holds the whole model, and adds up its gradients with the others' once in a step": """
        deepspeed ds3_gather_for_generation fsdp fsdp_config parallelism_config accelerator_config
        ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph""",
    "a step reads its own rows, with all their columns, and a resume finds its place at once": """
        dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns
        ignore_data_skip""",
    "it changes nothing in TRL's GRPO either": """
        average_tokens_across_devices label_smoothing_factor label_names data_seed train_sampling_strategy
        group_by_length length_column_name prediction_loss_only eval_do_concat_batches eval_use_gather_object
        eval_accumulation_steps include_for_metrics batch_eval_metrics overwrite_output_dir save_safetensors
        entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target""",
    "transformers no longer has it; TensorBoard reads the variable TENSORBOARD_LOGGING_DIR": "logging_dir",
    "the log has num_tokens and the gap, and its tables hold only text": """
        include_num_input_tokens_seen debug log_multimodal""",
}
IGNORED = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}

SET_ASIDE: dict[str, Any] = {
    **dict.fromkeys(["deepspeed", "fsdp", "fsdp_config", "parallelism_config", "neftune_noise_alpha"]),
    **dict.fromkeys(["torch_compile_backend", "torch_compile_mode"]),
    **dict.fromkeys(["torch_compile", "use_liger_kernel", "auto_find_batch_size", "ignore_data_skip"], False),
    **dict.fromkeys(["bf16_full_eval", "fp16_full_eval"], False),
    "include_num_input_tokens_seen": "no",
    "debug": [],
}
"""The values that turn these off."""

_NO_GRAMMAR = "the sampler takes no grammar. Remove it, and reward the format"
REFUSED: dict[str, tuple[Any, str]] = {
    "repetition_penalty": (1, "the trainer could not differentiate what was sampled. Remove it, and reward variety"),
    "vllm_structured_outputs_regex": (None, _NO_GRAMMAR),
    "vllm_guided_decoding_regex": (None, _NO_GRAMMAR),
    "neftune_noise_alpha": (None, "its noise would set the trainer apart from the sampler. Remove it"),
    "use_adaptive_entropy": (False, "the bonus has no controller here. Remove it, and set entropy_coef"),
    "log_completions_hub_repo": (None, "samples are not uploaded. Remove it, and upload OUTPUT_DIR/completions"),
}
"""With the value that is accepted, and the reason."""

READ_AT_CONSTRUCTION = {"model_init_kwargs", "trust_remote_code", "report_to", "disable_tqdm", "use_cpu", "no_cuda"}
_OF_A_ROUND = """
    temperature top_k top_p min_p max_completion_length generation_kwargs vllm_sampling_params chat_template_kwargs
    max_tool_calling_iterations router_aux_loss_coef learning_rate bf16 fp16 truestep_overrides
"""
READ_AT_START = {*_OF_A_ROUND.split()}
