"""Expert and context parallelism on both engines, against the PyTorch engine on one device."""

from functools import cache

import contract
import forked
import naive
import pytest
import tiny
import transformers
from safetensors import safe_open

import truestep
from truestep.engines.config import EngineConfig
from truestep.engines.setup import check_supported
from truestep.errors import UserError
from truestep.launch.layout import Layout
from truestep.models.attention.context import ContextSplit
from truestep.models.config import ModelConfig
from truestep.models.loading import load_mapped, read_architecture
from truestep.recipes.load import load_recipe
from truestep.selftest import run_on_ranks
from truestep.training.checks import servers
from truestep.training.checks.resources import estimate_resources

MEGATRON = {"name": "megatron"}
DENSE = ["grpo, tied, with KL and entropy", "exact distillation", "images, then none", "lora with images"]
EXPERTS = list(contract.EXPERT_CASES)
TEXT = [name for name in EXPERTS if "images" not in name]
LAYOUTS = {
    "experts 2": ({"data_parallel": 2, "expert_parallel": 2}, EXPERTS),
    "data 2 x context 2, experts 2": ({"data_parallel": 2, "context_parallel": 2, "expert_parallel": 2}, EXPERTS),
    "context 2 x tensor 2": ({"context_parallel": 2, "tensor_parallel": 2}, DENSE[:2]),
    "context 2": ({"context_parallel": 2}, DENSE[2:]),
    "megatron: experts 2": (MEGATRON | {"data_parallel": 2, "expert_parallel": 2}, EXPERTS),
    "megatron: tensor 2": (MEGATRON | {"tensor_parallel": 2}, EXPERTS[-1:]),
    "megatron: context 2 x tensor 2, experts 2": (
        MEGATRON | {"context_parallel": 2, "tensor_parallel": 2, "expert_parallel": 2},
        TEXT,
    ),
    "megatron: data 2 x pipeline 2, experts 2": (
        MEGATRON | {"data_parallel": 2, "pipeline_parallel": 2, "expert_parallel": 2},
        TEXT,
    ),
    "megatron: context 2": (MEGATRON | {"context_parallel": 2}, DENSE),
}


@pytest.fixture(scope="module")
def observed(models, tmp_path_factory):
    @cache
    def observed(layout):
        folder = tmp_path_factory.mktemp("checkpoints")
        return contract.observe_all(models, *LAYOUTS[layout], folder), folder

    return observed


@pytest.mark.ranks
@pytest.mark.parametrize(("layout", "case"), [(name, case) for name, (_, cases) in LAYOUTS.items() for case in cases])
def test_a_layout_computes_what_one_device_does(models, observed, layout, case):
    contract.assert_agree(observed(layout)[0][case], contract.expected(models, case))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("saved", "resumed"),
    [("experts 2", "megatron: experts 2"), ("megatron: data 2 x pipeline 2, experts 2", "experts 2")],
)
def test_experts_resume_under_another_layout_and_on_one_device(models, observed, saved, resumed):
    folder, case = observed(saved)[1], EXPERTS[0]
    seen = contract.observe_all(models, LAYOUTS[resumed][0], [case], None, folder)[case]
    for result in (seen, contract.observe(models, case, {}, resume_from=folder / "0")):
        contract.assert_agree(result, contract.expected(models, case))
    written = 0
    for path in (folder / "0/weights").glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            written += sum(tensor.numel() for tensor in map(file.get_tensor, file.keys()))
    assert written == naive.load(models["qwen3_moe"]).num_parameters()


def routers_metrics(models, engine):
    parts = contract.build(models, contract.EXPERT_CASES["experts"], engine)
    examples = naive.with_random_routes(contract.examples_for(parts, contract.TEXT_ROWS), experts=3)
    parts.recipe = parts.recipe.model_copy(update={"steps": 1})
    metrics = parts.update([examples[:3], examples[3:6], examples[6:]], 1)
    return {name: value for name, value in metrics.items() if name.startswith(("route", "expert"))}


@pytest.mark.ranks
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "2 x" in name and "experts" in name])
def test_every_layout_reports_the_same_of_its_routers(models, layout):
    expected = routers_metrics(models, {})
    assert len(expected) == 5
    for metrics in forked.on_ranks(4, routers_metrics, models, LAYOUTS[layout][0]):
        assert metrics == pytest.approx(expected, rel=1e-4)


