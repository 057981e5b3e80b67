"""verl's keys for sampling and for the loss: the `rollout` and `algorithm` sections."""

import math

from truestep.algorithms.config import KL_ALIASES
from truestep.compat.ledger import RecipeKeys
from truestep.compat.verl.arguments import Arguments
from truestep.compat.verl.keys import ACTOR, CORRECTION, DISTILL, OVERLONG, REPLAY_MODES, REWARD_MODEL, ROLLOUT

RESAMPLE_ATTEMPTS = 20
_VERL_DUAL_CLIP = 3.0  # of distillation's policy gradient, for which verl has no key
_LOSSES = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo", "sapo": "sapo"}
_ADVANTAGES = {
    "gae": ("gae", True),
    "grpo": ("grpo", False),
    "grpo_vectorized": ("grpo", False),
    "rloo": ("leave_one_out", False),
    "rloo_vectorized": ("leave_one_out", False),
    "reinforce_plus_plus": ("reward", True),
    "reinforce_plus_plus_baseline": ("centered", True),
}
_LOSS_MODE, _AGGREGATION = f"{ACTOR}.policy_loss.loss_mode", f"{ACTOR}.loss_agg_mode"


def rollout(verl: Arguments) -> RecipeKeys:
    section = {
        "prompts_per_step": verl["data.train_batch_size"],
        "samples_per_prompt": verl[f"{ROLLOUT}.n"],
        "max_new_tokens": max_new_tokens(verl),
        **{name: verl[f"{ROLLOUT}.{name}"] for name in ("temperature", "top_k", "top_p")},
    }
    if section["top_k"] > 0 or section["top_p"] < 1:
        section["replay"] = False
        verl.notice(
            f"{ROLLOUT}.top_k" if section["top_k"] > 0 else f"{ROLLOUT}.top_p",
            "as in verl, the trainer normalises over the whole vocabulary, which is not what was sampled from. "
            "For mask replay, write the recipe to a file with --print and set rollout.replay: true",
        )
    if "R2" in [verl[key] for key in REPLAY_MODES]:
        verl.notices.append("Routes are replayed from the sampler, as in verl's R3, and not from an earlier pass (R2).")
    verl[f"{ROLLOUT}.enable_rollout_routing_replay"]  # read, since replay is on wherever it can be
    return section


def max_new_tokens(verl: Arguments) -> int:
    return verl.given(f"{ROLLOUT}.response_length") or verl["data.max_response_length"]


def algorithm(verl: Arguments) -> RecipeKeys:
    section = _distillation(verl) if verl["distillation.enabled"] else _policy(verl)
    if uses_rewards(verl) or section["policy_gradient"]:
        section |= _rollout_correction(verl, section)
    else:
        section |= _rejection(verl)
    return section | _updates(verl) | _router_losses(verl)


def _router_losses(verl: Arguments) -> RecipeKeys:
    owner = f"{ACTOR}.megatron.override_transformer_config"
    kind, aux = verl[f"{owner}.moe_router_load_balancing_type"] or "none", verl[key := f"{owner}.moe_aux_loss_coeff"]
    if aux and kind == "none":
        verl.notice(
            key, "as in verl, it has no effect until moe_router_load_balancing_type is seq_aux_loss or aux_loss"
        )
    elif aux and kind == "aux_loss":
        verl.notice(key, "the load is balanced in each sequence, where verl balances it in each micro-batch")
    if verl[bias := f"{owner}.moe_router_bias_update_rate"] or verl[bias := f"{owner}.moe_router_enable_expert_bias"]:
        verl.notice(bias, "a router's bias is used as the checkpoint has it, and is not moved at each step")
    return {
        "router_aux_coef": (kind != "none" and aux) or 0.0,
        "router_z_coef": verl[f"{owner}.moe_z_loss_coeff"] or 0.0,
    }


def uses_rewards(verl: Arguments) -> bool:
    return not verl["distillation.enabled"] or verl[f"{DISTILL}.use_task_rewards"]


