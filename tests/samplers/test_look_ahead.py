"""What an accelerator does to draw without waiting for each token, here on a CPU."""

from dataclasses import replace

import naive
import pytest
import tiny
import torch
import toy
from test_sampling import scripted

from truestep.errors import Diverged
from truestep.models.decoding import distribution
from truestep.models.decoding.paged_decoder import PagedDecoder
from truestep.samplers import batch
from truestep.system.devices import device_limits

SAMPLINGS = [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.3}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.8}]


def look_ahead(monkeypatch, tokens):
    monkeypatch.setattr(batch, "device_limits", lambda device: replace(device_limits(device), tokens_ahead=tokens))


def watch_taking_back(monkeypatch):
    counts, take_back = [], PagedDecoder.take_back
    monkeypatch.setattr(PagedDecoder, "take_back", lambda self, n: counts.append(n) or take_back(self, n))
    return counts


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_samples_are_those_drawn_one_token_at_a_time(tmp_path, monkeypatch, family, sampling):
    monkeypatch.setattr("truestep.models.decoding.paged_decoder.PAGES_AT_ONCE", 3)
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


@pytest.mark.parametrize("tokens", [0, 3, 31])
def test_a_completion_ends_at_its_first_stop_string_or_id_within_the_tokens_drawn_ahead(tmp_path, monkeypatch, tokens):
    ids = tiny.make_tokenizer().encode("STUVXYéZW")
    parts = naive.build(scripted(tmp_path, ids), rollout={"top_p": 0.5})
    look_ahead(monkeypatch, tokens)
    for stop, length in [
        ({"stop": ["W", "Yé"]}, 8),
        ({"stop": ["Z"], "stop_ids": ids[2:3]}, 3),
        ({"stop": ["TU"], "stop_ids": ids[3:4]}, 3),
    ]:
        (rollout,) = naive.sample(parts, ["hi"], 1, **stop)[0]
        assert (rollout.ids.tolist(), rollout.finish_reason) == (ids[:length], "stop")
        assert len(rollout.logprobs) == length and rollout.support.offsets.tolist() == list(range(length + 1))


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
    advance = PagedDecoder.advance
    monkeypatch.setattr(PagedDecoder, "advance", lambda self, ids: advance(self, ids) * torch.nan)
    with pytest.raises(Diverged, match="not finite"):
        naive.sample(parts, ["hi"], **sampling)
