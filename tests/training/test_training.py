"""Whole runs on a tiny model: the run folder, the metrics, and the steps that go wrong."""

import json
import math
from dataclasses import replace

import naive
import pytest
import tiny
import torch
import toy
import yaml
from safetensors.torch import load_file
from toy import as_sample, weights

import truestep
from truestep.engines.config import OptimizerConfig
from truestep.samplers.builtin import BuiltinSampler

PROMISED = (
    "step epoch reward_mean reward_mean/low_ids loss grad_norm step_seconds sample_seconds score_seconds "
    "update_seconds prompt_tokens completion_tokens importance_ratio_mean logp_diff_mean logp_diff_abs_mean "
    "logp_diff_abs_max logp_diff_tokens support_size_mean support_singleton_share"
)


def constant(completions, **_):
    return [0.35] * len(completions)


def test_a_run_leaves_the_promised_folder(tiny_llama, tmp_path):
    log = {"supports": True, "max_samples": 7}
    result = toy.train(tiny_llama, tmp_path, eval_rows=toy.ROWS[:3], steps=5, eval={"every": 2}, log=log)
    assert [line["step"] for line in result.metrics] == [0, 1, 2, 3, 4, 5]
    assert [line["step"] for line in result.metrics if "eval_reward_mean" in line] == [0, 2, 4, 5]
    assert all(set(PROMISED.split()) <= line.keys() for line in result.metrics[1:])
    assert result.metrics[5]["epoch"] == 10 / 8
    for name in ("checkpoints/step-000005", "model/tokenizer.json", "report.html", "samples/eval-000004.jsonl"):
        assert (tmp_path / name).exists()
    assert json.loads((tmp_path / "run.json").read_text())["features"]["shared_prompts"]
    assert yaml.safe_load((tmp_path / "recipe.yaml").read_text())["algorithm"]["clip_low"] == 0.2

    lines, module = toy.samples(result), naive.load(tiny_llama)
    assert [line["group"] for line in lines] == [0] * 4
    rewards = torch.tensor([line["reward"] for line in lines])
    expected = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    assert [line["advantage"] for line in lines] == pytest.approx(expected.tolist(), abs=1e-5)
    for line in lines:
        assert line["logprobs"] == pytest.approx(naive.logprobs(module, as_sample(line)).tolist(), abs=5e-5)


@pytest.mark.parametrize("old_logprobs", ["trainer", "sampler"])
def test_several_updates_and_epochs_give_the_weights_of_a_naive_loop(tiny_llama, tmp_path, old_logprobs):
    algorithm = {"updates_per_step": 2, "epochs_per_step": 2, "kl_coef": 0.1, "old_logprobs": old_logprobs}
    optimizer = {"lr": 3e-3, "eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5, "warmup_steps": 2}
    rollout = {"prompts_per_step": 3, "temperature": 0.8, "stop_ids": toy.STOP_IDS}
    result = toy.train(
        tiny_llama, tmp_path, algorithm=algorithm, optimizer=optimizer, rollout=rollout, log={"supports": True}
    )

    module, reference = naive.load(tiny_llama), naive.load(tiny_llama)
    adamw = torch.optim.AdamW(module.parameters(), eps=1e-4, weight_decay=0.1)
    for step, lr in ((1, 1.5e-3), (2, 3e-3)):
        adamw.param_groups[0]["lr"] = lr
        lines = [
            line | {"old": naive.logprobs(module, as_sample(line), 0.8).detach()} for line in toy.samples(result, step)
        ]
        norms = []
        for batch in (lines[:8], lines[8:]) * 2:
            losses = []
            for line in batch:
                now, advantage = naive.logprobs(module, as_sample(line), 0.8), line["advantage"]
                ratio, gap = (now - line["old"]).exp(), naive.logprobs(reference, as_sample(line), 0.8).detach() - now
                losses.append(
                    -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                    + 0.1 * (gap.exp() - gap - 1).clamp(max=10)
                )
            adamw.zero_grad()
            torch.cat(losses).mean().backward()
            norms.append(torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5).item())
            adamw.step()
        line = result.metrics[step - 1]
        assert line["grad_norm"] == pytest.approx(sum(norms) / 4, rel=1e-3)
        assert line["clip_share"] > 0 and line["logp_diff_abs_max"] < 5e-5
        measured = lines if old_logprobs == "trainer" else lines[:8]
        assert line["logp_diff_tokens"] == sum(len(sample["completion_ids"]) for sample in measured)
    start = weights(tiny_llama)
    for name, weight in weights(tmp_path / "model").items():
        expected = module.state_dict()[name]
        assert (weight - expected).norm() < 1e-3 * (expected - start[name]).norm(), name


