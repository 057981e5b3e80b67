"""A base in 4 bits, against plain models that were rounded by the definition of NF4, and against `transformers`."""

import json
from pathlib import Path

import naive
import peft
import pytest
import tiny
import torch
import toy
import transformers
from forked import on_ranks
from nf4 import rounded
from safetensors.torch import load_file, save_file

import truestep
from truestep.models.nf4 import Packed
from truestep.records import ForwardOptions

NF4 = {"quantize": "nf4", "lora": {"rank": 2}}
WITH_EXPERTS = {"rank": 2, "targets": ["q_proj", "experts.gate_up_proj", "experts.down_proj"]}
LOGGED = {"log": {"supports": True}, "rollout": {"stop_ids": toy.STOP_IDS}}


def gap(module, run, step):
    lines = toy.samples(run, step)
    return max(
        (naive.logprobs(module, toy.as_sample(x)) - torch.tensor(x["logprobs"])).abs().max().item() for x in lines
    )


def merged(run_command, spec, folder):
    run_command("export", spec, folder, "--merge")
    assert "quantization_config" not in json.loads(Path(folder, "config.json").read_text())
    return naive.load(folder)


@pytest.mark.parametrize(
    ("family", "lora"), [("qwen2", {"rank": 2}), ("qwen3_moe", WITH_EXPERTS), ("gpt2", {"rank": 2})]
)
def test_sampler_trainer_reference_and_export_share_the_rounded_base(run, tmp_path, family, lora):
    path = tiny.save_model(tmp_path / "base", family)
    sections = LOGGED | {"model": NF4 | {"lora": lora}, "algorithm": {"kl_coef": 0.1}, "checkpoint": {"every": 1}}
    result = toy.train(path, tmp_path / "run", **sections)
    assert gap(rounded(path), result, 1) < 1e-4 < 0.05 < gap(naive.load(path), result, 1)
    assert all(line["logp_diff_abs_max"] < 1e-4 for line in result.metrics)
    assert result.metrics[0]["kl_mean"] < 1e-9 < 1e-5 < result.metrics[1]["kl_mean"]
    assert gap(merged(run, "run@1", "merged"), result, 2) < 1e-4 < 0.01 < gap(rounded(path), result, 2)


def test_gradients_are_those_on_plain_rounded_weights_and_no_matrix_waits_for_them(build, tmp_path):
    path = tiny.save_model(tmp_path / "base", "qwen3_moe")
    rounded(path).save_pretrained(tmp_path / "plain")
    tiny.make_tokenizer().save_pretrained(tmp_path / "plain")
    packed, plain = (
        build(path, model=NF4 | {"lora": WITH_EXPERTS}),
        build(tmp_path / "plain", model={"lora": WITH_EXPERTS}),
    )
    groups = naive.sample(packed, ["Hi", "Say more"], max_new_tokens=5)
    examples = naive.flat(packed.algorithm.examples(groups, [[0, 1, 3], [1, 0, 0]]))
    naive.assert_same_gradients(naive.backward(packed, examples)[1], naive.backward(plain, examples)[1])

    def saved_matrices(parts):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(sorted(x.shape)) or x, lambda x: x):
            naive.backward(parts, examples)
        return [shape for shape in shapes if shape in ([32, 32], [16, 32], [4, 32, 32], [4, 16, 32])]

    assert saved_matrices(plain) and not saved_matrices(packed)
    assert not [name for name, x in packed.model.module.named_parameters() if "proj" in name and "lora_" not in name]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.slow
def test_a_resume_with_8_bit_moments_is_exact(tmp_path, dtype):
    path = tiny.save_model(tmp_path / "base", intermediate_size=512)
    model = {"quantize": "nf4", "lora": {"rank": 8}, "dtype": dtype}
    run = toy.assert_resumes_exactly(path, tmp_path, model=model, optimizer={"name": "adamw_8bit"})
    state = load_file(next((run.path / "checkpoints/step-000003/optimizer").glob("*.safetensors")))
    assert state["model.layers.0.mlp.up_proj.lora_B.default.weight.state1"].dtype == torch.uint8
    assert all(line["logp_diff_abs_mean"] < (0.02 if dtype == "bf16" else 1e-5) for line in run.metrics[1:])


def test_8_bit_moments_take_nearly_adamws_steps():
    from truestep.engines.config import OptimizerConfig
    from truestep.engines.optimizer import MasterOptimizer

    def after_steps(name):
        weights = {key: torch.ones(64, 128) for key in ("layer.weight", "embed_tokens.weight")}
        optimizer = MasterOptimizer(weights, OptimizerConfig(name=name, weight_decay=0.1, betas=(0.8, 0.9)))
        for seed in range(5):
            for weight in weights.values():
                weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
            optimizer.step(0.01)
        return [1 - weight for weight in weights.values()], sum(x.nbytes for x in optimizer.state().values())

    ((layer, embedding), size), ((expected, _), whole) = after_steps("adamw_8bit"), after_steps("adamw")
    assert 0 < (layer - expected).norm() / expected.norm() < 0.05 and embedding.equal(expected)
    assert size / whole == pytest.approx(5 / 8, abs=0.01)


