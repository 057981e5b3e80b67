"""A model gets each fast path only where it reproduces the model's own forward, and is correct either way."""

import naive
import pytest
import tiny
import torch
import transformers

from truestep.models.decoding import decoders
from truestep.models.language_model import Features
from truestep.records import ForwardOptions, Prompt, Rollout

ROLLOUT = {"max_new_tokens": 5, "top_k": 20}


def assert_exact(parts, module):
    examples = naive.flat(naive.sample(parts, ["hi", "a longer question"], 2))
    for example, scores in zip(examples, parts.engine.forward(examples, ForwardOptions(replay=True)), strict=True):
        expected = naive.logprobs(module, example)
        assert torch.allclose(example.logprobs, expected, atol=1e-4)
        assert torch.allclose(scores.logprobs.double(), expected, atol=1e-4)


def large_head(model):
    model.lm_head.weight.mul_(4)
    if model.lm_head.bias is not None:
        model.lm_head.bias.normal_()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 3.0}),
        ("phi", {}),
    ],
)
def test_soft_caps_scales_and_biases_are_part_of_the_support_head(tmp_path, family, config):
    path = tiny.save_model(tmp_path, family, edit=large_head, **config)
    parts = naive.build(path, rollout=ROLLOUT)
    assert parts.model.features.support_head
    assert_exact(parts, naive.load(path))


def test_a_head_that_we_do_not_know_is_computed_by_the_model_itself(tiny_llama, monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def with_a_far_soft_cap(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        output.logits = 30 * torch.tanh(output.logits / 30)
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", with_a_far_soft_cap)
    parts = naive.build(tiny_llama, rollout=ROLLOUT)
    assert parts.model.features == Features(shared_prompts=True, support_head=False, cached_decoding=True)
    assert_exact(parts, naive.load(tiny_llama))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 4}),  # attention sinks
        ("bloom", {}),  # attention of its own
        ("mamba", {"state_size": 4}),  # no attention
    ],
)
def test_a_model_that_cannot_share_prompts_keeps_the_other_fast_paths(tmp_path, family, config):
    path = tiny.save_model(tmp_path, family, **config)
    parts = naive.build(path, rollout=ROLLOUT)
    assert parts.model.features == Features(shared_prompts=False, support_head=True, cached_decoding=True)
    assert_exact(parts, naive.load(path))


def test_a_window_longer_than_the_probe_that_attention_is_not_told_of_is_noticed(tmp_path, monkeypatch):
    path = tiny.save_model(tmp_path, "mistral", sliding_window=20)
    assert_exact(naive.build(path, rollout=ROLLOUT), naive.load(path))

    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    ours = functions["truestep"]
    monkeypatch.setitem(functions._global_mapping, "truestep", lambda *a, sliding_window=None, **k: ours(*a, **k))
    parts = naive.build(path, rollout=ROLLOUT)
    assert not parts.model.features.shared_prompts
    assert_exact(parts, naive.load(path))


def test_a_leak_far_below_the_probes_tolerance_is_noticed(tiny_llama, monkeypatch):
    layer = transformers.models.llama.modeling_llama.LlamaMLP
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda self, x: forward(self, x) + 1e-7 * x.cumsum(1))
    assert not naive.build(tiny_llama).model.features.shared_prompts


def test_a_model_whose_cache_fails_is_decoded_without_one(tmp_path, monkeypatch):
    path = tiny.save_model(tmp_path, "qwen3_5_text")
    monkeypatch.setattr(decoders.OwnCacheDecoder, "keep", lambda *_: 1 / 0)
    parts = naive.build(path, rollout=ROLLOUT)
    assert not parts.model.features.cached_decoding
    assert_exact(parts, naive.load(path))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_sequence_does_not_see_its_neighbours_in_a_pass(tmp_path, family):
    engine = naive.build(tiny.save_model(tmp_path, family)).engine
    shared, other = Prompt(torch.tensor([9, 8, 7])), Prompt(torch.tensor([30, 31]))
    last = [Rollout(shared, torch.tensor([40, 41, 42])), Rollout(other, torch.tensor([50, 51]))]
    before, after = (
        engine.forward([Rollout(shared, torch.tensor(ids)), *last], ForwardOptions())
        for ids in ([10, 11, 12], [20, 21, 22])
    )
    assert not torch.equal(before[0].logprobs, after[0].logprobs)
    assert all(torch.equal(a.logprobs, b.logprobs) for a, b in zip(before[1:], after[1:], strict=True))


def test_dropout_is_off(tmp_path):
    path = tiny.save_model(tmp_path, "gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    parts = naive.build(path, rollout=ROLLOUT, engine={"gradient_checkpointing": True})
    examples = naive.flat(parts.algorithm.examples(naive.sample(parts, ["hi"]), [[0, 1, 2]]))
    for example, scores in zip(
        examples, parts.engine.forward_backward(examples, parts.algorithm.loss(examples))[1], strict=True
    ):
        assert torch.allclose(scores.logprobs.double(), example.logprobs, atol=5e-5)


def test_a_model_whose_layers_differ_in_size_takes_the_fast_path(tmp_path):
    sizes = {"global_head_dim": 16, "vocab_size_per_layer_input": 262, "hidden_size_per_layer_input": 8}
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": tiny.WINDOW}
    path = tiny.save_model(tmp_path, "gemma4_text", **sizes, **layers)
    parts = naive.build(path, rollout=ROLLOUT)
    assert parts.model.features.shared_prompts
    assert_exact(parts, naive.load(path))


def test_repeating_key_heads_as_accelerators_need_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("truestep.models.attention.branches.fuses_grouped_heads", lambda *_, **__: False)
    path = tiny.save_model(tmp_path, "mistral", sliding_window=24)
    parts = naive.build(path, rollout=ROLLOUT)
    assert parts.model.features.shared_prompts
    assert_exact(parts, naive.load(path))
