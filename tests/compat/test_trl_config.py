"""Every field of TRL's `GRPOConfig` is there with its default, and is translated, ignored with a reason, or refused."""

import dataclasses
import os
import re
import sys
from pathlib import Path

import pytest
import trl

import truestep.trl
from truestep import UserError
from truestep.compat.trl import fields, translate
from truestep.trl import GRPOConfig


def translated(config=None, **given):
    return translate.translate(config or GRPOConfig(**given), [], None)


def test_it_has_trls_fields_with_trls_defaults():
    theirs = {field.name: field.default for field in dataclasses.fields(trl.GRPOConfig)}
    assert {field.name: field.default for field in dataclasses.fields(GRPOConfig)}.items() >= theirs.items()
    for given in ({}, {"generation_batch_size": 32, "loss_type": "cispo"}, {"steps_per_generation": 3, "fp16": True}):
        ours, theirs = (kind(use_cpu=True, **given).to_dict() for kind in (GRPOConfig, trl.GRPOConfig))
        unused = ("pad_to_multiple_of", "activation_checkpointing")
        assert [name for name, value in theirs.items() if ours[name] != value and name not in unused] == []


def test_each_field_has_one_fate_and_each_that_is_applied_is_read():
    source = "".join(file.read_text() for file in Path(fields.__file__).parent.glob("*.py") if file.stem != "fields")
    unread = [name for name in fields._OF_OUR_STEP.split() if not re.search(rf"(config|args)\.{name}\b", source)]
    account = translate.Fields(config := GRPOConfig())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(translate, "Fields", lambda _: account)
        translated(config)
    read = account._read | {"generation_batch_size", "steps_per_generation"}
    assert {field.name for field in dataclasses.fields(config)} - read - {*fields.IGNORED, *fields.REFUSED} == set()
    assert not unread and not fields.APPLIED & {*fields.IGNORED, *fields.REFUSED}


def test_trls_parser_fills_it_and_a_scripts_subclass():
    from truestep.trl import TrlParser

    @dataclasses.dataclass
    class Mine(GRPOConfig):
        system_prompt: str | None = None

    words = "--system_prompt Hi --warmup_ratio 0.1 --top_k 5 --bf16 --reward_weights 1 2 --overwrite_output_dir true"
    (config,) = TrlParser(Mine).parse_args_and_config([*words.split(), "--generation_kwargs", '{"top_p": 0.5}'])
    result = translated(config)
    assert (config.get_warmup_steps(25), config.reward_weights) == (3, [1, 2])
    assert (result.recipe.rollout.top_k, result.recipe.rollout.top_p) == (5, 0.5)
    assert list(result.ignored.values()) == [["overwrite_output_dir"]] and "system_prompt" not in str(result.notices)


def test_fields_are_read_late():
    config = GRPOConfig(num_generations=4)
    config.gradient_accumulation_steps, config.temperature, config.use_liger_kernel, config.temprature = 3, 0.5, True, 2
    result = translated(config)
    assert (result.recipe.rollout.prompts_per_step, result.recipe.rollout.temperature) == (6, 0.5)
    assert (config.generation_batch_size, config.steps_per_generation, config.use_liger_kernel) == (24, 3, False)
    assert "use_liger_kernel" in str(result.ignored) and "Did you mean 'temperature'?" in result.notices[0]
    assert translated(dataclasses.replace(config, beta=0.1)).recipe.rollout == result.recipe.rollout


def test_unsloths_settings_hold():
    @dataclasses.dataclass
    class SamplingParams:
        min_p: float = 0.0
        top_k: int = 0
        max_tokens: int = 16
        stop: list | None = None

    sampling = SamplingParams(min_p=0.1, top_k=-1, stop=["</s>"])
    result = translated(per_device_train_batch_size=1, num_generations=4, vllm_sampling_params=sampling)
    rollout = result.recipe.rollout
    assert (rollout.prompts_per_step, rollout.min_p, rollout.stop, rollout.max_new_tokens) == (1, 0.1, ["</s>"], 512)
    assert "per_device_train_batch_size=1: raised to 4" in result.notices[0]


def test_accelerates_sharding_is_set_aside_and_said_to_be(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    result = translated(config := GRPOConfig(fsdp=True))
    assert not (config.deepspeed_plugin or config.fsdp) and os.environ["ACCELERATE_USE_DEEPSPEED"] == "false"
    assert [sorted(keys) for keys in result.ignored.values()] == [["deepspeed", "fsdp"]]
    assert "not sharded" in result.notices[0]


def test_one_message_names_all_that_is_refused():
    refused = {"repetition_penalty": 1.1, "neftune_noise_alpha": 5, "loss_type": "DAPO2", "sync_ref_model": True}
    refused |= {"generation_kwargs": {"num_beams": 2}, "truestep_overrides": ["steps=3"], "generation_batch_size": 12}
    with pytest.raises(UserError) as raised:
        translated(**refused)
    assert sorted(re.findall(r"^  (\w+)=", str(raised.value), re.M)) == sorted(refused)


@pytest.mark.parametrize(
    "given",
    [{"num_generations": 1}, {"top_p": 2}, {"temperature": 0}, {"max_completion_length": None}, {"num_iterations": 0}],
)
def test_a_wrong_value_is_named(given):
    with pytest.raises(UserError, match=next(iter(given))):
        translated(**given)


def test_trls_other_names_need_trl_and_its_other_trainers_are_not_passed_off_as_ours(monkeypatch):
    with pytest.raises(ImportError, match="Import SFTTrainer from trl"):
        _ = truestep.trl.SFTTrainer
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ImportError, match="pip install trl"):
        _ = truestep.trl.ModelConfig
