"""Checkpoints, the state folder and the command."""

import contextlib
import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import naive
import pytest
import tinker
import tiny
import torch
from serving import (
    ANN,
    WAIT,
    assert_close,
    draw,
    expected_logprobs,
    scored,
    serving,
    snapshot,
    step,
    supervised,
    text,
    with_peft,
)

from truestep.cli import main
from truestep.errors import UserError
from truestep.models.language_model import Features
from truestep.service.settings import ServiceConfig
from truestep.service.store import MANIFEST, State

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def served(tiny_llama, tmp_path_factory):
    with serving(tiny_llama, tmp_path_factory.mktemp("outer") / "state") as running:
        yield running


def listed(served, trainer):
    return served.rest().list_checkpoints(trainer.model_id).result(WAIT).checkpoints


def test_resuming_with_the_optimizer_is_exact_and_without_it_starts_adam_anew(served):
    trainer, client = served.trainer(rank=3, train_mlp=False), served.client()
    step(trainer, supervised(0))
    path = trainer.save_state("first").result(WAIT).path
    exact = client.create_training_client_from_state_with_optimizer(path).result(WAIT)
    fresh = client.create_training_client_from_state(path).result(WAIT)
    assert scored(fresh).equal(scored(trainer)) and fresh.get_info().lora_rank == 3
    for one in (trainer, exact, fresh):
        step(one, supervised(1))
    assert scored(exact).equal(scored(trainer)) and not scored(fresh).allclose(scored(trainer), atol=1e-2)
    info = served.rest().get_weights_info_by_tinker_path(path).result(WAIT)
    assert (info.lora_rank, info.train_attn, info.train_mlp) == (3, True, False)


def test_checkpoints_are_listed_replaced_only_on_request_and_deleted(served):
    trainer, rest = served.trainer(), served.rest()
    assert listed(served, trainer) == []
    state = trainer.save_state("a", user_metadata={"epoch": "1"}).result(WAIT).path
    weights = trainer.save_weights_for_sampler("a", ttl_seconds=3600).result(WAIT).path
    newer, older = listed(served, trainer)
    assert (newer.tinker_path, newer.checkpoint_type, (newer.expires_at - newer.time).seconds) == (
        weights,
        "sampler",
        3600,
    )
    assert (older.tinker_path, older.checkpoint_type, older.user_metadata) == (state, "training", {"epoch": "1"})
    assert older.size_bytes > 2 * newer.size_bytes
    assert rest.list_user_checkpoints(limit=1, offset=1).result(WAIT).checkpoints == [older]

    sampler = served.client().create_sampling_client(state).result(WAIT)
    assert draw(sampler, text(0))
    step(trainer, supervised(0))
    for save in (trainer.save_state, trainer.save_weights_for_sampler):
        with pytest.raises(tinker.RequestFailedError, match="exists already"):
            save("a").result(WAIT)
    trainer.save_state("a", overwrite=True).result(WAIT)
    assert scored(served.client().create_training_client_from_state(state).result(WAIT)).equal(scored(trainer))
    with pytest.raises(tinker.RequestFailedError, match="was replaced"):
        draw(sampler, text(0))

    rest.delete_checkpoint(trainer.model_id, older.checkpoint_id).result(WAIT)
    assert listed(served, trainer) == [newer] and not served.folder(state).exists()
    manifest = served.folder(weights) / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"expires_at": "2020-01-01T00:00:00Z"}))
    assert listed(served, trainer) == []
    trainer.save_state("b").result(WAIT)
    assert not manifest.parent.exists()


def test_a_fetched_checkpoint_loads_in_peft_and_as_a_model_path(served, tmp_path):
    trainer = served.trainer()
    step(trainer, supervised(0))
    path = trainer.save_state("export").result(WAIT).path
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        route = f"training_runs/{trainer.model_id}/checkpoints/weights/export/{file}"
        (tmp_path / file).write_bytes(served.http.get(route, headers={"X-API-Key": ANN}).content)
    merged = naive.build(str(served.folder(path))).model
    merged.use(Features())
    for module in (with_peft(served.model, tmp_path), merged.module):
        assert_close(scored(trainer), torch.cat([expected_logprobs(module, one) for one in supervised(9)]), 1e-4)


