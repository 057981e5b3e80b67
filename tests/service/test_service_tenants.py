"""Several tenants at once: their numbers, their turns, their keys and their limits."""

import json
import time
from functools import partial

import pytest
import tinker
import tiny
import torch
from serving import ANN, BOB, WAIT, datum, draw, encoded, rl_datum, scored, serving, snapshot, step, supervised, text
from tinker.proto import tinker_public_pb2 as pb

from truestep.errors import UserError
from truestep.models.logprobs import LogprobHead
from truestep.service.scheduler import Job, Scheduler
from truestep.service.settings import ServiceConfig
from truestep.service.tenants import Run, Tenant

LIMITS = {
    "max_request_megabytes": 0.25,
    "max_request_tokens": 3000,
    "max_sampled_tokens": 2000,
    "max_sequence_tokens": 64,
    "max_rank": 8,
    "max_queue": 6,
    "max_snapshots": 3,
    "max_adapters": 100,
    "adapters_on_device": 2,
}
EVE = "tml-eve"


@pytest.fixture(scope="module")
def served(tiny_llama, tmp_path_factory):
    overrides = ["engine.tokens_per_pass=12", *(f"service.{key}={value}" for key, value in LIMITS.items())]
    with serving(tiny_llama, tmp_path_factory.mktemp("state"), *overrides, keys=[ANN, BOB, EVE]) as running:
        yield running


@pytest.fixture(autouse=True)
def _quick_collection(monkeypatch):
    """Searching the libraries for garbage would take most of these tests' time. The command freezes them."""
    monkeypatch.setattr("truestep.engines.offloading.release_freed_memory", lambda: None)


def grad_norm(trainer):
    return trainer.optim_step(tinker.AdamParams(learning_rate=0)).result(WAIT).metrics["grad_norm"]


def test_interleaved_tenants_get_bit_for_bit_what_they_get_alone(served):
    def program(key, rank, seed, adam):
        """Yields after each call."""
        trainer = served.trainer(key, rank, seed)
        for number in range(2):
            yield trainer.forward_backward(supervised(seed + number), "cross_entropy").result(WAIT).metrics
            yield (sampler := snapshot(trainer)) and None
            yield [one.logprobs for one in draw(sampler, text(seed), top_p=0.9)]
            data = [rl_datum(text(seed), one, n - 1.5) for n, one in enumerate(draw(sampler, text(seed), top_k=9))]
            yield trainer.forward_backward(data, "ppo").result(WAIT).metrics
            yield trainer.optim_step(tinker.AdamParams(**adam)).result(WAIT).metrics
        yield {name: weight.tolist() for name, weight in served.weights(trainer, "end", key).items()}

    programs = [
        partial(program, ANN, 2, 1, {"learning_rate": 0.01}),
        partial(program, BOB, 8, 2, {"learning_rate": 0.03, "beta1": 0.5, "weight_decay": 0.2, "grad_clip_norm": 0.1}),
        partial(program, EVE, 2, 3, {"learning_rate": 0.02}),
    ]
    alone = [tuple(start()) for start in programs]
    assert list(zip(*zip(*(start() for start in programs), strict=True), strict=True)) == alone


def test_an_idle_adapter_leaves_the_device_with_its_gradient_and_comes_back(served, monkeypatch):
    trainer, base = served.trainer(), served.service.base
    step(trainer, supervised(0))
    trainer.forward_backward(supervised(1), "cross_entropy").result(WAIT)
    norm = grad_norm(trainer)
    trainer.forward_backward(supervised(1), "cross_entropy").result(WAIT)
    held = served.tenant().runs[trainer.model_id].trainer
    tensors = [*held.engine.optimizer.tensors(), *(weight.grad for weight in held.engine.optimizer.masters.values())]
    assert all(tensor.untyped_storage().nbytes() for tensor in tensors)
    frozen = {weight.data_ptr() for weight in held.model.module.parameters() if not weight.requires_grad}
    assert frozen == {weight.data_ptr() for weight in base.model.module.parameters()}

    now = time.monotonic()
    monkeypatch.setattr("truestep.service.adapters.monotonic", lambda: now + 61)
    with served.held_up():
        pass
    with served.held_up():  # by now the scheduler has tidied up
        assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert grad_norm(trainer) == norm > 0


