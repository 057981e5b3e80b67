import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from truestep.errors import UserError
from truestep.recipes import load
from truestep.recipes.load import bundled_names, bundled_text, dump_recipe, load_recipe
from truestep.recipes.recipe import Recipe


@pytest.fixture
def read(tmp_path):
    def read(content, *overrides):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_recipe(path, overrides)

    return read


def test_an_empty_file_and_empty_sections_are_the_defaults(read):
    expected = Recipe(output=str(Path.cwd() / "runs/mine"))
    assert read("") == read("# nothing\n---\n") == read("rollout:\nrewards:\ndata:\n  columns:\n") == expected


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("optimizer: {lr: 1e-6}", "optimizer.lr", 0.000001),
        ("optimizer: {lr: 5E-5}", "optimizer.lr", 0.00005),
        ("seed: 010", "seed", 10),
        ("steps: 1_000", "steps", 1000),
        ("steps: 1e3", "steps", 1000),
        ("data: {shuffle: no}", "data.shuffle", False),
        ("data: {system: no}", "data.system", "no"),
        ("data: {system: 007}", "data.system", "007"),
        ("data: {system: 1.10}", "data.system", "1.10"),
        ("data:\n  system: 1:30", "data.system", "1:30"),
        ("data: {system: 2024-01-02}", "data.system", "2024-01-02"),
        ("data: {system: None}", "data.system", None),
        ("data: {system: 'null'}", "data.system", "null"),
        ("data: {system: !!str null}", "data.system", "null"),
        ("data: {system: 'In \\boxed{}'}", "data.system", "In \\boxed{}"),
        ('data: {system: "In \\\\boxed{}\\n"}', "data.system", "In \\boxed{}\n"),
        ("data:\n  system: Be brief  #### why", "data.system", "Be brief"),
        ("data: {columns: {answer: 2024}}", "data.columns", {"answer": "2024"}),
        ("data: {eval: 0.1}", "data.eval", 0.1),
        ("data: {eval: '0.1'}", "data.eval", 0.1),
        (
            "data: {template_kwargs: {a: 1e-3, b: False, c: 1:30}}",
            "data.template_kwargs",
            {"a": 0.001, "b": False, "c": "1:30"},
        ),
        ("rollout: {stop: 42}", "rollout.stop", ["42"]),
        ("rollout: {top_k: -1}", "rollout.top_k", 0),
        ("teacher: {path: a/b, serves: [7, 007]}\nalgorithm: {name: distill}", "teacher.serves", [7, "007"]),
        ("model: &m {dtype: bf16}\nteacher: {<<: *m, path: a/b}\nalgorithm: {name: distill}", "teacher.dtype", "bf16"),
    ],
)
def test_a_value_is_read_as_its_key_means_it(read, text, key, expected):
    value = read(text)
    for part in key.split("."):
        value = getattr(value, part)
    assert repr(value) == repr(expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("steps: 3\nrollout:\n  temprature: 1", ["mine.yaml, line 3", "rollout.temperature"]),
        ("rollout:\n  lr: 1", ["line 2", "rollout.lr", "optimizer.lr"]),
        ("learning_rate: 1", ["optimizer.lr"]),
        ("rollout.top_k: 4", ["nest"]),
        ("rollout:\n  top_k: 1\n  top_p: 1\n  top_k: 2", ["line 4", "duplicate", "top_k", "line 2"]),
        ("steps: true", ["line 1", "steps", "whole number"]),
        ("steps: 1:30", ["steps", "whole number"]),
        ("steps: 2.5", ["steps", "whole number"]),
        ("optimizer:\n  lr: 0,001", ["line 2", "optimizer.lr", "a number"]),
        ("optimizer: {lr: .nan}", ["optimizer.lr"]),
        ("engine: {tokens_per_pass: 0}", ["engine.tokens_per_pass", "a whole number above 0, or auto"]),
        ("data:\n  train:\n    - a.jsonl\n    - {hub: x, splt: y}", ["line 4", "data.train.1.split"]),
        ("data: {train: {split: test}}", ["data.train.hub is missing"]),
        ("steps: 3\nepochs: 2", ["steps or epochs"]),
        ("data:\n  template_kwargs: {enable_thinking: no}", ["line 2", "Write false"]),
        ("rewards: [{fn: a, kwargs: {code: 007}}]", ["rewards.0.kwargs.code", "quotes"]),
        ("data:\n  instruction: Answer after ####", ["line 2", "comment", "quotes"]),
        ("rollout:\n  stop: ####", ["line 2", "comment"]),
        ('data:\n  instruction: "Use \\boxed{}"', ["line 2", "\\boxed", "single quotes"]),
        ("data:\n  system: Answer: briefly", ["line 2", "quotes"]),
        ("data:\n\tsystem: a", ["line 2", "tabs"]),
        ("steps: 1\n---\nsteps: 2", ["line 3", "second"]),
        ("steps: !!python/object/apply:os.getpid []", ["tag"]),
        ("steps: 1\nseed: \x07", ["line 2", "control character"]),
        ("- steps", ["mapping"]),
        ("```yaml\nsteps: 1\n```", ["line 1", "Markdown"]),
        ("steps:\xa01\nseed: 1", ["no-break space"]),
        ("data: &a {template_kwargs: *a}", ["anchor"]),
        ("steps: " + "[" * 100_000, ["nest"]),
        ("steps: " + "[" * 21 + "]" * 21, ["more than 20 deep"]),
        ("#" * (2**20 + 1), ["1 MiB"]),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12)), ["20,000"]),
        (b"data:\n  system: \x81 ", ["line 2", "UTF-8"]),
        ("data:\n  system: é é".encode()[:-1], ["damaged", "UTF-8"]),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_mistake_is_named_with_its_place(read, text, words):
    with pytest.raises(UserError) as caught:
        read(text)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value


