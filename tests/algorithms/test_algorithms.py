"""Each advantage and loss, and its gradient, against a case worked out by hand."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from on_policy import PROMPT, advantages_of, algorithm, rollout

import truestep
from truestep.algorithms import divergences
from truestep.algorithms.interface import MetricsAccumulator
from truestep.records import ForwardOutput, Rollout


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def loss_and_gradient(algorithm, ratios, advantage, tally=None, **fields):
    """Of one sequence whose old log-probs are all -1."""
    logprobs = (tensor(ratios).log() - 1).requires_grad_()
    example = Rollout(PROMPT, torch.ones(len(ratios)).long())
    fields = {"advantages": tensor(advantage), "old_logprobs": -torch.ones(len(ratios))} | fields
    example = replace(example, **fields)
    loss = algorithm.loss([example], tally).total([example], [ForwardOutput(logprobs)])
    loss.backward()
    return loss.item(), logprobs.grad.tolist()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("grpo", [-0.5, -0.5, -0.5, 1.5]), ("dr_grpo", [-1, -1, -1, 3]), ("rloo", [-4 / 3, -4 / 3, -4 / 3, 4])],
)
def test_group_advantages(name, expected):
    assert advantages_of(algorithm(name), [[1, 1, 1, 5]]) == pytest.approx(expected, abs=1e-6)


def test_reinforce_pp_whitens_over_all_tokens_of_the_step():
    # Tokens 1, 1, 1, 5: mean 2, standard deviation 2.
    assert advantages_of(algorithm("reinforce_pp"), [[1], [5, None]], [[3], [1, 9]]) == pytest.approx([-0.5, 1.5, 0])
    with_baseline = algorithm("reinforce_pp", advantage="centered")
    assert advantages_of(with_baseline, [[0, 2], [10, 12]]) == pytest.approx([-(0.75**0.5), 0.75**0.5] * 2)


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo", "reinforce_pp"])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.35] * 7, [0.1 + 0.2, 0.3], [None, 0.35], [None, None]])
def test_equal_rewards_give_exactly_no_advantage(name, rewards):
    assert advantages_of(algorithm(name), [rewards]) == [0] * len(rewards)


def test_one_outlier_keeps_advantages_bounded():
    rewards = [[0.35] * 7 + [0.95]]
    assert advantages_of(algorithm("rloo"), rewards) == pytest.approx([-0.6 / 7] * 7 + [0.6])
    assert max(advantages_of(algorithm("grpo"), rewards)) == pytest.approx(7 / 8**0.5, abs=1e-4)


def test_an_unscored_sample_leaves_the_baseline():
    assert advantages_of(algorithm("dr_grpo"), [[1, None, 0, 1]]) == pytest.approx([1 / 3, 0, -2 / 3, 1 / 3])


def test_dapo_penalises_the_last_tokens_before_the_limit():
    dapo = algorithm("dapo", max_new_tokens=20, advantage="reward", overlong_penalty=2.0)
    assert advantages_of(dapo, [[1, 1, 1, 1]], [[3, 16, 17, 20]]) == pytest.approx([1, 1, 0.5, -1])
    groups = [[replace(rollout(), reward=reward) for reward in rewards] for rewards in ([1, 1], [1, None], [1, 0])]
    assert list(map(dapo.keeps, groups)) == [False, False, True]


RATIOS, SIGNS = [0.5, 1.1, 1.25, 0.5, 1.1, 12.0], [1, 1, 1, -1, -1, -1]


@pytest.mark.parametrize(
    ("name", "settings", "losses", "gradients"),
    [
        ("grpo", {}, [-0.5, -1.1, -1.2, 0.8, 1.1, 12], [-0.5, -1.1, 0, 0, 1.1, 12]),
        ("grpo", {"dual_clip": 3}, [-0.5, -1.1, -1.2, 0.8, 1.1, 3], [-0.5, -1.1, 0, 0, 1.1, 0]),
        ("dapo", {}, [-0.5, -1.1, -1.25, 0.8, 1.1, 10], [-0.5, -1.1, -1.25, 0, 1.1, 0]),
        (
            "cispo",
            {},
            [-sign * min(ratio, 1.2) * (math.log(ratio) - 1) for ratio, sign in zip(RATIOS, SIGNS, strict=True)],
            [-0.5, -1.1, -1.2, 0.5, 1.1, 1.2],
        ),
    ],
)
def test_clipped_losses(name, settings, losses, gradients):
    loss, gradient = loss_and_gradient(algorithm(name, **settings), RATIOS, SIGNS)
    assert loss == pytest.approx(sum(losses) / 6)
    assert gradient == pytest.approx([value / 6 for value in gradients])


def test_gspo_clips_the_whole_sequence_by_its_geometric_mean_ratio():
    gspo = algorithm("gspo", clip_high=0.2)
    loss, gradient = loss_and_gradient(gspo, [0.5, 2.42], [2, 2])  # the mean is 1.1
    assert (loss, *gradient) == pytest.approx((-2.2, -1.1, -1.1))
    loss, gradient = loss_and_gradient(gspo, [1.0, 4.0], [2, 2])
    assert (loss, *gradient) == pytest.approx((-2.4, 0, 0))


def test_sapo_gates_with_a_temperature_per_sign():
    ratios = [1 + math.log(3), 1 + math.log(3) / 2]  # both gates are at 3/4
    loss, gradient = loss_and_gradient(algorithm("sapo", tau_negative=2.0), ratios, [1, -1])
    assert loss == pytest.approx((-3 + 1.5) / 2)
    assert gradient == pytest.approx([-0.75 * ratios[0] / 2, 0.75 * ratios[1] / 2])


@pytest.mark.parametrize(
    ("name", "value", "slope"),
    [
        ("k1", -math.log(2), 1),
        ("kl", -math.log(2), 1),
        ("abs", math.log(2), -1),
        ("k2", math.log(2) ** 2 / 2, -math.log(2)),
        ("mse", math.log(2) ** 2 / 2, -math.log(2)),
        ("k3", 1 - math.log(2), -1),
        ("low_var_kl", 1 - math.log(2), -1),
        ("k3+", 1 - math.log(2), -math.log(2)),
        ("k1+", -math.log(2), -math.log(2)),
    ],
)
def test_kl_estimators(name, value, slope):
    with_kl = algorithm(kl_coef=0.5, kl_estimator=name)
    loss, gradient = loss_and_gradient(with_kl, [1.0], [0], reference_logprobs=tensor([math.log(2) - 1]))
    assert (loss, *gradient) == pytest.approx((0.5 * value, 0.5 * slope))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"importance_weights": "token"}, [0.5, 1, 2]),
        ({"importance_weights": "sequence"}, [1.5] * 3),
        ({"importance_weights": "sequence", "importance_cap": 1.2}, [1.2] * 3),
        ({"importance_weights": "token", "importance_band": [0.6, 2.5]}, [0, 1, 0]),
    ],
)
def test_importance_weights_are_old_over_sampler_and_truncated(settings, weights):
    tally, sampler = MetricsAccumulator(), -1 - tensor([0.5, 1, 3]).log()
    loss, gradient = loss_and_gradient(algorithm(**settings), [1.1] * 3, [1] * 3, tally, logprobs=sampler)
    assert gradient == pytest.approx([-1.1 * weight / 3 for weight in weights])
    assert loss == pytest.approx(sum(gradient))
    assert tally.means()["masked_share"] == pytest.approx(weights.count(0) / 3)


@pytest.mark.parametrize("name", ["grpo", "dapo", "gspo", "cispo", "sapo"])
@pytest.mark.parametrize("trained", [[True, True, True], [True, False, False]])
def test_overflowing_ratios_leave_the_gradient_finite(name, trained):
    loss, gradient = loss_and_gradient(
        algorithm(name, kl_coef=0.1, importance_weights="sequence"),
        [1, 1, 1],
        [1, 1, -1],
        trained=torch.tensor(trained),
        old_logprobs=tensor([-1, -101, -1e4]),
        reference_logprobs=tensor([-1, -math.inf, 99]),
        logprobs=tensor([-1, -1e6, -1]),
    )
    assert all(map(math.isfinite, [loss, *gradient]))
    assert all(value == 0 for value, on in zip(gradient, trained, strict=True) if not on)


@pytest.mark.parametrize("name", ["grpo", "gspo", "cispo", "sapo", "sft"])
@pytest.mark.parametrize("weights", ["token", "sequence"])
def test_sequences_in_one_pass_get_the_losses_and_metrics_that_they_get_alone(name, weights):
    settings = {"importance_weights": weights, "importance_band": [0.5, 2.0], "clip_high": 0.3, "kl_coef": 0.1}
    chosen, examples, logprobs = algorithm(name, **({} if name == "sft" else settings)), [], []
    for index, (ratios, gap) in enumerate([([1.2, 0.9, 1.1], 0.1), ([3.0, 0.8], 0.9), ([1.0, 1.0, 1.0, 1.0], -0.1)]):
        ones = torch.ones(len(ratios)).double()
        logprobs.append((tensor(ratios).log() - 1).requires_grad_())
        examples.append(
            Rollout(
                PROMPT,
                ones.long(),
                trained=torch.arange(len(ratios)) != 2,
                advantages=ones * (index - 0.5),
                logprobs=-ones - gap,
                old_logprobs=None if index == 2 else -ones,
                reference_logprobs=-2 * ones,
            )
        )
    together, apart, scores = MetricsAccumulator(), MetricsAccumulator(), list(map(ForwardOutput, logprobs))
    whole = chosen.loss(examples, together).total(examples, scores)
    parts = sum(chosen.loss(examples, apart).total([e], [s]) for e, s in zip(examples, scores, strict=True))
    torch.testing.assert_close(*([total, *torch.autograd.grad(total, logprobs)] for total in (whole, parts)))
    assert together.means() == pytest.approx(apart.means())
    assert name == "sft" or together.means()["masked_sequence_share"] == pytest.approx(1 / 3)


def test_a_users_loss_may_change_what_it_is_given():
    def clamping(tokens, config):
        return -tokens.advantages.clamp_(-1, 1) * (tokens.logprobs - tokens.old_logprobs.add_(0)).exp()

    mine, logprobs = algorithm(loss=clamping), [tensor([-1, -1]).requires_grad_() for _ in range(2)]
    examples = [replace(Rollout(PROMPT, torch.ones(2).long()), advantages=tensor([a, a])) for a in (3, -0.5)]
    mine.loss(examples).total(examples, list(map(ForwardOutput, logprobs))).backward()
    assert [one.grad.tolist() for one in logprobs] == [[-0.25] * 2, [0.125] * 2] and examples[0].advantages[0] == 3


def test_sfts_held_out_loss_is_each_rows_mean_over_its_trained_tokens():
    rows = [([True, False, True], [-1, -50, -3]), ([True], [-7])]
    groups = [[Rollout(PROMPT, torch.ones(len(trained)).long(), trained=torch.tensor(trained))] for trained, _ in rows]
    engine = SimpleNamespace(forward=lambda *_: [ForwardOutput(tensor(logprobs)) for _, logprobs in rows])
    assert algorithm("sft").held_out(engine, groups) == {"loss": [2, 7]}


def test_truncated_completions_can_be_left_untrained():
    masking = algorithm(mask_truncated=True)
    (group,) = masking.examples([[rollout(2, "length"), rollout(2)]], [[1, 0]])
    assert [example.trained.tolist() for example in group] == [[False, False], [True, True]]
    assert masking.has_gradient(group)
    assert not masking.has_gradient(masking.examples([[rollout(2, "length")] * 2], [[1, 0]])[0])


def test_sft_is_the_mean_over_trained_tokens():
    loss, gradient = loss_and_gradient(
        algorithm("sft"), [1, 2, math.e**-2], [0] * 3, trained=torch.tensor([True, False, True])
    )
    assert (loss, *gradient) == pytest.approx((2, -0.5, 0, -0.5))


def test_dpo_is_the_logistic_loss_of_the_margin_over_the_reference():
    examples = [replace(Rollout(PROMPT, torch.ones(n).long()), reference_logprobs=-torch.ones(n)) for n in (2, 1)]
    chosen, rejected = tensor([-1 + math.log(3), -1]).requires_grad_(), tensor([-1 - math.log(3)]).requires_grad_()
    loss = (
        algorithm("dpo", beta=0.5).loss(examples * 2).total(examples, [ForwardOutput(chosen), ForwardOutput(rejected)])
    )
    loss.backward()
    assert loss.item() == pytest.approx(-math.log(0.75) / 2)  # one of the update's two pairs
    assert [*chosen.grad.tolist(), *rejected.grad.tolist()] == pytest.approx([-0.0625, -0.0625, 0.0625])


def test_divergences_treat_zero_times_log_zero_as_zero():
    student = tensor([[0.5, 0.5, 0]]).log().requires_grad_()
    teacher = tensor([[0.25, 0.75, 0]]).log()
    forward = 0.25 * math.log(0.5) + 0.75 * math.log(1.5)
    assert divergences.forward_kl(student, teacher).item() == pytest.approx(forward)
    assert divergences.jsd(student, teacher, 0).item() == pytest.approx(forward)
    assert divergences.jsd(student, teacher, 1).item() == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))
    for value in (
        divergences.jsd(student, teacher, 0.3),
        divergences.reverse_kl(student, teacher),
        divergences.forward_kl_topk(student, teacher, -10),
        *(divergences.estimate_kl(name, student, teacher, -10).sum() for name in ("k1", "k2", "k3", "abs")),
    ):
        assert value.isfinite().all()
        assert torch.autograd.grad(value, student)[0].isfinite().all()


def test_own_functions_plug_in_from_a_file(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def rank(rewards): return rewards.argsort().argsort()\n"
        "def plain(tokens, config): return -tokens.advantages * tokens.logprobs\n"
        "def scalar(*_): return 1.0\n"
    )
    mine = algorithm(advantage=f"{tmp_path}/mine.py:rank", loss=f"{tmp_path}/mine.py:plain")
    assert advantages_of(mine, [[5, None, -3, 9]]) == [1, 0, 0, 2]
    assert loss_and_gradient(mine, [1, 1], [3, 1]) == (2, [-1.5, -0.5])
    with pytest.raises(truestep.UserError, match="one finite number per reward"):
        advantages_of(algorithm(advantage=f"{tmp_path}/mine.py:scalar"), [[1, 2]])
    with pytest.raises(truestep.UserError, match="one loss per token"):
        loss_and_gradient(algorithm(loss=f"{tmp_path}/mine.py:scalar"), [1], [1])
    with pytest.raises(truestep.UserError, match="Did you mean 'centered'"):
        algorithm(advantage="centred")
