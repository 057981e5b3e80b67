"""The real Tinker client against the Python API, and against `peft` with full logits."""

import re
import runpy
import sys
from pathlib import Path

import naive
import pytest
import tinker
import tiny
import torch
from serving import (
    ANN,
    BOB,
    WAIT,
    assert_close,
    datum,
    distributions,
    draw,
    expected_logprobs,
    logprobs_of,
    rl_datum,
    scored,
    serving,
    snapshot,
    step,
    supervised,
    text,
    with_peft,
)

import truestep
from truestep.records import Prompt, Rollout, Support
from truestep.service.replay import BYTES_PER_TOKEN, ReplayMemory

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")

LAYERS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
# Adam magnifies the rounding of a gradient near zero by lr / eps, and rounding differs between CPUs.
ADAM = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-3, "weight_decay": 0.1, "grad_clip_norm": 0.5}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    tied = tiny.save_model(tmp_path_factory.mktemp("qwen2"), "qwen2")
    overrides = ["engine.tokens_per_pass=24", "service.max_adapters=100"]
    with serving(tied, tmp_path_factory.mktemp("state"), *overrides) as running:
        yield running


@pytest.fixture(scope="module")
def trained(served):
    """An adapter that differs from the base model, and the same as `peft` loads it. No test steps it further."""
    trainer = served.trainer()
    step(trainer, supervised(0))
    return trainer, with_peft(served.model, served.saved(trainer, "trained"))


