"""Distillation losses against full logits, and the pairs of models that people use."""

import math
from dataclasses import replace

import naive
import pytest
import tiny
import torch
import torch.nn.functional as F
import toy
import transformers
from on_policy import DISTILLING, ROWS, distilling, taught

import truestep
from truestep.algorithms import divergences
from truestep.models import language_model
from truestep.system import devices

K, FLOOR, CAP = 5, -6.5, 3.0
MODES = [
    ("forward_kl_topk", K, False),
    *(
        (name, K, direct)
        for name in ("k1", "k2", "k3", "abs")
        for direct in (True, False)
        if (name, direct) != ("k1", False)
    ),
    *((name, top_k, False) for name in ("forward_kl", "reverse_kl", "jsd") for top_k in (0, K)),
    ("reverse_kl", 0, True),
]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), "qwen3", seed=1, hidden_size=48)


def kl(p, q):
    return F.kl_div(q.log(), p, reduction="none").sum(1)


def naive_divergence(name, student, teacher, ids, top_k):
    """From full log-probs, [T, V] each."""
    top = teacher.topk(top_k).indices
    if name == "forward_kl_topk":
        s, t = (side.gather(1, top).clamp(min=FLOOR) for side in (student, teacher))
        return (t.exp() * (t - s)).sum(1).clamp(min=0)
    if name in ("k1", "k2", "k3", "abs"):
        s, t = (side.gather(1, ids[:, None])[:, 0].clamp(min=FLOOR) for side in (student, teacher))
        return {"k1": s - t, "k2": (s - t) ** 2 / 2, "k3": (t - s).exp() - (t - s) - 1, "abs": (s - t).abs()}[name]
    q, p = student.exp(), teacher.exp()
    if top_k:
        q, p = (torch.cat([x.gather(1, top), 1 - x.gather(1, top).sum(1, keepdim=True)], 1) for x in (q, p))
    mixture = 0.3 * p + 0.7 * q
    return {"forward_kl": kl(p, q), "reverse_kl": kl(q, p), "jsd": 0.3 * kl(p, mixture) + 0.7 * kl(q, mixture)}[name]


@pytest.mark.parametrize(("name", "top_k", "policy_gradient"), MODES)
def test_every_loss_and_gradient_equals_a_full_logit_reference(
    tiny_llama, teacher, monkeypatch, name, top_k, policy_gradient
):
    monkeypatch.setattr(
        language_model, "device_limits", lambda _: devices.DeviceLimits(1536, 64, logits_per_chunk=1400)
    )
    settings = {"loss": name, "policy_gradient": policy_gradient, "min_logprob": FLOOR, "max_loss": CAP, "beta": 0.3}
    parts = distilling(tiny_llama, {"path": teacher, "top_k": top_k, "temperature": 1.3}, **settings)
    examples, student_module, teacher_module = taught(parts), naive.load(tiny_llama), naive.load(teacher)

    losses = []
    for example in examples:
        student = naive.distribution(student_module, example, 0.8, replay=False)
        target = naive.distribution(teacher_module, example, 1.3, replay=False).detach()
        value = naive_divergence(name, student, target, example.ids, top_k).clamp(-CAP, CAP)
        on_support = naive.logprobs(student_module, example, 0.8)
        losses.append(value.detach() * (on_support - on_support.detach()).exp() if policy_gradient else value)
    expected = torch.cat(losses).mean()
    expected.backward()
    for budget in (1, 1000):
        parts.engine.tokens_per_pass = budget
        loss, gradients = naive.backward(parts, examples)
        assert loss == pytest.approx(expected.item(), abs=1e-5)
        naive.assert_same_gradients(gradients, naive.gradients(student_module))


@pytest.mark.parametrize(("name", "top_k", "policy_gradient"), MODES)
def test_a_teacher_equal_to_the_student_teaches_nothing(tiny_llama, name, top_k, policy_gradient):
    teacher = {"path": tiny_llama, "top_k": top_k, "temperature": 0.8}
    parts = distilling(tiny_llama, teacher, loss=name, policy_gradient=policy_gradient)
    loss, gradients = naive.backward(parts, taught(parts))
    assert loss == pytest.approx(0, abs=1e-6)
    if name not in ("abs", "forward_kl_topk"):
        assert max(gradient.abs().max() for gradient in gradients.values()) < 1e-5


