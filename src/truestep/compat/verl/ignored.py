"""The keys of verl that do not decide what is learnt, by the reason for which they can be ignored."""

import re
from collections.abc import Mapping
from fnmatch import translate

from truestep.compat.verl.keys import (
    ACTOR,
    ANY_TEACHER,
    DISTILL,
    MEGATRON_OPTIONS,
    MODEL,
    OPTIM,
    REF,
    REWARD_MODEL,
    ROLLOUT,
)


def patterns(names: Mapping[str, str]) -> re.Pattern[str]:
    """From sections, each with the shell patterns of its keys. A pattern also covers all keys below it."""
    keys = [f"{section}.{name}".lstrip(".") for section, listed in names.items() for name in listed.split()]
    return re.compile("|".join(translate(key + below) for key in keys for below in ("", ".*")))


_ENGINE = """
    strategy param_offload optimizer_offload grad_offload seed full_determinism use_torch_compile use_remove_padding
    entropy_checkpointing entropy_from_logits_* pad_to_length* forward_prefetch fsdp_size
"""
_MEGATRON = f"""
    {_ENGINE} use_mbridge vanilla_mbridge use_distributed_optimizer use_megatron_fsdp override_ddp_config
    virtual_pipeline_model_parallel_size pad_bshd_to_minibatch_max dist_ckpt_* distrib_optim_* max_seqlen_per_dp_cp_rank
    expert_tensor_parallel_size
"""
_KERNELS = """
    recompute_* *_fusion use_fused_* use_flash_attn attention_backend overlap_* sequence_parallel persist_layer_norm
    use_distributed_optimizer deallocate_pipeline_outputs account_for_*_in_pipeline_split context_parallel_algo
    micro_batch_size seq_length context_parallel_size moe_grouped_gemm moe_enable_deepep moe_token_dispatcher_type
    moe_router_dtype moe_flex_dispatcher_backend moe_shared_expert_overlap moe_layer_recompute
"""
_ARCHITECTURE = """
    spec num_query_groups group_query_attention normalization swiglu qk_layernorm disable_bias_linear
    position_embedding_type use_rotary_position_embeddings use_mcore_models
"""
_SERVER = """
    dtype free_cache_engine enable_chunked_prefill enable_prefix_caching cudagraph_capture_sizes load_format
    disable_log_stats skip_tokenizer_init limit_images engine_kwargs.sglang engine_kwargs.trtllm
"""

_INTERNALS = {
    "": "hydra.run hydra.output_subdir hydra.verbose hydra.searchpath ray_kwargs transfer_queue",
    "actor_rollout_ref": "nccl_timeout",
    "data": """
        use_shm return_* dataloader_num_workers filter_overlong_prompts_workers gen_batch_size val_batch_size
        validation_shuffle image_patch_size tool_config_path function_tool_path need_tools_kwargs
    """,
    "algorithm.filter_groups": "max_num_gen_batches max_inflight_gen_batches",
    "reward": "num_workers",
    REWARD_MODEL: "rollout n_gpus_per_node nnodes enable_resource_pool",
    "critic": """
        use_dynamic_bsz *micro_batch_size* *max_token_len_per_gpu checkpoint profiler nccl_timeout rollout_n
        data_loader_seed optim.total_training_steps model.use_* model.enable_* model.fused_kernel_options
        model.override_config.*attn_implementation optim.override_optimizer_config.*offload*
        optim.override_optimizer_config.overlap_* optim.override_optimizer_config.use_precision_aware_optimizer
    """,
    "trainer": """
        balance_batch device esi_redundant_time del_local_ckpt_after_load ray_wait_register_center_timeout use_v1
        use_legacy_worker_impl v1.sampler.max_off_policy_* v1.sampler.sync_refill_failed_groups
    """,
    MODEL: """
        use_shm enable_gradient_checkpointing enable_activation_offload use_remove_padding use_liger use_fused_kernels
        fused_kernel_options tiled_mlp lora.merge override_config.attn_implementation
        override_config._attn_implementation
    """,
    ACTOR: """
        use_dynamic_bsz ppo_micro_batch_size* ppo_max_token_len_per_gpu use_torch_compile use_prefix_grouper
        use_fused_kernels use_remove_padding entropy_checkpointing entropy_from_logits_* pad_to_length checkpoint
        model_engine optim.total_training_steps optim.use_checkpoint_opt_param_scheduler
    """,
    f"{ACTOR}.fsdp_config": f"{_ENGINE} wrap_policy reshard_after_forward use_orig_params dtype turbo_config",
    f"{ACTOR}.veomni": f"""
        {_ENGINE} *_implementation enable_full_shard enable_reentrant init_device ckpt_manager activation_gpu_limit
        basic_modules force_use_huggingface mixed_precision
    """,
    f"{ACTOR}.megatron": _MEGATRON,
    f"{ACTOR}.mindspeed": _MEGATRON,
    **dict.fromkeys(MEGATRON_OPTIONS, _KERNELS),
    f"{OPTIM}.override_optimizer_config": "*offload_fraction overlap_cpu_optimizer_d2h_h2d foreach fused",
    ROLLOUT: f"""
        {_SERVER} mode log_prob_* checkpoint_engine layered_summon multi_stage_wake_up scheduling_policy logprobs_mode
        full_determinism disaggregation agent.num_workers n_gpus_per_node moe_tensor_parallel_size
    """,
    f"{ANY_TEACHER}.inference": f"{_SERVER} max_model_len prompt_length response_length temperature",
    DISTILL: "use_chunked_topk chunked_topk_chunk_size",
}

