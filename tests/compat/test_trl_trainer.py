"""`truestep.trl` as a script uses it: the live model, callbacks, checkpoints, the hub and the run folder."""

import asyncio
import copy
import json
import logging
import math
from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import peft
import playground
import pytest
import tiny
import tiny_vision
import torch
import toy
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, TrainerCallback
from trl_scripts import ROWS, Recorder, low_ids, trainer, weights

import truestep
from truestep import RunFailed, UserError
from truestep.compat.trl.update import Updater
from truestep.trl import GRPOTrainer

IDS = torch.arange(10, 22)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits.float()


def logged(done, name):
    return [line[name] for line in done.state.log_history if name in line]


def test_the_scripts_own_model_is_trained_and_is_otherwise_left_as_it_was(tiny_llama, tmp_path):
    model, seen = AutoModelForCausalLM.from_pretrained(tiny_llama), []
    before, attention = logits(model), model.config._attn_implementation

    def generates(completion_ids, **_):
        seen.append(logits(model))
        model.generate(IDS, max_new_tokens=2)
        return low_ids(completion_ids)

    (done := trainer(model, tmp_path, generates)).train()
    done.save_model(tmp_path / "saved")
    assert done.model is model and model.config._attn_implementation == attention
    assert torch.equal(seen[0], before) and not torch.allclose(seen[1], before, atol=1e-3)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(model))
    assert not torch.allclose(logits(model), seen[1], atol=1e-3) and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_precision_computes_in_a_copy_that_follows_the_weights(tiny_llama, tmp_path, dtype):
    args = {"truestep_overrides": [f"model.dtype={dtype}"], "save_strategy": "steps", "save_steps": 1}
    (done := trainer(tiny_llama, tmp_path, args=args)).train()
    last = toy.lines(tmp_path / "samples/step-000002.jsonl")[0]
    ids, count = torch.tensor([last["prompt_ids"] + last["completion_ids"]]), len(last["completion_ids"])

    def error(path):
        own = AutoModelForCausalLM.from_pretrained(path)(ids).logits[0, -count - 1 : -1].log_softmax(1)
        return (own[range(count), ids[0, -count:]] - torch.tensor(last["logprobs"])).abs().mean()

    assert done.model.dtype == torch.float32 and 1e-5 < error(tmp_path / "checkpoint-1") < 0.05 < error(tiny_llama)
    (exact := trainer(tiny_llama, tmp_path, args={"max_steps": 1})).train()
    assert logged(done, "grad_norm")[0] == pytest.approx(logged(exact, "grad_norm")[0], rel=0.5)


def test_updates_too_small_for_a_bf16_model_add_up(tiny_llama, tmp_path):
    """Each moves a norm's weight of 1 by at most 0.001, which bf16 rounds away."""
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.bfloat16)
    args = {"learning_rate": 1e-3, "adam_epsilon": 1e-8, "lr_scheduler_type": "constant", "max_steps": 6}
    trainer(model, tmp_path, args=args).train()
    assert {weight.dtype for weight in model.parameters()} == {model.config.dtype} == {torch.bfloat16}
    assert (model.model.norm.weight != 1).any()