def python_api(served, **sections):
    lora = {"rank": 4, "alpha": 32, "targets": [*LAYERS, "lm_head"]}
    optimizer = {"betas": [0.8, 0.9], "eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.5}
    return naive.build(served.model, model={"lora": lora}, optimizer=optimizer, seed=7, **sections)


def assert_same_weights(served, trainer, parts):
    ours = served.weights(trainer, "compared")
    theirs = {f"base_model.model.{name.replace('.default', '')}": weight for name, weight in parts.engine.weights()}
    assert ours.keys() == theirs.keys()
    assert ours["base_model.model.lm_head.lora_B.weight"].abs().max() > 1e-2
    for name in ours:
        assert_close(ours[name], theirs[name], 1e-5)


def gradients(served, trainer):
    """Which are then dropped."""
    optimizer = served.tenant().runs[trainer.model_id].trainer.engine.optimizer
    found = {f"base_model.model.{name}": w.grad for name, w in optimizer.masters.items() if w.grad is not None}
    optimizer.discard_gradients()
    return found


def assert_same_backward(served, trained, output, loss):
    trainer, module = trained
    module.zero_grad()
    loss.backward()
    naive.assert_same_gradients(gradients(served, trainer), naive.gradients(module))
    assert_close(output.metrics["loss:sum"], loss.item(), 1e-4)


def test_a_supervised_loop_equals_the_python_api(served):
    trainer, parts = served.trainer(seed=7), python_api(served, algorithm={"name": "sft"})
    for number in range(3):
        texts = [text(10 * number + index) for index in range(4)]
        examples = [Rollout(Prompt(torch.tensor(tokens[:5])), torch.tensor(tokens[5:])) for tokens in texts]
        loss, _ = parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
        norm = parts.engine.step(1e-2)

        data = [datum(tokens, weights=[0.0] * 4 + [1 / 28] * 7) for tokens in texts]
        halves = [trainer.forward_backward(half, "cross_entropy") for half in (data[:1], data[1:])]
        stepped = trainer.optim_step(tinker.AdamParams(learning_rate=1e-2, **ADAM)).result(WAIT)
        assert_close(sum(half.result(WAIT).metrics["loss:sum"] for half in halves), loss)
        assert_close(stepped.metrics["grad_norm"], norm, 1e-4)
    assert_same_weights(served, trainer, parts)


def test_in_fp16_a_request_that_overflows_is_redone_and_adds_to_earlier_ones(served, tmp_path):
    def norm_after(running):
        trainer, (first, second) = running.trainer(seed=7), supervised(0, 2)
        trainer.forward_backward([first], "cross_entropy").result(WAIT)
        scale = running.tenant().runs[trainer.model_id].trainer.engine.loss_scale
        scale.value *= 2**10 if scale.adapts else 1
        trainer.forward_backward([second], "cross_entropy").result(WAIT)
        return trainer.optim_step(tinker.AdamParams(learning_rate=1e-2)).result(WAIT).metrics["grad_norm"], scale.value

    with serving(served.model, tmp_path, "model.dtype=fp16") as half:
        norm, scale = norm_after(half)
    assert norm == pytest.approx(norm_after(served)[0], rel=0.01) and 1 < scale < 2**18


def test_an_rl_loop_equals_the_python_api_and_its_ratio_is_one(served):
    trainer = served.trainer(seed=7)
    parts = python_api(served, rollout={"max_new_tokens": 6, "temperature": 0.7, "top_p": 0.9})
    for number in range(3):
        prompts = [text(10 * number + slot, 5 + slot) for slot in range(2)]
        requests = [truestep.Request(Prompt(torch.tensor(prompt)), 4, (number,)) for prompt in prompts]
        groups = parts.sampler.collect(parts.sampler.submit(requests, parts.recipe.rollout))
        rewards = [[rollout.ids.float().mean().item() for rollout in group] for group in groups]
        examples = naive.flat(parts.algorithm.examples(groups, rewards))
        loss, _ = parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
        parts.engine.step(1e-2)

        sampler, tokens = snapshot(trainer), sum(len(example.ids) for example in examples)
        drawn = [(p, s) for p in prompts for s in draw(sampler, p, seed=number, temperature=0.7, top_p=0.9)]
        assert [sequence.tokens for _, sequence in drawn] == [example.ids.tolist() for example in examples]
        data = [rl_datum(*pair, e.advantages[0].item() / tokens) for pair, e in zip(drawn, examples, strict=True)]
        metrics = step(trainer, data, "ppo", **ADAM).metrics
        assert_close(metrics["loss:sum"], loss)
        assert abs(metrics["importance_ratio_mean:mean"] - 1) < 1e-5 and metrics["logp_diff_abs_max:max"] < 1e-4
        assert (metrics["replayed_share:mean"], metrics["logp_diff_tokens:sum"]) == (1, tokens)
    assert_same_weights(served, trainer, parts)


def test_adam_takes_new_settings_with_every_step(served):
    trainer = served.trainer()
    module = with_peft(served.model, served.saved(trainer, "start"))
    adamw = torch.optim.AdamW([weight for weight in module.parameters() if weight.requires_grad])
    for number, (lr, beta1, beta2, eps, decay) in enumerate([(0.01, 0.9, 0.95, 1e-4, 0), (0.02, 0.3, 0.5, 1e-2, 2)]):
        data = supervised(number)
        step(trainer, data, learning_rate=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=decay)
        adamw.param_groups[0].update(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay)
        sum(-(expected_logprobs(module, d) * d.loss_fn_inputs["weights"].to_torch()).sum() for d in data).backward()
        adamw.step()
        adamw.zero_grad()
    assert_close(scored(trainer), torch.cat([expected_logprobs(module, one) for one in supervised(9)]), 2e-4)


@pytest.mark.parametrize(
    ("loss", "config", "low", "high"),
    [
        ("importance_sampling", None, None, None),
        ("ppo", None, 0.8, 1.2),
        ("ppo", {"clip_low_threshold": 0.5, "clip_high_threshold": 1.1}, 0.5, 1.1),
        ("cispo", None, 0, 4),
        ("cispo", {"clip_low_threshold": 0.7, "clip_high_threshold": 1.5}, 0.7, 1.5),
    ],
)
def test_rl_losses_follow_their_formulas_far_from_the_sampler(served, trained, loss, config, low, high):
    (trainer, module), data, expected, logprobs = trained, [], 0, []
    torch.manual_seed(0)
    for tokens in [text(1, 4) + text(2, 9), text(3), text(1, 4) + text(4, 7), text(1, 4) + text(5, 1)]:
        logprobs.append(now := expected_logprobs(module, datum(tokens)))
        old = (now.detach() + 1.5 * torch.randn(len(now))).float()
        advantages = torch.randn(len(now)) * (torch.arange(len(now)) >= 3)
        data.append(datum(tokens, logprobs=old, advantages=advantages))
        ratio = (now - old).exp()
        if loss == "importance_sampling":
            expected -= (ratio * advantages).sum()
        elif loss == "ppo":
            expected -= torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages).sum()
        else:
            expected -= (ratio.detach().clamp(low, high) * now * advantages).sum()

    forward = trainer.forward(data, loss, config).result(WAIT)
    assert not gradients(served, trainer)
    output = trainer.forward_backward(data, loss, config).result(WAIT)
    for one in (forward, output):
        assert_close(torch.cat(logprobs_of(one)), torch.cat(logprobs))
    assert_close(forward.metrics["loss:sum"], output.metrics["loss:sum"])
    assert output.metrics["replayed_share:mean"] == 0
    assert_same_backward(served, trained, output, expected)


