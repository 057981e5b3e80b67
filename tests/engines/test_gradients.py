"""The fast path gives the gradients of a naive computation, for every model and every cut into passes."""

import gc
from dataclasses import replace

import naive
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from on_policy import ROLLOUT, grpo_examples, naive_loss

from truestep.errors import UserError
from truestep.interfaces import Loss
from truestep.models import language_model
from truestep.models.packing import micro_batch_tokens, plan_micro_batches
from truestep.records import ForwardOptions, Prompt, Request, Rollout, Support, numbered
from truestep.system import devices


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(language_model, "device_limits", lambda _: devices.DeviceLimits(1536, 64, logits_per_chunk=800))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_samples_and_learns_as_its_own_forward_would(family, tmp_path, monkeypatch):
    path = tiny.save_model(tmp_path, family)
    parts, module = naive.build(path, rollout=ROLLOUT), naive.load(path)
    features = parts.model.features
    assert features.shared_prompts == (family != "qwen3_5_text")
    assert features.support_head and features.cached_decoding

    examples = grpo_examples(parts)
    assert min(len(example.prompt.ids) for example in examples) > tiny.WINDOW
    assert len({len(example.ids) for example in examples}) > 1
    for example in examples:
        assert torch.allclose(example.logprobs, naive.logprobs(module, example, 0.7), atol=5e-5)
    expected = naive_loss(module, examples)
    expected.backward()
    for budget in (1, 50, 70, 10_000):
        parts.engine.tokens_per_pass = budget
        loss, gradients = naive.backward(parts, examples)
        assert loss == pytest.approx(expected.item(), abs=1e-6)
        naive.assert_same_gradients(gradients, naive.gradients(module))

    chunks = []
    monkeypatch.setattr(parts.model, "tokens_per_chunk", lambda _: 4)
    parts.model.module.get_output_embeddings().register_forward_hook(lambda _, __, out: chunks.append(out.shape[-2]))
    for example, scores in zip(examples, parts.engine.forward(examples, ForwardOptions(0.7)), strict=True):
        assert torch.allclose(scores.logprobs.double(), naive.logprobs(module, example, 0.7, replay=False), atol=5e-5)
    assert max(chunks) == 4


@pytest.mark.parametrize("rollout", [{}, {"replay": False}, {"top_k": 0}, {"top_k": 0, "top_p": 1.0}])
@pytest.mark.parametrize("recompute", [False, True])
def test_chunks_and_recomputation_change_no_gradient(tiny_llama, small_chunks, rollout, recompute):
    parts = naive.build(tiny_llama, rollout=ROLLOUT | rollout, engine={"gradient_checkpointing": recompute})
    module, examples = naive.load(tiny_llama), grpo_examples(parts)
    naive_loss(module, examples, replay=rollout.get("replay", True)).backward()
    calls = []
    parts.model.module.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    naive.assert_same_gradients(naive.backward(parts, examples)[1], naive.gradients(module))
    assert len(calls) == 1 + recompute


@pytest.mark.parametrize(
    ("prompts", "distinct"),
    [
        ([[5, 6, 7, 8], [5, 6, 9, 8, 4], [5, 6, 7, 3]], 8),
        ([[5, 6, 7], [5, 6, 7]], 3),
        ([[5, 6, 7, 8], [5, 6]], 4),
        ([[5, 6, 7], [5]], 3),
        ([[5, 6, 7], [4, 6, 7]], 6),
    ],
)
@pytest.mark.parametrize("samples", [1, 2])
def test_what_sequences_begin_with_alike_is_computed_once(tiny_llama, prompts, distinct, samples):
    parts, module, computed = naive.build(tiny_llama), naive.load(tiny_llama), []
    parts.model.module.model.norm.register_forward_hook(lambda _, __, output: computed.append(output.shape[1]))
    requests = [Request(Prompt(torch.tensor(ids)), samples, (seed,)) for seed, ids in enumerate(prompts)]
    sampling = parts.recipe.rollout.model_copy(update={"max_new_tokens": 3})
    rollouts = naive.flat(parts.sampler.collect(parts.sampler.submit(requests, sampling)))
    assert computed[0] == distinct
    for rollout in rollouts:
        assert torch.allclose(rollout.logprobs, naive.logprobs(module, rollout), atol=5e-5)

    examples = [replace(r, advantages=torch.full_like(r.logprobs, 1 + index)) for index, r in enumerate(rollouts)]
    naive_loss(module, examples, temperature=1.0).backward()
    naive.assert_same_gradients(naive.backward(parts, examples)[1], naive.gradients(module))
    inputs = [(*e.prompt.ids.tolist(), *e.ids[:-1].tolist()) for e in examples]
    assert computed[-1] == len({ids[: end + 1] for ids in inputs for end in range(len(ids))})