def test_no_name_or_path_leaves_the_state_folder(served):
    trainer, outer = served.trainer(), served.state.parent
    trainer.save_state("kept").result(WAIT)
    before, run = set(outer.rglob("*")), trainer.model_id
    for name in ["../x", "../../../../../x", str(outer / "x"), "..", ".", "", "a/b", "a\\b", "a\0", "a\n", "x" * 129]:
        for save in (trainer.save_state, trainer.save_weights_for_sampler):
            with pytest.raises(tinker.BadRequestError, match="cannot name a checkpoint"):
                save(name).result(WAIT)
    for path in [
        str(outer),
        "tinker://../weights/kept",
        f"tinker://{run}/weights/../weights/kept",
        f"tinker://{run}/../x",
    ]:
        with pytest.raises(tinker.BadRequestError, match="not a checkpoint's path"):
            served.client().create_training_client_from_state(path).result(WAIT)
    for method, tail in [("DELETE", "weights/%2E%2E"), ("DELETE", "%2E%2E/%2E%2E"), ("GET", "weights/kept/%2E%2E")]:
        reply = served.http.request(method, f"training_runs/{run}/checkpoints/{tail}", headers={"X-API-Key": ANN})
        assert reply.status_code in (400, 404)
    assert set(outer.rglob("*")) == before


def test_a_full_disk_or_a_damaged_checkpoint_fails_alone(served, monkeypatch):
    trainer, load = served.trainer(), served.client().create_training_client_from_state_with_optimizer
    path, before = trainer.save_state("a").result(WAIT).path, scored(trainer)
    step(trainer, supervised(0))

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(tinker.RequestFailedError, match="disk is full"):
        patch.setattr("truestep.service.operations.save_tensors", full)
        trainer.save_state("a", overwrite=True).result(WAIT)
    assert scored(load(path).result(WAIT)).equal(before) and len(listed(served, trainer)) == 1

    for number, pattern in enumerate(["adapter_model.safetensors", "optimizer/*.safetensors", MANIFEST]):
        path = trainer.save_state(f"damaged-{number}").result(WAIT).path
        (file,) = served.folder(path).glob(pattern)
        file.write_bytes(file.read_bytes()[:-50])
        with pytest.raises(tinker.RequestFailedError, match="is damaged"):
            load(path).result(WAIT)
    assert len(listed(served, trainer)) == 3


def test_an_overwrite_whose_last_rename_fails_keeps_the_old_checkpoint(served, monkeypatch):
    trainer, replace = served.trainer(), os.replace
    trainer.save_state("a", user_metadata={"is": "old"}).result(WAIT)

    def failing(source, target):
        if Path(source).name == ".staging-a":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(tinker.RequestFailedError, match="disk is full"):
        trainer.save_state("a", overwrite=True).result(WAIT)
    assert [one.user_metadata for one in listed(served, trainer)] == [{"is": "old"}]
    with pytest.raises(tinker.BadRequestError, match="Put weights/"):
        served.rest().delete_checkpoint(trainer.model_id, "a").result(WAIT)


def test_a_sampling_client_finds_the_tokenizer_of_a_path_with_two_slashes(tiny_llama, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        shutil.copytree(tiny_llama, path, dirs_exist_ok=True)
        with serving(path, tmp_path) as served:
            sampler = snapshot(trainer := served.trainer())
            assert sampler.get_tokenizer().get_vocab() == trainer.get_tokenizer().get_vocab()


def test_a_kill_at_any_rename_of_an_overwrite_leaves_the_old_or_the_new(tiny_llama, tmp_path, monkeypatch):
    replace, copies = os.replace, []

    def copy_state():
        copies.append(shutil.copytree(tmp_path / "state", tmp_path / f"killed-{len(copies)}"))

    with serving(tiny_llama, tmp_path / "state") as served, monkeypatch.context() as patch:
        trainer = served.trainer()
        trainer.save_state("a", user_metadata={"is": "old"}).result(WAIT)
        patch.setattr(os, "replace", lambda *paths: (copy_state(), replace(*paths), copy_state()))
        trainer.save_state("a", overwrite=True, user_metadata={"is": "new"}).result(WAIT)
    found = []
    for folder in copies:
        with contextlib.closing(State(folder)) as state:
            state.open_for(tiny_llama)
            found += [one.manifest.user_metadata["is"] for one in state.store_for(ANN).checkpoints()]
        assert not list(folder.rglob(".staging*"))
    assert found == ["old", "new", "new", "new"]


@pytest.mark.slow
def test_the_command_makes_a_key_and_what_it_acknowledged_survives_a_kill(tiny_llama, tmp_path):
    command = [sys.executable, "-m", "truestep", "serve", tiny_llama, "--port", "0", "--state", str(tmp_path)]
    environment = {name: value for name, value in os.environ.items() if name != "TRUESTEP_API_KEYS"}
    with subprocess.Popen(
        [*command, "model.device=cpu"], env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            key, url = (process.stdout.readline().split()[-1] for _ in range(2))
            assert key.startswith("tml-") and re.fullmatch(r"http://127\.0\.0\.1:\d+", url)
            with pytest.raises(UserError, match="in use"):
                State(tmp_path)
            client = tinker.ServiceClient(base_url=url, api_key=key)
            trainer = client.create_lora_training_client(tiny_llama, 4, 0).result(WAIT)
            step(trainer, supervised(0))
            path = trainer.save_state("a").result(WAIT).path
            step(trainer, supervised(1))
            expected, last = scored(trainer), trainer.save_state("b").result(WAIT).path
        finally:
            process.send_signal(signal.SIGKILL)
    client.holder.close()

    assert (tmp_path / "key").stat().st_mode & 0o077 == 0
    with contextlib.closing(State(tmp_path)) as state:
        assert state.own_key() == key
    with serving(tiny_llama, tmp_path, keys=[key]) as served:
        load = served.client(key).create_training_client_from_state_with_optimizer
        step(resumed := load(path).result(WAIT), supervised(1))
        assert_close(scored(resumed), expected)
        assert_close(scored(load(last).result(WAIT)), expected)


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.glob("service-*")))
def test_a_stored_state_folder_of_every_released_format_opens(tmp_path, version):
    expected = json.loads((STORED / version / "expected.json").read_text())
    state = shutil.copytree(STORED / version / "state", tmp_path / "state")
    tokens = expected["tokens"]
    inputs = {"target_tokens": tokens[1:], "weights": [1.0] * (len(tokens) - 1)}
    data = [tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), inputs)]
    with serving(STORED / expected["base"], state, keys=[expected["key"]]) as served:
        client, rest = served.client(expected["key"]), served.rest(expected["key"])
        paths = {one.checkpoint_type: one.tinker_path for one in rest.list_user_checkpoints().result(WAIT).checkpoints}
        run = rest.get_training_run_by_tinker_path(paths["sampler"]).result(WAIT)
        assert (run.last_checkpoint.tinker_path, run.user_metadata) == (paths["training"], None)
        sampler = client.create_sampling_client(paths["sampler"]).result(WAIT)
        logprobs = sampler.compute_logprobs(tinker.ModelInput.from_ints(tokens)).result(WAIT)
        assert_close(logprobs[1:], expected["as_saved"], 1e-4)
        trainer = client.create_training_client_from_state_with_optimizer(paths["training"]).result(WAIT)
        step(trainer, data, **expected["adam"])
        assert_close(scored(trainer, data), expected["after_a_step"], 1e-3)


