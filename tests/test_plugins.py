"""The worked examples of docs/architecture.md, as a package with entry points, and how a user's file is loaded."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import numpy as np
import pytest
import toy

from truestep import UserError, plugins
from truestep.engines.config import EngineConfig
from truestep.engines.setup import check_supported
from truestep.models.config import ModelConfig
from truestep.recipes.load import load_recipe
from truestep.rewards.config import RewardConfig
from truestep.rewards.conventions import resolve
from truestep.samplers.config import SamplerConfig

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
ENGINE = """
def build_engine(setup):
    from truestep.engines.torch import build_engine
    engine = build_engine(setup)
    step = engine.step
    engine.step = lambda lr: step(lr) * 0 + setup.engine.options["norm"]
    return engine
"""


@pytest.mark.slow
def test_a_packages_loss_reward_sampler_and_engine_train_together(tiny_llama, tmp_path):
    (tmp_path / "mine.py").write_text("\n".join([*re.findall(r"```python\n(.*?)```", PAGE, re.S), ENGINE]))
    groups = tomllib.loads(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1])["project"]["entry-points"]
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    points = (f"[{group}]\n{name} = {value}\n" for group, its in groups.items() for name, value in its.items())
    (info / "entry_points.txt").write_text("".join(points))
    recipe = toy.recipe(
        tiny_llama,
        tmp_path / "run",
        data={"train": toy.write_rows(tmp_path / "rows.jsonl"), "eval": 0.25},
        rollout={"top_k": 0, "top_p": 1, "temperature": 0.7},
        algorithm={"loss": "mine:reinforce"},
        rewards=["brevity"],
        scoring={"in_process": False},
        sampler={"name": "plain"},
        engine={"name": "mine", "options": {"norm": 12.5}},
    )
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "truestep", "train", tmp_path / "recipe.yaml"]
    ended = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr

    last, samples = toy.lines(tmp_path / "run/metrics.jsonl")[-1], toy.lines(tmp_path / "run/samples/step-000002.jsonl")
    assert last["grad_norm"] == 12.5 and 0 < last["logp_diff_abs_max"] < 1e-4 and last["eval_rows"] == 2
    assert [sample["reward"] for sample in samples] == [1 / (1 + len(sample["completion"])) for sample in samples]
    assert [sample["group"] for sample in samples] == [0] * 4 + [1] * 4
    reinforce = -sum(sample["advantage"] * sum(sample["logprobs"]) for sample in samples) / last["completion_tokens"]
    assert last["loss"] == pytest.approx(reinforce, abs=1e-4) and abs(reinforce) > 1e-3
    assert any(float(np.float32(value)) != value for value in samples[0]["logprobs"])  # as only that sampler gives


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sampler.name": "plain"}, "must be one of builtin, vllm"),
        ({"engine.name": "mine"}, "must be one of torch, megatron, mindspeed_llm"),
        ({"sampler.options": {"fast": True}}, "options for another package's"),
    ],
)
def test_what_no_package_offers_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        load_recipe({}, keys)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(file, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\ndef f(): return N")
        return plugins.load_function(f"{tmp_path / file}:f", "algorithm.loss", {})()

    return load


@pytest.mark.parametrize(
    "files",
    [
        {"a/b/mine.py": "from .near import N", "a/b/near.py": "N = 7"},
        {"a/b/mine.py": "from . import near; N = near.N", "a/b/near.py": "from ..far import N", "a/far.py": "N = 7"},
        {"a/b/mine.py": "from . import N", "a/b/__init__.py": "N = 7", "a/b.py": "N = 0"},
        {"a/b/mine.py": "from .near import N", "a/b/near.py": "N = 7", "a/b/__init__.py": "from .mine import N"},
        {"a/b/mine.py": "N = 7", "a/b/__init__.py": "import not_installed"},
        {"a/b/mine.py": "from a.far import N", "a/far.py": "N = 7", "a/__init__.py": "", "a/b/__init__.py": ""},
        {"a/b/mine.py": "from plain_neighbour import N", "a/b/plain_neighbour.py": "N = 7"},
    ],
)
def test_a_file_imports_what_is_around_it(load, files):
    assert load("a/b/mine.py", files) == 7


def test_two_folders_neighbours_of_one_name_are_never_mixed_up(load):
    assert load("one/r.py", {"one/r.py": "from twin import N", "one/twin.py": "N = 1"}) == 1
    with pytest.raises(UserError, match=r"one/twin.py already.*two/twin.py.*from \. import twin"):
        load("two/r.py", {"two/r.py": "from twin import N", "two/twin.py": "N = 2"})
    assert load("two/r.py", {"two/r.py": "from .twin import N"}) == 2
    with pytest.raises(UserError, match="No module named 'absent'"):
        load("two/r.py", {"two/r.py": "from .absent import N"})


def test_mistakes_about_what_a_package_offers_are_named(monkeypatch, tmp_path):
    offered = [
        ("brevity", "toy:json.dumps", "truestep.rewards"),
        ("gsm8k", "os:getpid", "truestep.rewards"),
        ("plain", "operator:add", "truestep.samplers"),
        ("mine", "not_there:build", "truestep.engines"),
    ]
    monkeypatch.setattr(plugins, "_points", lambda: EntryPoints(EntryPoint(*point) for point in offered))
    loaded = [
        reward.function.__qualname__ for reward in resolve([RewardConfig(fn="brevity"), RewardConfig(fn="gsm8k")])
    ]
    assert loaded == ["dumps", "gsm8k"]
    with pytest.raises(UserError, match="Did you mean 'brevity'"):
        resolve([RewardConfig(fn="brevty")])
    with pytest.raises(UserError, match=r"sampler\.options.*'fast'"):
        SamplerConfig.model_construct(name="plain", options={"fast": True}).load_factory()
    with pytest.raises(UserError, match="importing not_there raised"):
        check_supported(ModelConfig(path=str(tmp_path)), EngineConfig.model_construct(name="mine"), None)