@pytest.mark.parametrize(("room", "times"), [(3, 2), (4, 1), (9, 1), (100, 1)])
def test_the_head_runs_again_only_for_completions_longer_than_a_chunk(tiny_llama, monkeypatch, room, times):
    parts, module, chunks = naive.build(tiny_llama), naive.load(tiny_llama), []
    monkeypatch.setattr(parts.model, "tokens_per_chunk", lambda _: room)
    parts.model.module.lm_head.register_forward_hook(lambda _, inputs, __: chunks.append(inputs[0].shape[-2]))
    prompt = Prompt(torch.tensor([7, 8]))
    examples = [
        replace(Rollout(prompt, torch.arange(10, 10 + n)), advantages=torch.full((n,), 0.5 * n)) for n in (4, 1, 3, 4)
    ]
    naive_loss(module, examples, temperature=1.0).backward()
    naive.assert_same_gradients(naive.backward(parts, examples)[1], naive.gradients(module))
    assert sum(chunks) == 12 * times and max(chunks) <= room


def test_completions_of_one_token_learn_from_the_prompts_last_position(tiny_llama):
    parts, module = naive.build(tiny_llama, rollout=ROLLOUT | {"max_new_tokens": 1}), naive.load(tiny_llama)
    examples = grpo_examples(parts)
    naive_loss(module, examples).backward()
    naive.assert_same_gradients(naive.backward(parts, examples)[1], naive.gradients(module))


def test_kl_and_entropy_are_taken_over_the_support(tiny_llama):
    parts = naive.build(tiny_llama, rollout=ROLLOUT, algorithm={"kl_coef": 0.3, "entropy_coef": 0.2})
    module, reference = naive.load(tiny_llama), naive.load(tiny_llama)
    for model in (module, parts.model.module):
        model.model.layers[0].mlp.down_proj.weight.data.mul_(0.8)
    examples = grpo_examples(parts)
    scores = parts.engine.forward(examples, parts.algorithm.options, reference=True)
    examples = [replace(e, reference_logprobs=s.logprobs) for e, s in zip(examples, scores, strict=True)]

    extra = 0
    for example in examples:
        gap = naive.logprobs(reference, example, 0.7).detach() - naive.logprobs(module, example, 0.7)
        entropy = torch.distributions.Categorical(logits=naive.distribution(module, example, 0.7)).entropy()
        extra = extra + (0.3 * (gap.exp() - gap - 1) - 0.2 * entropy).sum()
    expected = naive_loss(module, examples) + extra / sum(len(example.ids) for example in examples)
    expected.backward()
    loss, gradients = naive.backward(parts, examples)
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    naive.assert_same_gradients(gradients, naive.gradients(module))


@pytest.mark.parametrize(
    ("mode", "weight"),
    [
        ("token-mean", lambda length: 1 / 40),
        ("token-sum", lambda length: 1),
        ("seq-mean-token-sum", lambda length: 1 / 4),
        ("seq-mean-token-mean", lambda length: 1 / (4 * length)),
        ("seq-mean-token-sum-norm", lambda length: 1 / (4 * 32)),
    ],
)
def test_the_cut_into_micro_batches_never_changes_the_normalisation(tiny_llama, mode, weight):
    parts = naive.build(tiny_llama, rollout={"max_new_tokens": 32}, algorithm={"aggregation": mode})
    module, prompt = naive.load(tiny_llama), Prompt(torch.tensor([7, 8]))
    examples = [
        replace(Rollout(prompt, torch.arange(10, 10 + n)), advantages=torch.full((n,), advantage))
        for n, advantage in zip((1, 3, 9, 27), (1.0, -2.0, 0.5, 1.5), strict=True)
    ]
    sum(-weight(len(e.ids)) * (e.advantages * naive.logprobs(module, e)).sum() for e in examples).backward()
    for budget, passes in ((100, 1), (28, 2), (1, 4)):
        assert len(plan_micro_batches(examples, budget, shared=True)) == passes
        parts.engine.tokens_per_pass = budget
        naive.assert_same_gradients(naive.backward(parts, examples)[1], naive.gradients(module))