def test_an_adapter_on_4_bits_trains_in_place_and_a_callback_can_generate(tiny_llama, tmp_path):
    class Generates(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            seen.append(logits(model))

    seen, lora = [], peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"], lora_dropout=0.1)
    packed = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    args, rewards = {"model_init_kwargs": {"dtype": "bfloat16"}, "optim": "adamw_8bit"}, Recorder()
    done = trainer(tiny_llama, tmp_path, rewards, args=args, peft_config=lora, quantization_config=packed)
    prompt = done.processing_class.apply_chat_template(ROWS[1]["prompt"], add_generation_prompt=True, return_dict=False)
    start = copy.deepcopy(done.model).eval()
    done.add_callback(Generates)
    done.train()
    first = toy.lines(tmp_path / "samples/step-000001.jsonl")[0]
    own = start(torch.tensor([prompt + first["completion_ids"]])).logits[0, len(prompt) - 1 : -1].float().log_softmax(1)
    assert first["logprobs"] == pytest.approx(own[range(len(own)), first["completion_ids"]].tolist(), abs=0.1)
    assert done.model.is_loaded_in_4bit and not torch.allclose(seen[0], seen[1], atol=1e-2)


def test_a_replaced_forward_that_the_twin_would_lack_is_refused(tiny_llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    own = model.model.norm.forward
    model.model.norm.forward = lambda hidden: own(hidden)
    trainer(model, tmp_path, args={"max_steps": 1}).train()
    model.model.norm.forward = lambda hidden: -own(hidden)
    with pytest.raises(UserError, match="`forward` of some of its modules was replaced"):
        trainer(model, tmp_path).train()


def test_the_tokenizer_object_is_read_when_training_starts(tiny_llama, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    args = {"chat_template_kwargs": {"mark": "#"}, "max_steps": 1, "max_prompt_length": 4, "shuffle_dataset": False}
    done = trainer(tiny_llama, tmp_path, args=args, processing_class=tokenizer)
    tokenizer.chat_template = "{{ messages[0].content }}{{ mark }}"
    done.train()
    assert [line["prompt"] for line in toy.lines(tmp_path / "samples/step-000001.jsonl")[::2]] == ["Go#", " on#"]


def test_images_reach_the_model_and_the_rewards(tmp_path):
    path, rewards = tiny_vision.save_vision_model(tmp_path / "model", "qwen3_vl"), Recorder()
    rows = [ROWS[0] | {"image": tiny_vision.picture(32, 32, seed)} for seed in range(2)]
    done = trainer(path, tmp_path / "run", rewards, rows=rows, args={"max_steps": 1})
    tower = weights(done.model.model.visual)
    done.train()
    done.save_model(tmp_path / "saved")
    assert not torch.equal(tower, weights(done.model.model.visual)) and rewards.calls[0]["image"][0].size == (32, 32)
    image, text = rewards.calls[0]["prompts"][0][0]["content"]
    assert (image["image"].size, text) == ((32, 32), {"type": "text", "text": "Go"})
    assert logged(done, "logp_diff_abs_max")[0] < 1e-4
    assert truestep.build({"model": {"path": str(tmp_path / "saved")}}).prompts(rows[:1])[0].vision


def test_truncation_is_replayed_unless_an_override_says_otherwise(tiny_llama, tmp_path, caplog):
    gaps = []
    for overrides in ([], ["rollout.replay=false"]):
        (done := trainer(tiny_llama, tmp_path, args={"top_k": 4, "truestep_overrides": overrides})).train()
        gaps.append(logged(done, "logp_diff_abs_mean")[0])
    assert gaps[0] < 1e-5 and gaps[1] > 0.5 and caplog.text.count("normalises over the ids that each token") == 1


def test_experts_keep_their_routes_and_trls_balancing_loss_acts_without_a_signal(tmp_path):
    path = tiny.save_model(tmp_path / "model", "qwen3_moe", router_aux_loss_coef=0.5)
    norms = []
    for coef in (None, 0.0):
        args = {"router_aux_loss_coef": coef, "max_steps": 1}
        (done := trainer(path, tmp_path, lambda prompts, **_: [0] * len(prompts), args=args)).train()
        norms += logged(done, "grad_norm")
    assert norms[0] > 0 == norms[1]


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_resumed_run_repeats_an_unbroken_one(tmp_path, has_adapter):
    path = tiny.save_model(tmp_path / "model", "llama" if has_adapter else "qwen3_moe")  # experts are saved one by one

    class Stops(TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = True

    def start(output, **arguments):
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
        args = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "beta": 0.5, "ref_model_sync_steps": 1}
        arguments |= {"peft_config": peft.LoraConfig()} if has_adapter else {}
        return trainer(model, tmp_path / output, args=args | {"sync_ref_model": not has_adapter}, **arguments)

    (whole := start("whole")).train()
    assert start("broken", callbacks=[Stops()]).train().global_step == 2
    (tmp_path / "broken/checkpoint-3").mkdir()  # as a kill leaves it
    (resumed := start("broken")).train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert logged(resumed, "loss") == logged(whole, "loss")
    lines = [toy.lines(tmp_path / name / "metrics.jsonl") for name in ("whole", "broken")]
    assert [line["loss"] for line in lines[0]] == [line["loss"] for line in lines[1]]
    with pytest.raises(UserError, match="no whole checkpoint"):
        start("new").train(resume_from_checkpoint=True)


def test_a_repeated_cell_trains_again_and_output_dir_is_a_run_folder(tiny_llama, tmp_path, run, caplog):
    (output := tmp_path / "out").mkdir()
    (output / "notes.txt").write_text("mine")
    held_out = {"one": ROWS[:1], "three": ROWS[:3]}
    args = {"save_strategy": "steps", "eval_strategy": "steps", "eval_steps": 2, "report_to": "tensorboard"}
    done = trainer(tiny_llama, output, args=args | {"log_completions": True}, eval_dataset=held_out)
    done.train()
    first, result = weights(done.model), done.train()
    assert not torch.equal(first, weights(done.model)) and "To go on from" in caplog.text
    assert result.global_step == 2 and result.metrics["train_loss"] == result.training_loss

    lines = toy.lines(output / "metrics.jsonl")
    assert [line["reward_mean"] for line in lines] == pytest.approx(logged(done, "reward"))
    assert lines[1]["eval_reward_mean/set/three"] == pytest.approx(logged(done, "eval_three_reward")[0])
    assert "Finished at step 2 of 2" in (output / "report.html").read_text() and (output / "notes.txt").exists()
    assert len(datasets.Dataset.from_parquet(str(output / "completions/completions_00001.parquet"))) == 4
    events = EventAccumulator(str(max((output / "runs").glob("*/events*"), key=lambda file: file.stat().st_mtime)))
    assert events.Reload().Scalars("train/reward")[-1].value == pytest.approx(lines[1]["reward_mean"])

    run("export", output, "copy")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained("copy")), logits(done.model))
    assert not {"optimizer.pt", "trainer_state.json"} & {file.name for file in Path("copy").iterdir()}
    assert torch.equal(weights(truestep.build({"model": {"path": f"{output}@2"}}).model.module), weights(done.model))
    done.args.save_strategy = "no"
    done.train()
    assert "There is no checkpoint" in run("export", output, "stale", status=2)
    with pytest.raises(UserError, match=r"a run of truestep\.trl"):
        toy.train(tiny_llama, output)
    done.save_model()
    assert torch.equal(weights(truestep.build({"model": {"path": str(output)}}).model.module), weights(done.model))


def test_late_changes_hold_or_are_warned_of_and_the_users_files_stay(tiny_llama, tmp_path, caplog):
    class Anneals(TrainerCallback):
        def on_step_end(self, *_, **__):
            done.temperature, done.reward_weights = 0.5, torch.tensor([0.0, 1.0])

    (tmp_path / "metrics.jsonl").write_text("mine")
    done = trainer(tiny_llama, tmp_path, callbacks=[Anneals()], args={"log_completions": True})
    done.reward_funcs = [lambda prompts, **_: [1] * 4, lambda log_extra, **_: log_extra("step", [7] * 4) or [2] * 4]
    done.args.report_to, done.args.scale_rewards = ["tensorboard"], False
    done.train()
    assert logged(done, "reward") == [3, 2] and [
        logged(done, f"rewards/{n}/mean")[0] for n in done.reward_func_names
    ] == [1, 2]
    assert all(said in caplog.text for said in ("report_to is read when", "temperature is read when", "own metrics"))
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"
    done.args.reward_weights = [1]
    with pytest.raises(UserError, match="reward_weights has 1 entries"):
        done.train()


def test_a_recipes_run_is_left_alone(tiny_llama, tmp_path):
    toy.train(tiny_llama, tmp_path, steps=1)
    with pytest.raises(UserError, match="holds a run of `truestep train`"):
        trainer(tiny_llama, tmp_path)


def test_evaluate_alone_changes_nothing_and_the_best_checkpoint_is_loaded_at_the_end(tiny_llama, tmp_path):
    def earlier_is_better(prompts, trainer_state, **_):
        return [-trainer_state.global_step] * len(prompts)

    args = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "load_best_model_at_end": True}
    args |= {"metric_for_best_model": "rewards/earlier_is_better/mean", "num_generations_eval": 3}
    done = trainer(tiny_llama, tmp_path, [low_ids, earlier_is_better], args=args, eval_dataset=ROWS[:3])
    start, metrics = weights(done.model), done.evaluate(ROWS[:1], metric_key_prefix="test")
    assert metrics["test_reward"] == metrics["eval_reward"] and math.isfinite(metrics["test_loss"])
    assert torch.equal(start, weights(done.model))
    done.train()
    assert torch.equal(logits(done.model), logits(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1")))
    assert torch.equal(
        weights(truestep.build({"model": {"path": f"{tmp_path}@best"}}).model.module), weights(done.model)
    )


def test_only_the_model_and_its_card_go_to_the_hub(tiny_llama, tmp_path, monkeypatch):
    def upload_folder(_, *, repo_id, folder_path, **__):
        files = {file.name for file in Path(folder_path).rglob("*")}
        uploads.append((repo_id, files, (Path(folder_path) / "model.safetensors").read_bytes()))
        return SimpleNamespace(done=lambda: True, result=lambda: None)

    uploads = []
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda _, name, **__: SimpleNamespace(repo_id=name))
    done = trainer(tiny_llama, tmp_path / "mine", args={"push_to_hub": True, "save_strategy": "steps"})
    done.train()
    done.push_to_hub(dataset_name="some/rows")
    for name, files, model in uploads:
        assert name == "mine" and model == (tmp_path / "mine/model.safetensors").read_bytes()
        assert not files & {"samples", "report.html", "metrics.jsonl", "run.json"}
    card = huggingface_hub.ModelCard.load(tmp_path / "mine/_hub/mine/README.md")
    assert len(uploads) == 2 and card.data.datasets == "some/rows" and tiny_llama not in card.content


def test_async_rewards_and_environments_share_a_loop_also_inside_a_notebooks(tiny_llama, tmp_path):
    async def slow(environments, prompts, log_extra, **_):
        await asyncio.sleep(0)
        log_extra("secret", [one._secret for one in environments])
        return [
            prompt[-1]["content"] == f"Guess {one._secret}." for prompt, one in zip(prompts, environments, strict=True)
        ]

    async def cell():
        done = trainer(tiny_llama, tmp_path, slow, rows=None, environment_factory=playground.Remote)
        done.train()
        return done

    done = asyncio.run(cell())
    assert logged(done, "rewards/Remote/mean") == logged(done, "rewards/slow/mean") == [1, 1]


class Broken:
    def reset(self, **_):
        raise ConnectionError("no sandbox")


@pytest.mark.parametrize(
    ("arguments", "error", "said"),
    [
        ({"rewards": lambda **_: 1 / 0}, ZeroDivisionError, "division"),
        ({"rewards": lambda **_: [1.0]}, UserError, "for each of the 4 completions"),
        ({"rewards": lambda prompts, **_: [math.inf] * len(prompts)}, UserError, "a finite number"),
        ({"environment_factory": Broken}, RunFailed, "`reset`, on .* raised ConnectionError: no sandbox"),
        ({"rows": [{"question": "Why?"}] * 2}, UserError, r"train_dataset\[\d\] has no column 'prompt'"),
        ({"rows": [{"prompt": "x" * 3000}] * 2}, UserError, "the model takes 2048"),
    ],
)
def test_an_error_ends_the_run_and_the_report_says_so(tiny_llama, tmp_path, arguments, error, said):
    with pytest.raises(error, match=said):
        trainer(tiny_llama, tmp_path, **arguments).train()
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "failed"


def test_a_gradient_that_is_not_finite_reaches_no_weight(tiny_llama, tmp_path, monkeypatch):
    total = Updater._total
    monkeypatch.setattr(Updater, "_total", lambda *given: total(*given) * math.nan)
    done = trainer(tiny_llama, tmp_path, args={"max_steps": 5, "beta": 0.1})
    start = weights(done.model)
    with pytest.raises(RunFailed, match="Lower learning_rate"):
        done.train()
    assert torch.equal(start, weights(done.model))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"rollout_func": print}, "Give environment_factory"),
        ({"rewards": None}, "There is no reward"),
        ({"rows": ROWS[:1]}, "fewer rows than the 2"),
        ({"rows": None}, "train_dataset is missing"),
        ({"rows": iter(ROWS), "args": {"max_steps": -1}}, "Set max_steps"),
        ({"peft_config": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}, "Use LoRA"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tiny_llama, tmp_path, arguments, said):
    with pytest.raises(UserError, match=said):
        trainer(tiny_llama, tmp_path, **arguments)


def test_a_subclass_may_log_but_not_change_what_is_never_called(tiny_llama, tmp_path, caplog):
    class Loss:
        def compute_loss(self): ...

    class Logs(GRPOTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"mine": 1}, start_time)

    with pytest.raises(UserError, match="Mine overrides compute_loss"):
        type("Mine", (Loss, GRPOTrainer), {})
    with caplog.at_level(logging.INFO, "truestep"):
        (done := trainer(tiny_llama, tmp_path, cls=Logs, args={"use_liger_kernel": True})).train()
    assert logged(done, "mine") == [1, 1, 1] and caplog.text.count("use_liger_kernel") == 1
