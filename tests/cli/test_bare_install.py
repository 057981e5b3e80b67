"""Training on JSONL with a Python reward needs none of datasets, Hydra, math-verify, openpyxl, plotly and pyarrow."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import toy
import yaml

ABSENT = ("datasets", "hydra", "math_verify", "openpyxl", "plotly", "pyarrow")


@pytest.fixture
def recipe(tiny_llama, tmp_path):
    toy.write_rows(tmp_path / "rows.jsonl")
    (tmp_path / "mine.py").write_text("def first(completion_ids, **_): return [ids[0] for ids in completion_ids]")
    settings = toy.recipe(tiny_llama, "run", data={"train": "rows.jsonl"}, rewards=["mine.py:first"], steps=1)
    del settings["scoring"]
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "my.yaml"


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """Here and in every process that starts from here."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")]))
    for name in ABSENT:
        monkeypatch.setitem(sys.modules, name, None)


def test_a_run_trains_and_writes_its_report(recipe, bare, tmp_path):
    done = subprocess.run([sys.executable, "-m", "truestep", "train", recipe], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0 and b"warning" not in done.stderr, done.stderr
    assert toy.lines(tmp_path / "run/metrics.jsonl")[-1]["grad_norm"] > 0
    page = (tmp_path / "run/report.html").read_text()
    assert "pip install plotly" in page and 'id="samples"' in page and 'id="curves"' not in page


@pytest.mark.parametrize(
    ("override", "package"),
    [
        ("data.train={hub: some/name}", "datasets"),
        ("data.train=rows.xlsx", "openpyxl"),
        ("data.train=rows.parquet", "pyarrow"),
        ("rewards=[math]", "math-verify"),
    ],
)
def test_a_feature_names_the_package_that_it_needs(run, recipe, bare, override, package):
    Path("rows.xlsx").write_bytes(b"PK\x03\x04")
    Path("rows.parquet").write_bytes(b"PAR1")
    assert f"Run: pip install {package}" in run("check", recipe, override, status=2)


def test_the_verl_command_names_the_package_that_it_needs(bare):
    done = subprocess.run([sys.executable, "-m", "truestep", "verl", "--print"], capture_output=True)
    assert done.returncode == 2 and b"Run: pip install hydra-core" in done.stderr
