"""Rewards that teach nothing, whatever else is in the loss: the metrics, the log and the verdict of whole runs."""

import numpy as np
import pytest
import toy

from truestep.errors import UserError
from truestep.runs.report import verdict


def one(completions, **_):
    return [1] * len(completions)


def nothing(completions, **_):
    return [None] * len(completions)


def own_loss(tokens, config):
    return -(tokens.advantages + 0.1) * tokens.logprobs


SMALL = {"rollout": {"samples_per_prompt": 2, "max_new_tokens": 2}}


@pytest.mark.parametrize(
    ("algorithm", "in_log", "in_verdict"),
    [
        ({}, "changed nothing", "changed the model"),
        ({"kl_coef": 0.01}, "learned nothing from its rewards", "learned from the rewards"),
        ({"entropy_coef": 0.01}, "learned nothing from its rewards", "learned from the rewards"),
        ({"loss": own_loss}, "learned nothing from its rewards", "learned from the rewards"),
    ],
)
def test_a_constant_reward_is_named_whatever_the_loss(tiny_llama, tmp_path, caplog, algorithm, in_log, in_verdict):
    [line] = toy.train(tiny_llama, tmp_path, [one], algorithm=algorithm, steps=1, **SMALL).metrics
    assert (line["no_signal_share"], line["reward_std"], line["truncated_share"]) == (1, 0, 1)
    cause = "the reward 'one' gave 1 to every sample."
    assert f"Step 1 {in_log}: {cause}" in caplog.text
    [said] = verdict(tmp_path)
    assert said.startswith(f"No step {in_verdict}: {cause}") and "max_new_tokens" not in said + caplog.text


def test_the_verdict_gives_its_advice_on_length_once(tiny_llama, tmp_path):
    toy.train(tiny_llama, tmp_path, ["gsm8k"], steps=1, **SMALL)
    assert "".join(verdict(tmp_path)).count("Raise rollout.max_new_tokens") == 1


def test_one_reward_that_never_applies_is_named(tiny_llama, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("truestep.metrics.warning_signs._STEPS_TO_APPLY", 4)
    rewards = [lambda **given: toy.low_ids(**given), lambda **given: nothing(**given)]
    toy.train(tiny_llama, tmp_path, rewards, steps=5, **SMALL)
    assert caplog.text.count("The reward 'lambda_2' gave None to every sample of the last 4 steps") == 1
    assert [said[:44] for said in verdict(tmp_path) if "None" in said] == [
        "The reward 'lambda_2' gave None to every sam"
    ]


def test_the_spread_is_over_a_steps_scored_samples(tiny_llama, tmp_path):
    def some(completions, **_):
        return [None, 1, 3, 8]

    result = toy.train(tiny_llama, tmp_path, [{"fn": some, "weight": 2}, toy.low_ids], steps=1)
    [line], samples = result.metrics, toy.samples(result)
    assert line["reward_std/some"] == pytest.approx((26 / 3) ** 0.5)
    assert line["reward_std"] == pytest.approx(np.std([sample["reward"] for sample in samples]))


@pytest.mark.parametrize("algorithm", [{"kl_coef": 0.01, "loss": own_loss}, {"name": "dapo", "entropy_coef": 0.01}])
def test_rewards_that_are_all_none_stop_the_run(tiny_llama, tmp_path, algorithm):
    with pytest.raises(UserError, match="5 steps in a row: all gave None"):
        toy.train(tiny_llama, tmp_path, [nothing], algorithm=algorithm, steps=8, **SMALL)
    page = (tmp_path / "report.html").read_text()
    assert "Failed after step 4 of 8" in page and "all gave None" in page