def test_targets_may_be_any_ids_and_several_for_a_position(served, trained, monkeypatch):
    trainer, module = trained
    monkeypatch.setattr("truestep.models.language_model.LanguageModel.tokens_per_chunk", lambda *_: 5)
    torch.manual_seed(0)
    few = torch.rand(11, 6) * (torch.rand(11, 6) < 0.15)
    data = [
        datum(text(1), target_tokens=text(2, 11), weights=torch.randn(11)),
        datum(text(3), target_tokens=torch.randint(5, 260, (11, 3)), weights=torch.rand(11, 3)),
        datum(text(4), target_tokens=torch.randint(5, 260, (11, 6)) * (few > 0), weights=few),
        datum(text(5, 2), weights=[1.0]),
    ]
    assert data[2].loss_fn_inputs["weights"].sparse_crow_indices
    output = trainer.forward_backward(data, "cross_entropy").result(WAIT)
    expected = [expected_logprobs(module, one) for one in data]
    for ours, theirs in zip(logprobs_of(output), expected, strict=True):
        assert_close(ours, theirs)
    loss = -sum((e * one.loss_fn_inputs["weights"].to_torch()).sum() for e, one in zip(expected, data, strict=True))
    assert_same_backward(served, trained, output, loss)


def test_a_custom_loss_gets_its_gradient_and_never_replays(served, trained):
    trainer, module = trained
    data = [rl_datum(text(1, 5), one, 1.0) for one in draw(snapshot(trainer), text(1, 5), top_k=3, temperature=0.5)]

    def custom(_, logprobs):
        return sum((own**2).mean() * (index - 1.5) for index, own in enumerate(logprobs)), {"own": 3.0}

    output = trainer.forward_backward_custom(data, custom).result(WAIT)
    assert output.metrics["own"] == 3
    assert_same_backward(served, trained, output, custom(data, [expected_logprobs(module, one) for one in data])[0])


def test_replay_follows_each_token_of_a_conversation_with_its_own_temperature_and_support(served, trained):
    (trainer, module), sampler = trained, snapshot(trained[0])
    tokens, old, turns = text(1, 4), [0.0] * 3, []
    for temperature, top_k in [(0.6, 3), (1.4, -1), (0.9, 7)]:
        (turn,) = draw(sampler, tokens, 1, temperature=temperature, top_k=top_k, max_tokens=4, stop=[])
        turns.append((slice(len(tokens) - 1, len(tokens) + 3), temperature, top_k))
        tokens, old = [*tokens, *turn.tokens, 77, 78], [*old, *turn.logprobs, 0, 0]
    advantages = torch.tensor([float(logprob != 0) for logprob in old])
    advantages[-1] = 2  # a token that was never sampled
    old[-1] = -5.0

    rows = distributions(module, tokens[:-1]).clone()
    for span, temperature, top_k in turns:
        tempered = distributions(module, tokens[:-1], temperature)[span]
        least = tempered.topk(top_k).values[:, -1:] if top_k > 0 else -torch.inf
        rows[span] = tempered.masked_fill(tempered < least, -torch.inf).log_softmax(1)
    expected = rows.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    output = trainer.forward_backward([datum(tokens, logprobs=old, advantages=advantages)], "importance_sampling")
    assert_close(logprobs_of(output.result(WAIT))[0], expected)
    assert output.result().metrics["replayed_share:mean"] == 12 / 13
    assert_same_backward(served, trained, output.result(), -((expected - torch.tensor(old)).exp() * advantages).sum())