@pytest.mark.slow
def test_an_adapter_keeps_its_effect_when_it_is_evaluated_or_trained_further(run, tiny_llama, tmp_path):
    small = {"optimizer": {"lr": 1e-3}, "model": NF4, "checkpoint": {"every": 1}}
    first = toy.train(tiny_llama, tmp_path / "first", **LOGGED, **small, steps=1)
    second = toy.train(first.path / "model", tmp_path / "second", **LOGGED, **small)
    assert gap(merged(run, "first", "one"), second, 1) < 1e-4 < 1e-3 < gap(rounded(tiny_llama), second, 1)
    run("export", "second@1", "both")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, quantization_config=config)
    assert gap(peft.PeftModel.from_pretrained(base, "both").train(), second, 2) < 1e-4
    assert gap(merged(run, "both", "two"), second, 2) < 1e-4
    assert "quantization_config=in_4_bits" in Path("both/README.md").read_text()

    def sampled(source, *overrides):
        file, words = tmp_path / f"{len(overrides)}.jsonl", ["eval.temperature=1", *overrides]
        truestep.evaluate(source, words, rewards=[toy.low_ids], eval_rows=toy.ROWS[:2], completions=file)
        return [value for line in toy.lines(file) for value in line["logprobs"]]

    assert sampled("second@1") == pytest.approx(sampled("second@1", "model.path=two", "model.quantize=null"), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        ("gpt2", {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}),
        ("qwen2", {"load_in_8bit": True}),
    ],
)
def test_a_checkpoint_that_bitsandbytes_saved_is_trained_as_it_is(run, tmp_path, family, options):
    config, path = transformers.BitsAndBytesConfig(**options), tiny.save_model(tmp_path / "base", family)
    transformers.AutoModelForCausalLM.from_pretrained(path, quantization_config=config).save_pretrained("saved")
    tiny.make_tokenizer().save_pretrained("saved")
    sections = LOGGED | {"model": {"lora": {"rank": 2}}, "checkpoint": {"every": 1}}
    result = toy.train(tmp_path / "saved", tmp_path / "run", **sections)
    own = transformers.AutoModelForCausalLM.from_pretrained("saved").dequantize(torch.float32).eval()
    assert gap(own, result, 1) < 1e-3 < gap(naive.load(path), result, 1)
    assert gap(merged(run, "run@1", "merged"), result, 2) < 1e-4
    if "load_in_4bit" in options:
        first, again = (naive.build(str(tmp_path / x), model={"lora": {}}) for x in ("saved", "run@1"))
        names = [
            [name for name, x in parts.model.module.named_modules() if hasattr(x, "packed")] for parts in (first, again)
        ]
        assert names[0] == names[1] != []
        (group,) = naive.sample(again, ["Hi"], 1, max_new_tokens=4)
        assert group[0].logprobs.tolist() == pytest.approx(
            naive.logprobs(naive.load("merged"), group[0]).tolist(), abs=1e-4
        )
        with pytest.raises(truestep.UserError, match=r"Train an adapter on them: model\.lora"):
            toy.train(tmp_path / "saved", tmp_path / "whole")


