"""The manual's loop of one's own, held to `train` bit for bit."""

import gc
import re
from contextlib import closing
from pathlib import Path

import naive
import pytest
import torch
import toy
from safetensors.torch import load_file

import truestep
from truestep.models.language_model import LanguageModel
from truestep.models.packing import by_group

LOOP = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/python.md").read_text(), re.S)[1]
PAIRS = [{"prompt": f"Say {word}.", "chosen": word, "rejected": "no"} for word in ("a", "be", "sea", "deep")]
COSINE = {"schedule": "cosine", "warmup_steps": 1}


def sometimes_equal(completion_ids, **_):
    return [float(ids[0] < 30) for ids in completion_ids]


def saved(run, step):
    files = sorted(Path(run, f"checkpoints/step-{step:06}").rglob("*.safetensors"))
    return {(file.parent.name, name): tensor for file in files for name, tensor in load_file(file).items()}


def assert_same_state(one, other, step):
    ours, theirs = saved(one, step), saved(other, step)
    assert {kind for kind, _ in ours} == {"weights", "optimizer"} and ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)


def run_the_manuals_loop(monkeypatch, recipe, rewards, rows=toy.ROWS):
    build = truestep.build
    with monkeypatch.context() as patch:
        patch.setattr(truestep, "build", lambda *_: build(recipe, rewards=rewards, train_rows=rows))
        try:
            exec(LOOP, names := {})
        finally:
            names["parts"].close()
    return names


