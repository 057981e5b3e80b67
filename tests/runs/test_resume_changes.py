import json
import shutil

import pytest
from toy_run import contents, recipe_for, train

from truestep.errors import UserError
from truestep.recipes.load import load_recipe
from truestep.runs.changes import Settings, find_changes
from truestep.runs.folder import RunFolder, inspect_run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def test_operational_keys_change_freely_and_a_run_can_move(run, tmp_path):
    train(recipe_for(run, "rewards=gsm8k", "data.train=a.csv"), {"data.train": "same"})
    moved = run.rename(tmp_path / "moved")
    words = ["rewards=gsm8k", "rewards.0.timeout=5", "data.train=b.csv", "steps=6", "engine.tokens_per_pass=64"]
    words += ["sampler.max_rows=2", "log.supports=true", "checkpoint.every=1", "eval.every=2", "scoring.workers=1"]
    assert train(recipe_for(moved, *words, "model.device=cpu"), {"data.train": "same"}).changed == frozenset()


@pytest.mark.parametrize(
    ("word", "message", "allowances"),
    [
        ("optimizer.lr=0.5", "optimizer.lr: was 1e-06, is now 0.5", ["optimizer.lr", "optimizer"]),
        ("seed=1", "seed: was 0, is now 1", ["seed"]),
        ("eval.samples=2", "eval.samples: was 1, is now 2", ["eval"]),
        ("rewards.0.weight=2", "rewards.0.weight: was 1.0, is now 2.0", ["rewards", "rewards.0", "rewards.weight"]),
        ("rewards.1=math", "rewards: was", ["rewards"]),
        ("data.template_kwargs.a=null", "data.template_kwargs.a: was", ["data.template_kwargs"]),
        ("data.eval=0.2", "data.eval: was 0.1, is now 0.2", ["data.eval"]),
    ],
)
def test_any_other_change_is_named_and_refused_unless_allowed(run, word, message, allowances):
    written, fingerprints = ("rewards=gsm8k", "data.eval=0.1"), {"data.eval": "same"}
    train(recipe_for(run, *written), fingerprints)
    before, recipe = contents(run), recipe_for(run, *written, word, "steps=6")
    with pytest.raises(UserError, match=message):
        train(recipe, fingerprints, ["optimizer.eps", "rollout"])
    assert contents(run) == before
    assert {inspect_run(recipe, fingerprints, [key]) for key in allowances} == {4}


def test_changed_data_stays_a_change_until_the_next_checkpoint(run):
    train(recipe_for(run), {"data.train": "old"})
    longer = recipe_for(run, "steps=8")
    with pytest.raises(UserError, match=r"--allow-change data.train"):
        train(longer, {"data.train": "new"})
    assert train(longer, {"data.train": "new"}, ["data.train"], stop_after=5).changed == {"data.train"}
    assert inspect_run(longer, {"data.train": "old"}) == 4
    with pytest.raises(UserError, match=r"data.train"):
        inspect_run(longer, {"data.train": "a third"})
    assert train(longer, {"data.train": "new"}, stop_after=6).changed == {"data.train"}
    assert train(longer, {"data.train": "new"}).changed == frozenset()


def test_an_edit_to_the_runs_own_recipe_file_is_a_change(run):
    train(recipe_for(run))
    path = run / "recipe.yaml"
    path.write_text(path.read_text().replace("seed: 0", "seed: 1"))
    with pytest.raises(UserError, match="seed"):
        inspect_run(load_recipe(path), {})


@pytest.mark.parametrize(("key", "file", "suffix"), [("rewards.0.fn", "r.py", "/r.py:f"), ("model.path", "w.bin", "")])
@pytest.mark.parametrize("size", [10, 33 * 2**20])
def test_a_moved_file_is_no_change_and_an_edited_one_is(run, tmp_path, key, file, suffix, size):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    with (first / file).open("wb") as handle:
        handle.truncate(size)
    train(recipe_for(run, f"{key}={first}{suffix}"))
    first.rename(second)
    moved = recipe_for(run, f"{key}={second}{suffix}")
    assert train(moved).changed == frozenset()
    with (second / file).open("r+b") as handle:
        handle.seek(size - 1)
        handle.write(b"1")
    with pytest.raises(UserError, match=key):
        inspect_run(moved, {})


def test_a_starting_checkpoint_is_known_by_its_weights(run, tmp_path):
    source = tmp_path / "source"
    train(recipe_for(source))
    train(recipe_for(run, f"model.path={source}@last"))
    shutil.copytree(source, tmp_path / "copy")
    assert inspect_run(recipe_for(run, f"model.path={tmp_path}/copy@4"), {}) == 4
    train(recipe_for(source, "steps=5"))
    with pytest.raises(UserError, match=r"model.path: the content"):
        inspect_run(recipe_for(run, f"model.path={source}@last"), {})


@pytest.mark.parametrize(
    "word", ["model.lora=null", "model.lora.rank=4", "model.lora.targets=a", "model.freeze_vision=1"]
)
def test_a_change_that_the_checkpoint_cannot_survive_needs_a_new_output(run, word):
    train(recipe_for(run, "model.lora.rank=8"))
    with pytest.raises(UserError, match="cannot be loaded"):
        inspect_run(recipe_for(run, "model.lora.rank=8", word), {}, ["model"])


def test_an_allowance_must_be_a_recipe_key(run):
    with pytest.raises(UserError, match=r"Did you mean 'optimizer.lr'"):
        train(recipe_for(run), allow_change=["lr"])
    assert not run.exists()


def test_a_run_takes_any_recipe_until_it_has_recorded_a_step(run):
    with RunFolder(recipe_for(run, "seed=5"), {}, 4) as folder:
        folder.logs.write_metrics({"step": 0})
        folder.logs.write_samples(0, [], "eval")
    train(recipe_for(run), stop_after=1)
    assert [path.name for path in run.glob("samples/*")] == ["step-000001.jsonl"]
    assert json.loads((run / "metrics.jsonl").read_text())["step"] == 1
    with pytest.raises(UserError, match="seed"):
        inspect_run(recipe_for(run, "seed=5"), {})


def test_a_key_added_with_its_default_is_no_change(run):
    current = Settings(recipe_for(run, "model.lora={}", "algorithm.name=dapo"), {})
    record = json.loads(json.dumps(current.to_json()))
    del record["recipe"]["rollout"]["min_p"], record["recipe"]["algorithm"]["dual_clip"], record["recipe"]["eval"]
    older = Settings.from_json(record, run)
    assert find_changes(older, current) == []
    changed = Settings(load_recipe(current.recipe, ["rollout.min_p=0.1"]), {})
    assert [change.key for change in find_changes(older, changed)] == ["rollout.min_p"]


def test_an_extension_keeps_the_schedules_length(run, caplog):
    first = train(recipe_for(run, "optimizer.schedule=cosine")).recipe.optimizer
    assert (first.schedule_steps, caplog.text) == (4, "")
    extended = train(recipe_for(run, "optimizer.schedule=cosine", "steps=8"))
    assert (extended.recipe.optimizer, extended.changed) == (first, frozenset())
    assert "schedule ends at step 4" in caplog.text
    assert load_recipe(run / "recipe.yaml") == extended.recipe
    assert inspect_run(extended.recipe, {}) == 8
    with pytest.raises(UserError, match=r"optimizer.schedule_steps: was 4, is now 8"):
        inspect_run(load_recipe(extended.recipe, ["optimizer.schedule_steps=8"]), {})