@pytest.mark.parametrize("sizes", [(40, 1, 3, 200, 2, 9, 1), (2, 1, 3, 1, 2, 1, 2)])
def test_supports_of_any_mix_of_sizes_give_the_models_own_gradient(tiny_llama, small_chunks, sizes):
    parts, module = naive.build(tiny_llama, rollout=ROLLOUT), naive.load(tiny_llama)
    generator = torch.Generator().manual_seed(0)
    supports = [torch.randperm(262, generator=generator)[:size] for size in sizes]
    example = replace(
        Rollout(Prompt(torch.tensor([7, 8])), torch.stack([support[len(support) // 2] for support in supports])),
        support=Support(torch.cat(supports).int(), torch.tensor([0, *sizes]).cumsum(0)),
        advantages=torch.arange(1.0, len(sizes) + 1),
    )
    naive_loss(module, [example]).backward()
    naive.assert_same_gradients(naive.backward(parts, [example])[1], naive.gradients(module))


def test_head_rows_outside_the_supports_get_no_gradient(tiny_llama):
    parts = naive.build(tiny_llama, rollout=ROLLOUT | {"top_k": 3})
    examples = grpo_examples(parts)
    touched = naive.backward(parts, examples)[1]["lm_head.weight"].any(1).nonzero()[:, 0].tolist()
    with_choice = {i for e in examples for support in e.support.tolist() if len(support) > 1 for i in support}
    assert touched and set(touched) <= with_choice


@pytest.mark.parametrize(
    ("support", "message"),
    [
        (None, "lacks"),
        (Support(torch.tensor([5, 6]).int(), torch.tensor([0, 2])), "lacks"),
        (Support(torch.tensor([5, 6, 5, 7]).int(), torch.tensor([0, 2, 4])), "token 6, at position 1.*outside its"),
        (Support(torch.tensor([5, 6, 9999]).int(), torch.tensor([0, 1, 3])), "outside the vocabulary"),
    ],
)
def test_a_missing_or_wrong_support_is_an_error(tiny_llama, support, message):
    example = replace(Rollout(Prompt(torch.tensor([9])), torch.tensor([5, 6])), support=support)
    with pytest.raises(ValueError, match=message):
        naive.build(tiny_llama).engine.forward([example], ForwardOptions(replay=True))


def test_an_own_loop_with_a_reference_kl_is_told_what_to_do(tiny_llama):
    parts = naive.build(tiny_llama, rollout=ROLLOUT, algorithm={"kl_coef": 0.3})
    with pytest.raises(UserError, match=r"`parts\.update` the reference's"):
        naive.backward(parts, grpo_examples(parts))


@given(
    st.lists(st.tuples(st.integers(1, 20), st.lists(st.integers(1, 20), min_size=1, max_size=5)), max_size=5),
    st.integers(1, 120),
    st.booleans(),
)
def test_micro_batches_hold_every_example_once_and_cut_only_groups_over_the_budget(shapes, budget, shared):
    prompts = [Prompt(torch.zeros(length)) for length, _ in shapes]
    groups = numbered(
        [Rollout(p, torch.zeros(n)) for n in lengths] for p, (_, lengths) in zip(prompts, shapes, strict=True)
    )
    examples = naive.flat(groups)
    passes = [[examples[index] for index in indices] for indices in plan_micro_batches(examples, budget, shared)]
    assert naive.flat(passes) == examples
    assert all(len(one) == 1 or micro_batch_tokens(one, shared) <= budget for one in passes)
    for group in groups:
        assert micro_batch_tokens(group, shared) > budget or any(set(group) <= set(one) for one in passes)


def test_no_chunk_of_logits_outlives_its_backward_pass(tiny_llama, monkeypatch):
    """The loss leaves the entropy unused, so the backward pass never consumes what that saved."""
    parts, held = naive.build(tiny_llama, rollout={"max_new_tokens": 28}), []
    monkeypatch.setattr(parts.model, "tokens_per_chunk", lambda _: 7)
    examples = naive.flat(parts.algorithm.examples(naive.sample(parts, ["hi"], 2), [[0, 1]]))
    assert sum(len(example.ids) for example in examples) > 3 * 7

    def count_chunks(_):
        tensors = (thing for thing in gc.get_objects() if type(thing) is torch.Tensor)
        held.append(sum(tensor.shape == (7, parts.model.vocabulary.size) for tensor in tensors))

    parts.model.module.model.norm.weight.register_hook(count_chunks)
    loss = Loss(ForwardOptions(entropy=True), lambda _, scores: sum(one.logprobs.sum() for one in scores))
    parts.engine.forward_backward(examples, loss)
    assert held == [0]