@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_the_gradient_of_forward_kl_topk_has_its_closed_form(shift):
    teacher = torch.tensor([[0.5, 0.3, 0.15, 0.05]], dtype=torch.float64).log()
    logits = (teacher + shift * torch.tensor([0, 0, -20, 1])).requires_grad_()
    student = logits.log_softmax(1)
    divergences.forward_kl_topk(
        student[:, :3], student.detach()[:, :3] if not shift else teacher[:, :3], -10
    ).sum().backward()
    unclamped = teacher.exp() * torch.tensor([1, 1, 0 if shift else 1, 0])
    if shift:  # the floored entry still adds to the value, and has no gradient
        assert student[0, 2] < -10
    assert torch.allclose(logits.grad, unclamped.sum() * student.exp() - unclamped)


@pytest.mark.parametrize("top_k", [0, 3])
@pytest.mark.parametrize(
    "divergence", [divergences.reverse_kl, divergences.forward_kl, lambda s, t: divergences.jsd(s, t, 0.5)]
)
def test_a_free_student_ends_at_the_teacher(divergence, top_k):
    torch.manual_seed(0)
    teacher, logits = torch.randn(1, 20).log_softmax(1), torch.randn(1, 20, requires_grad=True)
    top = teacher.topk(top_k).indices

    def outcomes(logprobs):
        tail = logprobs.scatter(1, top, -1e30).logsumexp(1)
        return torch.column_stack([logprobs.gather(1, top), tail]) if top_k else logprobs

    optimizer = torch.optim.Adam([logits], lr=0.1)
    for _ in range(300):
        optimizer.zero_grad()
        divergence(outcomes(logits.log_softmax(1)), outcomes(teacher)).backward()
        optimizer.step()
    assert torch.allclose(outcomes(logits.log_softmax(1)).exp(), outcomes(teacher).exp(), atol=2e-3)


def test_a_task_reward_can_be_mixed_in(tiny_llama, teacher):
    rewards = [[1, 0], [0, 3]]
    mixed = distilling(tiny_llama, teacher, reward_coef=0.5, distill_coef=2.0)
    examples = taught(mixed, rewards=rewards)
    alone = naive.backward(distilling(tiny_llama, teacher), examples)[1]
    grpo = naive.backward(naive.build(tiny_llama, rollout=DISTILLING), examples)[1]
    naive.assert_same_gradients(naive.backward(mixed, examples)[1], {n: 2 * alone[n] + 0.5 * grpo[n] for n in alone})


@pytest.mark.parametrize(("student_rows", "teacher_rows"), [(264, 320), (320, 264)])
@pytest.mark.parametrize("top_k", [0, 300])
def test_heads_padded_to_different_sizes_agree_on_the_real_ids(tmp_path, student_rows, teacher_rows, top_k):
    paths = []
    for rows in (student_rows, teacher_rows):
        model = tiny.make_model(vocab_size=320)
        model.resize_token_embeddings(rows)
        model.save_pretrained(tmp_path / str(rows))
        tiny.make_tokenizer().save_pretrained(tmp_path / str(rows))
        paths.append(str(tmp_path / str(rows)))
    parts = distilling(paths[0], {"path": paths[1], "top_k": top_k}, {"max_new_tokens": 4}, loss="reverse_kl")
    assert naive.backward(parts, taught(parts))[0] == pytest.approx(0, abs=1e-6)


def test_a_teacher_with_two_ids_swapped_is_refused_by_naming_one(tiny_llama, tmp_path):
    path = tiny.save_model(tmp_path)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace('"X":', '"swap":').replace('"Y":', '"X":').replace('"swap":', '"Y":'))
    with pytest.raises(truestep.UserError, match=r"'X' is id 60 to the student and id 61 to the teacher \(2 tokens"):
        distilling(tiny_llama, path)


@pytest.mark.parametrize("prompt", ["same", "own"])
def test_the_teacher_reads_the_students_prompt_or_its_own(tiny_llama, tmp_path, prompt):
    tokenizer = tiny.make_tokenizer("Q: {{ messages[0].content }}{{ mood }} A:")
    path = tiny.save_model(tmp_path, tokenizer=tokenizer, seed=1)
    parts = naive.build(
        tiny_llama,
        teacher={"path": path, "prompt": prompt},
        algorithm={"name": "distill"},
        rollout=DISTILLING,
        data={"template_kwargs": {"mood": "!"}},
    )
    example = taught(parts)[0]
    own = replace(example.prompt, ids=torch.tensor(tokenizer.encode("Q: one! A:")))
    expected = naive.logprobs(
        naive.load(path), replace(example, prompt=own) if prompt == "own" else example, replay=False
    )
    assert torch.allclose(example.teacher.logprobs.double(), expected, atol=5e-5)


