"""Which weights get an adapter, and what the run says of the others."""

import logging

import pytest
import tiny
import torch

from truestep import UserError
from truestep.models.config import LoraConfig
from truestep.models.lora import add_lora, report_coverage

ATTENTION = "q_proj k_proj v_proj o_proj"
OWN_SIZES = {
    "nemotron_h": {"hybrid_override_pattern": "M*", "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 32},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def adapted(family, targets):
    with torch.device("meta"):
        module = tiny.make_model(family, **OWN_SIZES.get(family, {}))
    add_lora(module, config := LoraConfig(rank=2, targets=targets), [], seed=0)
    report_coverage(module, config)
    return {name.split(".lora_")[0].split(".")[-1] for name, p in module.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("family", "targets", "layers", "said"),
    [
        ("llama", "all-linear", f"{ATTENTION} gate_proj up_proj down_proj", None),
        ("qwen3_moe", "all-linear", f"{ATTENTION} gate experts base_layer", None),  # as released runs have them
        ("nemotron_h", "all-linear", f"{ATTENTION} in_proj", "Not adapted: conv1d, out_proj,"),
        ("llama4_text", "all-linear", f"{ATTENTION} gate_proj up_proj down_proj", "experts.down_proj, router, with"),
        (
            "gpt_oss",
            "all-linear",
            ATTENTION,
            "Not adapted: router, experts.gate_up_proj, experts.down_proj, with 85.8%",
        ),
        ("gpt_oss", ["experts.gate_up_proj", "down_proj"], "experts base_layer", "Not adapted: q_proj"),
        ("qwen3_moe", ["q_proj", "gate_proj", "up_proj", "down_proj"], "q_proj experts base_layer", "d: k_proj"),
    ],
)
def test_what_can_take_an_adapter_does_and_the_rest_is_named(caplog, family, targets, layers, said):
    caplog.set_level(logging.INFO, "truestep")
    assert adapted(family, targets) == set(layers.split())
    assert said in caplog.text if said else not caplog.records
    assert ("WARNING" in caplog.text) == (family in ("gpt_oss", "llama4_text") and targets == "all-linear")


@pytest.mark.filterwarnings("ignore:target_modules")
@pytest.mark.parametrize(
    ("family", "targets", "said"),
    [
        ("qwen3_moe", ["down_proj", "kproj"], "no trainable layer 'kproj'"),
        ("gpt_oss", ["q_proj", "up_proj"], "no trainable layer 'up_proj'"),
        ("llama", "(q|v_proj", "model.lora.targets: missing"),
    ],
)
def test_a_target_that_matches_nothing_is_named(family, targets, said):
    with pytest.raises(UserError, match=said):
        adapted(family, targets)