@pytest.mark.parametrize("temperature", [0.005, 0.6, 1.5])
@pytest.mark.parametrize("truncation", [{}, {"top_k": 0, "top_p": 1.0}])
def test_the_ratio_is_one_at_any_temperature(tiny_llama, tmp_path, temperature, truncation):
    result = toy.train(
        tiny_llama, tmp_path, rollout={"temperature": temperature} | truncation, optimizer={"lr": 0}, steps=1
    )
    assert result.metrics[0]["importance_ratio_mean"] == pytest.approx(1, abs=1e-5)
    assert result.metrics[0]["logp_diff_tokens"] > 0


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"rollout": {"temperature": 0}}, "greedy"),
        ({"rollout": {"repetition_penalty": 1.2}}, "repetition_penalty"),
        ({"rollout": {"samples_per_prompt": 1}}, "samples_per_prompt is 1"),
        ({"rollout": {"top_k": 1}}, "no token has a choice"),
        ({"rollout": {"max_new_tokens": 2040}}, "takes 2048 tokens"),
        ({"rollout": {"stop_ids": [99999]}}, "no id 99999"),
        ({"algorithm": {"loss": lambda tokens: tokens}}, "must take 2 arguments"),
        ({"rewards": [{"fn": toy.low_ids, "weight": 0}]}, "every weight is 0"),
        ({"rewards": []}, "rewards is empty"),
        ({"eval": {"every": 5}}, "data.eval is not"),
        ({"model": {"device": "cuda:99"}}, "no device"),
        ({"model": {"lora": {"targets": ["q_proj", "kproj"]}}}, "no trainable layer 'kproj'"),
        ({"teacher": {"path": "x"}, "algorithm": {"name": "distill", "loss": "k1"}}, "ignores the teacher"),
    ],
)
def test_settings_that_would_waste_a_run_are_refused_before_anything_is_written(
    tiny_llama, tmp_path, sections, message
):
    with pytest.raises(truestep.UserError, match=message):
        toy.train(tiny_llama, tmp_path / "run", **sections)
    assert not (tmp_path / "run").exists()


def test_a_step_without_signal_changes_nothing_and_still_measures_the_gap(tiny_llama, tmp_path, caplog):
    result = toy.train(
        tiny_llama, tmp_path, [constant], optimizer={"weight_decay": 0.5}, rollout={"stop_ids": toy.STOP_IDS}
    )
    assert all(torch.equal(weight, weights(tiny_llama)[name]) for name, weight in weights(tmp_path / "model").items())
    state = load_file(next((tmp_path / "checkpoints/step-000002/optimizer").glob("*.safetensors")))
    assert not any(tensor.any() for tensor in state.values())
    for line in result.metrics:
        assert (line["no_signal_share"], line["updates"], line["grad_norm"]) == (1, 0, 0)
        assert line["logp_diff_tokens"] > 0 and line["logp_diff_abs_max"] < 5e-5
    assert "changed nothing: the reward 'constant' gave 0.35 to every sample" in caplog.text


def test_a_skipped_group_still_counts_in_the_denominator(tiny_llama, tmp_path):
    def only_the_first(completion_ids, question, **_):
        return toy.low_ids(completion_ids) if question[0] == "Say a." else constant(completion_ids)

    result = toy.train(tiny_llama, tmp_path, [only_the_first], data={"shuffle": False}, steps=1, log={"supports": True})
    lines, module = toy.samples(result), naive.load(tiny_llama)
    torch.cat([line["advantage"] * naive.logprobs(module, as_sample(line)) for line in lines]).mean().backward()
    assert result.metrics[0]["grad_norm"] == pytest.approx(
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1e9).item(), rel=1e-4
    )
    assert result.metrics[0]["logp_diff_tokens"] == sum(len(line["completion_ids"]) for line in lines[:4])
    assert result.metrics[0]["no_signal_share"] == 0.5


def test_dynamic_sampling_refills_a_bounded_number_of_times(tiny_llama, tmp_path, caplog):
    def some_have_signal(completion_ids, question, **_):
        return toy.low_ids(completion_ids) if question[0] in ("Say be.", "Say deep.") else [0] * len(question)

    dapo = {"name": "dapo", "resample_attempts": 2}
    result = toy.train(
        tiny_llama, tmp_path, [some_have_signal], data={"shuffle": False}, algorithm=dapo, rows=toy.ROWS + toy.ROWS[4:]
    )
    first, second = result.metrics
    assert (first["epoch"] * 12, first["no_signal_share"], first["updates"]) == (4, 0.5, 1)
    assert (second["epoch"] * 12, second["no_signal_share"], second["updates"]) == (10, 1, 0)
    assert "Step 2 changed nothing" in caplog.text


