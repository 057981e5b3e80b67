import errno
import fcntl
import json
import os
import signal
import subprocess
import sys

import pytest
import toy_run
from toy_run import contents, recipe_for, train, writes

from truestep.errors import Interrupted, RunFailed, UserError
from truestep.recipes.load import load_recipe
from truestep.runs import folder as folder_module
from truestep.runs.checkpoints import find_checkpoint
from truestep.runs.folder import RunFolder, inspect_run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def saved(run):
    return sorted(os.listdir(run / "checkpoints"))


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_refused(run, match, recipe, **arguments):
    before = contents(run)
    with pytest.raises(UserError, match=match):
        inspect_run(recipe, {}, **arguments)
    with pytest.raises(UserError, match=match):
        train(recipe, **arguments)
    assert contents(run) == before


def test_a_finished_run_has_the_documented_files(run):
    recipe = recipe_for(run)
    assert inspect_run(recipe, {}) is None
    assert not run.exists()
    train(recipe, {"data.train": "abc"})
    assert [line["weights"] for line in metrics(run)] == [32, 994, 30817, 955331]
    assert saved(run) == ["best-000003", "step-000002", "step-000004"]
    assert (run / "model/value").read_text() == "955331"
    assert load_recipe(run / "recipe.yaml") == recipe
    record = json.loads((run / "run.json").read_text())
    assert (record["format_version"], record["fingerprints"]) == (1, {"data.train": "abc"})
    assert "torch" in record["versions"]
    assert inspect_run(recipe, {"data.train": "abc"}) == 4