@pytest.mark.parametrize(
    ("algorithm", "reward"),
    [
        ({"kl_coef": 0.1, "updates_per_step": 2, "epochs_per_step": 2}, toy.low_ids),
        ({"name": "dapo"}, sometimes_equal),
        ({"name": "distill", "reward_coef": 1}, toy.low_ids),
    ],
)
def test_it_takes_the_steps_that_train_takes(tiny_llama, tmp_path, monkeypatch, algorithm, reward):
    sections = {"algorithm": algorithm, "optimizer": COSINE, "steps": 3}
    sections |= {"teacher": {"path": tiny_llama, "temperature": 2}} if "reward_coef" in algorithm else {}
    expected = toy.train(tiny_llama, tmp_path / "train", [reward], **sections)
    names = run_the_manuals_loop(monkeypatch, toy.recipe(tiny_llama, tmp_path / "own", **sections), [reward])
    assert_same_state(tmp_path / "own", expected.path, 3)
    assert names["metrics"].items() <= expected.metrics[-1].items() and names["metrics"]["grad_norm"] > 0
    unsaved = truestep.build(toy.recipe(tiny_llama, tmp_path / "unsaved", optimizer=COSINE, steps=3))
    assert unsaved.lr_at(3) == expected.metrics[-1]["lr"] == pytest.approx(1e-2 / 2)
    assert (expected.metrics[-1]["epoch"] > 6 / len(toy.ROWS)) == (reward is sometimes_equal)


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_rendered_rows_go_straight_to_the_update(tiny_llama, tmp_path, name):
    rows = PAIRS if name == "dpo" else [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
    sections = {"algorithm": {"name": name}, "optimizer": COSINE, "epochs": 1.5, "steps": None}
    expected = toy.train(tiny_llama, tmp_path / "train", [], rows, **sections)
    with closing(truestep.build(toy.recipe(tiny_llama, tmp_path / "own", **sections), train_rows=rows)) as parts:
        for step in range(parts.checkpoints.resume() + 1, parts.total_steps + 1):
            parts.update(parts.render(parts.data.take(2)), step)
        parts.checkpoints.save(3)
        with pytest.raises(truestep.UserError, match=r"samples nothing.*parts\.render"):
            parts.rollouts.generate([], 1)
    assert_same_state(tmp_path / "own", expected.path, 3)


def test_it_and_train_resume_each_others_checkpoints(tiny_llama, tmp_path, monkeypatch):
    unbroken, run = toy.train(tiny_llama, tmp_path / "unbroken", steps=4), tmp_path / "run"
    run_the_manuals_loop(monkeypatch, toy.recipe(tiny_llama, run, steps=1), [toy.low_ids])
    assert toy.train(tiny_llama, run, steps=1).metrics == []
    assert [line["step"] for line in toy.train(tiny_llama, run, steps=2).metrics] == [2]
    run_the_manuals_loop(monkeypatch, toy.recipe(tiny_llama, run, steps=2), [toy.low_ids])
    assert [line["step"] for line in toy.lines(run / "metrics.jsonl")] == [2]
    run_the_manuals_loop(monkeypatch, toy.recipe(tiny_llama, run, steps=3), [toy.low_ids])
    assert [line["step"] for line in toy.train(tiny_llama, run, steps=4).metrics] == [2, 4]
    assert_same_state(run, unbroken.path, 4)


def test_data_rewards_and_output_wait_until_they_are_asked_for(tiny_llama, tmp_path):
    missing = {"data": {"train": str(tmp_path / "rows.jsonl")}, "rewards": [f"{tmp_path}/mine.py:reward"]}
    parts = truestep.build(toy.recipe(tiny_llama, tmp_path / "run", **missing))
    assert parts.prompts(toy.ROWS) and not list(tmp_path.iterdir())
    with pytest.raises(truestep.UserError, match=r"rows\.jsonl"):
        parts.data.take(1)


def test_a_loop_without_data_has_checkpoints_once_it_has_resumed(tiny_llama, tmp_path):
    recipe = toy.recipe(tiny_llama, tmp_path)
    with closing(truestep.build(recipe)) as parts:
        with pytest.raises(truestep.UserError, match=r"Set data\.train"):
            parts.data.take(1)
        with pytest.raises(truestep.UserError, match=r"resume\(\) before"):
            parts.checkpoints.save(1)
        assert parts.checkpoints.resume() == 0
        parts.checkpoints.save(1)
    with closing(truestep.build(recipe)) as parts:
        assert parts.checkpoints.resume() == 1


def test_it_refuses_to_resume_once_the_run_that_it_started_from_has_gone_on(tiny_llama, tmp_path, monkeypatch):
    def go_on_from(start, steps):
        recipe = toy.recipe(str(start), tmp_path / "own", model={"lora": {"rank": 2}}, steps=steps)
        return run_the_manuals_loop(monkeypatch, recipe, [toy.low_ids])["step"]

    source = toy.train(tiny_llama, tmp_path / "source", steps=1).path
    assert go_on_from(source, 1) == 1
    assert go_on_from(source, 2) == 2
    toy.train(tiny_llama, source, steps=2)
    with pytest.raises(truestep.UserError, match="has changed since"):
        go_on_from(source, 3)


def test_it_is_checked_as_train_is_and_takes_allow_change(tiny_llama, tmp_path):
    def resume(rewards=(toy.low_ids,), **given):
        recipe = toy.recipe(tiny_llama, tmp_path, rollout={"temperature": 0.5})
        with closing(truestep.build(recipe, rewards=list(rewards), train_rows=toy.ROWS, **given)) as parts:
            return parts.checkpoints.resume()

    toy.train(tiny_llama, tmp_path, steps=1)
    with pytest.raises(truestep.UserError, match="rewards is empty"):
        resume(rewards=[])
    with pytest.raises(truestep.UserError, match=r"rollout\.temperature"):
        resume()
    assert resume(allow_change="rollout.temperature") == 1


def test_groups_from_several_calls_stay_apart(tiny_llama, tmp_path, monkeypatch):
    def size_of_call(completion_ids, **_):
        return [len(completion_ids) + index for index in range(len(completion_ids))]

    parts = truestep.build(toy.recipe(tiny_llama, tmp_path), rewards=[size_of_call], train_rows=toy.ROWS)
    groups = [parts.rollouts.generate(parts.data.take(1), 1)[0] for _ in range(2)]
    apart = [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert by_group(naive.flat(parts.algorithm.examples([group], [range(4)])[0] for group in groups)) == apart
    scored = parts.rollouts.score(groups, 1)
    assert [rollout.reward for rollout in naive.flat(scored)] == [4, 5, 6, 7] * 2

    seen, computed = [], parts.engine.forward_backward
    monkeypatch.setattr(
        parts.engine, "forward_backward", lambda *given: seen.append(by_group(given[0])) or computed(*given)
    )
    parts.update(parts.algorithm.advantages(scored), 1)
    assert seen == [apart]


def test_an_evaluation_frees_its_model_without_a_garbage_collection(tiny_llama, tmp_path, request):
    def models():
        return sum(type(thing) is LanguageModel for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    before = models()
    truestep.evaluate(toy.recipe(tiny_llama, tmp_path), rewards=[toy.low_ids], eval_rows=toy.ROWS[:1])
    assert models() == before
