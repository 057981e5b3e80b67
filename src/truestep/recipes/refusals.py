"""Why a key or a value is not accepted, and what was probably meant."""

import re
from difflib import get_close_matches
from typing import Any

from truestep.config import Section
from truestep.recipes.recipe import Recipe
from truestep.recipes.schema import all_keys, choices, forms_of
from truestep.recipes.tree import Key, dotted
from truestep.rewards.config import KEY_REMEDY

_RESHAPES = (
    "it changes the odds among the tokens that stay, which a replayed mask cannot reproduce, so the trainer would "
    "differentiate another distribution than the one sampled. Remove it; shape sampling with temperature, top_k, "
    "top_p and min_p"
)
_OTHER_SAMPLING = "sampling is decided by temperature, top_k, top_p, min_p, stop and stop_ids alone. Remove it"
_QUANTISED = "for a frozen base in 4 bits, set model.quantize=nf4 beside model.lora"
_SGLANG = "SGLang is not supported. Use sampler.name=vllm or sampler.name=builtin"

_MOST_GUESSES = 3
_REFUSED_KEYS = {
    r"(repetition|presence|frequency|length|encoder_repetition)_penalty|(logit|sequence)_bias": _RESHAPES,
    r"logits?_(processors?|warpers?)|guidance_scale|num_beams|(use_)?beam_search|best_of|mirostat\w*": _RESHAPES,
    r"no_repeat_ngram_size|typical_p|(epsilon|eta)_cutoff|bad_words(_ids)?|suppress_tokens": _OTHER_SAMPLING,
    r"min_(new_)?tokens|guided_\w+|structured_outputs?|generation_(config|kwargs)|do_sample": _OTHER_SAMPLING,
    r"vf_coef": "the critic is a model of its own, so its loss needs no weight. Set critic.lr",
    r"reward_models?(_\w+)?": "a reward model is one of the rewards. Write rewards: [{model: PATH}]",
    r"quanti[sz]ation(_\w+)?|load_in_[48]bit|bnb_\w+|qlora": _QUANTISED,
    r"sglang": _SGLANG,
}
_REFUSED_VALUES = {
    r"algorithm\.name=gae": "that is ppo's advantage. Set algorithm.name=ppo",
    r"sampler\.name=sglang": _SGLANG,
    r"(model|teacher(\.\d+)?)\.dtype=(u?int[48]|[nf][fp]4|fp8|float8\w*|[48]bit)": _QUANTISED,
}
_NO_SUCH_CHOICE = {
    r"optimizer\.(type|optim|bits)": "set optimizer.name to adamw or adamw_8bit",
    r"rewards\.\d+\.((api_?)?key|authorization|headers|(\w+_)?token)": KEY_REMEDY,
    r"environment\.mcp\.\d+\.args": "give command as a list, with the program first",
    r"environment\.mcp\.\d+\.(type|transport)": "a command serves on stdio, and a url on HTTP. Remove it",
    r"(model|teacher(\.\d+)?)\.subfolder": "download that folder, and give it as path",
    r"(model|teacher(\.\d+)?)\.(branch|tag|commit)": "give it as revision",
}
_NAMES_ELSEWHERE = {
    "learning_rate": "optimizer.lr",
    "lr_scheduler_type": "optimizer.schedule",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "output_dir": "output",
    "save_steps": "checkpoint.every",
    "eval_steps": "eval.every",
    "batch_size": "rollout.prompts_per_step",
    "n": "rollout.samples_per_prompt",
    "num_generations": "rollout.samples_per_prompt",
    "group_size": "rollout.samples_per_prompt",
    "max_completion_length": "rollout.max_new_tokens",
    "max_prompt_length": "data.max_prompt_tokens",
    "model_name_or_path": "model.path",
    "r": "model.lora.rank",
    "lora_alpha": "model.lora.alpha",
    "target_modules": "model.lora.targets",
    "use_dora": "model.lora.dora",
    "use_rslora": "model.lora.rslora",
    "reward_funcs": "rewards",
    "value_model": "critic.path",
    "critic_warmup": "critic.warmup_steps",
    "cliprange_value": "critic.clip",
    "gae_lambda": "algorithm.lam",
    "use_kl_in_reward": "algorithm.reward_kl_coef",
    "mcp_servers": "environment.mcp",
    "mcpservers": "environment.mcp",
    "environment_factory": "environment.factory",
    "max_tool_calling_iterations": "environment.max_turns",
    "max_assistant_turns": "environment.max_turns",
    "multi_turn": "environment",
    "agent_loop": "environment.agent",
    "ulysses_sequence_parallel_size": "engine.context_parallel",
    "context_parallel_size": "engine.context_parallel",
    "expert_model_parallel_size": "engine.expert_parallel",
    "router_replay": "rollout.replay_routes",
}


