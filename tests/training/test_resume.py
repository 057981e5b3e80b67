"""A run that was stopped in any way goes on as if it had not been."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import toy
from toy import assert_identical, weights

import truestep
from truestep.engines.torch.engine import TorchEngine
from truestep.recipes.load import load_recipe, recipe_values
from truestep.rollouts.generation import Rollouts
from truestep.runs.checkpoints import checkpoint_at, update_manifest
from truestep.runs.report import verdict
from truestep.runs.status import read_status

STORED = Path(__file__).parents[1] / "stored"
SETTINGS = {
    "algorithm": {"kl_coef": 0.1, "updates_per_step": 2},
    "optimizer": {"schedule": "cosine", "warmup_steps": 2, "schedule_steps": 6},
    "rollout": {"prompts_per_step": 4},
    "eval": {"every": 3},
    "eval_rows": toy.ROWS[:2],
    "steps": 6,
}


@pytest.fixture(scope="module")
def unbroken(tiny_llama, tmp_path_factory):
    return toy.train(tiny_llama, tmp_path_factory.mktemp("unbroken"), **SETTINGS).path


@pytest.mark.slow
def test_two_dozen_kills_leave_the_unbroken_runs_files(tiny_llama, tmp_path):
    command = [sys.executable, Path(__file__).parents[1] / "killer.py", tiny_llama, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) >= 3
    assert_identical(tmp_path / "killed", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("owner", "method", "call", "kept"),
    [
        (Rollouts, "generate", 3, 2),  # at the edge of an epoch
        (TorchEngine, "forward_backward", 3, 1),  # before the step's first update, in the middle of an epoch
        (TorchEngine, "forward_backward", 4, 2),  # between its updates, so the step is finished first
        (Rollouts, "held_out", 2, 3),
        (TorchEngine, "save_optimizer", 1, 6),
    ],
)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_last_whole_step(
    tiny_llama, tmp_path, unbroken, monkeypatch, caplog, owner, method, call, kept, number
):
    original, calls = getattr(owner, method), []

    def signalled(*arguments):
        calls.append(1)
        if len(calls) == call:
            signal.raise_signal(number)
        return original(*arguments)

    monkeypatch.setattr(owner, method, signalled)
    with pytest.raises(truestep.Interrupted):
        toy.train(tiny_llama, tmp_path, **SETTINGS)
    with caplog.at_level("INFO"):
        toy.train(tiny_llama, tmp_path, **SETTINGS)
    assert f"from step {kept}." in caplog.text
    assert_identical(tmp_path, unbroken)


def test_a_finished_run_is_extended_against_its_original_reference(tiny_llama, tmp_path, unbroken):
    short, _, result = (toy.train(tiny_llama, tmp_path, **SETTINGS | {"steps": steps}) for steps in (3, 6, 6))
    toy.assert_went_on(short.metrics, result.metrics)
    assert_identical(tmp_path, unbroken)
    assert result.metrics[4]["kl_mean"] > result.metrics[1]["kl_mean"] > 0


def test_an_extension_makes_no_jump_in_the_learning_rate(tiny_llama, tmp_path):
    for steps in (4, 6):
        result = toy.train(tiny_llama, tmp_path, steps=steps, optimizer={"lr": 0.004, "schedule": "linear"})
    assert [line["lr"] for line in result.metrics] == pytest.approx([0.004, 0.003, 0.002, 0.001, 0.001, 0.001])


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tiny_llama, tmp_path, unbroken, caplog):
    toy.train(tiny_llama, tmp_path, **SETTINGS | {"steps": 3, "checkpoint": {"every": 1}})
    os.truncate(next((tmp_path / "checkpoints/step-000003/optimizer").glob("*.safetensors")), 1000)
    toy.train(tiny_llama, tmp_path, **SETTINGS)
    assert "Falling back to step 2" in caplog.text
    assert_identical(tmp_path, unbroken)


def test_a_full_disk_ends_the_run_with_the_last_checkpoint_intact(tiny_llama, tmp_path, unbroken, monkeypatch):
    toy.train(tiny_llama, tmp_path, **SETTINGS | {"steps": 3, "checkpoint": {"keep_last": 1}})
    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save", lambda *_, **__: (_ for _ in ()).throw(OSError(28, "No space left")))
        with pytest.raises(truestep.RunFailed, match="disk is full"):
            toy.train(tiny_llama, tmp_path, **SETTINGS | {"checkpoint": {"keep_last": 1}})
    toy.train(tiny_llama, tmp_path, **SETTINGS)
    assert_identical(tmp_path, unbroken)


def test_changed_data_is_refused_and_starts_from_its_beginning_when_allowed(tiny_llama, tmp_path):
    toy.train(tiny_llama, tmp_path, data={"shuffle": False})
    with pytest.raises(truestep.UserError, match=r"--allow-change data\.train"):
        toy.train(tiny_llama, tmp_path, rows=toy.ROWS[5:], data={"shuffle": False}, steps=3)
    result = toy.train(
        tiny_llama, tmp_path, rows=toy.ROWS[5:], data={"shuffle": False}, steps=3, allow_change=["data.train"]
    )
    assert "Say forest." in toy.samples(result, 3)[0]["prompt"]


@pytest.mark.parametrize("extra", [{"model": {"lora": {"rank": 2}}}, {"teacher": {}, "algorithm": {"name": "distill"}}])
def test_adapters_and_distillation_resume_exactly(tiny_llama, tmp_path, extra):
    recipe = (
        toy.recipe(tiny_llama, "", eval={"every": 2}) | extra | {"model": {"path": tiny_llama} | extra.get("model", {})}
    )
    if "teacher" in extra:
        recipe["teacher"] = {"path": tiny.save_model(tmp_path / "teacher", seed=1)}
    given = {"rewards": [toy.low_ids], "train_rows": toy.ROWS, "eval_rows": toy.ROWS[:1]}
    _, stopped, resumed = (
        truestep.train(recipe, {"steps": steps, "output": str(tmp_path / name)}, **given).metrics
        for name, steps in (("whole", 4), ("parts", 2), ("parts", 4))
    )
    toy.assert_went_on(stopped, resumed)
    assert_identical(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.glob("format-*")))
def test_a_stored_run_of_every_released_format_resumes(run, tmp_path, version):
    """Each folder was written by the release that introduced its format, and must never be changed."""
    folder = Path(shutil.copytree(STORED / version, tmp_path / "copy"))
    before = toy.lines(folder / "run/metrics.jsonl")
    resumed = truestep.train(folder / "recipe.yaml", ["steps=4"])
    fresh = truestep.train(folder / "recipe.yaml", ["steps=4", f"output={tmp_path / 'fresh'}"])
    assert resumed.metrics[:3] == before and len(resumed.metrics) == 5
    assert [s["completion_ids"] for s in toy.samples(resumed, 4)] == [
        s["completion_ids"] for s in toy.samples(fresh, 4)
    ]
    for name, weight in weights(resumed.path / "model").items():
        assert torch.allclose(weight, weights(fresh.path / "model")[name], atol=1e-5)
    scores = truestep.evaluate(folder / "recipe.yaml", [f"model.path={folder}/run@best"])
    assert scores["eval_reward_mean"] == before[0]["eval_reward_mean"]
    run("export", f"{folder}/run@best", "best")  # no later step has beaten the start
    torch.testing.assert_close(weights("best"), weights(folder / "base"), rtol=0, atol=0)


def test_a_changed_function_from_python_is_a_change(tiny_llama, tmp_path):
    def scaled(factor):
        return lambda completion_ids, **_: [factor * ids[0] for ids in completion_ids]

    toy.train(tiny_llama, tmp_path, [scaled(1)], steps=1)
    for other in (scaled(-1), lambda completion_ids, **_: [ids[-1] for ids in completion_ids]):
        with pytest.raises(truestep.UserError, match=r"rewards\.0\.fn: the content"):
            toy.train(tiny_llama, tmp_path, [other])
    assert len(toy.train(tiny_llama, tmp_path, [scaled(1)]).metrics) == 2


def test_so_is_a_changed_partial_or_keyword_default(tiny_llama, tmp_path):
    def first(completion_ids, *, factor, shift=0, **_):
        return [factor * ids[0] + shift for ids in completion_ids]

    toy.train(tiny_llama, tmp_path, [partial(first, factor=1)], steps=1)
    for other in (partial(first, factor=2), partial(toy.low_ids, factor=1)):
        with pytest.raises(truestep.UserError, match=r"rewards\.0\.fn: the content"):
            toy.train(tiny_llama, tmp_path, [other])
    assert len(toy.train(tiny_llama, tmp_path, [partial(first, factor=1)]).metrics) == 2
    first.__kwdefaults__["shift"] = 1
    with pytest.raises(truestep.UserError, match=r"rewards\.0\.fn: the content"):
        toy.train(tiny_llama, tmp_path, [partial(first, factor=1)], steps=3)


def test_a_change_needs_steps_to_affect_and_starts_a_new_era_of_scores(tiny_llama, tmp_path):
    toy.train(tiny_llama, tmp_path, eval_rows=toy.ROWS[:2])
    with pytest.raises(truestep.UserError, match="would affect nothing"):
        toy.train(tiny_llama, tmp_path, eval_rows=toy.ROWS[2:], allow_change=["data.eval"])
    result = toy.train(tiny_llama, tmp_path, eval_rows=toy.ROWS[2:], allow_change=["data.eval"], steps=3)
    assert [line.get("eval_era") for line in result.metrics] == [None, None, None, 1]
    assert "at step 3, the only such evaluation" in verdict(tmp_path)[0]


def test_a_fraction_that_is_drawn_anew_is_said_to_hold_trained_rows(tiny_llama, tmp_path, caplog):
    train = partial(toy.train, tiny_llama, tmp_path, [], toy.ROWS * 2, algorithm={"name": "sft"})
    train(steps=1, data={"eval": 0.25, "reading_version": 1})
    train(steps=2, data={"eval": 0.25})
    assert "drawn anew" not in caplog.text
    train(allow_change=["data"], steps=3, data={"eval": 0.25, "reading_version": 2})
    assert "drawn anew" in caplog.text


def test_running_out_of_memory_while_sampling_keeps_the_last_step(tiny_llama, tmp_path, monkeypatch):
    generate = Rollouts.generate
    monkeypatch.setattr(Rollouts, "generate", lambda *given: generate(*given) if given[2] < 3 else torch.empty(2**50))
    with pytest.raises(truestep.RunFailed, match=r"sampler\.max_rows"):
        toy.train(tiny_llama, tmp_path, steps=5)
    assert (tmp_path / "checkpoints/step-000002").is_dir()


def test_a_released_run_is_told_of_a_corrected_grader_once_and_its_scores_start_anew(tmp_path, caplog):
    folder = Path(shutil.copytree(STORED / "format-1", tmp_path / "copy"))
    truestep.train(folder / "recipe.yaml", ["steps=3"])
    assert "corrects how answers are graded" not in caplog.text

    folder = Path(shutil.copytree(STORED / "format-1", tmp_path / "graded"))
    grader = [{"fn": "exact_match", "weight": 0}]
    rewards = [*load_recipe(folder / "recipe.yaml").rewards, *load_recipe({"rewards": grader}).rewards]
    checkpoint, record = checkpoint_at(folder / "run", "step", 2), json.loads((folder / "run/run.json").read_text())
    record["recipe"]["rewards"] = recipe_values(rewards)
    update_manifest(checkpoint, recipe=record["recipe"])
    (folder / "run/run.json").write_text(json.dumps(record))
    for steps in (3, 4):
        result = truestep.train(folder / "recipe.yaml", {"steps": steps}, rewards=recipe_values(rewards))
    assert caplog.text.count("corrects how answers are graded (exact_match), so scores from step 3") == 1
    assert [line.get("eval_era") for line in result.metrics] == [None, None, None, 1, 1]
    assert load_recipe(result.path / "recipe.yaml").data.reading_version == 1


def test_a_log_may_be_redirected_into_a_new_runs_folder_and_no_scratch_is_made(tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/train.log").write_text("mine")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    seen = set()
    toy.train(tiny_llama, tmp_path / "run", [lambda texts, **_: seen.update(os.listdir(tmp_path)) or [1] * len(texts)])
    assert (tmp_path / "run/train.log").read_text() == "mine" and seen == {"run"}


def test_a_failed_export_is_not_reported_as_a_finished_run(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("truestep.training.export.export_weights", lambda *_: os.write(-1, b""))
    with pytest.raises(OSError, match="Bad file descriptor"):
        toy.train(tiny_llama, tmp_path, steps=1)
    assert read_status(tmp_path).state == "failed" and "Bad file descriptor" in (tmp_path / "report.html").read_text()


def test_an_allowed_change_of_ones_own_template_reaches_the_export(tiny_llama, tmp_path):
    for steps, mark in ((1, "Q"), (2, "Asked")):
        template = "{% for m in messages %}" + mark + ": {{ m.content }}\n{% endfor %}"
        data = {"chat_template": template}
        toy.train(tiny_llama, tmp_path, data=data, steps=steps, allow_change=["data.chat_template"])
    assert (tmp_path / "model/chat_template.jinja").read_text() == template