NO_EFFECT = "they have no effect with the other settings"
_IGNORED = {
    "they only tune verl's internals": _INTERNALS,
    "the run folder has its own metrics and samples": {
        "": "global_profiler actor_rollout_ref.*.profiler trainer.*profile*",
        "trainer": "log_val_generations rollout_data_dir validation_data_dir",
        "reward.reward_kwargs": "overlong_buffer_cfg.log",
        ACTOR: "calculate_entropy calculate_sum_pi_squared",
        ROLLOUT: "trace prometheus moe_load_balance_metrics_interval",
    },
    "master weights, gradients and optimizer state are always fp32": {
        f"{ACTOR}.fsdp_config": "model_dtype mixed_precision.reduce_dtype mixed_precision.buffer_dtype",
        OPTIM: "use_precision_aware_optimizer main_grads_dtype exp_avg_dtype exp_avg_sq_dtype",
        f"{OPTIM}.override_optimizer_config": "use_precision_aware_optimizer main_grads_dtype exp_avg*_dtype",
    },
    "the reference is the starting model, laid out as the actor is": {
        REF: """
            strategy log_prob_* use_torch_compile entropy_* pad_to_length ulysses_sequence_parallel_size
            fsdp_config megatron mindspeed veomni
        """
    },
    "the critic is laid out as the actor is": {
        "critic": "strategy ulysses_sequence_parallel_size fsdp megatron mindspeed veomni model.fsdp_config"
    },
    f"the weights and the architecture come from {MODEL}.path": {
        **dict.fromkeys(MEGATRON_OPTIONS, _ARCHITECTURE),
        **{f"{ACTOR}.{engine}": "use_dist_checkpointing dist_checkpointing_*" for engine in ("megatron", "mindspeed")},
    },
    "evaluation always runs before the first step": {"trainer": "val_before_train"},
    "mini-batches are whole groups, in the order sampled": {ACTOR: "shuffle", "critic": "shuffle"},
    "verl's trainer does not read them either": {
        "data": "truncation",
        f"{ACTOR}.policy_loss": "tau_pos tau_neg",
        ROLLOUT: "over_sample_rate repetition_penalty val_kwargs.do_sample",
    },
    NO_EFFECT: {
        "": "critic skip reward.reward_model reward.sandbox_fusion reward.reward_manager.module",
        "algorithm": "kl_ctrl pf_ppo gdpo_reward_*",
        "data": "custom_cls.name",
        "trainer": "max_critic_ckpt_to_keep resume_from_path v1.colocate_async v1.separate_async",
        MODEL: "lora mtp",
        ACTOR: "*qat *router_replay data_loader_seed",
        f"{ACTOR}.policy_loss": "clip_cov_* kl_cov_ratio ppo_kl_coef dro_beta",
        OPTIM: "muon_* lr_wsd_*",
        ROLLOUT: "multi_turn quantization_config_file",
    },
}
_REASONS = {reason: patterns(keys) for reason, keys in _IGNORED.items()}


def reason_to_ignore(key: str) -> str | None:
    return next((reason for reason, keys in _REASONS.items() if keys.fullmatch(key)), None)
