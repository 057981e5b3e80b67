"""What an accelerator does to draw without waiting for each token, here on a CPU."""

from dataclasses import replace

import naive
import pytest
import tiny
import torch
import toy

import truestep
from truestep.errors import Diverged
from truestep.launch.devices import appetite
from truestep.modeling import distribution, shared_cache
from truestep.modeling.shared_cache import SharedCacheDecoder
from truestep.samplers import builtin
from truestep.samplers.config import Sampling
from truestep.samplers.look_ahead import LookAhead

SAMPLINGS = [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.3}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.8}]


def look_ahead(monkeypatch, tokens):
    monkeypatch.setattr(builtin, "appetite", lambda device: replace(appetite(device), tokens_ahead=tokens))


def watch_taking_back(monkeypatch):
    counts, take_back = [], SharedCacheDecoder.take_back
    monkeypatch.setattr(SharedCacheDecoder, "take_back", lambda self, n: counts.append(n) or take_back(self, n))
    return counts


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_samples_are_those_drawn_one_token_at_a_time(tmp_path, monkeypatch, family, sampling):
    monkeypatch.setattr(shared_cache, "_FIRST_CAPACITY", 2)
    monkeypatch.setattr(distribution, "_FIRST_WIDTH", 2)
    monkeypatch.setattr(distribution, "_GROWTH", 6)
    path = tiny.save_model(tmp_path, family)
    rollout = {"max_new_tokens": 14, "stop_ids": toy.STOP_IDS[::3]}
    parts = naive.build(path, model={"dtype": "fp64"}, rollout=rollout, sampler={"max_rows": 7})
    questions = [row["question"] for row in toy.ROWS[:5]]
    expected = naive.flat(naive.sample(parts, questions, **sampling))

    look_ahead(monkeypatch, 5)
    taken_back = watch_taking_back(monkeypatch)
    for one, other in zip(expected, naive.flat(naive.sample(parts, questions, **sampling)), strict=True):
        assert (one.ids.tolist(), one.finish_reason) == (other.ids.tolist(), other.finish_reason)
        assert (one.support and one.support.tolist()) == (other.support and other.support.tolist())
        assert torch.allclose(one.logprobs, other.logprobs, atol=1e-5)
    assert taken_back
    if sampling == {"top_p": 0.3} and family == "llama":
        assert len(set(naive.flat(taken_back))) > 2, "rows should be cut at different places"


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_nothing_is_read_from_the_device_between_tokens(tiny_llama, sampling):
    """Reading any value of a meta tensor raises."""
    parts = naive.build(tiny_llama)
    model, (prompt,) = parts.model, parts.prompts([{"prompt": "hi"}])
    model.device = model.module.to("meta").device
    requests = [truestep.Request(prompt, 3, (0,))]
    with torch.inference_mode():
        decoder = SharedCacheDecoder(model, requests, 3, 8)
        decoder.admit(requests)
        ahead = LookAhead(decoder, model.logits(0.7), Sampling(**sampling), 4)
        attempts = ahead.launch(torch.tensor([7, 8, 9]), torch.rand(4, 3, dtype=torch.float64))
    assert [attempt.ids.shape for attempt in attempts] == [(3,)] * 4
    with pytest.raises(NotImplementedError, match="meta"):
        attempts[0].read()


def test_where_supports_are_always_too_wide_it_soon_tries_one_token_only(tmp_path, monkeypatch):
    monkeypatch.setattr(distribution, "_FIRST_WIDTH", 2)
    path = tiny.save_model(tmp_path, edit=lambda model: model.lm_head.weight.mul_(1e-3))
    look_ahead(monkeypatch, 8)
    taken_back = watch_taking_back(monkeypatch)
    naive.sample(naive.build(path, rollout={"max_new_tokens": 12, "top_p": 0.9}), ["hi"], 1)
    assert taken_back[:5] == [[8], [4], [2], [1], [1]]


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_logits_that_turn_to_nan_ahead_stop_the_run(tiny_llama, monkeypatch, sampling):
    parts = naive.build(tiny_llama, rollout={"max_new_tokens": 8})
    look_ahead(monkeypatch, 7)
    advance = SharedCacheDecoder.advance
    monkeypatch.setattr(SharedCacheDecoder, "advance", lambda self, ids: advance(self, ids) * torch.nan)
    with pytest.raises(Diverged, match="not finite"):
        naive.sample(parts, ["hi"], **sampling)
