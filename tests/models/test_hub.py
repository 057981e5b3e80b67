"""Models and data sets by their ids, from a stand-in hub into an empty cache."""

import json
import logging
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import naive
import pytest
import torch
import toy
import yaml
from fake_hub import FakeHub
from huggingface_hub import constants
from tiny import make_tokenizer

import truestep
from truestep import UserError
from truestep.data.config import DataConfig
from truestep.data.load import load_data
from truestep.data.render import Renderer
from truestep.models.config import ModelConfig
from truestep.models.hub import find_commit, local_copy
from truestep.models.loading import build_without_weights, load_module
from truestep.recipes.load import load_recipe
from truestep.runs.changes import Settings, find_changes
from truestep.service.store import State
from truestep.system.ranks import Ranks
from truestep.teachers.config import VllmTeacherConfig
from truestep.teachers.vllm import start_teacher, teacher_commands
from truestep.training.api import check
from truestep.training.revisions import with_commits

NAME, SET = "owner/model", "owner/SomeSums"
MODEL = ModelConfig(path=NAME)
CAUSES = {
    429: "the hub cannot be reached (429)",
    503: "the hub cannot be reached (503)",
    "hang": "the hub cannot be reached (no answer in time)",
    "gated": "it is gated",
    403: "the hub does not show it (403)",
}


@pytest.fixture
def hub(closing, monkeypatch, tmp_path, caplog):
    hub = closing(FakeHub())
    settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    monkeypatch.setattr("truestep.models.hub._SECONDS_TO_ANSWER", 60)  # a busy machine is no slow hub
    caplog.set_level(logging.INFO, "truestep")
    return hub


@pytest.fixture(scope="module")
def sharded(tiny_llama, tmp_path_factory):
    """Other weights than `tiny_llama`'s."""
    folder, module = tmp_path_factory.mktemp("sharded"), naive.load(tiny_llama).float()
    module.lm_head.weight.data *= -1
    module.save_pretrained(folder, max_shard_size="60KB")
    make_tokenizer().save_pretrained(folder)
    return folder


def both(model):
    return {"model": model, "teacher": model, "algorithm": {"name": "distill"}}


def cached(hub, folder):
    commit = hub.publish(NAME, folder)
    local_copy(MODEL, weights=True)
    return commit


def fail(hub, failure, monkeypatch):
    hub.fail(failure)
    if failure == "hang":
        monkeypatch.setattr("truestep.models.hub._SECONDS_TO_ANSWER", 0.3)


def notices(caplog):
    return [message for message in caplog.messages if message.startswith("Using the cached")]


@pytest.mark.parametrize("failure", CAUSES)
def test_a_whole_copy_starts_after_one_request(hub, tiny_llama, failure, caplog, monkeypatch):
    commit = cached(hub, tiny_llama)
    fail(hub, failure, monkeypatch)
    recipe = with_commits(load_recipe(both({"path": NAME})))
    assert [model.revision for model in recipe.models.values()] == [commit, commit]
    assert Renderer.load(recipe.model, DataConfig()).tokenizer.name_or_path == NAME
    assert load_module(recipe.model, torch.float32).name_or_path == NAME
    assert hub.requests == [f"HEAD /{NAME}/resolve/main/config.json"]
    assert notices(caplog) == [f"Using the cached {NAME}, commit {commit[:12]}: {CAUSES[failure]}."]


@pytest.mark.parametrize("lost", ["tokenizer.json", "model-00002-*", "model.safetensors.index.json"])
@pytest.mark.parametrize("lists", [True, False])
def test_part_of_a_copy_is_refused_until_the_hub_completes_it(hub, sharded, lost, lists):
    hub.lists = lists
    commit, folder = cached(hub, sharded), Path(local_copy(MODEL))
    next(folder.glob(lost)).unlink()
    hub.fail(503)
    with pytest.raises(UserError, match=r"no whole copy of the model owner/model.*\(503\).*connection"):
        find_commit(MODEL, weights=True)
    hub.fail(None)
    assert find_commit(MODEL, weights=True) == commit and local_copy(MODEL, weights=True) == str(folder)
    assert {file.name for file in folder.iterdir()} == {file.name for file in sharded.iterdir()}


def test_a_copy_is_not_used_without_the_template_that_the_hub_has(hub, tiny_llama):
    cached(hub, tiny_llama)
    Path(local_copy(MODEL), "chat_template.jinja").resolve().unlink()
    hub.fail(503, "GET .*jinja")
    with pytest.raises(UserError, match="no whole copy"):
        find_commit(MODEL, weights=True)