@pytest.mark.slow
def test_a_kill_before_any_file_operation_leads_to_the_unbroken_runs_files(tmp_path):
    result = subprocess.run([sys.executable, toy_run.__file__, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 100


def test_a_resume_cuts_back_to_its_checkpoint_and_leaves_other_files(run):
    train(recipe_for(run), stop_after=3)
    others = [run / "report.html", run / "samples/notes.jsonl", run / "checkpoints/notes"]
    for path in others:
        path.write_text("mine")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "wei')
    with RunFolder(recipe_for(run), {}, 4) as folder:
        assert folder.restore(lambda checkpoint: None) == {"step": 2, "weights": 994}
    assert [line["step"] for line in metrics(run)] == [1]
    assert sorted(os.listdir(run / "samples")) == ["notes.jsonl", "step-000001.jsonl", "step-000002.jsonl"]
    assert saved(run) == ["best-000002", "notes", "step-000002"]
    assert all(path.read_text() == "mine" for path in others)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights/value", lambda content: content[:-1]),
        ("optimizer/value", lambda content: content[::-1]),
        ("optimizer/value", None),
        ("manifest.json", lambda content: content[:40]),
        ("manifest.json", lambda content: content.replace(b"955331", b"955332")),
        ("manifest.json", None),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, caplog, name, damage):
    train(recipe_for(run))
    expected, path = contents(run), run / "checkpoints/step-000004" / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    (run / "model/value").write_text("from the abandoned steps")
    assert inspect_run(recipe_for(run), {}) == 2
    train(recipe_for(run))
    assert "step-000004 is damaged" in caplog.text
    assert contents(run) == expected


def test_nothing_is_removed_when_no_checkpoint_can_be_used(run):
    train(recipe_for(run))
    assert_refused(run, "already at step 4", recipe_for(run, "steps=3"))
    for path in run.glob("checkpoints/step-*/weights/value"):
        path.write_text("x")
    assert_refused(run, "No checkpoint can be resumed", recipe_for(run))
    (run / "checkpoints").rename(run / "moved")
    assert_refused(run, "finished run", recipe_for(run))


def test_a_folder_that_holds_something_else_is_never_touched(run):
    run.mkdir()
    assert inspect_run(recipe_for(run), {}) is None
    (run / "run.json").write_text('{"format_version": 1}')
    assert_refused(run, "something other than a run", recipe_for(run))
    assert_refused(run, "not a folder", recipe_for(run / "run.json/below"))


def test_a_newer_format_is_refused_and_a_lost_run_json_is_written_again(run):
    train(recipe_for(run))
    text = (run / "run.json").read_text()
    (run / "run.json").write_text(text.replace('"format_version": 1', '"format_version": 2'))
    assert_refused(run, "Upgrade", recipe_for(run))
    (run / "run.json").write_text("")
    train(recipe_for(run))
    assert (run / "run.json").read_text() == text


def test_a_run_cannot_start_from_its_own_output(run):
    train(recipe_for(run))
    for path in (f"{run}@best", f"{run}/model"):
        assert_refused(run, "part of this run", recipe_for(run, f"model.path={path}"), allow_change=["model"])


def test_a_folder_in_use_is_refused(run):
    with RunFolder(recipe_for(run), {}, 4):
        assert_refused(run, "in use", recipe_for(run))
    assert inspect_run(recipe_for(run), {}) is None


def test_the_lock_and_that_of_the_first_release_exclude_each_other(run):
    train(recipe_for(run))
    with (run / ".truestep-lock").open("a") as released:
        with RunFolder(recipe_for(run), {}, 4), pytest.raises(BlockingIOError):
            fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert_refused(run, "in use", recipe_for(run))


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_a_run_goes_on_where_there_are_no_locks(run, monkeypatch, caplog, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    train(recipe_for(run), stop_after=2)
    train(recipe_for(run))
    assert len(metrics(run)) == 4 and "without locks" in caplog.text


def test_the_lock_frees_itself_although_a_forked_child_lives_on(run):
    program = (
        "import os, sys, toy_run\n"
        "folder = toy_run.RunFolder(toy_run.recipe_for(sys.argv[1]), {}, 4)\n"
        "if not os.fork(): print(flush=True)\n"
        "sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, run], cwd=os.path.dirname(__file__), **pipes) as holder:
        holder.stdout.readline()
        assert_refused(run, "in use", recipe_for(run))
        holder.kill()
        assert holder.wait() == -signal.SIGKILL
        assert inspect_run(recipe_for(run), {}) is None


class RankFailures(BaseException):
    def __init__(self, error):
        self.failures = {0: (error, [])}


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (OSError(errno.ENOSPC, "full"), RunFailed),
        (OSError(errno.EDQUOT, "quota"), RunFailed),
        (Exception("Error while serializing: I/O error: No space left on device (os error 28)"), RunFailed),
        (RankFailures(OSError(errno.ENOSPC, "full")), RunFailed),
        (RankFailures(Interrupted("SIGINT")), Interrupted),
        (KeyError("a bug"), KeyError),
    ],
)
def test_a_failed_save_leaves_the_folder_as_it_was(run, error, raised):
    def fail(folder):
        writes(1)(folder)
        raise error

    recipe = recipe_for(run, "checkpoint.keep_last=1")
    train(recipe)
    with RunFolder(recipe, {}, 5) as folder:
        before = contents(run)
        with pytest.raises(raised):
            folder.save_checkpoint({"step": 5}, writes(1), fail)
        with pytest.raises(raised):
            folder.save_model(5, fail)
    assert contents(run) == before


def test_all_that_a_checkpoint_relies_on_is_synced_before_it_gets_its_name(run, monkeypatch):
    synced = set()

    def record(descriptor):
        if not (run / "checkpoints/step-000002").exists():
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record)
    train(recipe_for(run), stop_after=2)
    needed = [run / "metrics.jsonl", *run.glob("samples/*"), *(run / "checkpoints/step-000002").rglob("*")]
    assert [path for path in needed if path.stat().st_ino not in synced] == []


def test_saving_a_step_again_changes_only_its_state(run):
    train(recipe_for(run))
    with RunFolder(recipe_for(run), {}, 4) as folder:
        folder.save_checkpoint({"step": 4, "evaluated": True}, pytest.fail, pytest.fail)
        folder.save_if_best(3, 0.7, pytest.fail)
        folder.save_if_best(4, float("nan"), pytest.fail)
        folder.save_model(4, pytest.fail)
    with RunFolder(recipe_for(run), {}, 4) as folder:
        assert folder.restore(lambda checkpoint: None) == {"step": 4, "evaluated": True}