def test_rows_go_to_the_teacher_that_serves_them(tiny_llama, teacher, tmp_path):
    teachers = [
        {"path": teacher, "column": "topic", "serves": ["b", 3]},
        {"path": tiny_llama, "column": "topic", "serves": "a"},
    ]
    rows = [{"prompt": "x", "topic": topic} for topic in ("a", "b", "a", "3")]
    examples = taught(distilling(tiny_llama, teachers), rows, samples=1)
    for example, path in zip(examples, [tiny_llama, teacher] * 2, strict=True):
        expected = naive.logprobs(naive.load(path), example, replay=False)
        assert torch.allclose(example.teacher.logprobs.double(), expected, atol=5e-5)
    with pytest.raises(truestep.UserError, match="row 5: no teacher serves topic 'c'"):
        toy.train(
            tiny_llama,
            tmp_path,
            rows=[*rows, {"prompt": "x", "topic": "c"}],
            teacher=teachers,
            algorithm={"name": "distill"},
        )


@pytest.mark.parametrize("algorithm", [{"loss": "reverse_kl"}, {"loss": "k1", "policy_gradient": True}])
def test_a_base_student_goes_on_stopping_under_a_teacher_that_ends_differently(tmp_path, algorithm):
    def ends_with(token, never):
        def edit(model):
            model.lm_head.weight.mul_(0.1)
            model.lm_head.bias[token], model.lm_head.bias[never] = 5.5, -14

        return edit

    base = tiny.make_tokenizer(chat_template=None, eos=tiny.END_OF_TEXT)
    student = tiny.save_model(tmp_path / "base", "phi", base, ends_with(tiny.END_OF_TEXT, tiny.EOS))
    teacher = tiny.save_model(tmp_path / "instruct", "phi", None, ends_with(tiny.EOS, tiny.END_OF_TEXT), seed=1)
    result = toy.train(
        student,
        tmp_path / "run",
        rewards=[],
        teacher={"path": teacher, "top_k": 0},
        algorithm={"name": "distill"} | algorithm,
        rollout={"top_k": 0, "top_p": 1.0, "max_new_tokens": 12, "samples_per_prompt": 8},
        steps=50,
        checkpoint={"every": 0},
    )
    assert toy.samples(result)[0]["prompt"].endswith("<|im_start|>assistant\n")
    assert sum(line["completion_length_mean"] for line in result.metrics[-10:]) / 10 < 3
    assert result.metrics[0]["divergence"] < 0.1
    assert transformers.AutoTokenizer.from_pretrained(result.path / "model").chat_template
    assert transformers.GenerationConfig.from_pretrained(result.path / "model").eos_token_id == [
        tiny.END_OF_TEXT,
        tiny.EOS,
    ]


def test_a_run_lowers_the_held_out_divergence_and_reports_the_covered_mass(tiny_llama, teacher, tmp_path):
    result = toy.train(
        tiny_llama,
        tmp_path,
        eval_rows=ROWS,
        teacher={"path": teacher, "top_k": 100},
        algorithm={"name": "distill"},
        steps=15,
    )
    before, first, *_, last = result.metrics
    assert last["eval_divergence"] < 0.7 * before["eval_divergence"]
    assert first["student_mass"] < last["student_mass"] < last["teacher_mass"] < 1
    assert first["logp_diff_abs_max"] < 5e-5 and first["no_signal_share"] == 0
    assert math.isfinite(first["reward_mean"])
    assert len(toy.samples(result)[0]["teacher_logprobs"]) == len(toy.samples(result)[0]["completion_ids"])


@pytest.mark.parametrize("distills", [False, True])
def test_no_tensor_of_tokens_by_vocabulary_is_kept_for_the_backward_pass(tmp_path, monkeypatch, distills):
    monkeypatch.setattr(
        language_model, "device_limits", lambda _: devices.DeviceLimits(1536, 64, logits_per_chunk=80_000)
    )
    path = tiny.save_model(tmp_path, tokenizer=tiny.make_tokenizer(filler=20_000))
    rollout = {"max_new_tokens": 40}
    if distills:
        parts = distilling(path, {"path": path, "top_k": 0}, rollout, loss="jsd")
        examples = taught(parts)
    else:
        parts = naive.build(path, rollout=rollout, algorithm={"entropy_coef": 0.1})
        examples = naive.flat(parts.algorithm.examples(naive.sample(parts, ROWS, 2), [[0, 1]] * 2))
    kept = []

    def keep(tensor):
        """What a backward pass saves for a moment is not kept."""
        kept.extend([tensor.shape] * (torch._C._current_graph_task_id() < 0))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        naive.backward(parts, examples)
    assert kept
    assert not [shape for shape in kept if shape[-1:] >= (20_000,) and shape[0] != 32]  # 32 by V is the head itself
