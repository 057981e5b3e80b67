"""DoRA, rsLoRA and modules that are trained whole, against peft's own forward on what a run exports."""

import naive
import peft
import pytest
import tiny
import torch
import toy
from safetensors.torch import load_file

import truestep
from truestep.models.weight_files import peft_name

OPTIONS = {
    "dora": {"dora": True},
    "rslora": {"rslora": True, "alpha": 4},
    "saved": {"modules_to_save": ["embed_tokens", "lm_head", "post_attention_layernorm"]},
}


def with_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.2)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tied"), "qwen2", edit=with_biases)


@pytest.mark.parametrize("option", OPTIONS)
def test_a_run_computes_what_peft_does_with_its_export(run, tied, tmp_path, option):
    model = {"lora": {"rank": 4} | OPTIONS[option]}
    sections = {"model": model, "log": {"supports": True}, "algorithm": {"kl_coef": 0.1}, "checkpoint": {"every": 1}}
    result = toy.train(tied, tmp_path / "run", **sections)
    run("export", "run@1", "adapter")
    run("export", "run@1", "merged", "--merge")
    run("export", "adapter", "again", "--merge")
    adapted = peft.PeftModel.from_pretrained(naive.load(tied), "adapter", is_trainable=True).eval()
    for step, module in ((1, naive.load(tied)), (2, adapted), (2, naive.load("merged")), (2, naive.load("again"))):
        for line in toy.samples(result, step):
            assert naive.logprobs(module, toy.as_sample(line)).tolist() == pytest.approx(line["logprobs"], abs=2e-4)
    assert result.metrics[0]["kl_mean"] < 1e-9 < 1e-4 < result.metrics[1]["kl_mean"]
    assert adapted.base_model.model.model.layers[0].mlp.up_proj.scaling["default"] == (2 if option == "rslora" else 16)

    with torch.no_grad():
        parts = naive.build(tied, model=model)
        stored = load_file("adapter/adapter_model.safetensors")
        for name, weight in parts.engine.weights():
            weight.copy_(stored[peft_name(name)])
    examples = naive.flat(parts.algorithm.examples(naive.sample(parts, ["Hi"], max_new_tokens=4), [[0, 1, 3]]))
    tokens = sum(len(one.ids) for one in examples)
    (sum(-(one.advantages * naive.logprobs(adapted, one)).sum() for one in examples) / tokens).backward()
    naive.assert_same_gradients(naive.backward(parts, examples)[1], naive.gradients(adapted.base_model.model))


@pytest.mark.slow
def test_all_of_them_resume_exactly_in_half_precision(tied, tmp_path):
    lora = {"rank": 2} | OPTIONS["dora"] | OPTIONS["rslora"] | OPTIONS["saved"]
    run = toy.assert_resumes_exactly(tied, tmp_path, model={"lora": lora, "dtype": "bf16"}, optimizer={"lr": 1e-3})
    assert all(line["logp_diff_abs_mean"] < 0.02 and line["grad_norm"] for line in run.metrics[1:])


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"modules_to_save": ["lm_heads"]}, "no weights under 'lm_heads'"),
        ({"dora": True, "targets": ["lm_head"]}, "dora is not for the embedding or the head"),
    ],
)
def test_an_option_that_would_not_apply_is_refused(tiny_llama, lora, message):
    with pytest.raises(truestep.UserError, match=message):
        naive.build(tiny_llama, model={"lora": lora})
