"""The MindSpeed-LLM engine: its options, and its calls into a stand-in that lies over the real megatron-core."""

import sys
from pathlib import Path

import contract
import forked
import pytest
import tiny
import torch
import transformers

from truestep import UserError
from truestep.engines.config import EngineConfig
from truestep.engines.mindspeed_llm.check import check_supported
from truestep.engines.mindspeed_llm.options import translate
from truestep.models.config import ModelConfig

QWEN3_8B = {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "vocab_size": 151936,
}
STAND_IN = {
    "torch_npu/__init__.py": "",
    "mindspeed/features_manager/__init__.py": "",
    "mindspeed_llm/__init__.py": "calls = []",
    "mindspeed_llm/tasks/megatron_adaptor_v2.py": """
import sys
from mindspeed_llm import calls
calls.append(("import", sys.argv[1:], [name for name in sys.modules if name.startswith("megatron.")]))
def repatch(options):
    global patched_for
    patched_for = options
    calls.append(("repatch", options["use_fused_swiglu"]))
""",
    "megatron/training/global_vars.py": """
from mindspeed_llm import calls
args = None
def unset_global_variables():
    global args
    args = None
def set_global_variables(given, build_tokenizer=True):
    global args
    assert args is None and not build_tokenizer
    args = given
    calls.append(("set_global_variables", args.rank, args.world_size))
""",
    "megatron/training/arguments.py": """
import argparse, dataclasses, sys, torch
from megatron.core.transformer import TransformerConfig
from mindspeed_llm import calls
from mindspeed_llm.tasks import megatron_adaptor_v2 as adaptor
def parse_args():
    calls.append(("parse_args", sys.argv[1:]))
    return argparse.Namespace(**dict.fromkeys(set(adaptor.patched_for) - {"use_fused_swiglue"}))
def validate_args(args):
    calls.append(("validate_args", args.use_fused_swiglu))
    assert not getattr(args, "use_ascend_coc", False), "no ascend coc"
def core_transformer_config_from_args(args):
    given = {f.name: getattr(args, f.name) for f in dataclasses.fields(TransformerConfig) if hasattr(args, f.name)}
    given |= {"layernorm_epsilon": args.norm_epsilon, "pipeline_dtype": torch.float32}
    return TransformerConfig(**given, gated_linear_unit=args.swiglu, activation_func=torch.nn.functional.silu)
""",
    "mindspeed_llm/tasks/models/spec/qwen3_spec.py": """
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.training.global_vars import args
from mindspeed_llm import calls
calls.append(("spec", args.qk_layernorm))
layer_spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=args.qk_layernorm)
""",
}


def architecture(family="qwen3", **sizes):
    return transformers.AutoConfig.for_model(family, **sizes or tiny.FAMILIES[family])


def engine(**settings):
    return EngineConfig(name="mindspeed_llm", **settings)


def test_options_come_from_the_models_config_and_the_layout():
    layout = engine(
        tensor_parallel=4, pipeline_parallel=2, options={"use_fused_rmsnorm": False, "use_ascend_mc2": True}
    )
    expected = {
        "num_layers": 36,
        "hidden_size": 4096,
        "ffn_hidden_size": 12288,
        "num_attention_heads": 32,
        "num_query_groups": 8,
        "group_query_attention": True,
        "kv_channels": 128,
        "norm_epsilon": 1e-6,
        "padded_vocab_size": 151936,
        "qk_layernorm": True,
        "add_qkv_bias": False,
        "untie_embeddings_and_output_weights": True,
        "tensor_model_parallel_size": 4,
        "pipeline_model_parallel_size": 2,
        "sequence_parallel": True,
        "bf16": True,
        "use_fused_rmsnorm": False,
        "use_ascend_mc2": True,
    }
    options = translate(architecture(**QWEN3_8B), layout, torch.bfloat16, tied=False)
    assert {name: options[name] for name in expected} == expected and "layernorm_epsilon" not in options


def test_no_default_is_made_for_qwen3_alone():
    options = translate(architecture("qwen2"), engine(), torch.float32, tied=True)
    assert options["add_qkv_bias"] and not options["qk_layernorm"] and not options["bf16"]
    assert not options["untie_embeddings_and_output_weights"] and not options["sequence_parallel"]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3", {}, "lacks CANN and torch_npu; a checkout of MindSpeed-LLM 26.*core_v0.12.1.*placeholders"),
        ("qwen3_moe", {}, "mindspeed_llm engine does not support models of type qwen3_moe"),
        ("qwen3", {"tensor_parallel": 4}, "2 key-value heads"),
        ("qwen3", {"options": {"num_layers": 3}}, "options.num_layers cannot be set: it follows from the model"),
        ("qwen3", {"options": {"layernorm_epsilon": 0.1}}, "comes from the model's config"),
        ("qwen3", {"options": {"lr": 0.1}}, "use the optimizer section"),
        ("qwen3", {"options": {"recompute_granularity": "full"}}, "use engine.gradient_checkpointing"),
        ("qwen3", {"options": {"context_parallel_size": 2}}, "only tensor, sequence, pipeline and data"),
        ("qwen3", {"options": {"use_flash_attn": True}}, "its own attention"),
    ],
)
def test_what_is_missing_or_unsupported_is_named(family, settings, message):
    with pytest.raises(UserError, match=message):
        check_supported(ModelConfig(), engine(**settings), architecture(family))


def run_on_the_stand_in(models, folder):
    sys.path.insert(0, str(folder))
    sys.argv = ["truestep", "train", "--verbose"]
    layout = {"name": "mindspeed_llm", "pipeline_parallel": 2}
    seen = {
        case: contract.observe(models, case, layout | {"options": {"use_fused_swiglu": False}})
        for case in ("grpo", "top-k distillation")
    }
    calls, errors = list(sys.modules["mindspeed_llm"].calls), []
    for options in ({"use_fused_swiglue": True}, {"use_ascend_coc": True}, {"spec": ["nowhere", "spec"]}):
        with pytest.raises(UserError) as refusal:
            contract.build(models, contract.CASES["grpo"], layout | {"options": options})
        errors.append(str(refusal.value))
    return {"seen": seen, "calls": calls, "errors": errors, "argv": sys.argv}


@pytest.fixture(scope="module")
def on_stand_in(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    for name, text in STAND_IN.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
    return forked.on_ranks(2, run_on_the_stand_in, models, folder)[1]


def test_patches_come_before_megatron_and_the_spec_after_the_arguments_of_each_engine(on_stand_in):
    setup = [("repatch", False), ("parse_args", []), ("validate_args", False), ("set_global_variables", 1, 2)]
    assert on_stand_in["calls"] == [("import", [], []), *setup, ("spec", True), *setup, ("spec", False)]
    assert on_stand_in["argv"] == ["truestep", "train", "--verbose"]


def test_the_translated_options_build_the_same_model(models, on_stand_in):
    for case, seen in on_stand_in["seen"].items():
        contract.assert_agree(seen, contract.expected(models, case))


def test_options_that_mindspeed_lacks_or_refuses_are_a_users_error(on_stand_in):
    unknown, refused, spec = on_stand_in["errors"]
    assert "Did you mean use_fused_swiglu?" in unknown and "no ascend coc" in refused and "options.spec" in spec