def _policy(verl: Arguments) -> RecipeKeys:
    if not (loss := _LOSSES.get(verl[_LOSS_MODE])):
        verl.refuse(_LOSS_MODE, f"this loss is not built in. Use {', '.join(_LOSSES)}, or a recipe's algorithm.loss")
    section = {"loss": loss, **_advantage(verl), **_regularisers(verl), **_dynamic_sampling(verl), **_overlong(verl)}
    section |= _kl_in_reward(verl)
    if loss == "sapo":
        section |= {"tau_positive": verl[f"{ACTOR}.tau_pos"], "tau_negative": verl[f"{ACTOR}.tau_neg"]}
    else:
        section |= _clipping(verl, ACTOR)
    section["dual_clip"] = verl[f"{ACTOR}.clip_ratio_c"] if loss == "ppo" else None
    if loss in ("gspo", "sapo"):
        section["aggregation"] = "seq-mean-token-mean"
        if (section["kl_coef"] or section["entropy_coef"]) and verl[_AGGREGATION] != "seq-mean-token-mean":
            reason = f"verl would apply it to the KL and entropy terms, but not to {loss}. Use seq-mean-token-mean"
            verl.refuse(_AGGREGATION, reason)
    else:
        section["aggregation"] = _aggregation(verl)
    return {"name": _name(section), **section}


def _name(section: RecipeKeys) -> str:
    """Only a label, since every key for which a name has a default is spelt out."""
    if section["advantage"] == "gae":
        return "ppo"
    if section["loss"] not in ("ppo", None):
        return section["loss"]
    if section["whiten"]:
        return "reinforce_pp"
    if section["resample_attempts"] or section["overlong_penalty"]:
        return "dapo"
    return {"centered": "dr_grpo", "leave_one_out": "rloo"}.get(section["advantage"], "grpo")


def _advantage(verl: Arguments) -> RecipeKeys:
    key = "algorithm.adv_estimator"
    estimator = verl[key]
    if estimator not in _ADVANTAGES:
        other = f"this estimator is not built in. Use {', '.join(_ADVANTAGES)}, or a recipe's algorithm.advantage"
        verl.refuse(key, other)
    if estimator == "gae":
        return {"advantage": "gae", "whiten": True, "gamma": verl["algorithm.gamma"], "lam": verl["algorithm.lam"]}
    advantage, whiten = _ADVANTAGES.get(estimator, ("reward", False))
    if advantage == "grpo" and not verl["algorithm.norm_adv_by_std_in_grpo"]:
        advantage = "centered"
    if advantage != "reward" and verl[f"{ROLLOUT}.n"] == 1 and estimator != "rloo_vectorized":
        advantage = "reward"
        verl.notice(f"{ROLLOUT}.n", "as in verl, a lone sample has no baseline, so its advantage is its reward")
        if _kl_in_reward(verl):
            difference = "a token bears the penalties from itself on, where verl gives each the sample's sum"
            verl.notice("algorithm.use_kl_in_reward", difference)
    if estimator == "reinforce_plus_plus" and verl["algorithm.gamma"] != 1:
        verl.refuse("algorithm.gamma", "rewards are not discounted over tokens. Set it to 1")
    return {"advantage": advantage, "whiten": whiten}


def _kl_in_reward(verl: Arguments) -> RecipeKeys:
    if not (verl["algorithm.use_kl_in_reward"] and (coef := verl["algorithm.kl_ctrl.kl_coef"])):
        return {}
    name = verl["algorithm.kl_penalty"].rstrip("+")  # a reward has no gradient
    section = {"reward_kl_coef": coef, "reward_kl_estimator": KL_ALIASES.get(name, name)}
    if verl["algorithm.kl_ctrl.type"] == "fixed":
        return section
    target, horizon = verl["algorithm.kl_ctrl.target_kl"], verl["algorithm.kl_ctrl.horizon"]
    return section | {"reward_kl_target": target, "reward_kl_horizon": horizon}


def _regularisers(verl: Arguments) -> RecipeKeys:
    section = {"kl_coef": 0.0, "entropy_coef": verl[f"{ACTOR}.entropy_coeff"]}
    if not verl[f"{ACTOR}.use_kl_loss"]:
        return section
    name, plus, _ = verl[f"{ACTOR}.kl_loss_type"].partition("+")
    return section | {"kl_coef": verl[f"{ACTOR}.kl_loss_coef"], "kl_estimator": KL_ALIASES.get(name, name) + plus}