def test_a_step_whose_completions_are_all_cut_off_and_masked_is_a_counted_skip(tiny_llama, tmp_path, caplog):
    result = toy.train(tiny_llama, tmp_path, algorithm={"mask_truncated": True}, rollout={"max_new_tokens": 2}, steps=1)
    assert (result.metrics[0]["truncated_share"], result.metrics[0]["updates"]) == (1, 0)
    assert "Raise rollout.max_new_tokens" in caplog.text


def offset_sampler(monkeypatch, offset):
    collect = BuiltinSampler.collect

    def shifted(self, ticket):
        return [[replace(r, logprobs=r.logprobs - offset) for r in group] for group in collect(self, ticket)]

    monkeypatch.setattr(BuiltinSampler, "collect", shifted)


@pytest.mark.parametrize(("length", "masked"), [(10, 0), (100, 1), (1000, 1)])
def test_a_gap_that_compounds_over_long_samples_is_measured_and_warned_of(
    tmp_path, monkeypatch, caplog, length, masked
):
    offset_sampler(monkeypatch, 0.012)
    endless = tiny.save_model(tmp_path / "model", "phi", edit=lambda model: model.lm_head.bias[tiny.EOS].fill_(-50))
    algorithm = {"importance_weights": "sequence", "importance_band": [0, 3]}
    rollout = {"max_new_tokens": length, "prompts_per_step": 1, "samples_per_prompt": 3}
    (line,) = toy.train(endless, tmp_path / "run", algorithm=algorithm, rollout=rollout, steps=1).metrics
    assert line["logp_diff_mean"] == pytest.approx(0.012, abs=1e-5)
    assert line["masked_share"] == masked
    assert "differ from the sampler's by 0.012" in caplog.text
    assert ("drop long samples first" in caplog.text) == bool(masked)


@pytest.mark.parametrize("replay", [True, False])
def test_the_gap_alarm_names_replay_when_it_is_off_and_is_silent_otherwise(tiny_llama, tmp_path, caplog, replay):
    toy.train(tiny_llama, tmp_path, rollout={"replay": replay})
    assert (
        caplog.text.count("Likely cause: rollout.replay is false") == caplog.text.count("Likely cause") == (not replay)
    )


def test_failing_rewards_stop_the_run_and_keep_its_last_step(tiny_llama, tmp_path):
    def breaks_later(completion_ids, trainer_state, **_):
        return toy.low_ids(completion_ids) if trainer_state.global_step < 2 else 1 / 0

    with pytest.raises(truestep.RunFailed, match="ZeroDivisionError"):
        toy.train(tiny_llama, tmp_path, [breaks_later], steps=5)
    assert (tmp_path / "checkpoints/step-000002").is_dir()


def test_schedules():
    linear = OptimizerConfig(lr=1, schedule="linear", warmup_steps=2, schedule_steps=6)
    assert [linear.lr_at(step) for step in range(1, 9)] == [0.5, 1, 1, 0.75, 0.5, 0.25, 0.25, 0.25]
    cosine = OptimizerConfig(lr=1, schedule="cosine", schedule_steps=4, min_lr=0.2)
    assert [cosine.lr_at(step) for step in (1, 2, 3)] == pytest.approx([1, 0.6 + 0.4 / math.sqrt(2), 0.6])


def test_named_evaluation_sets_are_reported_apart_with_their_unscored_samples(tiny_llama, tmp_path):
    sets = {"sevens": toy.ROWS[:3], "mixed": [{"question": "x", "answer": "1"}, {"question": "y", "answer": "none"}]}
    data = {"eval": {name: toy.write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in sets.items()}}
    metrics = truestep.evaluate(
        toy.recipe(tiny_llama, tmp_path / "run", data=data, eval={"samples": 2, "temperature": 1}),
        rewards=lambda answer, **_: [int(a) if a.isdigit() else None for a in answer],
    )
    assert [metrics[f"eval_reward_mean{name}"] for name in ("", "/set/sevens", "/set/mixed")] == [5.5, 7, 1]
    assert [metrics[f"eval_unscored{name}"] for name in ("", "/set/sevens", "/set/mixed")] == [2, 0, 2]
    assert metrics["eval_reward_stderr"] == pytest.approx(1.5)
    assert not (tmp_path / "run").exists()


