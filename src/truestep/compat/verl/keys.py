"""The keys of verl that a translation reads, each with its type and the default of verl's YAML files."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from truestep.algorithms.config import Aggregation, KlEstimator

MODEL, ACTOR, ROLLOUT, REF = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "rollout", "ref"))
OPTIM, CORRECTION = f"{ACTOR}.optim", "algorithm.rollout_correction"
TEACHERS, DISTILL = "distillation.teacher_models", "distillation.distillation_loss"
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
REWARD_MODEL = "reward.reward_model"
MULTI_TURN, AGENT_LOOP = f"{ROLLOUT}.multi_turn", f"{ROLLOUT}.agent.default_agent_loop"
ANY_TEACHER = f"{TEACHERS}.teacher_model"
"""The default teacher, whose keys stand for those of every named one."""
REPLAY_MODES = [f"{ACTOR}{engine}.router_replay.mode" for engine in ("", ".megatron", ".veomni")]

Files = str | list[str] | None


class Key(NamedTuple):
    kind: Any
    default: Any = None


def _under(prefix: str, /, **keys: Key) -> dict[str, Key]:
    return {f"{prefix}.{name}": key for name, key in keys.items()}


_LAYOUT = {
    "tensor_model_parallel_size": Key(PositiveInt, 1),
    "pipeline_model_parallel_size": Key(PositiveInt, 1),
    "context_parallel_size": Key(PositiveInt, 1),
    "expert_model_parallel_size": Key(PositiveInt, 1),
    "sequence_parallel": Key(bool, True),
    "dtype": Key(str, "bfloat16"),
}
_OF_A_MODEL = {
    "trust_remote_code": Key(bool, False),
    "lora_rank": Key(NonNegativeInt, 0),
    "lora_alpha": Key(PositiveFloat, 16),
    "target_modules": Key(str | list[str], "all-linear"),
    "lora.rank": Key(NonNegativeInt, 0),
    "lora.alpha": Key(PositiveFloat, 32),
    "lora.target_modules": Key(list[str], ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]),
}
_SERVER = {
    "name": Key(str),
    "tensor_model_parallel_size": Key(PositiveInt, 2),
    "data_parallel_size": Key(PositiveInt, 1),
    "expert_parallel_size": Key(PositiveInt, 1),
    "gpu_memory_utilization": Key(Annotated[float, Field(gt=0, le=1)], 0.5),
    "enforce_eager": Key(bool, False),
    "max_num_seqs": Key(PositiveInt),
    "max_num_batched_tokens": Key(PositiveInt),
}

KEYS: dict[str, Key] = {
    "--config-name": Key(str, "ppo_trainer"),
    "--config-path": Key(str, "config"),
    "model_engine": Key(str, "dp"),
    **_under(
        "data",
        train_files=Key(Files, "~/data/rlhf/gsm8k/train.parquet"),
        val_files=Key(Files, "~/data/rlhf/gsm8k/test.parquet"),
        val_max_samples=Key(int | None, -1),
        train_batch_size=Key(PositiveInt, 1024),
        max_prompt_length=Key(PositiveInt, 512),
        max_response_length=Key(PositiveInt, 512),
        filter_overlong_prompts=Key(bool, False),
        shuffle=Key(bool, True),
        seed=Key(NonNegativeInt | None),
        prompt_key=Key(str, "prompt"),
        image_key=Key(str | None, "images"),
        video_key=Key(str | None, "videos"),
        audio_key=Key(str | None, "audios"),
        reward_fn_key=Key(str, "data_source"),
        trust_remote_code=Key(bool, False),
    ),
    **_under(
        "algorithm",
        adv_estimator=Key(str, "gae"),
        norm_adv_by_std_in_grpo=Key(bool, True),
        gamma=Key(float, 1.0),
        lam=Key(float, 1.0),
        kl_penalty=Key(KlEstimator | Literal["kl+", "mse+", "low_var_kl+"], "kl"),
        use_kl_in_reward=Key(bool, False),
    ),
    **_under(
        "algorithm.kl_ctrl",
        type=Key(Literal["fixed", "adaptive"], "fixed"),
        kl_coef=Key(NonNegativeFloat, 0.001),
        target_kl=Key(PositiveFloat, 0.1),
        horizon=Key(PositiveInt, 10000),
    ),
    **_under("algorithm.filter_groups", enable=Key(bool, False), metric=Key(str | None)),
    **_under(
        CORRECTION,
        rollout_is=Key(Literal["token", "sequence"] | None),
        rollout_is_threshold=Key(PositiveFloat | str, 2.0),
        rollout_is_batch_normalize=Key(bool, False),
        rollout_rs=Key(str | None),
        rollout_rs_threshold=Key(str | None),
        bypass_mode=Key(bool, False),
        loss_type=Key(str, "ppo_clip"),
    ),
    **_under(
        MODEL,
        path=Key(str, "~/models/deepseek-llm-7b-chat"),
        **_OF_A_MODEL,
        exclude_modules=Key(str | list[str] | None),
    ),
    **_under("critic.model", path=Key(str | None), **_OF_A_MODEL),
    **_under("critic", enable=Key(bool | None), cliprange_value=Key(PositiveFloat, 0.5)),
    "critic.optim.lr": Key(NonNegativeFloat, 1e-5),
    **_under(REWARD_MODEL, enable=Key(bool, False), model_path=Key(str | None)),
    **_under(
        ACTOR,
        ulysses_sequence_parallel_size=Key(PositiveInt, 1),
        strategy=Key(str, "fsdp"),
        ppo_mini_batch_size=Key(PositiveInt, 256),
        ppo_epochs=Key(PositiveInt, 1),
        loss_agg_mode=Key(Aggregation, "token-mean"),
        loss_scale_factor=Key(PositiveFloat | None),
        clip_ratio=Key(NonNegativeFloat, 0.2),
        clip_ratio_low=Key(NonNegativeFloat | None, 0.2),
        clip_ratio_high=Key(NonNegativeFloat | None, 0.2),
        clip_ratio_c=Key(Annotated[float, Field(gt=1)], 3.0),
        tau_pos=Key(PositiveFloat, 1.0),
        tau_neg=Key(PositiveFloat, 1.05),
        entropy_coeff=Key(float, 0),
        use_kl_loss=Key(bool, False),
        kl_loss_coef=Key(NonNegativeFloat, 0.001),
        kl_loss_type=Key(KlEstimator | Literal["kl+", "mse+", "low_var_kl+"], "low_var_kl"),
        freeze_vision_tower=Key(bool, False),
        grad_clip=Key(NonNegativeFloat, 1.0),
    ),
    f"{ACTOR}.policy_loss.loss_mode": Key(str, "vanilla"),
    f"{ACTOR}.fsdp_config.offload_policy": Key(bool, False),
    f"{ACTOR}.fsdp_config.mixed_precision.param_dtype": Key(str, "bf16"),
    f"{ACTOR}.veomni.enable_fsdp_offload": Key(bool, False),
    f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": Key(PositiveInt, 1),
    f"{ACTOR}.fsdp_config.turbo_config.distributed.expert_parallel_size": Key(PositiveInt),
    **_under(f"{ACTOR}.veomni", ulysses_parallel_size=Key(PositiveInt, 1), expert_parallel_size=Key(PositiveInt, 1)),
    **{key: Key(Literal["disabled", "R2", "R3"], "disabled") for key in REPLAY_MODES},
    **_under(
        f"{ACTOR}.megatron.override_transformer_config",
        moe_router_load_balancing_type=Key(Literal["none", "aux_loss", "seq_aux_loss"]),
        moe_aux_loss_coeff=Key(NonNegativeFloat),
        moe_z_loss_coeff=Key(NonNegativeFloat | None),
        moe_router_enable_expert_bias=Key(bool),
        moe_router_bias_update_rate=Key(NonNegativeFloat),
    ),
    **_under(f"{ACTOR}.megatron", **_LAYOUT),
    **_under(f"{ACTOR}.mindspeed", **_LAYOUT),
    **_under(
        OPTIM,
        optimizer=Key(str, "AdamW"),
        optimizer_impl=Key(str, "torch.optim"),
        lr=Key(NonNegativeFloat, 1e-6),
        betas=Key(Annotated[list[float], Field(min_length=2, max_length=2)], [0.9, 0.999]),
        weight_decay=Key(NonNegativeFloat, 0.01),
        clip_grad=Key(NonNegativeFloat, 1.0),
        lr_warmup_steps=Key(int | None, -1),
        lr_warmup_steps_ratio=Key(NonNegativeFloat | None, 0.0),
        lr_scheduler_type=Key(Literal["constant", "linear", "cosine"], "constant"),
        warmup_style=Key(Literal["constant", "cosine"] | None),
        min_lr_ratio=Key(NonNegativeFloat | None, 0.0),
        lr_decay_style=Key(Literal["constant", "linear", "cosine"], "constant"),
        lr_decay_steps=Key(PositiveInt | None),
        min_lr=Key(NonNegativeFloat, 0.0),
        lr_min=Key(NonNegativeFloat, 0.0),
    ),
    **_under(
        f"{OPTIM}.override_optimizer_config",
        eps=Key(PositiveFloat),
        adam_eps=Key(PositiveFloat),
        adam_beta1=Key(float),
        adam_beta2=Key(float),
        optimizer_cpu_offload=Key(bool),
    ),
    **_under(
        ROLLOUT,
        **_SERVER,
        n=Key(PositiveInt, 1),
        temperature=Key(PositiveFloat, 1.0),
        top_k=Key(Annotated[int, Field(ge=-1)], -1),
        top_p=Key(Annotated[float, Field(gt=0, le=1)], 1),
        seed=Key(NonNegativeInt | None, 42),
        prompt_length=Key(PositiveInt),
        response_length=Key(PositiveInt),
        max_model_len=Key(PositiveInt | None),
        enable_rollout_routing_replay=Key(bool, False),
        calculate_log_probs=Key(bool, True),
    ),
    **_under(
        MULTI_TURN,
        enable=Key(bool, False),
        tool_config_path=Key(str | None),
        function_tool_path=Key(str | None),
        max_assistant_turns=Key(NonNegativeInt | None),
        max_user_turns=Key(NonNegativeInt | None),
        max_parallel_calls=Key(PositiveInt, 1),
        max_tool_response_length=Key(PositiveInt, 256),
        tool_response_truncate_side=Key(Literal["left", "middle", "right"], "middle"),
        format=Key(str, "hermes"),
    ),
    AGENT_LOOP: Key(str, "single_turn_agent"),
    f"{ROLLOUT}.engine_kwargs.vllm.max_model_len": Key(PositiveInt | None),
    **_under(
        f"{ROLLOUT}.val_kwargs",
        n=Key(PositiveInt, 1),
        temperature=Key(NonNegativeFloat, 0),
        top_k=Key(int, -1),
        top_p=Key(float, 1.0),
    ),
    **_under("reward.custom_reward_function", path=Key(str | None), name=Key(str, "compute_score")),
    "reward.reward_manager.name": Key(str, "naive"),
    "reward.reward_kwargs.max_resp_len": Key(PositiveInt | None),
    **_under(OVERLONG, enable=Key(bool), len=Key(int | None), penalty_factor=Key(NonNegativeFloat | None)),
    **_under(
        "distillation",
        enabled=Key(bool, False),
        teacher_key=Key(str, "data_source"),
        n_gpus_per_node=Key(NonNegativeInt, 8),
        nnodes=Key(NonNegativeInt, 0),
    ),
    **_under(
        DISTILL,
        loss_mode=Key(Literal["forward_kl_topk", "k1", "k2", "k3", "abs", "kl", "mse", "low_var_kl"], "k3"),
        topk=Key(PositiveInt | None, 32),
        use_policy_gradient=Key(bool, False),
        use_task_rewards=Key(bool, True),
        distillation_loss_coef=Key(NonNegativeFloat, 1.0),
        loss_max_clamp=Key(PositiveFloat | None),
        log_prob_min_clamp=Key(Annotated[float, Field(lt=0)] | None),
        clip_ratio=Key(NonNegativeFloat, 0.2),
        clip_ratio_low=Key(NonNegativeFloat | None, 0.2),
        clip_ratio_high=Key(NonNegativeFloat | None, 0.2),
    ),
    **_under(ANY_TEACHER, model_path=Key(str | None), key=Key(str | None), num_replicas=Key(NonNegativeInt, 0)),
    **_under(f"{ANY_TEACHER}.inference", **_SERVER | {"enforce_eager": Key(bool, True)}),
    **_under(
        "trainer",
        total_epochs=Key(PositiveInt, 30),
        total_training_steps=Key(PositiveInt | None),
        project_name=Key(str, "verl_examples"),
        experiment_name=Key(str, "gsm8k"),
        default_local_dir=Key(str, "checkpoints/${trainer.project_name}/${trainer.experiment_name}"),
        logger=Key(str | list[str] | None, ["console", "wandb"]),
        nnodes=Key(PositiveInt, 1),
        n_gpus_per_node=Key(PositiveInt, 8),
        critic_warmup=Key(NonNegativeInt, 0),
        save_freq=Key(int, -1),
        test_freq=Key(int, -1),
        resume_mode=Key(str, "auto"),
        max_actor_ckpt_to_keep=Key(NonNegativeInt | None),
    ),
    "ray_kwargs.ray_init.address": Key(str | None),
}

SHARED_WITH_THE_CRITIC = {
    **{f"critic.{name}": f"{ACTOR}.{name}" for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode")},
    **{
        f"critic.optim.{name}": f"{OPTIM}.{name}"
        for name in ("betas", "weight_decay", "clip_grad", "optimizer", "optimizer_impl")
    },
}
"""Its keys for what it has in common with the actor here, each with the actor's."""
KEYS |= {own: KEYS[actors] for own, actors in SHARED_WITH_THE_CRITIC.items()}
CRITICS_SCHEDULE = [
    f"critic.optim.{name}"
    for name in (
        "lr_warmup_steps",
        "lr_warmup_steps_ratio",
        "lr_scheduler_type",
        "lr_decay_style",
        "min_lr_ratio",
        "min_lr",
    )
]
KEYS |= {own: KEYS[own.replace("critic.optim", OPTIM)] for own in CRITICS_SCHEDULE}

MEGATRON_OPTIONS = (
    f"{ACTOR}.megatron.override_transformer_config",
    *(f"{ACTOR}.mindspeed.{name}" for name in ("override_transformer_config", "llm_kwargs", "mcore_kwargs")),
)
MAPPINGS = (
    "data.apply_chat_template_kwargs",
    "data.mm_processor_kwargs",
    f"{MODEL}.override_config",
    "reward.custom_reward_function.reward_kwargs",
    f"{ROLLOUT}.engine_kwargs.vllm",
    f"{ANY_TEACHER}.inference.engine_kwargs.vllm",
    *MEGATRON_OPTIONS,
)
"""Sections whose keys are the user's own, and are handed on whole."""

RENAMED = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.reward_loop_source": "reward.reward_manager.source",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.sandbox_fusion": "reward.sandbox_fusion",
    "reward_model.model.path": f"{REWARD_MODEL}.model_path",
    "reward_model": REWARD_MODEL,
    "critic.grad_clip": "critic.optim.clip_grad",
    "sandbox_fusion": "reward.sandbox_fusion",
    f"{OPTIM}.grad_clip": f"{OPTIM}.clip_grad",
}
"""The keys of earlier releases, and today's. The first that matches applies."""