def test_mistakes_in_the_command_are_named_and_change_nothing(served, tmp_path, monkeypatch, capsys):
    def refusal(*words, model=served.model, state=tmp_path / "new", port=0):
        with pytest.raises(SystemExit) as stop:
            main(["serve", str(model), "--state", str(state), "--port", str(port), *words])
        assert stop.value.code == 2
        return capsys.readouterr().err

    monkeypatch.setenv("TRUESTEP_API_KEYS", "tml-a, tml-b")
    assert "Did you mean 'service.max_rank'" in refusal("service.max_rnak=4")
    assert "not a setting of the service" in refusal("optimizer.lr=1")
    assert "service.max_queue is '0'" in refusal("service.max_queue=0")
    assert "model.dtype" in refusal("model.dtype=fp7")
    assert "Give another --host or --port" in refusal(port=served.http.base_url.port)
    assert "export --merge" in refusal(model=STORED / "format-1/run")
    assert "teacher.path: " in refusal(f"teacher.path={STORED / 'format-1/run'}")
    assert "served already" in refusal(f"teacher.path={served.model}")
    assert "teacher.top_k does not apply" in refusal("teacher={path: a/b, top_k: 3}")
    assert "teacher.name does not apply" in refusal("teacher={path: a/b, name: vllm}")
    assert "a/c is not served" in refusal("teacher.path=a/b", "--alias", "big=a/c")
    assert "it is taken" in refusal("teacher.path=a/b", "--alias", "big=a/b", "--alias", "big")
    assert not (tmp_path / "new").exists()
    assert "no model folder" in refusal(model=tmp_path / "absent")
    assert "in use" in refusal(state=served.state)
    assert "holds other things" in refusal(state=served.model)
    assert "cannot be written" in refusal(state=Path(served.model) / "config.json" / "state")

    served.trainer().save_state("any").result(WAIT)
    used = shutil.copytree(served.state, tmp_path / "used")
    assert "holds adapters for" in refusal(model=tiny.save_model(tmp_path / "other", seed=1), state=used)
    (used / "service.json").write_text('{"format": 2}')
    assert "newer truestep" in refusal(state=used)
    monkeypatch.setenv("TRUESTEP_API_KEYS", "tml-a,hunter2")
    message = refusal()
    assert "key 2" in message and "hunter2" not in message


def test_the_manual_gives_every_setting_with_its_default():
    manual = (Path(__file__).parents[2] / "docs" / "service.md").read_text()
    for name, field in ServiceConfig.model_fields.items():
        assert f"| `service.{name}` | `{str(field.default).lower()}` |" in manual
