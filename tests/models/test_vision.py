"""Vision-language models on the fast path, against their own forward."""

import pickle
from dataclasses import replace

import naive
import pytest
import tiny_vision
import torch
import toy
import transformers
from on_policy import distilling, naive_loss, taught
from tiny_vision import picture, save_vision_model

import truestep
from truestep.models.attention import Unsupported
from truestep.models.probes import fast_paths as probe
from truestep.records import ForwardOptions, Prompt, Rollout

ROLLOUT = {"max_new_tokens": 5, "temperature": 0.7, "top_k": 30, "stop_ids": toy.STOP_IDS}
ROWS = [
    {"question": "<image>and<image>?", "images": [picture(96, 24, 1), picture(24, 60, 2)]},
    {"question": "no picture"},
    {"question": "What is it?", "image": picture(40, 40, 3)},
]


@pytest.fixture(scope="module", params=tiny_vision.FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def student(family, tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp(family), family, image_side=3, split_images=True)


def grpo_examples(parts):
    return naive.flat(parts.algorithm.examples(naive.sample(parts, ROWS), [[0, 1, 3]] * 3))


def count_encodings(parts):
    base, calls = parts.model.module.base_model, []
    (getattr(base, "visual", None) or base.vision_model).register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("shared", [True, False])
def test_rows_with_none_one_and_two_images_sample_and_learn_as_they_would_alone(student, monkeypatch, shared):
    def decline(_):
        raise Unsupported("for this test")

    if not shared:
        monkeypatch.setattr(probe, "_check_windows", decline)
    parts, module = naive.build(student, rollout=ROLLOUT), naive.load(student)
    assert parts.model.features.shared_prompts == shared
    assert parts.model.features.support_head and parts.model.features.cached_decoding
    examples = grpo_examples(parts)
    for example in examples:
        assert torch.allclose(example.logprobs, naive.logprobs(module, example, 0.7), atol=1e-4)
    naive_loss(module, examples).backward()
    assert any("vis" in name and gradient.any() for name, gradient in naive.gradients(module).items())
    for budget in (1, 10_000):
        parts.engine.tokens_per_pass = budget
        naive.assert_same_gradients(naive.backward(parts, examples)[1], naive.gradients(module))


@pytest.mark.parametrize("shared", [True, False])
def test_an_image_is_encoded_once_per_group(student, shared):
    parts = naive.build(student, rollout=ROLLOUT)
    parts.model.use(replace(parts.model.features, shared_prompts=shared))
    calls = count_encodings(parts)
    examples = grpo_examples(parts)
    assert len(calls) == 2
    naive.backward(parts, examples)
    assert len(calls) == 4


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_frozen_tower_is_not_trained_and_encodes_an_image_once_in_all(student, lora):
    parts = naive.build(student, model={"freeze_vision": True, "lora": lora}, rollout=ROLLOUT)
    calls = count_encodings(parts)
    gradients = naive.backward(parts, grpo_examples(parts))[1]
    assert len(calls) == 2
    assert gradients and not [name for name in gradients if "vis" in name or "connector" in name]


def test_positions_are_right_after_records_are_serialised_and_split(student):
    parts, module = naive.build(student), naive.load(student)
    prompts = [*parts.prompts(ROWS), Prompt(torch.tensor([40, 41, 42])), Prompt(torch.tensor([40, 41, 42, 43]))]
    # Lengths of 3 and 4, the numbers of rotary axes without and with the text's.
    examples = [Rollout(prompt, torch.arange(50, 50 + n)) for prompt in prompts for n in (1, 3, 4, 5)]
    copies = pickle.loads(pickle.dumps(examples))
    allowed = [i for i in range(parts.model.vocabulary.size) if i not in parts.model.vocabulary.banned]
    for part in (slice(None), slice(0, None, 2), slice(1, None, 3), slice(12, 13), slice(16, 17)):
        for example, scores in zip(examples[part], parts.engine.forward(copies[part], ForwardOptions()), strict=True):
            assert torch.allclose(scores.logprobs.double(), naive.logprobs(module, example, allowed=allowed), atol=1e-4)


def test_an_image_placeholder_is_never_sampled(family, tmp_path):
    def favour_the_placeholder(model):
        model.get_input_embeddings().weight[:, 0] = 30
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[model.config.image_token_id, 0] = 5

    path = save_vision_model(tmp_path, family, edit=favour_the_placeholder)
    parts, module = naive.build(path, rollout={"max_new_tokens": 5}), naive.load(path)
    examples = grpo_examples(parts)
    assert naive.logits(module, examples[0].prompt, examples[0].ids)[0].argmax() == module.config.image_token_id
    for example, scores in zip(examples, parts.engine.forward(examples, ForwardOptions()), strict=True):
        assert module.config.image_token_id not in example.ids
        assert torch.allclose(scores.logprobs.double(), example.logprobs, atol=1e-4)


@pytest.mark.parametrize("prompt", ["same", "own"])
def test_a_teacher_expands_images_in_its_own_way_and_sees_them(family, tmp_path, prompt):
    student = save_vision_model(tmp_path / "student", family, image_side=2)
    teacher = save_vision_model(tmp_path / "teacher", family, seed=1, image_side=3)
    parts, module = distilling(student, {"path": teacher, "prompt": prompt}, ROLLOUT), naive.load(teacher)
    example = taught(parts, ROWS[2:], samples=1)[0]
    (own,) = naive.build(teacher).prompts(ROWS[2:])
    assert [int((p.ids == module.config.image_token_id).sum()) for p in (example.prompt, own)] == [4, 9]
    allowed = [i for i in range(parts.model.vocabulary.size) if i not in parts.model.vocabulary.banned]
    expected = naive.logprobs(module, replace(example, prompt=own), replay=False, allowed=allowed)
    assert torch.allclose(example.teacher.logprobs.double(), expected, atol=1e-4)

    swapped = truestep.data.load.load_data(parts.recipe.data, 0, [ROWS[2] | {"image": picture(40, 40, 9)}]).train
    ((other,),) = parts.teacher.score([[replace(example, prompt=replace(example.prompt, row=swapped[0]))]])
    assert (other.teacher.logprobs - example.teacher.logprobs).abs().max() > 0.01


def test_a_run_with_images_stays_exact_and_leaves_a_model_that_loads(student, tmp_path):
    settings = {"teacher": {"path": student, "temperature": 2}, "rollout": {"prompts_per_step": 3}}
    algorithm = {"name": "distill", "loss": "k1", "policy_gradient": True}
    result = toy.train(student, tmp_path, rows=ROWS, eval_rows=ROWS[2:], algorithm=algorithm, **settings)
    assert all(line["logp_diff_abs_max"] < 1e-4 and line["grad_norm"] > 0 for line in result.metrics[1:])
    assert type(transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "model")) is type(
        naive.load(student)
    )
    again = truestep.evaluate(
        tmp_path / "recipe.yaml", {"model.path": str(tmp_path / "model")}, rewards=[], eval_rows=ROWS[2:]
    )
    assert again["eval_divergence"] == pytest.approx(result.metrics[-1]["eval_divergence"], abs=1e-5)