def test_a_comment_that_may_have_cut_a_prompt_gets_a_warning(read, caplog):
    assert read("data:\n  system: Give the # of apples").data.system == "Give the"
    assert "# of apples" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same_recipe(read, encoding, line_end):
    text = "steps:\t3\t\ndata:\n  system: |\n    Réponds.\n    Vite.\n".replace("\n", line_end)
    recipe = read(text.encode(encoding))
    assert (recipe.steps, recipe.data.system) == (3, "Réponds.\nVite.\n")


def test_a_chinese_recipe_is_read_with_a_warning(read, caplog):
    assert read("data:\n  system: 请简短回答".encode("gbk")).data.system == "请简短回答"
    assert "Line 2 has '  system: 请简短回答'" in caplog.text


def test_paths_start_from_the_file_or_from_the_working_directory(tmp_path, monkeypatch):
    home, work = tmp_path / "project", tmp_path / "work"
    for folder in (home / "base", work):
        folder.mkdir(parents=True)
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    (home / "r.yaml").write_text(
        "model: {path: base}\nteacher: [{path: old@best}, {path: org/name}]\n"
        "algorithm: {name: distill, advantage: 'a.py:f'}\nrewards: [gsm8k, 'r.py:f', 'pkg.module:f']\n"
        "data: {train: [a.csv, ~/b.csv, {hub: org/set}], eval: {x: ../x.csv, y: [y.csv], z: {task: arithmetic}}}\n"
    )
    recipe = load_recipe("../project/r.yaml", ["data.eval.w=w.csv", "rewards.3=mine.py:g"])
    assert recipe.model.path == f"{home}/base"
    assert [teacher.path for teacher in recipe.teachers] == [f"{home}/old@best", "org/name"]
    assert recipe.algorithm.advantage == f"{home}/a.py:f"
    assert [reward.fn for reward in recipe.rewards] == ["gsm8k", f"{home}/r.py:f", "pkg.module:f", f"{work}/mine.py:g"]
    assert recipe.data.train[:2] == [f"{home}/a.csv", f"{tmp_path}/me/b.csv"]
    assert recipe.data.train[2].hub == "org/set"
    assert recipe.data.eval["z"].task == "arithmetic"
    assert [recipe.data.eval[name] for name in "xyw"] == [f"{tmp_path}/x.csv", [f"{home}/y.csv"], f"{work}/w.csv"]
    assert recipe.output == f"{work}/runs/r"


