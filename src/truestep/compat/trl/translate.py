"""From a `GRPOConfig` to the sections of a recipe that sampling and the engine read, with an account of every field."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from truestep.compat.ledger import Ledger, RecipeKeys
from truestep.compat.trl.config import GRPOConfig
from truestep.compat.trl.fields import APPLIED, IGNORED, REFUSED
from truestep.compat.trl.objective import LOSS_TYPES
from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.recipes.load import load_recipe
from truestep.recipes.recipe import Recipe

OVERRIDABLE = (
    *("model.dtype", "model.compile", "rollout.replay", "rollout.replay_routes", "sampler.max_rows"),
    *("engine.tokens_per_pass", "engine.gradient_checkpointing", "log.max_samples", "log.supports"),
    *("environment.format", "environment.examples", "environment.max_reply_characters"),
)
_CHOICES = {
    "loss_type": LOSS_TYPES,
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}
_SAMPLING = {
    **{key: key for key in ("temperature", "top_k", "top_p", "min_p", "max_new_tokens", "stop")},
    **{"max_tokens": "max_new_tokens", "stop_strings": "stop", "eos_token_id": "stop_ids"},
    "stop_token_ids": "stop_ids",
}
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_tokens": 0}
_AS_IT_IS = _PENALTIES | {"do_sample": True, "use_cache": True, "include_stop_str_in_output": True}
_NO_MATTER = ("pad_token_id", "bos_token_id", "seed", "cache_implementation")


class Fields(Ledger):
    """Indexing gives a field's value, and counts the field as translated."""

    def __init__(self, config: GRPOConfig) -> None:
        ours = {field.name for field in fields(GRPOConfig)}
        of_script = {field.name for field in fields(config)} - ours
        super().__init__("settings of TRL", {k: v for k, v in config.given().items() if k not in of_script})
        self._config, self._ours, self._read = config, ours, set(APPLIED)

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return getattr(self._config, key)

    def given(self, key: str) -> Any:
        """None if the script leaves the field alone."""
        return self[key] if key in self._given else None

    def _spelt(self, key: str) -> str:
        return f"{key}={self._given.get(key, getattr(self._config, key))!r:.200}"

    def _reason_to_ignore(self, key: str) -> str | None:
        if key in REFUSED and self._given[key] not in (REFUSED[key][0], None):
            self.refuse(key, REFUSED[key][1])
        elif key not in self._ours:
            self.notices.append(f"{key} is ignored, as TRL has no such field.{did_you_mean(key, sorted(self._ours))}")
        elif key not in (*REFUSED, *IGNORED):
            self.notice(key, "truestep does not know this field of transformers, and leaves it to its Trainer")
        return IGNORED.get(key)


@dataclass(frozen=True)
class Translation:
    recipe: Recipe
    notices: list[str]
    ignored: dict[str, list[str]]


def translate(config: GRPOConfig, tools: Sequence[Callable[..., Any]], factory: Any) -> Translation:
    """Raises a `UserError` that names every field which asks for what truestep lacks."""
    trl = Fields(config)
    config.fill_in()
    if config.evaluation_strategy not in (None, config.eval_strategy):
        trl.refuse("evaluation_strategy", "only the constructor reads this name. Set eval_strategy")
    for key, choices in _CHOICES.items():
        if trl[key] not in choices:
            trl.refuse(key, f"use one of {', '.join(choices)}")
    if config.sync_ref_model and not config.beta:
        trl.refuse("sync_ref_model", "there is no reference while beta is 0. Set beta, or remove it")
    rollout = _batches(trl, config) | _sampling(trl)
    sections = {
        "model": {"dtype": _dtype(trl)},
        "data": {"template_kwargs": trl["chat_template_kwargs"] or {}, "chat_template": bool(tools or factory)},
        "rollout": rollout,
        "environment": _environment(trl, tools, factory, rollout["max_new_tokens"]),
        "seed": config.seed,
        "output": str(config.output_dir),
    }
    if trl["max_prompt_length"] and (tools or factory):
        trl.notice("max_prompt_length", "an episode's prompt is not cut")
    overrides, ignored = _overrides(trl), trl.settle()
    config.set_aside()
    try:
        recipe = load_recipe(sections, overrides)
    except UserError as error:
        raise UserError(f"The settings of TRL translate to a mistake in {error}") from None
    return Translation(recipe, trl.notices + _differences(trl, recipe), ignored)