def _clipping(verl: Arguments, owner: str) -> RecipeKeys:
    bounds = {side: verl[f"{owner}.clip_ratio_{side}"] for side in ("low", "high")}
    return {f"clip_{side}": verl[f"{owner}.clip_ratio"] if bound is None else bound for side, bound in bounds.items()}


def _aggregation(verl: Arguments) -> str:
    mode, key = verl[_AGGREGATION], f"{ACTOR}.loss_scale_factor"
    if mode != "seq-mean-token-sum-norm":
        return mode
    factor, limit = verl[key], max_new_tokens(verl)
    if factor is None:
        verl.notice(
            key, f"the loss is divided by the response limit, {limit}, where verl takes each micro-batch's width"
        )
    elif factor == 1:
        return "seq-mean-token-sum"
    elif factor != limit:
        verl.refuse(key, f"the loss can only be divided by the response limit. Set it to {limit}")
    return mode


def _dynamic_sampling(verl: Arguments) -> RecipeKeys:
    switch, metric = "algorithm.filter_groups.enable", "algorithm.filter_groups.metric"
    if not verl[switch]:
        return {"resample_attempts": 0}
    if verl[metric] not in (None, "acc", "score", "reward", "seq_reward"):
        verl.refuse(metric, "groups can only be filtered by their reward. Use score")
    verl.notice(
        switch,
        "groups are compared by their reward, before any length penalty. After "
        f"{RESAMPLE_ATTEMPTS} refills a step trains on what it has, where verl goes on sampling",
    )
    return {"resample_attempts": RESAMPLE_ATTEMPTS}


def _overlong(verl: Arguments) -> RecipeKeys:
    if verl["reward.reward_manager.name"] != "dapo" or not verl[f"{OVERLONG}.enable"] or verl[f"{REWARD_MODEL}.enable"]:
        return {"overlong_penalty": 0.0}
    end = verl["reward.reward_kwargs.max_resp_len"]
    length, factor = verl[f"{OVERLONG}.len"], verl[f"{OVERLONG}.penalty_factor"]
    if None in (end, length, factor) or not 0 < length <= end:
        reason = "it needs reward.reward_kwargs.max_resp_len, a len from 1 to that, and a penalty_factor. Give them"
        verl.refuse(f"{OVERLONG}.enable", reason)
        return {"overlong_penalty": 0.0}
    # verl's ramp ends at max_resp_len and ours at the response limit: keep its start and its slope.
    buffer = max_new_tokens(verl) - (end - length)
    if buffer <= 0:
        return {"overlong_penalty": 0.0}
    return {"overlong_penalty": factor * buffer / length, "overlong_buffer": buffer}


def _distillation(verl: Arguments) -> RecipeKeys:
    mode, floor = verl[f"{DISTILL}.loss_mode"], f"{DISTILL}.log_prob_min_clamp"
    section = {
        "name": "distill",
        "loss": KL_ALIASES.get(mode, mode),
        "policy_gradient": verl[f"{DISTILL}.use_policy_gradient"],
        "min_logprob": verl[floor],
        "max_loss": verl[f"{DISTILL}.loss_max_clamp"],
        "aggregation": _aggregation(verl),
    }
    if mode != "forward_kl_topk" and section["min_logprob"] is not None:
        verl.notice(
            floor,
            f"it floors both log-probs of {mode}, as in verl's Ascend recipes. Unpatched, verl applies it to "
            "forward_kl_topk alone; for that objective set it to null",
        )
    if section["policy_gradient"]:
        section |= _clipping(verl, DISTILL) | {"dual_clip": _VERL_DUAL_CLIP}
    elif section["loss"] == "k1":
        verl.refuse(f"{DISTILL}.loss_mode", "its gradient ignores the teacher. Set use_policy_gradient=True, or use k3")
    return section | _task_loss(verl, section) if uses_rewards(verl) else section