def test_a_data_sets_folder_is_relative_to_the_recipe_too(tmp_path, monkeypatch):
    (tmp_path / "project/sums").mkdir(parents=True)
    (tmp_path / "project/r.yaml").write_text("data: {train: {hub: sums}, eval: {a: {hub: ./b}, c: [{hub: org/set}]}}")
    monkeypatch.chdir(tmp_path)
    data = load_recipe("project/r.yaml").data
    assert (data.train.hub, data.eval["a"].hub) == (f"{tmp_path}/project/sums", f"{tmp_path}/project/b")
    assert data.eval["c"][0].hub == "org/set"


def test_a_model_folder_beside_the_working_directory_is_not_taken_for_the_files(read, tmp_path, monkeypatch):
    (tmp_path / "work/base").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    with pytest.raises(UserError, match="relative to that file"):
        read("model: {path: base}")


def test_a_bundled_recipe_is_found_by_name_and_writes_under_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "shelf").mkdir()
    (tmp_path / "shelf/small.yaml").write_text("# A small one.\ndata: {train: rows.jsonl}\n")
    monkeypatch.setattr(load.resources, "files", lambda package: tmp_path / "shelf")
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe("small")
    assert (recipe.output, recipe.data.train) == (f"{tmp_path}/runs/small", f"{tmp_path}/rows.jsonl")
    assert bundled_names() == ["small"]
    assert bundled_text("small").startswith("# A small one.")
    for find in (load_recipe, bundled_text):
        with pytest.raises(UserError, match="Did you mean 'small'"):
            find("smal")


def test_every_bundled_recipe_loads_without_a_warning_and_survives_a_dump(read, caplog):
    caplog.set_level(logging.WARNING)
    recipes = [load_recipe(name) for name in bundled_names()]
    assert recipes
    assert [read(dump_recipe(recipe)) for recipe in recipes] == recipes
    assert caplog.text == ""


TRICKY = ["no", "007", "1e3", "None", "none", "~", "a #1", "\boxed", "\text", "1:30", "<<", "\x85", "a\r\n", " "]
TEXTS = st.text(max_size=20) | st.sampled_from(TRICKY)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@given(TEXTS, st.dictionaries(TEXTS, VALUES, max_size=3), st.sampled_from(["grpo", "dapo", "dpo"]))
def test_a_dumped_recipe_loads_as_the_same_recipe(tmp_path_factory, system, kwargs, algorithm):
    data = {"system": system, "template_kwargs": kwargs, "eval": {"a": {"hub": "x/y"}}}
    recipe = load_recipe({"data": data, "algorithm": {"name": algorithm}, "epochs": 2})
    path = tmp_path_factory.getbasetemp() / "dumped.yaml"
    path.write_text(dump_recipe(recipe), encoding="utf-8")
    assert load_recipe(path) == recipe
    assert yaml.safe_load(path.read_bytes()) == recipe.model_dump(mode="json") | {"data": recipe.data.model_dump()}


PIECES = [
    "data",
    "rollout",
    "system",
    "steps",
    "eval",
    ":",
    ": ",
    "\n",
    "\n  ",
    "- ",
    "{",
    "}",
    "[",
    "]",
    ",",
    "'",
    '"',
]
PIECES += ["&a ", "*a", "<<", "!", "#", "\t", "|", "? ", "---", "1", "\\", "%", "é"]


@given(
    st.binary(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=14).map(lambda parts: "".join(parts).encode())
)
def test_any_file_gives_a_recipe_or_a_user_error_that_names_it(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_bytes(content)
    try:
        assert os.path.isabs(load_recipe(path).output)
    except UserError as error:
        assert "any.yaml" in str(error)


def test_recipes_and_run_folders_import_nothing_slow():
    program = "import sys, truestep.recipes.load, truestep.runs.folder, truestep.runs.displays; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "transformers", "datasets", "numpy"}.isdisjoint(loaded)