def test_a_new_commit_replaces_the_copy_only_once_it_is_whole(hub, tiny_llama, sharded):
    old, new = cached(hub, tiny_llama), hub.publish(NAME, sharded)
    for failure, failing, weights, expected in [
        (None, "", False, new),
        (503, "GET .*model-00002", True, old),
        (503, "", True, old),
        (None, "", True, new),
        (503, "", True, new),
    ]:
        hub.fail(failure, failing)
        assert find_commit(MODEL, weights) == expected


@pytest.mark.parametrize(
    ("model", "failure", "message"),
    [
        ({}, "gated", "it is gated. Ask for access.*HF_TOKEN"),
        ({}, "offline", "HF_HUB_OFFLINE is set. Unset it"),
        ({"path": "owner/absent"}, None, "Check the name. If it is private, set HF_TOKEN"),
        ({"revision": "v2"}, None, r"\(revision v2\), and the hub has no such revision"),
        ({"path": "owner/pickled"}, None, "no weights in safetensors"),
        ({"path": "owner/adapter"}, None, "has no config.json. If it is an adapter, download it"),
        ({"path": "owner/both"}, None, "holds an adapter"),
    ],
)
def test_what_cannot_be_fetched_is_refused_with_its_cause(hub, tiny_llama, monkeypatch, model, failure, message):
    commit = hub.publish(NAME, tiny_llama)
    files = hub.revisions[NAME, commit][1]
    pickled = {name.replace("model.safetensors", "pytorch_model.bin"): body for name, body in files.items()}
    adapter = {"adapter_config.json": b"{}"}
    for name, held in {"owner/pickled": pickled, "owner/adapter": adapter, "owner/both": files | adapter}.items():
        hub.revisions[name, "main"] = hub.revisions[name, commit] = commit, held
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *_, **__: pytest.fail("converted"))
    hub.fail(failure)
    with pytest.raises(UserError, match=message):
        load_module(MODEL.model_copy(update=model), torch.float32)


def test_a_models_own_code_comes_from_the_same_commit(hub, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, hub.lists = shutil.copytree(tiny_llama, tmp_path / "own"), False
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "mark.py").write_text("MARK = 7\n")
    (folder / "own.py").write_text(
        "from transformers import LlamaForCausalLM\nfrom .mark import MARK\n"
        "class Own(LlamaForCausalLM):\n    mark = MARK\n"
    )
    commit, model = cached(hub, folder), ModelConfig(path=NAME, trust_remote_code=True)
    assert find_commit(model, weights=True) == commit
    hub.fail(503)
    assert build_without_weights(model).mark == load_module(model, torch.float32).mark == 7
    assert hub.requests == []


def test_a_hub_that_sends_no_file_of_a_new_commit_is_not_waited_for(hub, tiny_llama, sharded, monkeypatch):
    old, _ = cached(hub, tiny_llama), hub.publish(NAME, sharded)
    monkeypatch.setattr("truestep.models.hub._download", lambda *_: pytest.fail("it would wait for a minute"))
    monkeypatch.setattr("truestep.models.hub._SECONDS_TO_ANSWER", 1)
    hub.fail("hang", "GET /owner")
    assert find_commit(MODEL, weights=True) == old


@pytest.mark.parametrize(
    ("config", "renamed", "added"),
    [
        ({}, "model.safetensors", {"model.safetensors.index.json": b'{"weight_map": {"x": "gone.safetensors"}}'}),
        ({"transformers_weights": "w.safetensors"}, "w.safetensors", {}),
        ({"auto_map": {"AutoTokenizer": "own.Own"}}, "model.safetensors", {"own.py": b"", "words.txt": b""}),
    ],
)
def test_unusual_repositories_are_fetched_whole(hub, tiny_llama, config, renamed, added):
    files = hub.revisions[NAME, hub.publish(NAME, tiny_llama)][1]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | config, separators=",:").encode()
    files |= {renamed: files.pop("model.safetensors"), **added}
    model = ModelConfig(path=NAME, trust_remote_code=True)
    folder = Path(local_copy(model, weights=True))
    assert {file.name for file in folder.iterdir()} == set(files)
    hub.fail(503)
    assert load_module(model, torch.float32) and hub.requests == []
    if "own.py" in added:
        (folder / "own.py").unlink()
        with pytest.raises(UserError, match="no whole copy"):
            local_copy(model)


@pytest.mark.parametrize("is_own", [True, False])
def test_a_served_teacher_needs_no_safetensors(hub, tiny_llama, monkeypatch, is_own):
    monkeypatch.setattr("truestep.servers.command._program", lambda *_: "vllm")
    files = hub.revisions[NAME, commit := hub.publish(NAME, tiny_llama)][1]
    del files["model.safetensors"]
    teacher = {"name": "vllm", "path": NAME, "device": "cpu", "url": None if is_own else hub.url}
    (teacher,) = with_commits(load_recipe(both({"path": tiny_llama}) | {"teacher": teacher})).teachers
    local_copy(teacher, weights=is_own)
    assert teacher_commands(teacher)[0].words[2:4] == [NAME, f"--revision={commit}"]