def test_the_tenant_with_the_least_time_goes_next_and_time_away_earns_nothing():
    now, order = [0], []
    scheduler = Scheduler(tidy=lambda: None, clock=lambda: now[0])

    def submit(tenant, seconds, then=lambda: None):
        def work():
            now[0] += seconds
            order.append(tenant)
            then()
            return {}

        scheduler.submit(tenant, job := Job.of(work))
        return job

    def latecomer():
        jobs.extend(submit("c", 2) for _ in range(3))

    jobs = [submit("a", 3.5), submit("a", 3.5), submit("a", 3.5, latecomer), submit("a", 3.5)]
    jobs += [submit("b", 1) for _ in range(9)]
    scheduler.start()
    for job in jobs:
        job.future.result(WAIT)
    scheduler.stop()
    assert "".join(order) == "abbbbabbbabcbcac"


def test_every_route_needs_a_key(served):
    from truestep.service.routes import router

    routes = [(min(route.methods), route.path.removeprefix("/api/v1")) for route in router.routes]
    assert len(routes) > 20
    for method, path in [*routes, ("GET", "/unknown")]:
        for headers in ({}, {"X-API-Key": ""}, {"X-API-Key": "tml-an"}):
            assert served.http.request(method, path, headers=headers).status_code == 401, path
    assert served.http.get("healthz").json() == {"status": "ok"}
    with pytest.raises(tinker.AuthenticationError, match="key is missing or unknown"):
        tinker.ServiceClient(base_url=served.url, api_key="tml-wrong").create_sampling_client(base_model="x")


def test_a_key_can_neither_see_nor_use_what_is_anothers(served):
    trainer = served.trainer(ANN)
    path, sampler = trainer.save_state("mine").result(WAIT).path, snapshot(trainer)._sampling_session_id
    model, (session, _, _) = trainer.model_id, trainer.model_id.split(":")
    before, eves = scored(trainer), served.post("create_session", EVE).json()["session_id"]
    prompt = {"prompt": {"chunks": [{"type": "encoded_text", "tokens": [9]}]}, "sampling_params": {}}
    for route, body in [
        ("get_info", {"model_id": model}),
        ("optim_step", {"model_id": model, "seq_id": 50, "adam_params": {}}),
        ("save_weights", {"model_id": model, "seq_id": 50, "path": "mine", "overwrite": True}),
        ("save_weights_for_sampler", {"model_id": model, "seq_id": 50}),
        ("retrieve_future", {"request_id": f"{model}:1"}),
        (
            "create_model",
            {"session_id": session, "model_seq_id": 99, "base_model": served.model, "lora_config": {"rank": 1}},
        ),
        ("create_sampling_session", {"session_id": eves, "sampling_session_seq_id": 0, "model_path": path}),
        ("asample", {"sampling_session_id": sampler, "seq_id": 0} | prompt),
        ("weights_info", {"tinker_path": path}),
    ]:
        assert served.post(route, EVE, json=body).status_code == 404, route
    assert served.post("forward_backward", EVE, content=encoded(model, 50, supervised(0))).status_code == 404
    for route in (f"samplers/{sampler}", f"training_runs/{model}/checkpoints/weights/mine/adapter_config.json"):
        statuses = [served.http.get(route, headers={"X-API-Key": key}).status_code for key in (ANN, EVE)]
        assert statuses == [200, 404]
    served.post(f"sessions/{session}/finish", EVE)

    rest = served.rest(EVE)
    assert path not in [one.tinker_path for one in rest.list_user_checkpoints().result(WAIT).checkpoints]
    for call in (
        partial(rest.list_checkpoints, model),
        partial(rest.get_training_run, model),
        partial(rest.delete_checkpoint_from_tinker_path, path),
    ):
        with pytest.raises(tinker.NotFoundError):
            call().result(WAIT)
    with pytest.raises(tinker.RequestFailedError, match="no checkpoint"):
        served.client(EVE).create_training_client_from_state(path).result(WAIT)
    assert served.folder(path).is_dir() and scored(trainer).equal(before)


