"""What tinker-cookbook's recipes ask of a service at its default settings."""

import io
import tarfile
import time

import naive
import numpy as np
import pytest
import tinker
import tiny
import torch
from serving import (
    ANN,
    BOB,
    WAIT,
    ask,
    assert_close,
    assert_is_gradient,
    datum,
    drawn_logprobs,
    expected_logprobs,
    gradient_through,
    rl_datum,
    scored,
    serving,
    snapshot,
    step,
    supervised,
    text,
    trained,
    with_peft,
)
from tinker.cli.commands.checkpoint import _download_checkpoint

STUDENT, TEACHER, PROMPT = "Qwen/Qwen3.5-9B-Base", "Qwen/Qwen3.5-9B", text(0, 6)


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """The second has more tokens than the base, and a shorter context."""
    wider = tiny.make_tokenizer(extra_specials=["<more>"])
    return [
        tiny.save_model(tmp_path_factory.mktemp("teacher"), "qwen3", seed=1),
        tiny.save_model(tmp_path_factory.mktemp("other"), tokenizer=wider, max_position_embeddings=16),
    ]


@pytest.fixture(scope="module")
def served(tiny_llama, teachers, tmp_path_factory):
    listed, aliases = f"teacher={[{'path': path} for path in teachers]}", [STUDENT, f"{TEACHER}={teachers[0]}"]
    with serving(tiny_llama, tmp_path_factory.mktemp("state"), listed, aliases=aliases) as running:
        yield running


def test_a_student_is_distilled_from_another_model_under_the_recipes_names(served, teachers):
    client = served.client()
    trainer = client.create_lora_training_client(STUDENT, 4, 0).result(WAIT)
    teacher = client.create_sampling_client(base_model=TEACHER).result(WAIT)
    module, taught, data, loss = with_peft(served.model, served.saved(trainer, "start")), naive.load(teachers[0]), [], 0
    for one in ask(snapshot(trainer), PROMPT, 3).result(WAIT).sequences:
        scores = teacher.compute_logprobs(tinker.ModelInput.from_ints(PROMPT + one.tokens)).result(WAIT)
        advantages = [0] * 5 + [its - own for its, own in zip(scores[6:], one.logprobs, strict=True)]
        data.append(datum(PROMPT + one.tokens, logprobs=[0] * 5 + one.logprobs, advantages=advantages))
        own = drawn_logprobs(module, PROMPT, one.tokens)
        loss += ((own - drawn_logprobs(taught, PROMPT, one.tokens)).detach() * own).sum()
    trainer.forward_backward(data, "importance_sampling")
    assert_is_gradient(gradient_through(served, trainer, "distilled"), module, loss)
    assert trainer.get_info().model_data.model_name == STUDENT and len(trainer.get_tokenizer()) == 262


def test_a_teacher_samples_within_its_own_limits_and_is_never_trained(served, teachers):
    client, trainer = served.client(), served.trainer()
    teacher, prompt = client.create_sampling_client(base_model=teachers[1]).result(WAIT), [*PROMPT, 262]
    (one,) = ask(teacher, prompt, 1, max_tokens=None, top_k=4).result(WAIT).sequences
    assert len(one.tokens) == 10
    assert_close(one.logprobs, drawn_logprobs(naive.load(teachers[1]), prompt, one.tokens, top_k=4))
    (one,) = ask(client.create_sampling_client(base_model=TEACHER).result(WAIT), PROMPT, 1).result(WAIT).sequences
    assert step(trainer, [rl_datum(PROMPT, one, 1.0)], "ppo").metrics["replayed_share:mean"] == 0

    path = trainer.save_weights_for_sampler("any").result(WAIT).path
    with pytest.raises(tinker.BadRequestError, match="served as a teacher"):
        client.create_lora_training_client(TEACHER).result(WAIT)
    with pytest.raises(tinker.BadRequestError, match="served as a teacher"):
        client.create_sampling_client(model_path=path, base_model=TEACHER).result(WAIT)
    listed = served.rest().get_server_capabilities().result(WAIT).supported_models
    names = [STUDENT, served.model, TEACHER, *teachers]
    assert {one.model_name: one.trainable for one in listed} == {name: name in names[:2] for name in names}


def test_dro_follows_its_formula_on_sampled_tokens_and_a_step_reports_its_requests_gap(served):
    (trainer, module), loss = trained(served), 0
    for length in (9, 14):
        now = expected_logprobs(module, datum(tokens := text(length, length)))[3:]
        old, advantages = now.detach().float() + torch.randn(len(now)), torch.randn(len(now))
        advantages[:2] = 0  # where the penalty still applies
        loss += (0.15 * (now - old) ** 2 - now * advantages).sum()
        inputs = {"logprobs": [0] * 3 + old.tolist(), "advantages": [0] * 3 + advantages.tolist()}
        trainer.forward_backward([datum(tokens, **inputs)], "dro", {"beta": 0.3}).result(WAIT)
    assert_is_gradient(gradient_through(served, trainer, "dro"), module, loss)

    trainer = served.trainer()
    for one, length in zip(ask(snapshot(trainer), PROMPT).result(WAIT).sequences, (6, 2), strict=True):
        logprobs = [0] * 5 + [logprob - (length == 2) for logprob in one.logprobs[:length]]
        trainer.forward_backward([datum(PROMPT + one.tokens[:length], logprobs=logprobs, advantages=logprobs)], "dro")
    metrics = trainer.optim_step(tinker.AdamParams()).result(WAIT).metrics
    names = ("replayed_share", "logp_diff_abs_mean", "logp_diff_abs_max", "logp_diff_tokens")
    assert_close([metrics[name] for name in names], [6 / 8, 2 / 8, 1, 8])
    assert trainer.optim_step(tinker.AdamParams()).result(WAIT).metrics == {"grad_norm": 0}