def refused_value(key: Key, value: Any) -> str | None:
    setting = f"{dotted(key)}={value.lower()}" if isinstance(value, str) else ""
    reason = _lookup(_REFUSED_VALUES, setting)
    return reason and f"{dotted(key)} is {value}: {reason}."


def unknown_key(key: Key, section: type[Section], algorithm: str) -> str:
    """`section` lacks the last part of `key`."""
    name = key[-1].strip("-+ ").lower().replace("-", "_")
    if reason := _lookup(_REFUSED_KEYS, name):
        return f"{dotted(key)} is refused: {reason}."
    if reason := _lookup(_NO_SUCH_CHOICE, dotted((*key[:-1], name))):
        return f"{dotted(key)} is not a key: {reason}."
    if key[:-1] == ("algorithm",) and (owners := _algorithms_with(key[-1])):
        return (
            f"{dotted(key)} is not a key of {algorithm}, only of {', '.join(owners)}. Remove it, or replace the whole "
            f"section with a mapping: 'algorithm={{name: {algorithm}}}'."
        )
    if key[0] in ("sampler", "teacher") and (owner := _other_kind_with(key)):
        return f"{dotted(key)} is a key of {dotted((*key[:-1], 'name'))}={owner}. Set that, or remove it."
    if "." in name:
        return f"{dotted(key)} is not a key: dots are for overrides. Here, nest each part under the one before."
    if meant := _meant(name, key[:-1], section):
        return f"{dotted(key)} is not a key. Did you mean {' or '.join(meant)}?"
    return f"{dotted(key)} is not a key. The keys of {dotted(key[:-1])} are {', '.join(section.model_fields)}."


def _lookup(reasons: dict[str, str], text: str) -> str | None:
    return next((reason for pattern, reason in reasons.items() if re.fullmatch(pattern, text)), None)


def _algorithms_with(name: str) -> list[str]:
    sections = [form.kind.model_fields for form in forms_of(Recipe.model_fields["algorithm"])]
    return [owner for fields in sections if name in fields for owner in choices(forms_of(fields["name"]))]


def _other_kind_with(key: Key) -> str | None:
    forms = forms_of(Recipe.model_fields[key[0]])
    sections = [form.kind.model_fields for form in forms if form.is_section]
    return next((fields["name"].default for fields in sections if key[-1] in fields), None)


def _meant(name: str, parent: Key, section: type[Section]) -> list[str]:
    """The likeliest first: another spelling, the same name in another section, a near miss here, or anywhere."""
    if name in section.model_fields:
        return [dotted((*parent, name))]
    if name in _NAMES_ELSEWHERE:
        return [_NAMES_ELSEWHERE[name]]
    if name == "name" and (identity := {"path", "fn", "hub"} & set(section.model_fields)):
        return [dotted((*parent, identity.pop()))]
    keys = list(dict.fromkeys(all_keys(Recipe)))
    if 0 < len(elsewhere := [dotted(key) for key in keys if key[-1] == name]) <= _MOST_GUESSES:
        return elsewhere
    if near := get_close_matches(name, list(section.model_fields), n=1, cutoff=0.7):
        return [dotted((*parent, near[0]))]
    near = get_close_matches(name, [key[-1] for key in keys], n=1, cutoff=0.75)
    return [] if elsewhere else [dotted(key) for key in keys if key[-1] in near]