def test_bad_data_is_refused_at_once_and_leaves_no_gradient(served):
    trainer, good, ones = served.trainer(), supervised(0), [1.0] * 11
    trainer.forward_backward(good, "cross_entropy").result(WAIT)
    norm = grad_norm(trainer)
    trainer.forward_backward(good, "cross_entropy").result(WAIT)

    rl, image = {"logprobs": ones, "advantages": ones}, tinker.types.ImageChunk(data=b"x", format="png")
    wide = torch.zeros(11, 256)  # small as it is sent
    for loss, config, bad, message in [
        ("cross_entropy", None, [datum([9, 262, 9], weights=[1, 1])], "Datum 3: model_input holds the id 262"),
        ("cross_entropy", None, [datum([9, -1], weights=[1])], "target_tokens holds the id -1"),
        ("cross_entropy", None, [datum([9], weights=[1.0])], "model_input is empty"),
        ("cross_entropy", None, [datum(text(1), weights=[1, 1])], r"weights has the shape \[2\]"),
        ("cross_entropy", None, [datum(text(1), weights=torch.ones(11, 2))], "that of target_tokens"),
        ("cross_entropy", None, [datum(text(1), weights=[torch.nan] * 11)], "NaN"),
        ("cross_entropy", None, [datum(text(1))], "Add weights"),
        ("cross_entropy", None, [datum(text(1), weights=ones, target_tokens=torch.ones(11))], "holds floats"),
        ("cross_entropy", None, [datum(text(1), weights=ones, wieghts=torch.ones(11))], "does not use 'wieghts'"),
        ("cross_entropy", None, [tinker.Datum(tinker.ModelInput(chunks=[image]), {})], "only text"),
        ("cross_entropy", None, [datum(text(1, 66), weights=[1] * 65)], "65 tokens, and the limit is 64"),
        ("cross_entropy", None, [datum(text(1), weights=ones)] * 300, "3,000 tokens.*max_request_tokens=3324"),
        ("cross_entropy", None, [datum(text(1), weights=torch.ones(2**22))], "0.25 MB.*max_request_megabytes=17"),
        ("cross_entropy", None, [datum(text(1), weights=wide, target_tokens=wide.long())] * 80, "megabytes=3"),
        ("cross_entropy", None, [datum([9, 9], weights=[1])] * 1100 + [datum([9, 9])], "Datum 1103"),
        ("cross_entropy", None, [datum(text(1), weights=[3e38] * 11)], "gradient is not finite"),
        ("cross_entropy", {"beta": 1}, [], "takes nothing"),
        ("gspo", None, [], "not supported"),
        ("dro", {"beta": -1}, [], "at least 0"),
        ("ppo", None, [], "Add logprobs"),
        ("ppo", {"clip_low_threshold": 2}, [], "low <= high"),
        ("ppo", {"clip_low_threshold": "1"}, [], "Give a number"),
    ]:
        with pytest.raises((tinker.APIStatusError, tinker.RequestFailedError), match=message):
            trainer.forward_backward([*good, *bad], loss, config).result(WAIT)
    with pytest.raises(tinker.BadRequestError, match="would ignore mask"):
        trainer.forward_backward([datum(text(1), mask=torch.zeros(11), **rl)], "ppo").result(WAIT)
    for adam, message in [({"learning_rate": -1}, "learning_rate"), ({"beta2": 1}, "beta2"), ({"eps": 1e-50}, "eps")]:
        with pytest.raises(tinker.BadRequestError, match=message):
            trainer.optim_step(tinker.AdamParams(**adam)).result(WAIT)
    assert grad_norm(trainer) == norm > 0


def test_malformed_bodies_are_refused(served):
    model = served.raw_model()

    def edited(**weights):
        message = pb.ForwardBackwardRequest.FromString(encoded(model, 1, [datum([9, 9, 9], weights=[1, 1])]))
        message.data[0].loss_fn_inputs["weights"].CopyFrom(pb.Tensor(**({"dtype": pb.DTYPE_FLOAT32} | weights)))
        return message.SerializeToString()

    def sparse(starts, columns):
        starts, columns = (torch.tensor(indices).long().numpy().tobytes() for indices in (starts, columns))
        return pb.SparseCsr(values=bytes(4), crow_indices=starts, col_indices=columns)

    for body in [
        b"\xff" * 9,
        encoded(model, 1, []),
        edited(dense=bytes(7)),
        edited(dense=bytes(8), dtype=pb.DTYPE_BFLOAT16),
        edited(dense=bytes(4), shape=[2]),
        edited(sparse_csr=sparse([0, 1, 1], [0]), shape=[2, 2**40]),
        edited(sparse_csr=sparse([0, 2**40, 1], [0]), shape=[2, 1]),
        edited(sparse_csr=sparse([0, 1, 1], [5]), shape=[2, 1]),
        edited(sparse_csr=sparse([], []), shape=[2, 1]),
    ]:
        assert served.post("forward_backward", content=body).status_code == 400
    for body in (b"", b"[" * 9999, b"\xff", b'{"model_id": 5}', json.dumps({"model_id": model, "adam_params": {}})):
        assert served.post("optim_step", content=body).status_code == 400
    assert served.post("asample", content=iter([bytes(2**17)] * 3)).status_code == 413  # of no declared length
    assert served.http.get("checkpoints?limit=-1", headers={"X-API-Key": ANN}).status_code == 400


