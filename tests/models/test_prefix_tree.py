"""Sequences that share prefixes at any depth: their layout, its block lists, and both kinds of attention over it."""

from types import SimpleNamespace

import naive
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import flex_attention as torch_flex

from truestep.models import compiling
from truestep.models.attention.flex import BLOCK, block_lists
from truestep.models.packing import hidden_states
from truestep.models.prefix_tree import pack
from truestep.records import Prompt, Rollout

TEXT_MODEL = SimpleNamespace(base_model=None, config=None)


def sequences_of(longest_run):
    """Of a few runs each, from so few ids that many begin alike."""
    runs = st.lists(st.tuples(st.integers(5, 7), st.integers(1, longest_run)), min_size=1, max_size=4)
    return st.lists(runs.map(lambda its: [token for token, count in its for _ in range(count)]), min_size=1, max_size=7)


def packed(sequences):
    return pack(TEXT_MODEL, [(Prompt(torch.tensor(ids[:1])), torch.tensor(ids[1:]).long()) for ids in sequences])


def who_sees_whom(tree, window):
    """[N, N], from the paths alone."""
    sees = np.zeros((len(tree), len(tree)), dtype=bool)
    for path in (branch.path for branch in tree.branches):
        distance = np.arange(len(path))[:, None] - np.arange(len(path))
        sees[np.ix_(path, path)] = (distance >= 0) & (distance < (window or len(path)))
    return sees


@given(sequences_of(3))
def test_each_distinct_prefix_has_one_place_and_sees_only_its_own_beginning(sequences):
    tree = packed(sequences)
    assert len(tree) == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    for ids, path in zip(sequences, tree.paths, strict=True):
        assert tree.ids[path].tolist() == ids
        assert tree.positions[0, path].tolist() == tree.depths[path].tolist() == list(range(len(ids)))
    q, k = np.ogrid[: len(tree), : len(tree)]
    assert np.array_equal((k <= q) & (q < tree.ends), who_sees_whom(tree, None))


@settings(max_examples=40)
@given(sequences_of(200), st.none() | st.integers(1, 400))
def test_block_lists_hold_every_visible_score_and_call_full_only_what_is(sequences, window):
    tree = packed(sequences).padded(BLOCK, TEXT_MODEL)
    sees = torch.from_numpy(who_sees_whom(tree, window)).unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
    lists = block_lists(tree.ends, tree.depths, window)
    partial, full, partial_by_key, full_by_key = (
        torch.tensor([[block in its[:count] for block in range(len(its))] for count, its in zip(*pair, strict=True)])
        for pair in zip(lists[::2], lists[1::2], strict=True)
    )
    assert torch.equal(partial.T, partial_by_key) and torch.equal(full.T, full_by_key) and not (partial & full).any()
    assert torch.equal(full, sees.all((1, 3))) and (partial | full)[sees.any((1, 3))].all()
    assert window or torch.equal(partial | full, sees.any((1, 3)))


def test_prompts_with_images_share_nothing_with_each_other():
    first, second = (Prompt(torch.tensor([5, 6, 7]), vision={"pixel_values": torch.ones(1)}) for _ in range(2))
    tree = pack(TEXT_MODEL, [(prompt, torch.tensor([8, last])) for prompt in (first, second) for last in (1, 2)])
    assert len(tree) == 12 and not set(tree.paths[0]) & set(tree.paths[2])
    starts = {first: tree.paths[0][0], second: tree.paths[2][0]}
    assert tree.prompts == sorted(starts, key=starts.get)


def test_padding_is_never_an_images_placeholder():
    module = SimpleNamespace(config=SimpleNamespace(image_token_id=0))
    assert packed([[5, 6]]).padded(4, module).ids.tolist() == [5, 6, 1, 1]


def deep_examples(scale=1):
    """Four levels: a system prompt, two questions, turns after each, and answers. One ends where others fork."""
    generator = torch.Generator().manual_seed(0)
    system, short, long, turn, other, *answers = (
        torch.randint(5, 262, (scale * length,), generator=generator) for length in (20, 3, 9, 6, 2, 5, 1, 7)
    )
    first, second = Prompt(torch.cat([system, short])), Prompt(torch.cat([system, long]))
    completions = [turn, *(torch.cat([turn, answer]) for answer in answers), torch.cat([other, answers[0]])]
    return [Rollout(prompt, ids) for ids in completions for prompt in (first, second)]


def assert_as_own(model, module, examples, gradients=True):
    hidden = hidden_states(model, examples).split([len(example.ids) for example in examples])
    ours = [
        model.logits(1.0)(h).log_softmax(1).gather(1, e.ids[:, None]) for h, e in zip(hidden, examples, strict=True)
    ]
    own = torch.cat([naive.logprobs(module, example) for example in examples])
    torch.testing.assert_close(torch.cat(ours)[:, 0].double(), own, rtol=0, atol=1e-4)
    if gradients:
        weights = torch.randn(len(own), generator=torch.Generator().manual_seed(0))
        for logprobs in (torch.cat(ours)[:, 0], own):
            (weights * logprobs).mean().backward()
        naive.assert_same_gradients(naive.gradients(model.module), naive.gradients(module))
        model.module.zero_grad()
        module.zero_grad()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_deep_tree_gives_the_models_own_logprobs_and_gradients(tmp_path, family):
    path = tiny.save_model(tmp_path, family)
    assert_as_own(naive.build(path).model, naive.load(path), deep_examples())


@pytest.fixture
def flex_on_the_cpu(monkeypatch):
    """torch refuses its backward pass here, though the plain one is right."""
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    monkeypatch.setattr(compiling, "BACKEND", "eager")
    yield
    torch._dynamo.reset()


def with_flex(tmp_path, family, **config):
    path = tiny.save_model(tmp_path, family, head_dim=16, num_attention_heads=6, hidden_size=48, **config)
    model = naive.build(path).model
    model.features.flex_attention = True
    return model, naive.load(path)


def test_torchs_flex_attention_gives_the_models_own_logprobs_and_gradients(tmp_path, flex_on_the_cpu):
    model, module = with_flex(tmp_path, "gemma2")
    assert_as_own(model, module, deep_examples())
    assert model.features.flex_attention and model.compiler.graphs == 2


@torch.no_grad()
@pytest.mark.slow
def test_the_compiled_kernel_of_a_cpu_obeys_the_block_lists(tmp_path, flex_on_the_cpu, monkeypatch):
    """The plain one builds every score, and ignores them."""
    monkeypatch.setattr(compiling, "BACKEND", "inductor")
    model, module = with_flex(tmp_path, "mistral", sliding_window=290)
    assert_as_own(model, module, deep_examples(scale=14), gradients=False)
    assert model.features.flex_attention

    monkeypatch.setattr(
        "truestep.models.attention.flex.block_lists", lambda ends, *others: block_lists(ends * 9, *others)
    )
    with pytest.raises(AssertionError, match="not close"):
        assert_as_own(model, module, deep_examples(scale=14), gradients=False)