def _task_loss(verl: Arguments, distillation: RecipeKeys) -> RecipeKeys:
    """The loss on the reward, which verl adds to distillation's."""
    clipping = _clipping(verl, ACTOR) | {"dual_clip": verl[f"{ACTOR}.clip_ratio_c"]}
    conflicts = {
        f"{ACTOR}.policy_loss.loss_mode=vanilla": verl[_LOSS_MODE] != "vanilla",
        "algorithm.filter_groups.enable=False": verl["algorithm.filter_groups.enable"],
        "an algorithm.adv_estimator without a critic, such as grpo": verl["algorithm.adv_estimator"] == "gae",
        "algorithm.use_kl_in_reward=False": _kl_in_reward(verl),
        f"{OVERLONG}.enable=False": _overlong(verl)["overlong_penalty"],
        f"the same clip ratios in {ACTOR} and {DISTILL}, and clip_ratio_c=3": (
            distillation["policy_gradient"] and any(distillation[key] != value for key, value in clipping.items())
        ),
    }
    if needs := [setting for setting, conflict in conflicts.items() if conflict]:
        verl.refuse(f"{DISTILL}.use_task_rewards", f"beside distillation, a task's loss needs {' and '.join(needs)}")
    coefficients = {"reward_coef": 1.0, "distill_coef": verl[f"{DISTILL}.distillation_loss_coef"]}
    return coefficients | clipping | _advantage(verl) | _regularisers(verl)


def _rollout_correction(verl: Arguments, section: RecipeKeys) -> RecipeKeys:
    rejection = _rejection(verl) if verl[f"{ROLLOUT}.calculate_log_probs"] else {}
    if verl[f"{CORRECTION}.bypass_mode"]:
        if rejection:
            verl.refuse(
                f"{CORRECTION}.rollout_rs", "with bypass_mode, verl rejects anew at each update. Use one of them"
            )
        if verl[f"{CORRECTION}.loss_type"] != "ppo_clip":
            verl.refuse(f"{CORRECTION}.loss_type", "only ppo_clip is supported. Use that")
        if section["loss"] in ("gspo", "cispo", "sapo"):
            reason = f"verl's two trainers disagree on whether it replaces {section['loss']}. Use one or the other"
            verl.refuse(f"{CORRECTION}.bypass_mode", reason)
        return {"old_logprobs": "sampler"}
    if not verl[f"{ROLLOUT}.calculate_log_probs"] or not (level := verl[f"{CORRECTION}.rollout_is"]):
        return rejection
    if section["name"] == "distill" and not section["policy_gradient"]:
        reason = "the weights would also multiply the direct distillation loss, unlike in verl. Remove it"
        verl.refuse(f"{CORRECTION}.rollout_is", reason)
    weights = {"importance_weights": level, "importance_normalize": verl[f"{CORRECTION}.rollout_is_batch_normalize"]}
    return weights | _importance_bounds(verl) | rejection


def _rejection(verl: Arguments) -> RecipeKeys:
    if not (names := verl[f"{CORRECTION}.rollout_rs"]):
        return {}
    key, kinds = f"{CORRECTION}.rollout_rs_threshold", list(dict.fromkeys(names.replace(",", " ").split()))
    try:
        limits = [[float(bound) for bound in limit.split("_", 1)] for limit in (verl[key] or "").split(",")]
        pairs = list(zip(kinds, limits * len(kinds) if len(limits) == 1 else limits, strict=True))
    except ValueError:
        verl.refuse(key, "write a number or a band such as 0.5_2.0, once or for each entry of rollout_rs")
        return {}
    return {"reject": {kind: limit if limit[1:] else limit[0] for kind, limit in pairs}}


def _importance_bounds(verl: Arguments) -> RecipeKeys:
    key = f"{CORRECTION}.rollout_is_threshold"
    try:
        bounds = [float(part) for part in str(verl[key]).split("_", 1)]
    except ValueError:
        verl.refuse(key, "write a number, or a band such as 0.5_2.0")
        return {}
    return {"importance_band": bounds} if len(bounds) == 2 else {"importance_cap": bounds[0]}


def _updates(verl: Arguments) -> RecipeKeys:
    key, prompts = f"{ACTOR}.ppo_mini_batch_size", verl["data.train_batch_size"]
    updates = math.ceil(prompts / verl[key])
    if updates > 1 and prompts % verl[key]:
        verl.notice(key, f"it does not divide the {prompts} prompts, which are dealt evenly to {updates} updates")
    return {"updates_per_step": updates, "epochs_per_step": verl[f"{ACTOR}.ppo_epochs"]}
