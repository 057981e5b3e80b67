"""Groups that dynamic sampling drops, and samplers that leave something out."""

from dataclasses import replace

import pytest
import toy

import truestep
from truestep.samplers.builtin import BuiltinSampler


def test_when_every_group_is_dropped_an_advantage_function_sees_no_equal_rewards(tiny_llama, tmp_path):
    algorithm = {"name": "dapo", "overlong_penalty": 0, "advantage": lambda r: (r - r.mean()) / r.std()}
    result = toy.train(tiny_llama, tmp_path, [lambda texts, **_: [1] * len(texts)], algorithm=algorithm, steps=1)
    (line,) = result.metrics
    assert (line["no_signal_share"], line["updates"]) == (1, 0) and 0 < line["logp_diff_abs_max"] < 1e-4
    assert [(s["group"], s["advantage"]) for s in toy.samples(result)[::4]] == [(group, 0) for group in range(8)]


def test_a_sampler_without_supports_is_refused_under_replay(tiny_llama, tmp_path, monkeypatch):
    collect = BuiltinSampler.collect
    monkeypatch.setattr(
        BuiltinSampler, "collect", lambda *given: [[replace(r, support=None) for r in g] for g in collect(*given)]
    )
    with pytest.raises(truestep.UserError, match="records no supports"):
        toy.train(tiny_llama, tmp_path)
