"""Whole runs of PPO, against one that is written out on `transformers`' own models."""

import copy
import logging
import shutil

import naive
import pytest
import tiny
import torch
import toy
import transformers
from forked import on_ranks
from playground import chat

import truestep
from truestep.engines.storage import Stored

PPO = {"name": "ppo", "gamma": 0.9, "lam": 0.8, "reward_kl_coef": 0.3}
ADAPTIVE = PPO | {"reward_kl_target": 0.01, "reward_kl_horizon": 8, "updates_per_step": 2, "epochs_per_step": 2}
ROLLOUT = {"stop_ids": toy.STOP_IDS, "temperature": 0.8}
CHAT = {"respond": chat, "in_process": True, "max_turns": 3}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return tiny.save_classifier(tmp_path_factory.mktemp("classifier"), num_hidden_layers=4, seed=3)


def places(line):
    return [at for at, flag in enumerate(line.get("trained") or [1] * len(line["completion_ids"])) if flag]


def own_values(critic, line):
    ids, start = torch.tensor([line["prompt_ids"] + line["completion_ids"]]), len(line["prompt_ids"]) - 1
    return critic.score(critic.model(ids).last_hidden_state)[0, start:, 0][places(line)].double()


def own_logprobs(module, line):
    sample = toy.as_sample(line | {"supports": [its or [0] for its in line["supports"]]})
    return naive.logprobs(module, sample, 0.8)[places(line)]


def own_advantages(line, penalties, values):
    rewards, later, ahead, found = (-penalties).tolist(), 0.0, 0.0, []
    rewards[-1] += line["reward"]
    for reward, value in zip(reversed(rewards), reversed(values.tolist()), strict=True):
        later, ahead = reward + 0.9 * ahead - value + 0.9 * 0.8 * later, value
        found.insert(0, later)
    return torch.tensor(found, dtype=torch.float64)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
    optimizer.step()
    return norm.item()


@pytest.mark.parametrize("environment", [{}, CHAT], ids=["turns", "episodes"])
def test_a_run_is_ppo_as_written_out(tiny_llama, classifier, tmp_path, environment):
    sections = {"algorithm": PPO, "rollout": ROLLOUT, "log": {"supports": True}, "optimizer": {"lr": 1e-3, "eps": 1e-4}}
    run = toy.train(
        tiny_llama, tmp_path, **sections, critic={"path": classifier, "lr": 2e-3}, environment=environment, steps=3
    )
    policy, critic = naive.load(tiny_llama), transformers.AutoModelForSequenceClassification.from_pretrained(classifier)
    start = copy.deepcopy(policy)
    of_policy, of_critic = (
        torch.optim.Adam(model.parameters(), lr, eps=1e-4) for model, lr in ((policy, 1e-3), (critic, 2e-3))
    )
    for metrics in run.metrics:
        lines = toy.samples(run, metrics["step"])
        assert not environment or any(0 in line["trained"] for line in lines)
        values, logprobs = [own_values(critic, x) for x in lines], [own_logprobs(policy, x) for x in lines]
        kls = [(ours - own_logprobs(start, line)).detach() for ours, line in zip(logprobs, lines, strict=True)]
        advantages = torch.cat(list(map(own_advantages, lines, [0.3 * kl for kl in kls], values)))
        values, logprobs = torch.cat(values), torch.cat(logprobs)
        for name, expected in (("values", values), ("advantages", advantages)):
            logged = [line[name][at] for line in lines for at in places(line)]
            assert logged == pytest.approx(expected.tolist(), abs=2e-4)
        returns, whitened = advantages + values.detach(), (advantages - advantages.mean()) / advantages.std()
        value_loss = (values - returns).square().mean() / 2
        expected = {
            "value_loss": value_loss.item(),
            "explained_variance": 1 - (advantages.var() / (returns.var() + 1e-5)).item(),
            "reward_kl_mean": torch.stack([kl.mean() for kl in kls]).mean().item(),
            "value_grad_norm": descend(of_critic, value_loss),
            "grad_norm": descend(of_policy, -(whitened * logprobs).mean()),
        }
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
        assert metrics["logp_diff_abs_max"] < 1e-4
    assert abs(metrics["reward_kl_mean"]) > 1e-3


def test_the_policy_waits_for_the_critics_warm_up(tiny_llama, tmp_path):
    sections = {
        "algorithm": {"name": "ppo"},
        "critic": {"lr": 1e-2, "warmup_steps": 2},
        "optimizer": {"warmup_steps": 2},
    }
    run = toy.train(tiny_llama, tmp_path, **sections, rollout={"samples_per_prompt": 1})
    torch.testing.assert_close(toy.weights(tmp_path / "model"), toy.weights(tiny_llama), rtol=0, atol=0)
    assert [any(line["values"]) for step in (1, 2) for line in toy.samples(run, step)] == [False, False, True, True]
    run = toy.train(tiny_llama, tmp_path, **sections, rollout={"samples_per_prompt": 1}, steps=3)
    assert [line["updates"] for line in run.metrics] == [0, 0, 1] and run.metrics[-1]["lr"] == 1e-2 / 2
    assert all(line["logp_diff_abs_max"] < 1e-4 for line in run.metrics)
    assert "Variance that the critic explains" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("model", [{"dtype": "fp16"}, {"lora": {"rank": 2}, "dtype": "bf16"}], ids=["full", "lora"])