@pytest.mark.parametrize("error", [RuntimeError("in /a/private/place"), torch.OutOfMemoryError()])
def test_a_failure_in_a_later_pass_leaves_no_partial_gradient(served, monkeypatch, error):
    trainer, score, passes = served.trainer(), LogprobHead._forward_targets, []
    data = [datum(text(seed, 6), weights=[1] * 5) for seed in range(4)]
    trainer.forward_backward(data, "cross_entropy").result(WAIT)
    once = grad_norm(trainer)
    trainer.forward_backward(data, "cross_entropy").result(WAIT)

    def failing(head, hidden, spans):
        passes.append(len(spans))
        if len(passes) == 2:
            raise error
        return score(head, hidden, spans)

    monkeypatch.setattr(LogprobHead, "_forward_targets", failing)
    again = trainer.forward_backward(data, "cross_entropy")
    if isinstance(error, torch.OutOfMemoryError):
        assert grad_norm(trainer) == pytest.approx(2 * once) and passes == [2, 2, 1, 1, 1, 1]
    else:
        assert grad_norm(trainer) == once
        with pytest.raises(tinker.RequestFailedError, match=r"failed with RuntimeError\. Its log"):
            again.result(WAIT)


def test_a_sequence_that_never_fits_fails_alone_and_keeps_the_earlier_gradient(served, monkeypatch):
    trainer, data = served.trainer(), [datum(text(0, 6), weights=[1] * 5)]
    trainer.forward_backward(data, "cross_entropy").result(WAIT)
    once = grad_norm(trainer)
    trainer.forward_backward(data, "cross_entropy").result(WAIT)
    monkeypatch.setattr(LogprobHead, "_forward_targets", lambda *_: torch.empty(2**50))
    with pytest.raises(tinker.RequestFailedError, match="The service ran out of memory"):
        trainer.forward_backward(data, "cross_entropy").result(WAIT)
    assert grad_norm(trainer) == once


