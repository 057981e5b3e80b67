"""The sampler draws from the stated distribution, and records it."""

import math
from types import SimpleNamespace

import naive
import pytest
import scipy.stats
import tiny
import torch
import toy
import transformers
from hypothesis import example as also
from hypothesis import given
from hypothesis import strategies as st

import truestep
from truestep.config import Sampling
from truestep.errors import Diverged
from truestep.models.decoding import paged_decoder
from truestep.models.decoding.distribution import draw
from truestep.records import ForwardOptions
from truestep.samplers import batch


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """By the filters of `transformers`, in vLLM's order."""
    scores = transformers.MinPLogitsWarper(min_p)(None, logits[None] / temperature)
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return (transformers.TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores)[0].log_softmax(0)


def draw_one(logits, uniform=0.5, **sampling):
    uniforms = torch.tensor([uniform], dtype=torch.float64)
    (drawn,) = draw(torch.as_tensor(logits)[None].double(), uniforms, Sampling(**sampling))
    support = drawn.supports if drawn.sizes.item() else None
    return SimpleNamespace(id=drawn.ids.item(), logprob=drawn.logprobs.item(), support=support)


def scripted(tmp_path, ids, tokenizer=None, edit=None, **config):
    """A model that, after any other token, writes `ids` in order."""

    def script(model):
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        embedding, head = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.zero_()
        embedding[:, 0] = 1
        for place, token in enumerate(ids):
            embedding[token] = torch.eye(32)[place + 1]
            head[token, place] = 10
        if edit:
            edit(model)

    return tiny.save_model(tmp_path, tokenizer=tokenizer, edit=script, **config)


@given(
    seed=st.integers(0, 1000),
    spread=st.sampled_from([0.1, 1.0, 5.0]),
    top_k=st.sampled_from([0, 1, 5, 100, 699, 5000]),
    top_p=st.sampled_from([0.01, 0.5, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.01, 0.5]),
    uniform=st.floats(0, 1, exclude_max=True),
)
@also(seed=0, spread=1.0, top_k=0, top_p=0.5, min_p=0.1, uniform=0.3)
def test_support_and_logprob_are_those_of_a_full_sort(seed, spread, top_k, top_p, min_p, uniform):
    logits = torch.randn(700, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * spread
    expected = filtered(logits, top_k=top_k, top_p=top_p, min_p=min_p)
    drawn = draw_one(logits, uniform, top_k=top_k, top_p=top_p, min_p=min_p)
    support = range(700) if drawn.support is None else sorted(drawn.support)
    assert list(support) == expected.isfinite().nonzero()[:, 0].tolist()
    assert drawn.logprob == pytest.approx(expected[drawn.id].item(), abs=1e-9)


@given(
    seed=st.integers(0, 1000), size=st.sampled_from([1, 511, 512, 513, 1500]), uniform=st.floats(0, 1, exclude_max=True)
)
def test_without_truncation_a_uniform_picks_the_id_that_one_running_sum_would(seed, size, uniform):
    logits = torch.randn(size, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 3
    logits[400:1100] = -1e30
    cumulative, drawn = logits.softmax(0).cumsum(0), draw_one(logits, uniform)
    assert cumulative[drawn.id] - math.exp(drawn.logprob) - 1e-9 <= uniform <= cumulative[drawn.id] + 1e-9
    assert drawn.logprob == pytest.approx(logits.log_softmax(0)[drawn.id].item(), abs=1e-9) and drawn.logprob > -99


def test_the_nucleus_is_renormalised():
    drawn = draw_one(torch.tensor([0.5, 0.3, 0.15, 0.05]).log(), uniform=0.7, top_p=0.75)
    assert (drawn.id, drawn.support.tolist()) == (1, [0, 1])
    assert math.exp(drawn.logprob) == pytest.approx(0.3 / 0.8)


@pytest.mark.parametrize("ties", [3, 300])
def test_ties_with_the_kth_logit_are_all_recorded(ties):
    drawn = draw_one([2, *[1] * ties, 0], uniform=0.0, top_k=2)
    assert sorted(drawn.support) == list(range(ties + 1))
    assert math.exp(drawn.logprob) == pytest.approx(math.e / (math.e + ties))


def test_logits_that_are_not_finite_stop_the_run():
    with pytest.raises(Diverged, match="not finite"):
        draw_one([0, math.nan], top_p=0.9)


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.6, "top_k": 20}, {"top_p": 0.8}, {"temperature": 1.5, "min_p": 0.2}]
)
def test_samples_follow_the_stated_distribution(tiny_llama, sampling):
    parts = naive.build(tiny_llama, rollout={"max_new_tokens": 1} | sampling, sampler={"max_rows": 3000})
    (group,) = naive.sample(parts, ["hi"], samples=6000)
    expected = filtered(naive.logits(naive.load(tiny_llama), group[0].prompt, [0])[0].detach(), **sampling).exp() * 6000
    counts = torch.bincount(torch.cat([rollout.ids for rollout in group]), minlength=len(expected)).double()
    assert not counts[expected == 0].any()
    common = expected >= 5
    bins = [
        [*x[common].tolist(), *([x[~common].sum().item()] if expected[~common].any() else [])]
        for x in (counts, expected)
    ]
    assert scipy.stats.chisquare(*bins).pvalue > 0.01