def test_epochs_take_the_place_of_steps(tiny_llama, tmp_path):
    result = toy.train(tiny_llama, tmp_path, steps=None, epochs=1, rollout={"prompts_per_step": 3})
    assert [line["epoch"] for line in result.metrics] == [3 / 8, 6 / 8, 9 / 8]


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "reinforce_pp"])
@pytest.mark.parametrize("lora", [None, {"rank": 8, "alpha": 16}])
def test_each_algorithm_learns_the_toy_task(tiny_llama, tmp_path, name, lora):
    algorithm = {"name": name, "updates_per_step": 2} | ({"overlong_penalty": 0.1} if name == "dapo" else {})
    model = {"path": tiny_llama, "lora": lora}
    recipe = toy.recipe(tiny_llama, tmp_path, algorithm=algorithm, steps=25, checkpoint={"every": 0}) | {"model": model}
    recipe["rollout"] |= {"samples_per_prompt": 12, "max_new_tokens": 2}
    lines = truestep.train(recipe, rewards=[toy.low_ids], train_rows=toy.ROWS[:2]).metrics
    assert (
        sum(line["reward_mean"] for line in lines[-3:]) / 3 > sum(line["reward_mean"] for line in lines[:3]) / 3 + 0.25
    )
    assert max(line["logp_diff_abs_max"] for line in lines) < 1e-4


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("sft", lambda q: {"messages": turns(q, "yes", "and?", "no")}),
        ("sft", lambda q: {"prompt": q, "completion": "yes"}),
        ("dpo", lambda q: {"prompt": q, "chosen": "yes", "rejected": "never"}),
    ],
)
@pytest.mark.parametrize("lora", [None, {"rank": 8, "alpha": 16}])
def test_sft_and_dpo_lower_their_held_out_loss(tiny_llama, tmp_path, name, row, lora):
    rows = [row(one["question"]) for one in toy.ROWS]
    recipe = toy.recipe(tiny_llama, tmp_path, algorithm={"name": name}, steps=15, engine={"tokens_per_pass": 8})
    lines = truestep.train(recipe, {"model.lora": lora}, train_rows=rows[:6], eval_rows=rows[6:]).metrics
    assert lines[-1]["eval_loss"] < 0.7 * lines[0]["eval_loss"]
    assert name == "sft" or [lines[0]["eval_loss"], lines[1]["loss"]] == pytest.approx([math.log(2)] * 2)


def test_the_sft_loss_is_the_models_own_on_assistant_turns(tiny_llama, tmp_path):
    messages, tokenizer = turns("one", "yes", "and?", "no"), tiny.make_tokenizer()
    result = toy.train(tiny_llama, tmp_path, [], [{"messages": messages}], algorithm={"name": "sft"}, steps=1)
    pieces = ["<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n", "yes<|im_end|>"]
    pieces += ["\n<|im_start|>user\nand?<|im_end|>\n<|im_start|>assistant\n", "no<|im_end|>"]
    ids = [tokenizer.encode(piece) for piece in pieces]
    labels = [token if index % 2 else -100 for index, piece in enumerate(ids) for token in piece]
    own = naive.load(tiny_llama)(torch.tensor([naive.flat(ids)]), labels=torch.tensor([labels]))
    assert result.metrics[0]["loss"] == pytest.approx(own.loss.item(), abs=1e-5)


def test_rewards_that_never_apply_stop_the_run(tiny_llama, tmp_path):
    with pytest.raises(truestep.UserError, match="5 steps in a row"):
        toy.train(tiny_llama, tmp_path, [lambda texts: [None] * len(texts)], steps=50)


def test_one_failed_reward_in_a_long_evaluation_is_only_counted(tiny_llama, tmp_path):
    rows = [{"question": "q", "divisor": 512 - number} for number in range(513)]
    recipe = toy.recipe(
        tiny_llama, tmp_path, rollout={"max_new_tokens": 1, "prompts_per_step": 1, "samples_per_prompt": 2}
    )
    metrics = truestep.evaluate(
        recipe, {"algorithm.name": "sft"}, rewards=lambda divisor: [d / d for d in divisor], eval_rows=rows
    )
    assert (metrics["eval_rows"], metrics["eval_unscored"], metrics["eval_reward_mean"]) == (513, 1, 1)


def test_rotary_scaling_that_depends_on_the_longest_sequence_is_refused_where_it_would_act(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    path = tiny.save_model(tmp_path / "model", "phi3", original_max_position_embeddings=40, rope_parameters=rope)
    assert toy.train(path, tmp_path / "short", steps=1).metrics[0]["logp_diff_abs_max"] < 5e-5
    with pytest.raises(truestep.UserError, match="takes 40 tokens"):
        toy.train(path, tmp_path / "long", rollout={"max_new_tokens": 20})
