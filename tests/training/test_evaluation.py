"""Scoring a trained model, and following a task's reward through SFT and DPO."""

import json
import shutil

import pytest
import torch
import toy
import transformers
import yaml

import truestep
from truestep.runs.report import verdict

SFT = {"algorithm": {"name": "sft"}, "optimizer": {"lr": 0.03}, "rollout": {"prompts_per_step": 4}}
PAIRS = [row | {"chosen": "7", "rejected": "8"} for row in toy.ROWS]


def greedy(path, prompt_ids, tokens=6):
    """transformers' own."""
    module = transformers.AutoModelForCausalLM.from_pretrained(path)
    drawn = module.generate(torch.tensor([prompt_ids]), do_sample=False, max_new_tokens=tokens, pad_token_id=0)
    return drawn[0, len(prompt_ids) :].tolist()


@pytest.fixture(scope="module")
def taught(tiny_llama, tmp_path_factory):
    """A folder with a recipe, and its SFT run, which has learnt to say 7."""
    folder = tmp_path_factory.mktemp("taught")
    data = {"train": toy.write_rows(folder / "rows.jsonl"), "eval": 0.25}
    recipe = toy.recipe(tiny_llama, folder / "run", **SFT, data=data, rewards=["exact_match"], steps=12)
    recipe |= {"checkpoint": {"every": 1}, "log": {"max_samples": 1}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    truestep.train(folder / "recipe.yaml")
    return folder


def test_sft_reports_a_reward_beside_its_loss_and_trains_as_without(taught, tmp_path):
    first, *_, last = lines = toy.lines(taught / "run/metrics.jsonl")
    assert (first["eval_reward_mean"], last["eval_reward_mean"]) == (0, 1)
    (sample,) = toy.lines(taught / "run/samples/eval-000012.jsonl")
    assert sample["completion"] == "7" and sample["completion_ids"] == greedy(
        taught / "run/model", sample["prompt_ids"]
    )
    plain = truestep.train(taught / "recipe.yaml", {"rewards": [], "output": tmp_path, "checkpoint.every": 0}).metrics
    for name in ("loss", "eval_loss"):
        assert [line.get(name) for line in lines] == [line.get(name) for line in plain]


def test_its_verdict_and_its_page_have_both(taught):
    said = verdict(taught / "run")
    assert said[0].startswith("Held-out reward went from 0.000 at step 0 to 1.000 at step 12, on 2 rows")
    assert said[1].startswith("Held-out loss went from") and len(said) == 2
    page = (taught / "run/report.html").read_text()
    assert all(words in page for words in (*said, "Finished at step 12 of 12", '"metric":"eval_reward_mean"'))


@pytest.mark.parametrize(("name", "rows"), [("sft", toy.ROWS), ("dpo", PAIRS)])
def test_held_out_rows_need_no_reply_to_be_rewarded(tiny_llama, tmp_path, name, rows):
    questions = [{"question": "Say it."}]
    last = toy.train(tiny_llama, tmp_path, rows=rows, eval_rows=questions, algorithm={"name": name}).metrics[-1]
    (sample,) = toy.lines(tmp_path / "samples/eval-000002.jsonl")
    assert [last["eval_reward_mean"]] == toy.low_ids([greedy(tmp_path / "model", sample["prompt_ids"])])
    assert "eval_loss" not in last


def test_a_reward_that_no_evaluation_would_use_is_refused(tiny_llama, tmp_path):
    with pytest.raises(truestep.UserError, match=r"Set data\.eval, or rewards=\[\]"):
        toy.train(tiny_llama, tmp_path, **SFT)


@pytest.mark.parametrize(
    ("name", "step", "said"),
    [
        ("run", 12, "Scoring step 12 of"),
        ("run/model", 12, "the model of step 12"),
        ("recipe.yaml", 0, "Scoring the starting model"),
        ("run/recipe.yaml", 0, "For the trained one, run: truestep eval"),
    ],
)
def test_eval_repeats_the_runs_own_score_and_says_which_model_it_took(run, taught, caplog, name, step, said):
    with caplog.at_level("INFO"):
        scores = json.loads(run("eval", taught / name))
    line = toy.lines(taught / "run/metrics.jsonl")[step]
    assert said in caplog.text and scores["eval_reward_mean"] == line["eval_reward_mean"]
    assert scores["eval_loss"] == pytest.approx(line["eval_loss"], rel=1e-4)


def test_eval_writes_every_completion_of_a_moved_runs_checkpoint_even_without_rewards(run, taught, tmp_path):
    shutil.copytree(taught / "run", tmp_path / "moved")
    run("eval", "moved@11", "rewards=[]", "data.eval=" + str(taught / "rows.jsonl"), "--completions", "said.jsonl")
    run("export", "moved@11", "eleventh")
    lines = toy.lines(tmp_path / "said.jsonl")
    assert [line["set"] for line in lines] == ["eval"] * 8
    assert lines[5]["completion_ids"] == greedy(tmp_path / "eleventh", lines[5]["prompt_ids"])
    assert "exists already" in run("eval", "moved", "--completions", "said.jsonl", status=2)
    assert toy.lines(tmp_path / "said.jsonl") == lines


def test_eval_of_what_is_not_a_whole_run_leads_on(run, taught, tmp_path):
    shutil.copytree(taught / "run", tmp_path / "pruned", ignore=shutil.ignore_patterns("checkpoints"))
    assert json.loads(run("eval", "pruned"))["eval_reward_mean"] == 1
    assert "got its rows from Python" in run("eval", "pruned", "data.train=null", status=2)
    (tmp_path / "pruned/model").rename(tmp_path / "out")
    assert "truestep eval RECIPE model.path=out" in run("eval", "out", status=2)


def test_eval_warns_when_a_fraction_no_longer_holds_the_runs_rows(run, taught, tmp_path, caplog):
    run("eval", taught / "run")
    assert "may have trained on them" not in caplog.text
    run("eval", taught / "run", f"data.train={toy.write_rows(tmp_path / 'other.jsonl', toy.ROWS[::-1])}")
    assert "may have trained on them" in caplog.text