def test_replay_needs_the_same_key_and_past_and_token_and_logprob(served):
    ann, bob, prompt = served.trainer(), served.trainer(BOB), text(40, 5)
    (sequence,) = draw(snapshot(ann), prompt, 1, top_k=4, stop=[])
    tokens, old = prompt + sequence.tokens, [0] * 4 + sequence.logprobs

    def share(call, tokens=tokens, old=old):
        one = datum(tokens, logprobs=old, advantages=[0] * 4 + [1] * 6)
        return call([one], "ppo").result(WAIT).metrics["replayed_share:mean"]

    assert share(ann.forward_backward) == share(served.trainer().forward_backward) == 1
    assert share(bob.forward_backward) == share(ann.forward) == 0
    assert share(ann.forward_backward, tokens=[tokens[0] + 1, *tokens[1:]]) == 0
    assert share(ann.forward_backward, tokens=[*tokens[:8], tokens[8] ^ 1, *tokens[9:]]) == 3 / 6
    assert share(ann.forward_backward, old=[*old[:-1], old[-1] + 1e-6]) == 5 / 6


def test_without_replay_the_ratio_is_the_mass_of_the_support(served, tmp_path):
    with serving(served.model, tmp_path, "rollout.replay=false") as plain:
        trainer = plain.trainer()
        data = [rl_datum(text(1, 5), one, 1.0) for one in draw(snapshot(trainer), text(1, 5), top_p=0.9)]
        metrics = step(trainer, data, "importance_sampling").metrics
    assert metrics["replayed_share:mean"] == 0 and 0.9 < metrics["importance_ratio_mean:mean"] < 0.92


def test_the_replay_memory_keeps_its_bound_and_forgets_what_was_used_longest_ago():
    def rollout(seed):
        support = Support(torch.arange(6, dtype=torch.int32), torch.tensor([0, 3, 6]))
        return Rollout(Prompt(torch.tensor([seed])), torch.tensor([1, 4]), torch.tensor([-0.0, -1.0]), support, "stop")

    def recalled(seed):
        return memory.recall(torch.tensor([seed, 1]), torch.tensor([1, 4]), torch.tensor([0.0, -1.0]))

    memory = ReplayMemory(bound := 4 * (BYTES_PER_TOKEN + 12))
    for seed in (10, 10, 11):
        memory.remember(rollout(seed), 0.5)
    assert recalled(10)[1] == (0.5, torch.tensor([3, 4, 5], dtype=torch.int32).numpy().tobytes())
    memory.remember(rollout(12), 0.5)
    assert memory.bytes == bound and [all(recalled(seed)) for seed in (10, 11, 12)] == [True, False, True]


def test_prompt_logprobs_and_top_k_equal_the_full_logits(trained, monkeypatch):
    monkeypatch.setattr("truestep.models.language_model.LanguageModel.tokens_per_chunk", lambda *_: 4)
    (trainer, module), prompt = trained, text(1)
    sampler, given, rows = snapshot(trainer), tinker.ModelInput.from_ints(prompt), distributions(module, prompt[:-1])
    own = rows.gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]
    whole, last = (sampler.compute_logprobs(given, n).result(WAIT) for n in (None, 3))
    assert whole[0] is None and last[:9] == [None] * 9
    assert_close(whole[1:], own)
    assert_close(last[9:], own[8:])
    assert sampler.compute_logprobs(tinker.ModelInput.from_ints([9])).result(WAIT) == [None]

    params = tinker.SamplingParams(max_tokens=6, temperature=0.5, top_k=3, seed=1)
    response = sampler.sample(given, 2, params, True, topk_prompt_logprobs=4, topk_sample_logprobs=5).result(WAIT)
    first, *top = response.topk_prompt_logprobs
    assert first is None and torch.tensor(top)[..., 0].long().equal(rows.topk(4).indices)
    assert_close(torch.tensor(top)[..., 1], rows.topk(4).values)
    for sequence in response.sequences:
        best = distributions(module, prompt + sequence.tokens[:-1], 0.5)[11:].topk(3)
        assert torch.tensor(sequence.topk_logprobs)[..., 0].long().equal(best.indices)
        assert_close(torch.tensor(sequence.topk_logprobs)[..., 1], best.values.log_softmax(1))
        assert_close(
            sequence.logprobs, [dict(t)[i] for t, i in zip(sequence.topk_logprobs, sequence.tokens, strict=True)]
        )


