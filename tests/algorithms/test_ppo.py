"""GAE, whitening and the value loss, against numbers that verl's own functions gave, and against their definitions."""

import pytest
import torch

from truestep.algorithms.choice import build_algorithm
from truestep.algorithms.config import PolicyConfig, PpoConfig
from truestep.algorithms.ppo import ValueRegression, gae
from truestep.config import RolloutConfig
from truestep.errors import UserError
from truestep.records import ForwardOutput, Prompt, Rollout
from truestep.system.ranks import ONE_RANK


def wide(values):
    return values and torch.tensor(values, dtype=torch.float64)


def rollout(reward, values=None, trained=None, penalties=None, **fields):
    zeros = torch.zeros(len(values or penalties or trained), dtype=torch.long)
    mask = torch.tensor(trained).bool() if trained else zeros == 0
    fields |= {"values": wide(values), "kl_penalties": wide(penalties), "reward": reward, "trained": mask}
    return Rollout(Prompt(zeros), zeros, zeros.double(), **fields)


def advantages(config, *rollouts):
    return build_algorithm(config, RolloutConfig()).advantages([list(rollouts)])[0]


def test_advantages_and_the_value_loss_are_verls():
    (one,) = advantages(PpoConfig(gamma=0.9, lam=0.8), rollout(1, [0.5, 9, 0.2, 0.4], [1, 0, 1, 1]))
    assert (one.returns - one.values).tolist() == pytest.approx([0.10624, 0, 0.592, 0.6])
    assert one.advantages.tolist() == pytest.approx([-1.1546, 0, 0.5631, 0.5914], abs=1e-4)
    loss = ValueRegression(0.5, "token-mean", 4, ONE_RANK).loss([one])
    assert loss.total([one], [ForwardOutput(wide([1.2, 0, 0.1, 1]))]).item() == pytest.approx(0.1402, abs=1e-4)


@pytest.mark.parametrize(("clip", "loss", "slope"), [(0.5, 0.125, 0), (None, 0.005, -0.1)])
def test_a_value_that_has_moved_past_the_clip_is_pulled_no_further(clip, loss, slope):
    one, value = rollout(1, [0.0], returns=wide([1])), wide([0.9]).requires_grad_()
    (
        total := ValueRegression(clip, "token-mean", 4, ONE_RANK).loss([one]).total([one], [ForwardOutput(value)])
    ).backward()
    assert (total.item(), value.grad.item()) == pytest.approx((loss, slope))


def test_gae_is_the_discounted_sum_of_later_errors():
    rewards, values = torch.randn(2, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    errors = [rewards[t] + (0.7 * values[t + 1] if t < 8 else 0) - values[t] for t in range(9)]
    expected = [sum(0.35 ** (later - t) * errors[later] for later in range(t, 9)) for t in range(9)]
    torch.testing.assert_close(gae(rewards, values, 0.7, 0.5), torch.stack(expected))


def test_the_reward_is_kept_where_the_last_token_is_not_trained():
    (one,) = advantages(PpoConfig(), rollout(3, [1, 1, 5], [1, 1, 0]))
    assert one.returns[:2].tolist() == [3, 3]


def test_unscored_and_masked_samples_are_no_part_of_the_whitening():
    left_out = rollout(None, [4.0, 4.0]), rollout(7, [1.0], finish_reason="length")
    low, high, *others = advantages(PpoConfig(mask_truncated=True), rollout(0, [0.0]), rollout(2, [0.0]), *left_out)
    assert (low.advantages.item(), high.advantages.item()) == pytest.approx((-(0.5**0.5), 0.5**0.5))
    assert not any(one.trained.any() or one.advantages.any() for one in others)
    assert advantages(PpoConfig(), rollout(1, [0.0]))[0].advantages.item() == 0


def test_penalties_count_from_each_token_on_or_once_for_a_whole_sample():
    pair = rollout(1, penalties=[0.1, 0.2, 9], trained=[1, 1, 0]), rollout(1, penalties=[0.5])
    by_token = advantages(PolicyConfig(advantage="reward", reward_kl_coef=1), *pair)
    assert by_token[0].advantages.tolist() == pytest.approx([0.7, 0.8, 0])
    config = PolicyConfig(advantage="centered", reward_kl_coef=1)
    by_sample = advantages(config, *pair)
    assert [one.advantages[0].item() for one in by_sample] == pytest.approx([0.1, -0.1])
    assert not build_algorithm(config, RolloutConfig()).has_signal(by_sample)


@pytest.mark.parametrize(
    ("config", "call"),
    [(PpoConfig(), "parts.critic.score"), (PolicyConfig(reward_kl_coef=1), "parts.kl_penalty.score")],
)
def test_a_loop_that_leaves_out_a_stage_is_told_which(config, call):
    with pytest.raises(UserError, match=call):
        advantages(config, rollout(1, trained=[1]))
