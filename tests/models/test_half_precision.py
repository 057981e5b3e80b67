"""bf16 and fp16: logits and the residual stream in fp32, and loss scaling."""

import math

import naive
import pytest
import tiny
import torch
import toy
from on_policy import ROLLOUT, grpo_examples, naive_loss
from toy import weights

import truestep
from truestep.interfaces import Loss
from truestep.models import head
from truestep.models.head import picked_product, wide_product
from truestep.system import loss_scale
from truestep.system.loss_scale import LossScale

FP16 = {"dtype": "fp16"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_heads_products_are_not_rounded_and_have_the_gradients_of_exact_ones(dtype, monkeypatch):
    monkeypatch.setattr(head, "_WIDENED_AT_ONCE", 64 * 7)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 64).to(dtype).requires_grad_() for rows in (5, 30))
    ids, exact = torch.randint(30, (5, 4)), hidden.double() @ weight.double().T
    for ours, theirs in (
        (wide_product(hidden, weight), exact),
        (picked_product(hidden, weight, ids, None), exact.gather(1, ids)),
        (picked_product(hidden, weight, ids, ids.unique()), exact.gather(1, ids)),
    ):
        torch.testing.assert_close(ours, theirs.float(), rtol=0, atol=1e-5)
        direction = torch.randn(ours.shape)
        gradients = (
            torch.autograd.grad((x * direction).sum(), (hidden, weight), retain_graph=True) for x in (ours, theirs)
        )
        torch.testing.assert_close(*gradients, rtol=0.02, atol=0.05)


@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_and_a_bias_on_the_head_count_in_half_precision(tmp_path):
    path = tiny.save_model(tmp_path, "phi", edit=lambda model: model.lm_head.bias.normal_())
    model = naive.build(path, model={"dtype": "bf16", "lora": {"rank": 2, "targets": ["lm_head"]}}).model
    layer, hidden, ids = model.module.lm_head, torch.randn(3, 32).bfloat16(), torch.randint(262, (3, 5))
    layer.lora_B.default.weight.data.normal_()
    weight = layer.weight.double() + 32 * layer.lora_B.default.weight.double() @ layer.lora_A.default.weight.double()
    expected = (hidden.double() @ weight.T + layer.bias.double()).float()
    torch.testing.assert_close(model.head.whole(hidden), expected, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(model.head.picked(hidden, ids), expected.gather(1, ids), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_every_family_learns_as_its_own_forward_and_most_keep_an_fp32_residual_stream(tmp_path, family, dtype):
    path = tiny.save_model(tmp_path, family, initializer_range=0.05, edit=lambda model: model.bfloat16().float())
    parts, module, streams = naive.build(path, model={"dtype": dtype}, rollout=ROLLOUT), naive.load(path), set()
    parts.model._layers[-1].register_forward_hook(lambda _, inputs, output: streams.add(inputs[0].dtype))
    examples = grpo_examples(parts)
    naive_loss(module, examples).backward()
    parts.engine.loss_scale.value = 256  # no step follows that could lower it
    parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
    # A CPU's LayerNorm takes no mixed dtypes; a recurrence in fp32; a router in fp32.
    is_wide = family not in ("gpt2", "qwen3_5_text", "deepseek_v3")
    assert parts.model.features.fp32_residual == is_wide == (streams == {torch.float32})
    naive.assert_same_gradients(
        dict(parts.engine.gradients()), naive.gradients(module), 0.15 if dtype == "bf16" else 0.02
    )


def test_a_router_that_multiplies_in_fp32_is_not_put_under_autocast(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 0}
    model = naive.build(tiny.save_model(tmp_path, "glm4_moe", **experts), model={"dtype": "bf16"}).model
    assert model.features.shared_prompts and model.declined == {"fp32_residual": "its layers have products in fp32"}


def test_scaling_keeps_the_small_gradients_that_fp16_would_lose(tiny_llama):
    parts, module = naive.build(tiny_llama, model=FP16, rollout=ROLLOUT), naive.load(tiny_llama)
    examples = grpo_examples(parts)
    whole = parts.algorithm.loss(examples)
    naive_loss(module, examples).backward()

    def gradients():
        parts.engine.discard_gradients()
        parts.engine.forward_backward(examples, Loss(whole.options, lambda *given: whole.total(*given) * 1e-6))
        return {name: gradient * 1e6 for name, gradient in parts.engine.gradients()}

    naive.assert_same_gradients(gradients(), naive.gradients(module), 0.05)
    parts.engine.loss_scale.value = 1
    with pytest.raises(AssertionError):
        naive.assert_same_gradients(gradients(), naive.gradients(module), 0.5)


def test_an_update_that_overflows_is_redone_and_is_the_one_that_a_safe_scale_gives(tiny_llama, tmp_path, monkeypatch):
    runs = {}
    for first in (2.0**24, 2.0**6):
        monkeypatch.setattr(loss_scale, "_FIRST", first)
        (runs[first],) = toy.train(tiny_llama, tmp_path / str(first), model=FP16, steps=1).metrics
    redone, safe = runs.values()
    assert (redone["updates"], redone["skipped_updates"], safe["loss_scale"]) == (1, 0, 2.0**6)
    assert redone["loss_scale"] in (2.0**18, 2.0**15, 2.0**12)
    assert redone["grad_norm"] == pytest.approx(safe["grad_norm"], rel=2e-3) and redone["loss"] == safe["loss"]


def test_a_resumed_run_keeps_its_scale_and_its_count_towards_doubling(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_UPDATES_TO_DOUBLE", 2)
    monkeypatch.setattr(loss_scale, "_FIRST", 1.0)
    for name, stops in (("whole", [5]), ("parts", [3, 5])):
        starts = [toy.train(tiny_llama, tmp_path / name, model=FP16, steps=steps).metrics for steps in stops]
        assert [line["loss_scale"] for line in starts[-1]] == [1, 2, 2, 4, 4]
    toy.assert_went_on(*starts)
    torch.testing.assert_close(weights(tmp_path / "parts/model"), weights(tmp_path / "whole/model"), rtol=0, atol=0)


def test_a_gradient_that_no_scale_makes_finite_is_given_up_and_the_scale_comes_back():
    scale, tries = LossScale.for_dtype(torch.float16), 0
    while not tries or scale.overflows:
        assert math.isnan(scale.settle(math.nan, 1.0)[0])
        tries += 1
    assert (tries, scale.value) == (7, 2.0**14)
    assert scale.settle(4 * 2.0**14, 1.0) == (4, 2.0**-16)


def test_an_overflow_starts_the_count_towards_doubling_again():
    scale = LossScale.for_dtype(torch.float16)
    for norm in [*[1.0] * 99, math.inf, *[1.0] * 99]:
        scale.settle(norm, None)
    assert scale.value == 2.0**11
    scale.settle(1.0, None)
    assert scale.value == 2.0**12


def test_other_dtypes_are_not_scaled(tiny_llama, tmp_path):
    assert "loss_scale" not in toy.train(tiny_llama, tmp_path, model={"dtype": "bf16"}, steps=1).metrics[0]


def test_mindspeed_refuses_fp16_by_name(tiny_llama):
    with pytest.raises(truestep.UserError, match="mindspeed_llm engine does not support fp16"):
        naive.build(tiny_llama, model=FP16, engine={"name": "mindspeed_llm"})