def test_positions_draw_independently(tmp_path):
    path = tiny.save_model(tmp_path, edit=lambda model: model.lm_head.weight.zero_())
    (group,) = naive.sample(naive.build(path, rollout={"max_new_tokens": 2}), ["hi"], samples=2000)
    quarters = torch.stack([rollout.ids for rollout in group if len(rollout.ids) == 2]) * 4 // 262
    table = torch.bincount(quarters[:, 0] * 4 + quarters[:, 1]).reshape(4, 4)
    assert scipy.stats.chi2_contingency(table).pvalue > 0.01


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
def test_samples_do_not_depend_on_how_they_were_batched(tmp_path, monkeypatch, family):
    monkeypatch.setattr(paged_decoder, "PAGES_AT_ONCE", 2)
    path = tiny.save_model(tmp_path, family)
    rollout = {"max_new_tokens": 12, "top_p": 0.9, "stop_ids": toy.STOP_IDS}
    questions = [row["question"] for row in toy.ROWS[:5]]
    alone, *batched = (
        naive.flat(
            naive.sample(
                naive.build(path, model={"dtype": "fp64"}, rollout=rollout, sampler={"max_rows": n}), questions
            )
        )
        for n in (1, 2, 7, 64)
    )
    assert len({len(rollout.ids) for rollout in alone}) > 3
    for others in batched:
        for one, other in zip(alone, others, strict=True):
            assert one.ids.tolist() == other.ids.tolist()
            assert one.support.tolist() == other.support.tolist()
            assert torch.allclose(one.logprobs, other.logprobs, atol=1e-5)


def test_a_huge_limit_on_new_tokens_takes_no_memory_before_it_is_used(tiny_llama):
    rollout = {"max_new_tokens": 10**12, "stop_ids": toy.STOP_IDS}
    (group,) = naive.sample(naive.build(tiny_llama, rollout=rollout, sampler={"max_rows": 64}), ["hi"], 64)
    assert {rollout.finish_reason for rollout in group} == {"stop"}


def test_every_part_of_the_seed_matters(tiny_llama):
    parts = naive.build(tiny_llama, rollout={"max_new_tokens": 8})
    (prompt,) = parts.prompts([{"prompt": "hi"}])
    requests = [truestep.Request(prompt, 2, seed) for seed in [(1,), (1, 0), (1, 1), (0, 1), (2,), (1,)]]
    drawn = [
        tuple(r.ids.tolist())
        for r in naive.flat(parts.sampler.collect(parts.sampler.submit(requests, parts.recipe.rollout)))
    ]
    assert len(set(drawn)) == 10
    assert drawn[:2] == drawn[-2:]


def test_the_sampler_takes_new_weights_and_labels_its_rollouts(tiny_llama, tmp_path):
    other = tiny.save_model(tmp_path, seed=1)
    parts = naive.build(tiny_llama, rollout={"max_new_tokens": 4})
    assert naive.sample(parts, ["hi"])[0][0].weight_version == 0
    parts.sampler.load_weights(naive.build(other).engine.weights(), version=7)
    rollout = naive.sample(parts, ["hi"])[0][0]
    assert rollout.weight_version == 7
    assert torch.allclose(rollout.logprobs, naive.logprobs(naive.load(other), rollout), atol=5e-5)


def test_greedy_decoding_is_the_models_own(tiny_llama):
    (rollout,) = naive.sample(naive.build(tiny_llama), ["hi"], 1, temperature=0, max_new_tokens=12)[0]
    own = naive.load(tiny_llama).generate(rollout.prompt.ids[None], do_sample=False, max_new_tokens=12)
    assert rollout.ids.tolist() == own[0, len(rollout.prompt.ids) :].tolist()


def test_the_generation_config_does_not_decide_sampling(tmp_path):
    def narrow(model):
        model.generation_config.update(do_sample=True, top_k=1, top_p=0.001, repetition_penalty=5.0)

    narrowed, plain = (
        naive.sample(naive.build(tiny.save_model(tmp_path / str(n), edit=edit)), ["hi"], 8, max_new_tokens=5)[0]
        for n, edit in enumerate([narrow, None])
    )
    assert len({tuple(rollout.ids.tolist()) for rollout in narrowed}) == 8
    assert [rollout.ids.tolist() for rollout in narrowed] == [rollout.ids.tolist() for rollout in plain]


