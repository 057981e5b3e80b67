"""The tutorial, as its notebook, and the README's script, which is the same run."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import toy
import yaml
from manual import ROOT, blocks

import truestep
from truestep.recipes.load import load_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALLER = {"steps: 12": "steps: 1\nscoring: {workers: 1}", "steps=24": "steps=2"}
# The beginnings of the lines that the page shows, and that a random model prints too.
PRINTED = ("The first row", "Training data", "Evaluation set", "Reward order", "Disk", "On one GPU")
PRINTED += ("The run would", "Sampling at", "eval at", "step ", "Resuming", "The model is", "runs/orders", "Step ")


def test_the_notebook_is_the_tutorial():
    writer = runpy.run_path(str(ROOT / "docs/write_notebook.py"))
    assert writer["NOTEBOOK"].read_text() == writer["notebook"](), "run python docs/write_notebook.py"


def test_the_tutorial_shows_its_file():
    assert (ROOT / "examples/orders.csv").read_text().startswith(*blocks("tutorial.md", "csv"))


def test_the_readmes_script_trains_as_the_tutorial_does(tiny_llama, tmp_path, monkeypatch):
    train, calls = truestep.train, []
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(truestep, "train", lambda *given, rewards: calls.append((*given, rewards)))
    exec(blocks("README.md", "python")[0], {})
    [(recipe, overrides, [reward])] = calls

    taught = yaml.safe_load(blocks("tutorial.md", "yaml")[0])
    same = {"data.train": "examples/orders.csv", "rewards": [], "steps": 24}
    assert load_recipe(recipe, overrides) == load_recipe(taught, same)
    exec(blocks("tutorial.md", "python")[0], names := {})
    replies = ["2018", " Order 2018", "18", ""], ["2018"] * 4
    assert reward(*replies) == names["order_number"](*replies) == [1, 0.4, 0, 0]

    small = [f"model.path={tiny_llama}", "steps=1", "eval.max_rows=2", "scoring.in_process=true", f"output={tmp_path}"]
    before, after = train(recipe, overrides + small, rewards=[reward]).metrics
    assert before["eval_rows"] == 2 and after["unscored"] == 0 and "reward_mean/order_number" in after


@pytest.mark.slow
def test_the_notebook_runs_in_a_kernel(tiny_llama, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        for old, new in SMALLER.items():
            cell.source = cell.source.replace(MODEL, tiny_llama).replace(old, new)
    rows = (ROOT / "examples/orders.csv").read_text().splitlines(keepends=True)
    (tmp_path / "orders.csv").write_text("".join(rows[:17]))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # so that no kernel or profile of the user's is taken
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)

    assert [line["step"] for line in toy.lines(tmp_path / "runs/orders/metrics.jsonl")] == [0, 1, 2]
    assert (tmp_path / "order-model/model.safetensors").is_file()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    shown = "".join(blocks("tutorial.md", "text"))
    for start in PRINTED:
        assert (lines := wording(shown, start)) and lines <= wording(printed, start)


def wording(text, start):
    """Of the lines that begin so, without their figures, paths and the time that is left."""
    lines = [line.partition("tokens/s")[0] for line in text.splitlines() if line.startswith(start)]
    return {re.sub(r"\S*(\d|/runs/)\S*( [kMG]B)?", "#", line) for line in lines}