def test_the_context_of_a_longrope_model_is_its_original_length(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 32.0, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    with serving(tiny.save_model(tmp_path / "model", rope_parameters=rope), tmp_path / "state") as served:
        reply = served.http.get("get_server_capabilities", headers={"X-API-Key": ANN}).json()
    assert reply["supported_models"][0]["max_context_length"] == 64


def test_what_is_unsupported_or_past_a_limit_is_shown_at_once(served):
    client, trainer, given = served.client(), served.trainer(), tinker.ModelInput.from_ints(text(1))
    sampler, create = snapshot(trainer), partial(client.create_lora_training_client, served.model)
    path = trainer.save_weights_for_sampler("limits").result(WAIT).path

    def sample(samples=1, prompt=given, options=(), **params):
        return sampler.sample(prompt, samples, tinker.SamplingParams(**({"max_tokens": 2} | params)), **dict(options))

    for call, message in [
        (partial(create, rank=9), "between 1 and 8"),
        (partial(create, rank=4, optimizer=tinker.DimuonOptimizerConfig()), "'dimuon' is not supported"),
        (partial(client.create_lora_training_client, "other/model"), "not served here"),
        (partial(client.create_sampling_client, base_model="other/model"), "not served here"),
        (partial(client.create_training_client_from_state_with_optimizer, path), "no optimizer state"),
        (partial(trainer.optim_step, tinker.DimuonParams(learning_rate=1)), "only optimizer"),
        (partial(trainer.save_weights_external, "x", age_encryption_recipients=["age1"]), "not supported"),
        (partial(trainer.save_state, "x", ttl_seconds=5), "ttl_seconds"),
        (partial(trainer.save_weights_and_get_sampling_client, kind="inflight"), "not supported"),
        (partial(served.rest().publish_checkpoint_from_tinker_path, path), "not supported"),
        (served.rest().list_sessions, "not supported"),
        (partial(sample, max_tokens=54), "limit of 64"),
        (partial(sample, max_tokens=0), "max_tokens"),
        (partial(sample, 100, max_tokens=40), "3,000 tokens"),
        (partial(sample, 60, max_tokens=40), "service.max_sampled_tokens=2400"),
        (partial(sample, 0), "num_samples"),
        (partial(sample, top_p=0), "top_p"),
        (partial(sample, temperature=-1), "temperature"),
        (partial(sample, temperature=1e-45), "not finite"),
        (partial(sample, stop=[""]), "empty string"),
        (partial(sample, stop=[999]), "id 999"),
        (partial(sample, prompt=tinker.ModelInput.from_ints([10**30])), "no text token"),
        (partial(sample, prompt=tinker.ModelInput.empty()), "empty"),
        (partial(sample, options={"topk_prompt_logprobs": 999}), "between 0 and 256"),
        (partial(sample, options={"prompt_alt_tokens_k": 2}), "not supported"),
    ]:
        with pytest.raises((tinker.APIStatusError, tinker.RequestFailedError), match=message) as refusal:
            call().result(WAIT)
        assert getattr(refusal.value, "status_code", 400) in (400, 404, 413)
    assert len(sample(max_tokens=None, stop=[]).result(WAIT).sequences[0].tokens) == 53


def test_a_retry_is_applied_once_and_a_full_queue_holds_up_no_other_key(served, monkeypatch):
    model, bobs, data = served.raw_model(), served.raw_model(BOB), supervised(0)

    def backward(seq_id, model=model, key=ANN):
        return served.post("forward_backward", key, content=encoded(model, seq_id, data))

    def norm(seq_id, model=model, key=ANN):
        reply = served.post("optim_step", key, json={"model_id": model, "seq_id": seq_id, "adam_params": {}})
        return served.result(reply, key).json()["metrics"]["grad_norm"]

    monkeypatch.setattr("truestep.service.routes._POLL_SECONDS", 0.01)
    with served.held_up():
        replies = [backward(seq_id) for seq_id in (1, 1, 2, 3, 4, 5, 6, 7, 6)]
        assert [reply.status_code for reply in replies] == [200] * 7 + [429, 200]
        assert "service.max_queue" in replies[7].text and served.result(replies[0]).status_code == 408
        assert backward(1, bobs, BOB).status_code == 200
    monkeypatch.setattr("truestep.service.routes._POLL_SECONDS", WAIT)
    assert served.result(replies[-1]).content == served.result(backward(1)).content
    assert norm(8) == norm(8) == pytest.approx(6 * norm(2, bobs, BOB))

    monkeypatch.setattr("truestep.service.tenants._KEPT_RESULTS", 0)
    assert norm(9) == norm(10) == 0
    assert "is not run" in backward(1).text and "is not run" in backward(7).text and norm(11) == 0


def test_samples_leave_room_for_training_and_are_dropped_with_their_session(served):
    model = served.raw_model(EVE)
    session = {"session_id": model.split(":")[0], "sampling_session_seq_id": 0, "base_model": served.model}
    request = served.post("create_sampling_session", EVE, json=session).json()
    request |= {"prompt": {"chunks": [{"type": "encoded_text", "tokens": [9]}]}, "sampling_params": {"max_tokens": 2}}
    with served.held_up():
        replies = [served.post("asample", EVE, json=request | {"seq_id": number}) for number in range(6)]
        replies.append(served.post("forward_backward", EVE, content=encoded(model, 1, supervised(0))))
        assert [reply.status_code for reply in replies] == [200] * 5 + [429, 200]
        served.post(f"sessions/{session['session_id']}/finish", EVE)
    assert all("session ended" in served.result(reply, EVE).json()["error"] for reply in replies[:5])


def test_snapshots_and_adapters_are_freed(served):
    client, scratch = served.connect(BOB), served.state / "snapshots"
    served.tenant(BOB).snapshots.clear()
    trainer, others = client.create_lora_training_client(served.model, 2).result(WAIT), set(scratch.iterdir())
    base, samplers = client.create_sampling_client(base_model=served.model).result(WAIT), []
    for _ in range(4):
        samplers.append(snapshot(trainer))
        draw(samplers[0], text(0))
    with pytest.raises(tinker.NotFoundError, match="keeps the 3"):
        draw(samplers[1], text(0))
    assert draw(base, text(0)) and len(set(scratch.iterdir()) - others) == 3
    client.close("success").result(WAIT)
    with served.held_up():
        assert set(scratch.iterdir()) <= others and trainer.model_id not in served.tenant(BOB).runs
    assert served.post("session_heartbeat", BOB, json={"session_id": trainer.model_id.split(":")[0]}).status_code == 410


def test_only_the_adapters_of_a_silent_client_make_room(monkeypatch):
    now, released = [0], []
    monkeypatch.setattr("truestep.service.tenants.monotonic", lambda: now[0])
    tenant = Tenant(None, ServiceConfig(max_adapters=2), False, lambda _, run: released.append(run))
    silent, alive = tenant.open_session(), tenant.open_session()
    tenant.add_run("a", abandoned := Run(silent))
    tenant.add_run("failed", Run(alive, failed=True))
    tenant.add_run("b", Run(alive))
    with pytest.raises(UserError, match=r"service\.max_adapters"):
        tenant.add_run("c", Run(alive))
    now[0] = 61
    tenant.hear_from(alive)
    tenant.add_run("c", Run(alive))
    assert list(tenant.runs) == ["b", "c"] and released == [abandoned]