@pytest.mark.slow
def test_a_resume_has_the_critic_and_the_adapted_coefficient(tmp_path, model):
    path = tiny.save_model(tmp_path / "tied", "qwen2")
    run = toy.assert_resumes_exactly(path, tmp_path, algorithm=ADAPTIVE, critic={"lr": 1e-2}, model=model)
    first, second, third = run.metrics[1:]
    assert (first["reward_kl_coef"], second["reward_kl_coef"]) == pytest.approx((0.3, 0.3 * 0.8))
    assert third["reward_kl_coef"] == pytest.approx(0.24 * min(max(second["reward_kl_mean"] / 0.01, 0.8), 1.2))
    saved = Stored(run.path / "checkpoints/step-000003/companions/critic/weights")._entries
    assert saved["lm_head.weight"].size == (1, 32) and ("model.embed_tokens.weight" in saved) != ("lora" in model)


def test_a_run_of_grpo_can_go_on_as_ppo_but_keeps_its_critic_then(tiny_llama, classifier, tmp_path):
    toy.train(tiny_llama, tmp_path, steps=1)
    changes = {"algorithm": {"name": "ppo"}, "allow_change": ["algorithm", "critic"]}
    last = toy.train(tiny_llama, tmp_path, **changes, critic={"warmup_steps": 1}).metrics[-1]
    assert last["value_grad_norm"] and not last["updates"]
    with pytest.raises(truestep.UserError, match=r"cannot be loaded after this change:\s+critic.path"):
        toy.train(tiny_llama, tmp_path, **changes, critic={"path": classifier}, steps=3)


def test_the_kl_of_a_mixture_of_experts_starts_at_0_in_half_precision(tmp_path):
    path = tiny.save_model(tmp_path / "model", "qwen3_moe", num_experts=16, num_hidden_layers=4)
    sections = {"algorithm": {"reward_kl_coef": 1e-3}, "model": {"dtype": "bf16"}, "rollout": {"max_new_tokens": 24}}
    (line,) = toy.train(path, tmp_path / "run", [lambda texts, **_: [1] * len(texts)], **sections, steps=1).metrics
    assert line["route_mismatch_share"] > 0 and (line["reward_kl_mean"], line["updates"]) == (0, 0)


def test_a_run_is_evaluated_without_its_critic(tiny_llama, tmp_path):
    path = tiny.save_classifier(tmp_path / "critic")
    toy.train(tiny_llama, tmp_path / "run", algorithm={"name": "ppo"}, critic={"path": path}, steps=1)
    shutil.rmtree(path)
    assert truestep.evaluate(tmp_path / "run", rewards=[toy.low_ids], eval_rows=toy.ROWS[:1])["eval_rows"] == 1


def test_check_names_the_critic_and_counts_its_memory(run, tiny_llama, tmp_path, caplog):
    words = ["check", "quickstart", f"model.path={tiny_llama}", "algorithm.name=ppo", "scoring.in_process=true"]
    with caplog.at_level(logging.WARNING):
        printed = run(*words, "critic.warmup_steps=20", "epochs=0.001")
    assert "Critic: a copy of the model, trained in full at a rate of 1e-05, and alone in its first 20" in printed
    assert "only the critic is trained" in caplog.text
    held = [float(text.split(" kB for weights")[0].rpartition("(")[2]) for text in (printed, run(*words[:3], words[4]))]
    assert 1.6 < held[0] / held[1] < 2
    other = tiny.make_tokenizer()
    other.add_tokens(["more"])
    refused = run(*words, f"critic.path={tiny.save_model(tmp_path / 'other', tokenizer=other)}", status=2)
    assert "critic.path" in refused and "'more' is unknown to the student" in refused


def numbers(path, output, sections):
    sections = {"algorithm": ADAPTIVE, "critic": {"lr": 1e-3}, "optimizer": {"lr": 1e-3, "eps": 1e-4}} | sections
    for steps in (1, 2):
        run = toy.train(path, output, **sections, rollout=ROLLOUT | {"prompts_per_step": 3}, steps=steps)
    names = ("value_loss", "value_grad_norm", "explained_variance", "grad_norm", "reward_kl_coef")
    return [line[name] for line in run.metrics for name in names]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "engine", "lora"),
    [
        (4, {"data_parallel": 2, "tensor_parallel": 2}, None),
        (4, {"name": "megatron", "tensor_parallel": 2, "pipeline_parallel": 2}, None),
        (2, {"name": "megatron", "data_parallel": 2}, {"rank": 2}),
    ],
    ids=["fsdp", "megatron", "megatron-lora"],
)
def test_sharded_engines_train_the_critic_of_one_device(tmp_path, ranks, engine, lora):
    path, model = tiny.save_model(tmp_path / "tied", "qwen2"), {"model": {"lora": lora}}
    sharded = on_ranks(ranks, numbers, path, tmp_path / "sharded", model | {"engine": engine})[0]
    assert sharded == pytest.approx(numbers(path, tmp_path / "one", model), rel=2e-3, abs=1e-5)