def test_a_checkpoint_in_fp8_loads_and_another_method_is_named(run, tmp_path):
    path, expected = Path(tiny.save_model(tmp_path / "fp8", "qwen3_moe")), naive.load(tmp_path / "fp8")
    weights, plain = toy.weights(path), toy.weights(path)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scales = (
            torch.rand([size // 16 for size in weights[name].shape], generator=torch.Generator().manual_seed(0)) + 1
        )
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        weights[name], weights[f"{name}_scale_inv"] = (weights[name] / spread).to(torch.float8_e4m3fn), scales
        plain[name] = weights[name].float() * spread
    save_file(plain, path / "model.safetensors")
    expected = naive.load(path)
    expected.load_state_dict({name: x.clone() for name, x in expected.state_dict().items()}, assign=True)
    save_file(weights, path / "model.safetensors")
    config = json.loads((path / "config.json").read_text())
    saved = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    (path / "config.json").write_text(json.dumps(config | {"quantization_config": saved}))
    result = toy.train(path, tmp_path / "run", **LOGGED, checkpoint={"every": 1})
    assert gap(expected, result, 1) < 1e-4 and gap(merged(run, "run@1", "merged"), result, 2) < 1e-4
    (path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(truestep.UserError, match=r"quantised with awq.*model\.quantize=nf4"):
        toy.train(path, tmp_path / "other")


def test_each_layer_of_an_mxfp4_checkpoint_gets_its_own_experts(tmp_path):
    path = Path(
        tiny.save_model(tmp_path / "mxfp4", "gpt_oss", num_local_experts=4, num_experts_per_tok=2, intermediate_size=64)
    )
    weights = toy.weights(path)
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(255, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(weights, path / "model.safetensors")
    config = json.loads((path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (path / "config.json").write_text(json.dumps(config))
    own = transformers.AutoModelForCausalLM.from_pretrained(
        path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    ours = naive.build(str(path), model={"lora": {"rank": 2}}).model.module
    for layer, theirs in zip(ours.model.layers, own.model.layers, strict=True):
        assert layer.mlp.experts.down_proj.equal(theirs.mlp.experts.down_proj.float())


def test_experts_that_were_quantised_one_by_one_are_refused(tmp_path):
    path = Path(tiny.save_model(tmp_path, "qwen3_moe"))
    state = {"model.layers.0.mlp.experts.0.up_proj.weight.quant_state.bitsandbytes__nf4": torch.zeros(1)}
    save_file(toy.weights(path) | state, path / "model.safetensors")
    saved = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True).to_dict()}
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | saved))
    with pytest.raises(truestep.UserError, match="quantised one by one"):
        naive.build(str(path), model={"lora": {}})


def test_a_teacher_can_be_kept_in_4_bits(build, tiny_llama):
    parts = build(tiny_llama, teacher={"path": tiny_llama, "quantize": "nf4"}, algorithm={"name": "distill"})
    ((rollout,),) = parts.teacher.score(naive.sample(parts, ["Hi"], samples=1, max_new_tokens=5))
    torch.testing.assert_close(
        rollout.teacher.logprobs.double(), naive.logprobs(rounded(tiny_llama), rollout).detach(), atol=1e-4, rtol=0
    )
    assert (parts.engine.forward([rollout], ForwardOptions())[0].logprobs - rollout.teacher.logprobs).abs().max() > 0.01


def test_packed_weights_take_under_a_third_of_bf16():
    packed = Packed.of(weight := torch.ones(4, 64, 128, dtype=torch.bfloat16))
    assert (packed.codes.nbytes + packed.state.absmax.nbytes) / weight.nbytes == 9 / 32


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"quantize": "nf4"}}, "weights in 4 bits cannot be trained"),
        ({"model": NF4, "engine": {"name": "megatron"}}, "model.quantize needs layers that are whole"),
        ({"model": NF4 | {"dtype": "fp64"}}, "no kernels for fp64"),
        ({"model": NF4, "sampler": {"name": "vllm", "url": "http://127.0.0.1:1"}}, "Remove sampler.url"),
        ({"model": {"lora": {"dora": True}}, "engine": {"tensor_parallel": 2}}, "model.lora.dora needs layers"),
        (
            {"optimizer": {"name": "adamw_8bit"}, "engine": {"data_parallel": 2}},
            "adamw_8bit is for fp32 weights on one",
        ),
    ],
)
def test_what_does_not_go_together_is_refused_by_check(run, tiny_llama, sections, message):
    recipe = toy.recipe(tiny_llama, "run", **sections, rewards=["gsm8k"], data={"train": {"task": "arithmetic"}})
    Path("recipe.yaml").write_text(json.dumps(recipe))
    assert message in run("check", "recipe.yaml", status=2)


@pytest.mark.slow
def test_check_says_what_makes_an_8b_model_fit_16_gb(run, tmp_path, monkeypatch):
    monkeypatch.setattr("truestep.training.checks.resources.total_memory", lambda _: 64 * 10**9)
    path = tiny.save_model(tmp_path / "base", "qwen3")
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
    transformers.Qwen3Config(**sizes, num_attention_heads=32, num_key_value_heads=8).save_pretrained(path)
    words = ["check", "quickstart", f"model.path={path}", "scoring.in_process=true"]
    advice = "does not fit a GPU of 16 GB. It does with model.lora.rank=32 model.quantize=nf4 ("
    assert advice in run(*words, status=2)
    words += ["model.lora.rank=32", "model.quantize=nf4"]
    needed = float(run(*words).partition("it needs about ")[2].partition(" GB, so it fits a GPU of 16 GB")[0])
    # 6.95e9 weights at 4.5 bits, 1.24e9 in bf16, and 87e6 with their gradients and moments in fp32.
    assert needed == pytest.approx((6.95 * 4.5 / 8 + 1.24 * 2 + 0.087 * 16) / 0.9, rel=0.08)
    assert "tokens, where these reach 16," in run(*words, "rollout.max_new_tokens=16000")


def numbers(path, output, sections):
    for steps in (1, 2):
        run = toy.train(path, output, **sections, algorithm={"kl_coef": 0.1}, optimizer={"eps": 1e-4}, steps=steps)
    return [line[name] for line in run.metrics for name in ("grad_norm", "kl_mean", "logp_diff_abs_max")]


@pytest.mark.ranks
def test_replicas_train_as_one_device_does_with_every_option_of_lora(tmp_path):
    path = tiny.save_model(tmp_path / "base", "qwen3_moe")
    lora = {"rank": 2, "dora": True, "rslora": True, "alpha": 4, "modules_to_save": ["lm_head", "norm"]}
    lora["targets"] = ["q_proj", "o_proj"]
    model = {"model": NF4 | {"lora": lora}}
    sharded = on_ranks(2, numbers, path, tmp_path / "sharded", model | {"engine": {"data_parallel": 2}})[0]
    assert sharded == pytest.approx(numbers(path, tmp_path / "one", model), rel=2e-3, abs=1e-4)