def test_the_clients_own_download_gives_an_adapter_and_its_links_open_nothing_else(served, tmp_path, monkeypatch):
    monkeypatch.setenv("TINKER_BASE_URL", served.url)
    monkeypatch.setenv("TINKER_API_KEY", ANN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (trainer, _), rest = trained(served, seed=1), served.rest()
    _download_checkpoint(
        rest, trainer.save_state("last").result(WAIT).path, tmp_path, show_progress=False, format="json"
    )
    module = with_peft(served.model, tmp_path)
    assert_close(scored(trainer), torch.cat([expected_logprobs(module, one) for one in supervised(9)]))

    route = f"training_runs/{trainer.model_id}/checkpoints/weights/last/archive"
    packed = served.http.get(url := served.http.get(route, headers={"X-API-Key": ANN}).json()["url"]).content
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        unpacked = {member.name: archive.extractfile(member).read() for member in archive}
    assert unpacked == {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    trainer.save_state("last", overwrite=True).result(WAIT)
    assert served.http.get(url).status_code == 401

    path, _ = (trainer.save_weights_external(name).result(WAIT).path for name in ("shared", "secret"))
    link = rest.get_external_weights_urls(path).result(WAIT).urls["adapter_config.json"]
    with pytest.raises(tinker.NotFoundError):
        served.rest(BOB).get_external_weights_urls(path).result(WAIT)
    links = [link, link.replace("shared", "secret"), link.replace("/links/", "/links/1")]
    links.append(link.replace("adapter_config", "truestep-checkpoint"))
    assert [served.http.get(one).status_code for one in links] == [200, 401, 401, 404]
    later = time.time() + 3601
    monkeypatch.setattr("truestep.service.links.time", lambda: later)
    assert served.http.get(link).status_code == 401


def test_a_checkpoints_life_can_be_changed_while_it_is_sampled_from(served):
    trainer, rest = served.trainer(), served.rest()
    sampler = trainer.create_sampling_client(path := trainer.save_state("any").result(WAIT).path).result(WAIT)
    lives = []
    for seconds in (7200, None):
        rest.set_checkpoint_ttl_from_tinker_path(path, seconds).result(WAIT)
        (saved,) = rest.list_checkpoints(trainer.model_id).result(WAIT).checkpoints
        lives.append(saved.expires_at and round((saved.expires_at - saved.time).total_seconds() / 3600))
        assert ask(sampler, PROMPT).result(WAIT).sequences
    assert lives == [2, None]


def test_runs_are_listed_by_their_last_request_and_only_to_their_key(served):
    client, rest = served.connect(BOB), served.rest(BOB)
    saved, _ = (client.create_lora_training_client(served.model, 1).result(WAIT) for _ in range(2))
    saved.save_state("kept").result(WAIT)
    client.close("success").result(WAIT)
    first, second = served.trainer(BOB), served.trainer(BOB)
    scored(first)
    pages = [rest.list_training_runs(limit=2, offset=offset).result(WAIT) for offset in (0, 2)]
    runs = [[run.training_run_id for run in page.training_runs] for page in pages]
    assert runs == [[first.model_id, second.model_id], [saved.model_id]] and pages[1].cursor.total_count == 3


def test_a_checkpoint_names_its_run_and_renderer_also_after_the_session(served):
    client, rest, metadata = served.connect(), served.rest(), {"renderer_name": "qwen3"}
    trainer = client.create_lora_training_client(served.model, 2, user_metadata=metadata).result(WAIT)
    runs = [rest.get_training_run(trainer.model_id).result(WAIT)]
    path = [trainer.save_weights_for_sampler(name).result(WAIT).path for name in ("first", "last")][-1]
    client.close("success").result(WAIT)
    assert trainer.model_id not in served.tenant().runs
    runs.append(rest.get_training_run_by_tinker_path(path).result(WAIT))
    for run in runs:
        assert (run.training_run_id, run.base_model, run.is_lora) == (trainer.model_id, STUDENT, True)
        assert (run.lora_rank, run.user_metadata, run.last_checkpoint) == (2, metadata, None)
    assert runs[1].last_sampler_checkpoint.tinker_path == path and runs[0].last_request_time < runs[1].last_request_time


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["importance_sampling", "cross_entropy"])
def test_a_call_of_more_tokens_than_a_request_holds_gives_the_whole_gradient(served, loss):
    def gradient_norm(count):
        """The data share all but their last target, so that the model has little to compute."""
        trainer = served.trainer()
        output = trainer.forward_backward([datum(tokens, **inputs)] * count, loss)
        stepped = trainer.optim_step(tinker.AdamParams())
        assert len(output.result(WAIT).loss_fn_outputs) == count
        return stepped.result(WAIT).metrics["grad_norm"]

    tokens, last = text(0, 1025), np.eye(1024, dtype=np.float32)[-1]
    inputs = {"weights": last} if loss == "cross_entropy" else {"advantages": last, "logprobs": -5 * last}
    assert_close(gradient_norm(2100) / gradient_norm(1), 2100, 1e-3)