def test_sampling_stops_where_it_is_told_to(served):
    sampler = served.client().create_sampling_client(base_model=served.model).result(WAIT)
    endless = draw(sampler, text(1), 32, max_tokens=24, temperature=5, stop=[])
    assert {(len(one.tokens), one.stop_reason) for one in endless} == {(24, "length")}
    letter = sampler.get_tokenizer().convert_tokens_to_ids("Z")
    for stop, ids in [(None, {tiny.EOS}), ([50, 51], {tiny.EOS, 50, 51}), ("Z", {tiny.EOS, letter})]:
        stopped = draw(sampler, text(1), 32, max_tokens=24, temperature=5, stop=stop)
        ends = [next((n + 1 for n, token in enumerate(one.tokens) if token in ids), 24) for one in endless]
        assert [one.tokens for one in stopped] == [one.tokens[:end] for one, end in zip(endless, ends, strict=True)]
        assert {one.tokens[-1] for one in stopped if one.stop_reason == "stop"} == ids
    (greedy,) = draw(sampler, text(1), 1, temperature=0)
    assert (
        greedy.tokens == distributions(naive.load(served.model), text(1) + greedy.tokens[:-1])[11:].argmax(1).tolist()
    )
    assert draw(sampler, text(1), seed=None)[0].tokens != draw(sampler, text(1), seed=None)[0].tokens


def test_a_snapshot_stays_frozen_while_training_goes_on(served):
    trainer, given = served.trainer(), tinker.ModelInput.from_ints(text(1))
    step(trainer, supervised(0))
    path = trainer.save_weights_for_sampler("frozen").result(WAIT).path
    samplers = [snapshot(trainer), served.client().create_sampling_client(path).result(WAIT)]
    before = samplers[0].compute_logprobs(given).result(WAIT)
    step(trainer, supervised(1))
    later = snapshot(trainer)
    for sampler in samplers:
        assert later.compute_logprobs(given).result(WAIT) != before
        assert sampler.compute_logprobs(given).result(WAIT) == before


@pytest.mark.parametrize(
    ("switches", "layers"),
    [
        ({"train_mlp": False, "train_unembed": False}, LAYERS[:4]),
        ({"train_attn": False, "train_unembed": False}, LAYERS[4:]),
        ({"train_attn": False, "train_mlp": False}, ["lm_head"]),
    ],
)
def test_the_three_switches_pick_the_layers(served, switches, layers):
    trainer = served.trainer(**switches)
    before = scored(trainer)
    step(trainer, supervised(9))
    assert scored(trainer).sum() > before.sum()
    assert {name.split(".")[-3] for name in served.weights(trainer, "switches")} == set(layers)


@pytest.mark.parametrize(
    ("family", "adapted"), [("qwen3_moe", "experts"), ("gpt2", "c_fc"), ("qwen3_5_text", "linear_attn")]
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_other_kinds_of_model_train_replay_and_export(tmp_path, family, adapted):
    with serving(tiny.save_model(tmp_path / "model", family), tmp_path / "state") as other:
        trainer = other.trainer()
        step(trainer, supervised(0))
        assert any(adapted in name and w.any() for name, w in other.weights(trainer, "a").items() if "lora_B" in name)
        module = with_peft(other.model, other.saved(trainer, "b"))
        assert_close(scored(trainer), torch.cat([expected_logprobs(module, one) for one in supervised(9)]), 1e-4)
        data = [rl_datum(text(1, 5), one, 1.0) for one in draw(snapshot(trainer), text(1, 5), top_p=0.9)]
        assert step(trainer, data, "cispo").metrics["logp_diff_abs_max:max"] < 1e-4


def test_the_manuals_snippet_opens_a_trainer(served):
    page = (Path(__file__).parents[2] / "docs" / "service.md").read_text()
    (code,) = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    for shown, ours in (("http:", served.url), ("tml-", ANN), ("HuggingFaceTB/", served.model)):
        code, found = re.subn(f'"{shown}[^"]*"', repr(ours), code)
        assert found == 1
    exec(code, names := {})
    served.cleanup.callback(lambda: names["service"].close("success").result(WAIT))
    assert names["trainer"].get_info().lora_rank == 16


def test_the_example_runs(served, monkeypatch, capsys):
    monkeypatch.setenv("TINKER_API_KEY", ANN)
    monkeypatch.setattr(sys, "argv", ["example", "--url", served.url, "--steps", "1", "--held-out", "2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tinker_arithmetic.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "replayed 100%" in printed and "held-out accuracy" in printed
    assert served.folder(printed.split()[-1]).is_dir()