def _batches(trl: Fields, config: GRPOConfig) -> RecipeKeys:
    """Also brings the sizes that follow from the others up to date, as a script may have changed those."""
    counts = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_iterations", "num_generations")
    if wrong := [key for key in counts if type(trl[key]) is not int or trl[key] < 1 + (key == "num_generations")]:
        for key in wrong:
            trl.refuse(key, "give a whole number: 2 or more for num_generations, and else 1 or more")
        return {}
    size, steps = (trl.given(key) for key in ("generation_batch_size", "steps_per_generation"))
    samples, each, processes = config.num_generations, config.per_device_train_batch_size, config.world_size
    if size and (size % (each * processes) or size % samples or steps not in (None, size // (each * processes))):
        trl.refuse(
            "generation_batch_size",
            f"it must be a multiple of num_generations ({samples}), and steps_per_generation times the "
            f"{each * processes} completions of all processes' batches. Correct it, or remove it",
        )
    steps = steps or (size or 0) // (each * processes) or config.gradient_accumulation_steps
    if not size and each * processes * steps % samples:
        each = math.ceil(each / samples) * samples
        trl.notice("per_device_train_batch_size", f"raised to {each}, so that a round of sampling holds whole groups")
    size = each * processes * steps
    config.settle(per_device_train_batch_size=each, steps_per_generation=steps, generation_batch_size=size)
    return {"prompts_per_step": max(1, size // samples), "samples_per_prompt": samples}


def _sampling(trl: Fields) -> RecipeKeys:
    keys = {key: trl[key] for key in ("temperature", "top_k", "top_p", "min_p")}
    keys["max_new_tokens"] = trl["max_completion_length"]
    for field in ("vllm_sampling_params", "generation_kwargs"):
        given = trl[field] or {}
        if not isinstance(given, Mapping):  # vLLM's own class, whose defaults are no wishes
            default = type(given)()
            named = (*_SAMPLING, *_PENALTIES)
            given = {k: getattr(given, k) for k in named if getattr(given, k, None) != getattr(default, k, None)}
        keys |= {_SAMPLING[key]: value for key, value in given.items() if key in _SAMPLING}
        if odd := [k for k, value in given.items() if k not in (*_SAMPLING, *_NO_MATTER) and _AS_IT_IS.get(k) != value]:
            trl.refuse(field, f"the sampler has no {', '.join(odd)}. Keep to {', '.join(_SAMPLING)}")
    if keys["max_new_tokens"] is None:
        trl.refuse("max_completion_length", "give the most tokens that a completion may have")
    if isinstance(keys.get("stop_ids"), int):
        keys["stop_ids"] = [keys["stop_ids"]]
    return {key: value for key, value in keys.items() if value is not None or key == "max_new_tokens"}


def _dtype(trl: Fields) -> str:
    """`auto` is settled once the model is known."""
    if trl["bf16"] and trl["fp16"] and "bf16" in trl:
        trl.notice("bf16", "fp16 is set too, and holds")
    return "fp16" if trl["fp16"] else "auto"


def _environment(trl: Fields, tools: Sequence[Callable[..., Any]], factory: Any, max_tokens: int) -> RecipeKeys:
    iterations = trl["max_tool_calling_iterations"]
    keys = {"tools": list(tools), "factory": factory, "in_process": True, "schedule": "fixed"}
    limits = {"max_turns": max_tokens if iterations is None else iterations + 1, "max_tokens": max_tokens}
    return keys | limits | {"max_reply_characters": sys.maxsize}


def _overrides(trl: Fields) -> list[str]:
    words = trl["truestep_overrides"] or []
    words = [words] if isinstance(words, str) else list(words)
    if any(str(word).partition("=")[0].strip() not in OVERRIDABLE for word in words):
        trl.refuse("truestep_overrides", f"give KEY=VALUE words, for {', '.join(OVERRIDABLE)}")
    return words


def _differences(trl: Fields, recipe: Recipe) -> list[str]:
    notices = []
    if recipe.rollout.truncates and recipe.rollout.replay:
        notices.append(
            "top_k, top_p, min_p: the trainer normalises over the ids that each token was drawn from, as TRL does only "
            "with vLLM. For its bias without vLLM, set truestep_overrides=['rollout.replay=false']."
        )
    if "deepspeed" in trl or "fsdp" in trl:
        notices.append("The model is not sharded. If it does not fit one device, use `truestep train` with a recipe.")
    if trl["use_vllm"] and trl["vllm_mode"] == "server":
        notices.append("vllm_mode='server': that server is not used, so its devices are free for more processes.")
    return notices