def test_the_earlier_best_survives_a_stop_between_a_new_best_and_the_next_checkpoint(run):
    train(recipe_for(run), stop_after=3)
    train(recipe_for(run), scores={3: 0.1, 4: 0.1})
    assert find_checkpoint(f"{run}@best").step == 2


@pytest.mark.parametrize(("keep", "steps"), [(0, []), (1, [3]), (3, [2, 3, 4])])
def test_keep_best_keeps_the_highest_scores(run, keep, steps):
    train(recipe_for(run, f"checkpoint.keep_best={keep}"))
    assert [int(name[5:]) for name in saved(run) if name.startswith("best")] == steps


def test_scores_on_another_evaluation_set_do_not_compete_with_the_old_ones(run):
    train(recipe_for(run), {"data.eval": "easy"})
    train(recipe_for(run, "steps=6"), {"data.eval": "hard"}, ["data.eval"], scores={5: 0.2, 6: 0.1})
    assert find_checkpoint(f"{run}@best").step == 5


def test_a_checkpoint_is_due_by_steps_or_by_minutes_since_the_last(run, monkeypatch):
    now = [0]
    monkeypatch.setattr(folder_module.time, "monotonic", lambda: now[0])
    with RunFolder(recipe_for(run, "checkpoint={every: 3, every_minutes: 2}"), {}, 4) as folder:
        now[0] = 119
        assert [folder.checkpoint_due(step) for step in (1, 2, 3)] == [False, False, True]
        now[0] = 120
        assert folder.checkpoint_due(1)
        folder.save_checkpoint({"step": 1}, writes(1), writes(1))
        assert not folder.checkpoint_due(2)


def test_lines_are_strict_json_whatever_they_hold(run):
    text = "é\u2028\x85\n\ud83d"
    with RunFolder(recipe_for(run), {}, 4) as folder:
        folder.logs.write_metrics({"step": 1, "loss": float("nan"), "more": [float("-inf")], "text": text})
        for name in (None, "eval", "hard", "../a/b"):
            folder.logs.write_samples(0, [{"text": text}], name)
        folder.describe(device="cpu")
        folder.describe(features=["a"])
    assert metrics(run) == [{"step": 1, "loss": None, "more": [None], "text": text}]
    names = ["eval-000000-..%2Fa%2Fb.jsonl", "eval-000000-hard.jsonl", "eval-000000.jsonl", "step-000000.jsonl"]
    assert sorted(os.listdir(run / "samples")) == names
    assert json.loads((run / "run.json").read_text()).items() >= {"device": "cpu", "features": ["a"]}.items()


def test_a_checkpoint_is_found_by_any_of_its_names(tmp_path, caplog):
    run = tmp_path / "me@host"
    train(recipe_for(run))
    names = {"": 4, "/": 4, "@last": 4, "/@best": 3, "@2": 2, "@3": 3, "/checkpoints/step-000002": 2}
    assert {name: find_checkpoint(f"{run}{name}").step for name in names} == names
    best = find_checkpoint(f"{run}@best")
    assert (best.run, (best.folder / "weights/value").read_text()) == (run, "30817")
    for spec in ("org/name", "org/name@main", f"{run}/model", str(tmp_path), f"{tmp_path}@best"):
        assert find_checkpoint(spec) is None
    for name in ("@7", "@bets", "/checkpoints/step-000007"):
        with pytest.raises(UserError, match="@last, @best, @2, @3, @4"):
            find_checkpoint(f"{run}{name}")
    (run / "checkpoints/step-000004/weights/value").write_text("x")
    assert find_checkpoint(str(run)).step == 2
    assert "damaged" in caplog.text
    with pytest.raises(UserError, match="damaged"):
        find_checkpoint(f"{run}@4")