def test_a_mapped_model_fuses_one_layers_experts_and_the_others_when_asked(models):
    mapped, own = load_mapped(ModelConfig(path=models["deepseek_v3"])), naive.load(models["deepseek_v3"])
    fused = [weight for name, weight in mapped.module.named_parameters() if ".experts." in name]
    assert len(fused) == 6 and len({weight.data_ptr() for weight in fused}) == 2
    for name, weight in mapped.module.named_parameters():
        assert mapped.read(weight).equal(own.get_parameter(name))


@pytest.mark.parametrize(
    ("family", "engine", "lora", "message"),
    [
        ("llama", {"expert_parallel": 2}, None, "is a dense model"),
        ("qwen3_moe", {"expert_parallel": 3}, None, "3 ranks cannot share 4 experts"),
        ("qwen3_moe", {"expert_parallel": 2}, ["experts.down_proj"], "reaches fused experts"),
        ("qwen3_moe", MEGATRON, ["experts.down_proj"], "reaches model.layers.0.mlp.experts"),
        ("llama", MEGATRON, ["embed_tokens"], "reaches model.embed_tokens"),
        ("qwen3_moe", MEGATRON | {"tensor_parallel": 2, "sequence_parallel": False}, None, "experts beside tensor"),
        ("qwen3_5_text", {"context_parallel": 2}, None, "has linear_attention layers"),
        ("llama", MEGATRON | {"context_parallel": 4, "tensor_parallel": 2}, None, "cannot share the 2 attention heads"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(tmp_path, family, engine, lora, message):
    model = ModelConfig(path=tiny.save_model(tmp_path, family), lora=lora and {"targets": lora})
    with pytest.raises(truestep.UserError, match=message):
        check_supported(model, EngineConfig(**engine), read_architecture(model))


def self_tested(is_spoilt):
    if is_spoilt:
        ContextSplit.summed = lambda _, tensor: tensor
    return [(check.name, check.status) for check in run_on_ranks("cpu", ["fp32"], 2, lambda _: None).checks]


@pytest.mark.ranks
def test_the_self_test_checks_every_split_of_its_ranks_and_finds_a_wrong_one():
    for checks in forked.on_ranks(2, self_tested, True):
        assert len(checks) == 10
        assert [name for name, status in checks if status != "ok"] == [
            f"{engine}, context parallel (fp32)" for engine in ("torch", "megatron")
        ]


def test_check_estimates_a_ranks_memory_on_a_cluster_from_the_config_alone(tmp_path):
    """Qwen3-30B-A3B has 29.0 billion weights in experts, and 1.54 billion others."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    sizes |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    transformers.AutoConfig.for_model("qwen3_moe", vocab_size=151_936, **sizes).save_pretrained(tmp_path)
    engine = MEGATRON | {"data_parallel": 32, "tensor_parallel": 2, "expert_parallel": 8}
    sections = {"sampler": {"name": "vllm", "colocate": True}, "cluster": {"address": "auto", "nodes": 8}}
    recipe = load_recipe({"model": {"path": str(tmp_path)}, "engine": engine, **sections})
    held = (2 + 4) * (28.99 / 8 + 1.54 / 2) + 12 * 30.53 / 64
    assert f"Each of 64 ranks holds about {held:.1f} GB" in estimate_resources(recipe, 8192, resumes=False)[0]
    taught = {"algorithm": {"name": "distill"}, "teacher": {"path": str(tmp_path)}}
    recipe = load_recipe({"model": {"path": str(tmp_path)}, "engine": engine, **sections, **taught})
    assert "61.1 GB of it in whole copies" in estimate_resources(recipe, 8192, resumes=False)[0]


@pytest.mark.parametrize("sampler", [{"colocate": True, "tensor_parallel": 2}, {"nodes": 1}])
def test_a_server_beyond_one_node_needs_ray(tiny_llama, monkeypatch, sampler):
    monkeypatch.setattr(servers, "layout_here", lambda _: Layout(2, 1))
    with pytest.raises(UserError, match=r"Set cluster\.address"):
        servers.describe_servers(load_recipe({"model": {"path": tiny_llama}, "sampler": {"name": "vllm", **sampler}}))
