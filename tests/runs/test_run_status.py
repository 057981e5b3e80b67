"""What the page says of a run that goes on, has ended, or was killed."""

import html
import re
import shutil
from pathlib import Path

import pytest
from test_report import make_run, steps

from truestep.errors import Interrupted, RunFailed
from truestep.runs import lock
from truestep.runs.displays import telling_status
from truestep.runs.report import page, write_report
from truestep.runs.status import Status, write_status

STORED = Path(__file__).parents[1] / "stored/format-1/run"


@pytest.fixture(autouse=True)
def _no_charting_script(monkeypatch):
    monkeypatch.setitem(page._template().globals, "plotly", "")  # 5 MB a page


def on_page(run, name="report.html"):
    found = re.search(r'class="state [^>]*>(.*?)<.*?class="detail">(.*?)<', (run / name).read_text(), re.DOTALL)
    return [html.unescape(text) for text in found.groups()]


def asked(run):
    write_report([run], run / "asked.html")
    return on_page(run, "asked.html")


@pytest.mark.parametrize(
    ("error", "label", "detail"),
    [
        (RunFailed("The reward <b> raised."), "Failed after step 2 of 8", "The reward <b> raised."),
        (KeyError("x"), "Failed after step 2 of 8", "KeyError: 'x'"),
        (Interrupted("SIGTERM"), "Stopped by SIGTERM after step 2 of 8", "Run the same command to resume."),
        (KeyboardInterrupt(), "Stopped by SIGINT after step 2 of 8", "Run the same command to resume."),
    ],
)
def test_an_early_end_is_told_until_the_run_resumes(tmp_path, error, label, detail):
    run = make_run(tmp_path, steps(2, loss=1.0))
    held = lock.acquire(run)
    with pytest.raises(type(error)), telling_status(run, 8):
        raise error
    held.release()
    assert on_page(run) == asked(run) == [label, detail]

    held = lock.acquire(run)
    assert asked(run) == ["Running at step 2 of 8", ""]
    with telling_status(run, 8):
        assert on_page(run) == asked(run) == ["Running at step 2 of 8", ""]
        make_run(run, steps(8, loss=1.0))
    held.release()
    assert on_page(run) == asked(run) == ["Finished at step 8 of 8", ""]


def test_a_run_that_says_it_is_running_and_holds_no_lock_was_killed(tmp_path, monkeypatch):
    run = make_run(tmp_path, steps(2, loss=1.0))
    write_status(run, Status("running", 8))
    lock.acquire(run).release()
    assert asked(run)[0] == "Killed after step 2 of 8"

    def no_locks(*_):
        raise OSError(37, "No locks available")

    monkeypatch.setattr(lock.fcntl, "flock", no_locks)
    assert asked(run)[0] == "Running at step 2 of 8"


def test_a_released_run_has_no_status_and_is_judged_by_its_steps(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    assert asked(run) == ["Finished at step 2 of 2", ""]
    (run / "recipe.yaml").write_text("steps: null")
    assert asked(run) == ["Finished at step 2", ""]
    (run / "recipe.yaml").write_text("steps: 4")
    assert asked(run) == ["Not running, at step 2 of 4", "The run did not record how it ended."]


def test_a_status_that_cannot_be_written_does_not_hide_the_error(tmp_path):
    (make_run(tmp_path) / "status.json").mkdir()
    with pytest.raises(RunFailed, match="the cause"), telling_status(tmp_path, 8):
        raise RunFailed("the cause")
    assert on_page(tmp_path)[1] == "the cause"
