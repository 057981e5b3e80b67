"""verl's keys for what a run is given: the `model`, `data`, `rewards` and `eval` sections."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from truestep.compat.ledger import RecipeKeys
from truestep.compat.verl.arguments import Arguments
from truestep.compat.verl.keys import ACTOR, KEYS, MODEL, REWARD_MODEL, ROLLOUT
from truestep.compat.verl.objective import max_new_tokens, uses_rewards

_DTYPES = {"bfloat16": "auto", "bf16": "auto", "float32": "fp32", "fp32": "fp32", "float16": "fp16", "fp16": "fp16"}
_COLUMNS = {"prompt": "data.prompt_key", "images": "data.image_key", "data_source": "data.reward_fn_key"}
_IN_MEGATRONS_LAYERS = {
    "linear_qkv": "q_proj k_proj v_proj",
    "linear_proj": "o_proj",
    "linear_fc1": "gate_proj up_proj",
    "linear_fc2": "down_proj",
    "linear_q_proj": "q_proj",
    "linear_q_down_proj": "q_a_proj",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "linear_kv_up_proj": "kv_b_proj",
}
_WHOLE_TOWER = re.compile(r"\.\*(visual|vision_tower|vision_model)\.\*")


def model(verl: Arguments, backend: str) -> RecipeKeys:
    is_megatron = backend in ("megatron", "mindspeed")
    dtype = f"{ACTOR}.{backend}.dtype" if is_megatron else f"{ACTOR}.fsdp_config.mixed_precision.param_dtype"
    if verl[dtype] not in _DTYPES:
        verl.refuse(dtype, "computation is in bfloat16, float16 or float32. Use one of those")
    section = {
        "path": verl[f"{MODEL}.path"],
        "dtype": _DTYPES.get(verl[dtype]),
        "trust_remote_code": trusts_remote_code(verl),
        "processor_kwargs": verl.mapping("data.mm_processor_kwargs"),
        "override_config": _overrides(verl),
        "freeze_vision": verl[f"{ACTOR}.freeze_vision_tower"],
    }
    if section["freeze_vision"]:
        verl.notice(f"{ACTOR}.freeze_vision_tower", "applied as in earlier releases of verl; later ones do not read it")
    adapter = lora(verl, MODEL, backend)
    if adapter and not is_megatron and (excluded := verl[f"{MODEL}.exclude_modules"]):
        section["freeze_vision"] = True
        if not isinstance(excluded, str) or not _WHOLE_TOWER.fullmatch(excluded):
            reason = "only the vision tower can be left out, as '.*visual.*'. List the others in target_modules"
            verl.refuse(f"{MODEL}.exclude_modules", reason)
    return section | {"lora": adapter}


def lora(verl: Arguments, owner: str, backend: str) -> RecipeKeys | None:
    is_megatron, of_peft, of_megatron = backend in ("megatron", "mindspeed"), f"{owner}.lora_rank", f"{owner}.lora.rank"
    own, other = (of_megatron, of_peft) if is_megatron else (of_peft, of_megatron)
    if verl[other] and not verl[own]:
        verl.refuse(other, f"verl's {backend} engine does not read it, and would train all weights. Use {own}")
    if not (rank := verl[own]):
        return None
    if is_megatron:
        return _megatron_lora(verl, owner)
    return {"rank": rank, "alpha": verl[f"{owner}.lora_alpha"], "targets": verl[f"{owner}.target_modules"]}


def _overrides(verl: Arguments) -> RecipeKeys:
    """Scripts for Megatron nest them."""
    entries = verl.mapping(key := f"{MODEL}.override_config")
    if (entries.pop("moe_config", None) or {}).get("freeze_moe_router"):
        verl.refuse(f"{key}.moe_config.freeze_moe_router", "routers are trained with the rest. Set it to False")
    return entries.get("model_config", entries) or {}


def _megatron_lora(verl: Arguments, owner: str) -> RecipeKeys:
    named = verl[key := f"{owner}.lora.target_modules"]
    if unknown := [name for name in named if name not in _IN_MEGATRONS_LAYERS]:
        verl.refuse(key, f"{unknown[0]} is not translated. Use {', '.join(_IN_MEGATRONS_LAYERS)}")
    verl.notice(key, "q, k, v, gate and up each get an adapter of their own, as in peft, where verl's are fused")
    targets = [target for name in named for target in _IN_MEGATRONS_LAYERS.get(name, "").split()]
    return {"rank": verl[f"{owner}.lora.rank"], "alpha": verl[f"{owner}.lora.alpha"], "targets": targets}


def trusts_remote_code(verl: Arguments) -> bool:
    return any(
        [verl[f"{MODEL}.trust_remote_code"], verl["data.trust_remote_code"], verl["critic.model.trust_remote_code"]]
    )


def data(verl: Arguments) -> RecipeKeys:
    held_out = verl["data.val_files"] or None
    if "data.val_files" not in verl and not os.path.exists(os.path.expanduser(str(held_out))):
        held_out = None
        verl.notice("data.val_files", "there is no such file, so nothing is evaluated")
    _refuse_other_media(verl)
    return {
        "train": verl["data.train_files"],
        "eval": held_out,
        "columns": {ours: verl[key] for ours, key in _COLUMNS.items() if verl[key] not in (None, KEYS[key].default)},
        "template_kwargs": verl.mapping("data.apply_chat_template_kwargs"),
        "shuffle": verl["data.shuffle"],
        "max_prompt_tokens": _max_prompt_tokens(verl),
    }


def training_rows(verl: Arguments) -> int | None:
    """Before long prompts are dropped. None unless every file is there, and is parquet."""
    counts = [file.metadata.num_rows if file else None for file in parquet_files(verl["data.train_files"])]
    return None if None in counts else sum(filter(None, counts))


def rewards(verl: Arguments) -> list[RecipeKeys]:
    manager, function = "reward.reward_manager.name", "reward.custom_reward_function"
    if verl[manager] not in ("naive", "dapo", "prime"):
        verl.refuse(manager, "a reward is called once for each sample, and gives one score. Use naive or dapo")
    if verl[f"{REWARD_MODEL}.enable"]:
        return [_reward_model(verl, is_generative=bool(verl[f"{function}.path"]))]
    if not (path := verl[f"{function}.path"]):
        if uses_rewards(verl):
            verl.notices.append(
                "Rewards follow data_source, as in verl. Outside GSM8K, answers are compared by math-verify, "
                "so single verdicts can differ from verl's."
            )
        return [{"fn": "by_data_source"}]
    place = path.removeprefix("pkg://").replace("/", ".") if path.startswith("pkg://") else path.removeprefix("file://")
    name, settings = verl[f"{function}.name"], verl.mapping(f"{function}.reward_kwargs")
    return [{"fn": f"{place}:{name}", "kwargs": settings, "form": "verl"}]


def _reward_model(verl: Arguments, is_generative: bool) -> RecipeKeys:
    """verl takes the last logit."""
    if is_generative:
        reason = "no server is started for a reward function to call. Start one, and give it to a recipe as a judge"
        verl.refuse(f"{REWARD_MODEL}.enable", reason)
    if not (path := verl[key := f"{REWARD_MODEL}.model_path"]):
        verl.refuse(key, "the reward model needs it. Set it")
    verl.notice(key, "each rank holds a copy of the reward model, where verl serves it")
    return {"model": path, "label": -1, "trust_remote_code": trusts_remote_code(verl)}


def evaluation(verl: Arguments) -> RecipeKeys:
    sampling, limit = f"{ROLLOUT}.val_kwargs", "data.val_max_samples"
    section = {
        "every": max(0, verl["trainer.test_freq"]),
        "samples": verl[f"{sampling}.n"],
        "temperature": verl[f"{sampling}.temperature"],
    }
    for name in ("top_k", "top_p") if section["temperature"] else ():
        if max(0, verl[f"{sampling}.{name}"]) != max(0, trained := verl[f"{ROLLOUT}.{name}"]):
            verl.notice(f"{sampling}.{name}", f"evaluation samples with the {name} of training, {trained}")
    if (verl[limit] or 0) > 0:
        section["max_rows"] = verl[limit]
        verl.notice(limit, "these are the first rows, where verl draws them at random")
    return section


def _max_prompt_tokens(verl: Arguments) -> int:
    limit, filters = verl["data.max_prompt_length"], verl["data.filter_overlong_prompts"]
    if cut := verl.given(f"{ROLLOUT}.prompt_length"):
        limit, filters = (limit, True) if filters and limit <= cut else (cut, False)
    if not filters:
        difference = f"prompts over {limit} tokens are dropped and counted, where verl cuts them"
        verl.notice(f"{ROLLOUT}.prompt_length" if cut else "data.filter_overlong_prompts", difference)
    for key in (f"{ROLLOUT}.max_model_len", f"{ROLLOUT}.engine_kwargs.vllm.max_model_len"):
        if (verl[key] or limit + max_new_tokens(verl)) < limit + max_new_tokens(verl):
            verl.notice(key, f"not applied: every completion may have {max_new_tokens(verl)} tokens")
    return limit


def _refuse_other_media(verl: Arguments) -> None:
    """These come from the rows alone, so no key would give them away."""
    media = [verl["data.video_key"], verl["data.audio_key"]]
    for key in ("data.train_files", "data.val_files"):
        for file in filter(None, parquet_files(verl[key])):
            for column in filter(file.schema_arrow.names.__contains__, media):
                batches = file.iter_batches(batch_size=64, columns=[column])
                if any(cell for rows in batches for cell in rows[0].to_pylist()):
                    verl.refuse(
                        key, f"rows use the column '{column}', but video and audio are not supported. Remove those"
                    )


def parquet_files(paths: str | list[str] | None) -> Iterator[Any]:
    """None for a file that cannot be opened. The run's own reader says why."""
    for path in map(os.path.expanduser, [paths] if isinstance(paths, str) else paths or []):
        file = None
        if os.path.isfile(path):
            import pyarrow.parquet

            with contextlib.suppress(OSError, pyarrow.ArrowException):
                file = pyarrow.parquet.ParquetFile(path)
        yield file
