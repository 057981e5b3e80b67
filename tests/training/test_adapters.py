"""Adapters of other trainers, and several stages as one adapter. The reference is peft's own forward."""

import json
import shutil

import naive
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from truestep import UserError
from truestep.models.config import ModelConfig
from truestep.models.loading import build_without_weights, load_module
from truestep.models.stacking import Stack
from truestep.training.export import as_plain_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.tensor([[9, 8, 7, 200, 261]])


def trained(module, folder=None, **settings):
    model = peft.get_peft_model(module, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
    if folder:
        model.save_pretrained(folder)
    return model


def merged(adapter, into):
    return as_plain_model(ModelConfig(path=str(adapter), lora={}), lambda: into).path


def assert_same_logits(actual, expected, ids=IDS):
    assert torch.allclose(actual(input_ids=ids).logits, expected(input_ids=ids).logits, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "added", "settings", "stacks"),
    [
        ("llama", 2, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ("qwen2", 2, {"trainable_token_indices": [262, 263]}, False),
        ("qwen2", 0, {"modules_to_save": ["lm_head"]}, False),  # which is tied in the base
        ("llama", 0, {"use_dora": True}, False),
        ("llama", 0, {"init_lora_weights": "pissa"}, False),  # which changes the base
        ("qwen2", 0, {"target_modules": ["embed_tokens", "lm_head"], "use_rslora": True}, True),
    ],
)
def test_an_adapter_is_merged_as_peft_computes_it(tmp_path, family, added, settings, stacks):
    module = naive.load(tiny.save_model(tmp_path / "base", family))
    module.resize_token_embeddings(262 + added, mean_resizing=False)
    expected = trained(module, tmp_path / "adapter", **settings)
    tokenizer = tiny.make_tokenizer("{{ 'own' }}", filler=added)
    tokenizer.save_pretrained(tmp_path / "adapter", save_jinja_files=False)
    shutil.copy(tmp_path / "base/config.json", tmp_path / "adapter")  # as some trainers leave it

    start = merged(tmp_path / "adapter", tmp_path / "start")
    assert_same_logits(naive.load(start), expected, IDS + added)
    assert transformers.AutoTokenizer.from_pretrained(start).chat_template == "{{ 'own' }}"
    assert bool(Stack.read(tmp_path / "start")) == stacks


def test_a_base_that_holds_an_adapter_is_refused(tiny_llama, tmp_path):
    """As a repository on the hub may, where nothing else would look for one."""
    trained(naive.load(tiny_llama), shutil.copytree(tiny_llama, tmp_path / "both"))
    with pytest.raises(UserError, match="holds an adapter"):
        load_module(ModelConfig(path=str(tmp_path / "both")), torch.float32)


def test_added_tokens_without_an_embedding_are_named(tiny_llama, tmp_path, caplog):
    trained(naive.load(tiny_llama), tmp_path)
    tiny.make_tokenizer(filler=2).save_pretrained(tmp_path)
    merged(tmp_path, tmp_path / "start")
    assert "adds 2 token(s), from w0 on, but holds no embedding" in caplog.text


def test_an_adapter_for_the_text_model_is_applied_to_the_model_that_sees(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
    text = tiny.FAMILIES["qwen3_5_text"] | {"vocab_size": 262, "rope_parameters": rope, "initializer_range": 0.2}
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "num_position_embeddings": 4}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=tower | {"out_hidden_size": 32})
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    expected = trained(module, tmp_path / "adapter", target_modules=r"model\.layers\..*(q|down)_proj|lm_head")
    assert_same_logits(naive.load(merged(tmp_path / "adapter", tmp_path / "start")), expected)


@pytest.mark.parametrize(
    ("rename", "settings", "said"),
    [
        (lambda key: key.replace("layers.1", "layers.7"), {}, r"no place: .*layers\.7\.self_attn\.q_proj.* and 1 more"),
        (lambda key: None if "layers.1" in key else key, {}, r"lacks weights .*layers\.1\.self_attn\.q_proj"),
        (str, {"r": 3}, "does not fit .*size mismatch"),
        (str, {"base_model_name_or_path": "/gone/base"}, "The base of the adapter .*/gone/base"),
    ],
)
def test_an_adapter_that_fits_only_in_part_is_refused(tiny_llama, tmp_path, rename, settings, said):
    trained(naive.load(tiny_llama), tmp_path)
    weights, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    save_file({rename(key): x.clone() for key, x in load_file(weights).items() if rename(key)}, weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(UserError, match=said):
        merged(tmp_path, tmp_path / "start")


@pytest.mark.parametrize(
    ("family", "stages"),
    [
        ("qwen2", [{"use_rslora": True}, {"target_modules": ["lm_head", "embed_tokens"]}, {"r": 3, "lora_alpha": 1}]),
        ("qwen3_moe", [{"target_modules": ["down_proj"], "r": 3}, {"target_modules": "all-linear"}]),
    ],
)
def test_stages_of_any_rank_and_targets_are_one_adapter(tmp_path, family, stages):
    base = tiny.save_model(tmp_path / "base", family)
    module, stack = naive.load(base), Stack(base, None)
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.clone())  # or merging would change both
    module.config.tie_word_embeddings = False
    for settings in stages:
        adapter = trained(module, **settings)
        stack = stack.with_stage(module)
        adapter.merge_and_unload()
    stack.export(build_without_weights(ModelConfig(path=base)), tmp_path / "out", torch.float32)
    out = peft.PeftModel.from_pretrained(naive.load(base), tmp_path / "out", strict_adapter_check="error")
    assert_same_logits(out, module)
