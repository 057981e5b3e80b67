"""What verl has and truestep lacks. Each such key is refused by name, unless its value switches the feature off."""

from typing import Any

from truestep.compat.verl.ignored import patterns
from truestep.compat.verl.keys import (
    ACTOR,
    ANY_TEACHER,
    DISTILL,
    MEGATRON_OPTIONS,
    MODEL,
    MULTI_TURN,
    OPTIM,
    REF,
    ROLLOUT,
)

OPTIMIZER = "the optimizer is always AdamW. Remove it"
OTHER_LOOPS = "of verl's agent loops, only tool_agent is translated. Give a program as a recipe's environment.agent"

_SERVERS = (ROLLOUT, f"{ANY_TEACHER}.inference")


class Lack:
    def __init__(self, names: dict[str, str], reason: str, *off: Any) -> None:
        """`reason` has the remedy. Null and an empty mapping switch it off, as do the values in `off`, or false."""
        self.keys, self.reason = patterns(names), reason
        self.off: tuple[Any, ...] = (None, {}, *(off or [False]))


_LACKS = (
    Lack({ACTOR: "*.dynamic_context_parallel"}, "sequences are always split alike. Set it to False"),
    Lack(
        dict.fromkeys(MEGATRON_OPTIONS, "moe_*capacity* moe_token_drop* moe_input_jitter_eps moe_router_force_*"),
        "every token reaches the experts that its router chose. Remove it",
    ),
    Lack(
        {f"{ACTOR}.fsdp_config.turbo_config": "distributed.tensor_parallel_size module_patches"},
        "FSDP-Turbo's layouts and patches are not supported. Remove it",
        1,
    ),
    Lack(
        dict.fromkeys(_SERVERS, "pipeline_model_parallel_size"),
        "servers are split by tensor_model_parallel_size only. Use that",
        1,
    ),
    Lack(
        {"actor_rollout_ref": "hybrid_engine", "trainer": "v1.trainer_mode"},
        "verl's asynchronous trainers are not supported. Remove it; a recipe has sampler.max_staleness for overlap",
        True,
        "sync",
    ),
    Lack({ROLLOUT: "nnodes"}, "the sampler shares the trainer's nodes. Remove it; a recipe has sampler.nodes"),
    Lack(
        {"reward": "sandbox_fusion.url reward_manager.source"},
        "rewards are plain functions here. Wrap it in reward.custom_reward_function.path",
        "register",
    ),
    Lack({f"{ROLLOUT}.agent": "agent_loop_* custom_async_server"}, OTHER_LOOPS),
    Lack(
        {MULTI_TURN: "interaction_config_path"},
        "verl has dropped its interactions. Give a simulated user as a recipe's environment.respond",
    ),
    Lack(
        {ACTOR: "*qat.enable", ROLLOUT: "quantization"},
        "the sampler has the trainer's own weights. Remove it; for a base in 4 bits, a recipe has model.quantize",
    ),
    Lack({MODEL: "mtp.enable"}, "multi-token prediction is not supported. Remove it"),
    Lack({MODEL: "lora.type lora.dropout lora.exclude_modules"}, "adapters are plain LoRA. Remove it", "lora", 0, []),
    Lack(
        {MODEL: "lora_adapter_path lora.adapter_path"},
        f"an adapter cannot be trained further. Give it as {MODEL}.path, which merges it and starts a new one",
    ),
    Lack(
        {
            MODEL: "hf_config_path tokenizer_path custom_chat_template external_lib",
            "data": "tokenizer",
            ACTOR: "*.override_mcore_model_config veomni.load_checkpoint_path",
        },
        f"the config, tokenizer, template and weights come from {MODEL}.path. Save the changed ones in that folder",
    ),
    Lack({REF: "model.path"}, "the KL's reference is always the starting model. Remove it"),
    Lack(
        {"data": "custom_cls.path sampler.class_path datagen.path", "trainer": "v1.sampler.custom_sampler"},
        "verl's classes for data are not supported. Write the rows that it would give to a parquet file",
    ),
    Lack({"data": "train_max_samples"}, "all rows of the files are trained on. Write a smaller file", -1, 0),
    Lack({ROLLOUT: "ignore_eos"}, "a completion always ends at its end token. Remove it"),
    Lack({ROLLOUT: "do_sample"}, "greedy completions have no gradient. Remove it", True),
    Lack({"algorithm": "use_pf_ppo"}, "resampling by reward is not supported. Remove it"),
    Lack({DISTILL: "policy_loss_mode"}, "distillation takes the vanilla policy loss only. Remove it", "vanilla"),
    Lack({OPTIM: "use_layer_wise_distributed_optimizer"}, OPTIMIZER),
    Lack({OPTIM: "lr_warmup_init lr_start"}, "the warm-up always starts from 0. Remove it"),
    Lack({OPTIM: "num_cycles"}, "a cosine schedule is always half a cycle. Remove it", 0.5),
    Lack({OPTIM: "lr_decay_ratio zero_indexed_step"}, "the schedule cannot be shifted. Remove it", 1),
    Lack({OPTIM: "weight_decay_incr_style"}, "weight decay is constant. Remove it", "constant"),
    Lack({"trainer": "val_only"}, "write the recipe to a file with --print, and run `truestep eval` on that"),
    Lack({"trainer": "default_hdfs_dir"}, "checkpoints are only written to trainer.default_local_dir. Remove it"),
    Lack({"skip": "*.enable"}, "rollouts are never cached or repeated. Remove it"),
)


def lack_of(key: str) -> Lack | None:
    return next((lack for lack in _LACKS if lack.keys.fullmatch(key)), None)
