"""Rejection and normalised importance weights, against their formulas on the model's own forward."""

import math
from dataclasses import replace

import naive
import pytest
import torch
import toy

import truestep

LIMITS = {
    "token_k1": ([0.8, 1.5], lambda gap: (math.log(0.8) <= -gap) & (-gap <= math.log(1.5))),
    "token_k3": (0.05, lambda gap: gap.exp() - 1 - gap <= 0.05),
    "seq_sum_k1": (2.0, lambda gap: gap.sum().abs() <= math.log(2)),
    "seq_mean_k2": (0.045, lambda gap: (gap**2 / 2).mean() <= 0.045),
    "seq_max_k2": (0.12, lambda gap: (gap**2 / 2).max() <= 0.12),
}


@pytest.mark.parametrize(("name", "level"), list(zip(LIMITS, ["token", "sequence"] * 3, strict=False)))
def test_weights_are_normalised_over_the_step_and_rejected_tokens_leave_the_denominator(tiny_llama, name, level):
    limit, is_kept = LIMITS[name]
    algorithm = {"reject": {name: limit}, "importance_weights": level, "importance_normalize": True}
    parts = naive.build(tiny_llama, algorithm=algorithm, rollout={"max_new_tokens": 9, "stop_ids": toy.STOP_IDS})
    groups = parts.algorithm.examples(naive.sample(parts, ["one", "two", "six"]), [[0, 1, 3], [2, 0, 1], [1, 1, 1]])
    noise = torch.Generator().manual_seed(0)
    groups = [
        [replace(r, logprobs=r.logprobs + 0.3 * torch.randn(len(r.ids), generator=noise)) for r in g] for g in groups
    ]

    own, terms, counted, kept = naive.load(tiny_llama), [], [], []
    for rollout in naive.flat(groups):
        logprobs = naive.logprobs(own, rollout)
        gap = logprobs.detach() - rollout.logprobs
        counted.append((gap if level == "token" else gap.sum()[None]).exp().clamp(max=2))
        kept.append(is_kept(gap).expand_as(gap))
        terms.append((-rollout.advantages * (logprobs - logprobs.detach()).exp() * counted[-1])[kept[-1]])
    (torch.cat(terms).mean() / torch.cat(counted).mean()).backward()

    gradients = {}
    metrics = parts.update(groups, 1, lambda: gradients.update(naive.gradients(parts.model.module)))
    naive.assert_same_gradients(gradients, naive.gradients(own))
    assert 0 < metrics["rejected_share"] == pytest.approx(1 - torch.cat(kept).double().mean().item())


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"reject": {"token_k1": [1.1, 2]}}, "would reject exact samples"),
        ({"reject": {"token_k1": 0.5}}, "would reject exact samples"),
        ({"reject": {"token_k2": [0.5, 2]}}, "give one upper limit"),
        ({"reject": {"seq_max_k1": 2}}, "algorithm.reject"),
        ({"importance_normalize": True}, "Set algorithm.importance_weights too"),
    ],
)
def test_limits_that_make_no_sense_are_refused(tiny_llama, tmp_path, algorithm, message):
    with pytest.raises(truestep.UserError, match=message):
        toy.train(tiny_llama, tmp_path, algorithm=algorithm)
