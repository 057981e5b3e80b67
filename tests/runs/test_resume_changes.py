import json
import linecache
import re
import shutil

import pytest
from toy_run import contents, recipe_for, train

from truestep.errors import UserError
from truestep.recipes.load import load_recipe
from truestep.records import Row
from truestep.rewards.records import Sample
from truestep.rewards.scorer import Scorer
from truestep.runs.changes import Settings, find_changes, find_doubts
from truestep.runs.fingerprints import file_fingerprints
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
        ("scoring.special_tokens=false", r'allow_change=\["scoring.special_tokens"\]', ["scoring"]),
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


def cell(source):
    """A recipe with the `f` that a notebook's cell defines."""
    names, source = {"__name__": "__main__"}, "import dataclasses, functools, os, re, time, types\n" + source
    linecache.cache["<cell>"] = len(source), None, source.splitlines(keepends=True), "<cell>"
    exec(compile(source, "<cell>", "exec"), names)
    return load_recipe({"rewards": [names["f"]], "scoring": {"in_process": True}})


def settings(recipe):
    return Settings(recipe, file_fingerprints(recipe))


SETTINGS = [
    ("SCALE = -@\ndef f(texts): return [SCALE * len(text) for text in texts]", "SCALE"),
    ("KIND = 'a' * @\ndef f(texts): return KIND", "KIND"),
    ("def g(): return @\ndef f(texts): return g() + f(texts)", "g()"),
    ("N = @\n@functools.cache\ndef g(): return N\ndef f(texts): return g()", "g.N"),
    ("def g(n=0.@): return n\ndef f(texts): return g()", "g.n"),
    ("W = {'a': (@, None), 'b': 0.5}\ndef f(texts):\n out = []\n out.append(W.get('a'))", "W"),
    ("CHECKS = [lambda: @]\ndef f(texts): return [check() for check in CHECKS]", "CHECKS[0]()"),
    ("f = (lambda w: lambda texts: w[0])((@,))", "w"),
    ("f = functools.partial(lambda texts, w: w, w=(@,))", "w"),
    ("class F:\n def g(s): return @\n def score(s, texts): return s.g()\nf = F().score", "self.g()"),
]
DOUBTS = [
    ("LOG = [0] * @\ndef f(texts): return len(LOG)", "LOG"),
    ("CACHE = {} if @ == 1 else {'a': 1}\ndef f(texts): return CACHE.get('a')", "CACHE"),
    ("RUN = 'run-@'\ndef f(texts): return RUN", "RUN"),
    ("PORT = 4000@\ndef f(texts): return PORT", "PORT"),
    ("NOISE = 0.73182@\ndef f(texts): return NOISE", "NOISE"),
    ("CORES = int('@')\ndef f(texts): return CORES", "CORES"),
    ("STATS = {'calls': 0}\nSTATS['calls'] = @\ndef f(texts): return STATS", "STATS"),
    ("LEVEL = 0\nLEVEL += @\ndef f(texts): return LEVEL", "LEVEL"),
    ("LEVEL = @\ndef advance():\n global LEVEL\n LEVEL = 3\ndef f(texts): return LEVEL", "LEVEL"),
    ("P = re.compile('@')\ndef f(texts): return P.match(texts)", "P"),
    ("f = (lambda client: lambda texts: client.n)(types.SimpleNamespace(n=@, unread=@))", "client.n"),
    ("class F:\n def __init__(s): s.n, s.k = @, 0\n def __call__(s, texts): s.k += s.n\nf = F()", "n"),
    ("@dataclasses.dataclass(slots=True)\nclass F:\n n: int\n def __call__(s, texts): s.n\nf = F(@)", "n"),
    ("class F:\n __module__ = 'json'\n def __call__(s, texts): ...\ng = F()\ng.n = @\nf = lambda: g()", "g.n"),
]


@pytest.mark.parametrize(("source", "name"), SETTINGS + DOUBTS)
def test_a_setting_that_a_function_reads_is_a_change_and_what_may_be_state_is_a_doubt(source, name):
    old, same, new = (settings(cell(re.sub(r"@(?!\w)", value, source))) for value in "112")
    finds, misses = (find_changes, find_doubts) if (source, name) in SETTINGS else (find_doubts, find_changes)
    assert finds(old, same) == misses(old, new) == []
    (change,) = finds(old, new)
    assert change.key == "rewards.0.fn" and str(change).endswith(f"depends on {name}, which changed")
    released = Settings(old.recipe, {key: value for key, value in old.fingerprints.items() if " " not in key})
    assert finds(released, new) == []


@pytest.mark.parametrize(
    ("source", "by_hand"),
    [
        ("N = 0\ndef g():\n global N\n N += 1\ndef f(solution_str): g(); return N", True),
        ("SEEN = {'n': [0]}\ndef f(solution_str): SEEN['n'][0] += 1", True),
        ("LOG = []\ndef f(solution_str): LOG.append(solution_str)", True),
        ("def f(solution_str, memo={}): memo[solution_str] = 1", True),
        ("class F:\n seen = set()\n def __call__(s, solution_str): s.seen.add(solution_str)\nf = F()", True),
        ("KEPT = []\ndef keep(where): where += [1]\ndef f(solution_str): keep(KEPT)", False),
        ("T, D = time.time(), f'/tmp/{time.time_ns()}'\ndef f(solution_str): return len([T, D])", True),
        ("KEY = os.environ['JUDGE_KEY']\ndef f(solution_str): return len(KEY)", True),
        ("LOOP = [10**5000]\nLOOP.append(LOOP)\ndef f(solution_str): return len(LOOP)", True),
    ],
)
def test_a_rewards_own_state_and_surroundings_are_no_change(source, by_hand, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "the first key")
    recipe = cell(source)
    before = settings(recipe)
    if by_hand:
        recipe.rewards[0].fn("a")
    else:
        with Scorer(recipe.rewards, recipe.scoring) as scorer:
            scorer.score([Sample(Row("Q"), "a", [1], 0)], 1, 1)
    after = settings(recipe)
    monkeypatch.setenv("JUDGE_KEY", "the second key")
    for find in (find_changes, find_doubts):
        assert find(before, after) == find(after, settings(cell(source))) == []


def test_a_run_goes_on_after_a_doubt_and_says_so(run, caplog):
    for steps, log in ((2, "[]"), (4, "[1]")):
        folder = train(load_recipe(cell(f"LOG = {log}\ndef f(texts): LOG"), [f"output={run}", f"steps={steps}"]))
    assert folder.changed == frozenset() and caplog.text.count("depends on LOG, which changed. If that is a") == 1


def test_an_edit_to_a_file_that_a_rewards_file_imports_is_a_change(run, tmp_path):
    (first := tmp_path / "first").mkdir()
    for name, text in {"r": "import json, near", "near": "from .far import N", "far": "N = 1", "unused": ""}.items():
        (first / f"{name}.py").write_text(text)
    train(recipe_for(run, f"rewards={first}/r.py:f"))
    second = first.rename(tmp_path / "second")
    moved = recipe_for(run, f"rewards={second}/r.py:f", "steps=6")
    (second / "unused.py").write_text("N = 2")
    assert inspect_run(moved, {}) == 4
    (second / "far.py").write_text("N = 2")
    with pytest.raises(UserError, match=r"depends on far\.py, which changed"):
        inspect_run(moved, {})
    assert inspect_run(moved, {}, ["rewards"]) == 4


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