@pytest.mark.parametrize("sampling", [{}, {"top_k": 400}])
def test_ids_without_a_token_are_banned_on_both_sides(tmp_path, sampling):
    path = tiny.save_model(tmp_path, "phi", vocab_size=300, edit=lambda model: model.lm_head.bias[280].fill_(20))
    parts, module = naive.build(path, rollout={"max_new_tokens": 6} | sampling), naive.load(path)
    examples = naive.sample(parts, ["hi"], 4)[0]
    for example, scores in zip(examples, parts.engine.forward(examples, parts.algorithm.options), strict=True):
        expected = naive.logprobs(module, example, replay=False, allowed=list(range(262)))
        assert torch.allclose(example.logprobs, expected, atol=5e-5)
        assert torch.allclose(scores.logprobs.double(), expected, atol=5e-5)


@pytest.mark.parametrize(
    ("limit", "ids", "reason"), [(9, [50, 51, 4], "stop"), (3, [50, 51, 4], "stop"), (2, [50, 51], "length")]
)
def test_any_end_id_of_the_model_finishes_a_completion(tmp_path, limit, ids, reason):
    path = scripted(tmp_path, [50, 51, 4], edit=lambda model: model.generation_config.update(eos_token_id=[1, 4]))
    rollout = naive.sample(naive.build(path), ["hi"], 1, max_new_tokens=limit)[0][0]
    assert (rollout.ids.tolist(), rollout.finish_reason) == (ids, reason)


@pytest.mark.parametrize(
    ("stop", "text"), [({"stop": ["Yé"]}, "XYé"), ({"stop": ["QQ", "Z"]}, "XYéZ"), ({"stop_ids": [62]}, "XYé")]
)
def test_stop_strings_and_ids_finish_a_completion(tmp_path, stop, text):
    ids = tiny.make_tokenizer().encode("XYéZW")
    assert ids[4] == 62
    parts = naive.build(scripted(tmp_path, ids), rollout=stop)
    rollout = naive.sample(parts, ["hi"], 1)[0][0]
    assert (parts.text(rollout), rollout.finish_reason) == (text, "stop")
    assert rollout.ids.tolist() == ids[: 4 if "Yé" in stop.get("stop", ()) else 5]


def test_the_sampled_ids_are_trained_even_if_their_text_encodes_otherwise(tmp_path):
    tokenizer = tiny.make_tokenizer()
    ids = [*tokenizer.convert_tokens_to_ids(["a", "b"]), tokenizer.encode("é")[0], tiny.EOS]
    result = toy.train(scripted(tmp_path / "model", ids), tmp_path / "run", steps=1)
    line = toy.samples(result)[0]
    assert line["completion_ids"] == ids
    assert tokenizer.encode(line["completion"])[0] != ids[0]
    assert result.metrics[0]["logp_diff_tokens"] == 4 * len(ids)
    assert result.metrics[0]["logp_diff_abs_max"] < 1e-5


def test_an_end_token_that_is_also_padding_is_trained_and_stays_in_the_prompt(tmp_path):
    parts = naive.build(scripted(tmp_path, [50, 51, tiny.EOS], tiny.make_tokenizer(pad=tiny.EOS)))
    ((example, _),) = parts.algorithm.examples(naive.sample(parts, ["hi"], 2), [[1, 0]])
    assert example.ids[example.trained].tolist() == [50, 51, tiny.EOS]
    assert tiny.EOS in example.prompt.ids


def test_without_replay_each_ratio_is_the_mass_of_its_support(tiny_llama):
    parts = naive.build(tiny_llama, rollout={"max_new_tokens": 8, "top_p": 0.8, "replay": False})
    examples = naive.sample(parts, ["hi"])[0]
    for example, scores in zip(examples, parts.engine.forward(examples, parts.algorithm.options), strict=True):
        whole = naive.distribution(naive.load(tiny_llama), example, replay=False).exp()
        mass = torch.stack([row[support].sum() for row, support in zip(whole, example.support.tolist(), strict=True)])
        assert torch.allclose((scores.logprobs - example.logprobs).exp(), mass, atol=1e-5)
        assert ((mass >= 0.8) & (mass < 0.9)).all()


def test_top_p_alone_works_on_a_flat_distribution_of_152k_ids(tmp_path, monkeypatch):
    tokenizer = tiny.make_tokenizer(filler=152_000 - 262)
    path = tiny.save_model(tmp_path, tokenizer=tokenizer, edit=lambda model: model.lm_head.weight.mul_(1e-3))
    parts = naive.build(path, rollout={"max_new_tokens": 4, "top_p": 0.95})
    examples = naive.flat(parts.algorithm.examples(naive.sample(parts, ["hi"], 2), [[0, 1]]))
    assert all(((e.support.sizes - 0.95 * 152_000).abs() < 50).all() for e in examples)
    for example, scores in zip(examples, parts.engine.forward(examples, ForwardOptions(replay=True)), strict=True):
        assert torch.allclose(scores.logprobs.double(), example.logprobs, atol=5e-5)

    monkeypatch.setattr(batch, "MAX_SUPPORT_IDS", 500_000)
    with pytest.raises(truestep.UserError, match=r"more than 500,000 ids.*rollout.top_k"):
        naive.sample(parts, ["hi"], 2)