def test_a_revision_of_a_folder_is_named(tiny_llama, caplog):
    assert with_commits(load_recipe({"model": {"path": tiny_llama, "revision": "v9"}})).model.revision is None
    assert "revision v9 has no effect" in caplog.text


def test_other_ranks_take_the_first_ones_commit(hub, monkeypatch):
    monkeypatch.setattr(
        Ranks, "gather", lambda _, mine: [mine if isinstance(mine, tuple) else {"model": "a" * 40}, mine]
    )
    assert with_commits(load_recipe({"model": {"path": NAME}}), Ranks(rank=1, size=2)).model.revision == "a" * 40
    assert hub.requests == []


def test_check_downloads_no_weights(hub, tiny_llama, tmp_path):
    commit = hub.publish(NAME, tiny_llama)
    recipe = toy.recipe(NAME, tmp_path / "run", data={"train": toy.write_rows(tmp_path / "rows.jsonl")})
    assert commit in "".join(check(recipe, {"rewards": [toy.low_ids]}, ()))
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_a_run_keeps_to_its_commit(hub, tiny_llama, sharded, tmp_path, run):
    commit, folder = hub.publish(NAME, tiny_llama), tmp_path / "run"
    sections = {"model": {"lora": {"rank": 2, "targets": ["q_proj"]}}, "rollout": {"max_new_tokens": 2}}
    toy.train(NAME, folder, steps=1, **sections)
    assert sum("/main/" in request for request in hub.requests) == 1
    newer = hub.publish(NAME, sharded)
    assert find_commit(MODEL, weights=True) == newer
    toy.train(NAME, folder, steps=2, **sections)
    assert yaml.safe_load((folder / "recipe.yaml").read_text())["model"]["revision"] == commit
    adapter = json.loads((folder / "model/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (NAME, commit)
    assert f"`{NAME}` at revision `{commit}`" in (folder / "model/README.md").read_text()
    with pytest.raises(UserError, match=f'model.revision: was "{commit}", is now "{newer}"'):
        toy.train(NAME, folder, steps=3, model=sections["model"] | {"revision": newer})

    shutil.rmtree(tmp_path / "cache")
    for source, merged in ((folder, "of-run"), (folder / "model", "of-adapter")):
        run("export", source, merged, "--merge")
        assert toy.weights(merged)["lm_head.weight"].equal(toy.weights(tiny_llama)["lm_head.weight"].float())
    hub.fail(503)
    assert truestep.evaluate(folder, rewards=[toy.low_ids], eval_rows=toy.ROWS[:1]) and hub.requests == []
    written = [file for file in tmp_path.rglob("*") if file.is_file() and tmp_path / "cache" not in file.parents]
    assert [file for file in written if b"models--owner" in file.read_bytes()] == []


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ({"path": NAME}, {"path": NAME, "revision": "a"}, []),
        ({"path": NAME, "revision": "a"}, {"path": NAME, "revision": "b"}, ["model.revision", "teacher.revision"]),
        ({"path": NAME, "revision": "a"}, {"path": "other/one", "revision": "b"}, ["model.path", "teacher.path"]),
    ],
)
def test_a_resume_compares_commits_where_it_has_two_of_one_model(old, new, changes):
    old, new = (Settings(load_recipe(both(x)), {}) for x in (old, new))
    assert [change.key for change in find_changes(old, new)] == changes


@pytest.mark.parametrize(
    ("words", "revisions"),
    [
        (f"model.path={NAME}", ["a", "a"]),
        ("model.path=other/one", [None, "a"]),
        ("teacher.0.path=other/one", ["a", None]),
        ("model.revision=b model.path=other/one", ["b", "a"]),
    ],
)
def test_a_revision_goes_with_its_path(words, revisions):
    model = {"path": NAME, "revision": "a"}
    recipe = load_recipe(both(model), words.split())
    assert [model.revision for model in recipe.models.values()] == revisions


@pytest.fixture
def publish_rows(hub, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    settings = {"HF_DATASETS_CACHE": tmp_path / "sets", "DOWNLOADED_DATASETS_PATH": tmp_path / "downloads"}
    settings |= {"HF_ENDPOINT": hub.url, "HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}"}
    # The last two would ask other hosts than the hub.
    for name in ("HF_HUB_OFFLINE", "HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT"):
        monkeypatch.setattr(datasets.config, name, False)
    for name, value in settings.items():
        monkeypatch.setattr(datasets.config, name, value)
    (folder := tmp_path / "published").mkdir()

    def publish(rows):
        (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return hub.publish(SET, folder)

    return publish


def read(**source):
    return [row.columns for row in load_data(DataConfig(train={"hub": SET} | source), 0).train]


def test_a_cached_data_set_is_read_after_one_request(hub, publish_rows, monkeypatch, caplog):
    commit = publish_rows(toy.ROWS)
    hub.fail("gated")
    with pytest.raises(UserError, match=rf"data\.train: the data set {SET} .* it is gated.*HF_TOKEN"):
        read()
    hub.fail(None)
    assert read() == toy.ROWS
    for failure in (None, *CAUSES):
        fail(hub, failure, monkeypatch)
        assert read() == toy.ROWS and len(hub.requests) == 1
    used = f"Using the cached {SET}, config default, commit {commit[:12]}"
    assert set(notices(caplog)) == {f"{used}: {cause}." for cause in CAUSES.values()}


def test_no_other_commit_of_a_data_set_passes_for_the_one_asked_for(hub, publish_rows):
    old = publish_rows(toy.ROWS)
    read()
    new = publish_rows(toy.ROWS[:2])
    hub.fail(403, new)
    assert read() == toy.ROWS
    with pytest.raises(UserError, match="cannot be loaded"):
        read(revision=new)
    hub.fail(None)
    assert (read(), read(revision=old)) == (toy.ROWS[:2], toy.ROWS)


def test_a_run_keeps_to_its_data_sets_commit(hub, publish_rows, tiny_llama, tmp_path):
    commit, source = publish_rows(toy.ROWS), {"hub": SET, "revision": "v1"}
    hub.revisions[SET, "v1"] = hub.revisions[SET, "main"]
    for steps in (1, 2):
        sections = {"data": {"train": source, "eval": {"a": [source]}}, "rollout": {"max_new_tokens": 2}}
        truestep.train(toy.recipe(tiny_llama, tmp_path / "run", steps=steps, **sections), rewards=[toy.low_ids])
        data = load_recipe(tmp_path / "run/recipe.yaml").data
        assert data.train.revision == data.eval["a"][0].revision == commit
        hub.revisions[SET, "v1"] = hub.revisions[SET, publish_rows(toy.ROWS[:2])]
    assert sum("/v1" in request for request in hub.requests) == 1
    assert load_recipe(tmp_path / "run/recipe.yaml", ["data.train.hub=other/one"]).data.train.revision is None


def test_a_run_without_a_commit_resumes_and_records_one(hub, tiny_llama, sharded, tmp_path, monkeypatch):
    commit, folder = hub.publish(NAME, tiny_llama), tmp_path / "run"
    with monkeypatch.context() as earlier:
        earlier.setattr("truestep.models.hub.find_commit", lambda *_: None)
        toy.train(NAME, folder, steps=1, rollout={"max_new_tokens": 2})
    hub.publish(NAME, sharded)
    toy.train(NAME, folder, steps=2, rollout={"max_new_tokens": 2})
    assert json.loads((folder / "run.json").read_text())["recipe"]["model"]["revision"] == commit


def test_servers_get_the_commit(hub, tiny_llama, sharded, monkeypatch):
    commit, _ = hub.publish(NAME, tiny_llama), hub.publish(NAME, sharded)
    monkeypatch.setattr("truestep.servers.command._program", lambda *_: "vllm")
    monkeypatch.setattr("truestep.teachers.vllm.ServerPool", lambda *given: sys.exit(given[2]))
    teacher = VllmTeacherConfig(name="vllm", path=NAME, revision=commit, device="cpu")
    with pytest.raises(SystemExit) as started:
        start_teacher(teacher, None, None, None, Ranks(), None, None)
    assert toy.weights(started.value.code()[0].words[2])["lm_head.weight"].equal(
        toy.weights(tiny_llama)["lm_head.weight"]
    )
    (command,) = teacher_commands(teacher.model_copy(update={"url": hub.url}))
    assert command.words[:4] == ["vllm", "serve", NAME, f"--revision={commit}"]


def test_the_service_keeps_to_the_commit_that_its_adapters_stand_on(tmp_path, closing):
    state = closing(State(tmp_path))
    state.open_for(NAME)  # as release 0.1.0 left it
    (tmp_path / "tenants/a/b/weights/c").mkdir(parents=True)
    state.open_for(NAME, "a" * 40)
    assert (state.revision_of(NAME), state.revision_of("other/one")) == ("a" * 40, None)
    with pytest.raises(UserError, match="as it was then"):
        state.open_for(NAME, "b" * 40)
