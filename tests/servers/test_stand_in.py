"""Real servers of the oldest and the newest release get the same calls as the stand-in, and must answer alike."""

import re

import httpx
import pytest
import tiny
import toy
import versions
from fake_vllm import GENERATE, Answer, FakeVllm
from vllm_helpers import OWN, UNTRUNCATED, at, started, worst_gap
from vllm_releases import ASCEND, VLLM, needs_install, runnable, source, text_of, vllm_under

pytestmark = [pytest.mark.vllm, needs_install]
OLD = vllm_under(ASCEND[0])
LORA = {"lora": {"rank": 4, "targets": ["q_proj", "down_proj"]}}
SIZES = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
READ = "choices index token_ids logprobs content logprob finish_reason sampling_mask weight_versions version"
READ += " prompt_token_ids prompt_logprobs prompt_token_id_logprobs data id max_model_len weight_version is_sleeping"


def outline(reply):
    """The keys that we read, and the types of their values."""
    if isinstance(reply, dict):
        return {key: outline(value) for key, value in reply.items() if key in READ.split() and value is not None}
    return [outline(item) for item in reply[-1:]] if isinstance(reply, list) else type(reply)


class Mirrored(FakeVllm):
    """Answers as the real server does, and notes where the stand-in would have answered otherwise."""

    def __init__(self, path, real, version):
        super().__init__(path, masks=version != OLD, is_old=version == OLD)
        self.real, self.version, self.differences = real, version, []

    def both(self, route, body):
        is_read = route in ("/health", "/metrics", "/v1/models", "/weight_info", "/is_sleeping")
        real = httpx.request("GET" if is_read else "POST", self.real + route, json=body, timeout=120, trust_env=False)
        try:
            status, reply = 200, super().answer(route, body)
        except Answer as answer:
            status, reply = answer.args[0], {}
        theirs = real.json() if real.content and "json" in real.headers.get("content-type", "") else real.text
        if status != real.status_code or (reply and route != "/metrics" and outline(reply) != outline(theirs)):
            self.differences.append((route, status, outline(reply), real.status_code, outline(theirs)))
        return real.status_code, theirs, reply

    def answer(self, route, body):
        status, theirs, _ = self.both(route, body)
        if status != 200:
            raise Answer(status, str(theirs))
        return theirs or {}


@pytest.fixture(scope="module", params=[OLD, *VLLM])
def mirrored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    path = tiny.save_model(folder / "model", **SIZES)
    model = {} if request.param == OLD else LORA  # with adapters on, 0.23 neither reloads nor scores a prompt
    sections = {"sampler": {"install": runnable(request.param)}, "model": model, "rollout": rollout(request.param)}
    for real in started(path, folder, "--max-logprobs=100", **sections):
        server = Mirrored(path, real.url, request.param)
        yield server
        server.close()


@pytest.fixture
def server(mirrored):
    mirrored.differences.clear()
    yield mirrored
    assert not mirrored.differences, "\n".join(map(str, mirrored.differences))


def rollout(version):
    return {"stop_ids": toy.STOP_IDS} | (UNTRUNCATED if version == OLD else {})


def test_a_teacher_is_answered_alike(server, tmp_path):
    teacher = at(server, path=server.path, top_k=8, timeout=120)
    result = toy.train(server.path, tmp_path, [], algorithm={"name": "distill"}, teacher=teacher, steps=1)
    assert abs(result.metrics[0]["loss"]) < 1e-4  # it is the student


def test_mistakes_are_answered_alike(server):
    def status(parameters, **body):
        sampling = {"max_tokens": 2, "temperature": 1.0, "top_k": 5, "logprobs": 0} | parameters
        return server.both(GENERATE, {"token_ids": [5, 6, 7], "sampling_params": sampling, **body})[0]

    assert status({}, model="unloaded") == 404
    assert status({"prompt_logprobs": 101, "prompt_logprob_start": 0}) == 400
    assert status({"temperature": 0.0}) == status({"top_k": 0}) != 404
    assert status({"no_such_key": 1}, return_token_ids=True) == 200


def test_samples_that_end_early_are_left_out_alike(server):
    sampling = {"n": 8, "seed": 0, "max_tokens": 12, "temperature": 1.0, "top_k": 200, "logprobs": 0}
    body = {"token_ids": [5, 6, 7], "sampling_params": sampling | {"stop_token_ids": toy.STOP_IDS}}
    for reply in server.both(GENERATE, body)[1:]:
        assert (len(reply["choices"]) < 8) == (server.version == OLD)


def assert_new_weights_come_within_a_turn(server, output, monkeypatch, model):
    """On the real server alone. The last row's episodes take turn after turn while the others are trained."""

    def respond(messages, question):
        return "Go on." if question == toy.ROWS[3]["question"] else None

    kept, sampling = versions.keep_weights(monkeypatch), UNTRUNCATED if server.version == OLD else {}
    sections = {"environment": {"respond": respond, "max_turns": 3, "workers": 1}, "data": {"shuffle": False}}
    sections |= {"rollout": sampling | {"prompts_per_step": 1, "samples_per_prompt": 3, "max_new_tokens": 140}}
    sampler = {"name": "vllm", "url": server.real, "max_staleness": 3, "timeout": 120}
    result = toy.train(server.path, output, model=model, sampler=sampler, log={"supports": True}, steps=4, **sections)
    scale = 32 / 4 if model else 1
    gaps, from_older = (versions.gaps(result, server.path, kept, shift, scale=scale) for shift in (0, 1))
    print(gaps.max(), from_older.mean(), versions.switches_in_a_turn(result), worst_gap(result))
    assert versions.switches_in_a_turn(result) and worst_gap(result) < 1e-4
    assert gaps.max() < 1e-4 and from_older.mean() > 0.01


def test_a_new_adapter_comes_within_a_turn(server, tmp_path, monkeypatch):
    if server.version == OLD:
        pytest.skip("that was started without adapters")
    assert_new_weights_come_within_a_turn(server, tmp_path, monkeypatch, {"lora": LORA["lora"] | {"alpha": 32}})


@pytest.mark.parametrize(("model", "colocate"), [(LORA, False), ({}, False), ({}, True)])
def test_training_is_exact_and_answered_alike(server, tmp_path, model, colocate):
    """The adapter is first, while the server has the weights that it started with."""
    if model and server.version == OLD:
        pytest.skip("that has a server of its own, below")
    sections = {
        "model": model,
        "rollout": rollout(server.version),
        "sampler": at(server, colocate=colocate, timeout=120),
    }
    result = toy.train(server.path, tmp_path, eval_rows=toy.ROWS[:2], **sections)
    assert worst_gap(result) < 1e-4
    assert len({len(line["completion_ids"]) for line in toy.samples(result)[:4]}) > 1

    # A server ignores the keys that it lacks. The oldest lacks those for images and for a teacher's special ids.
    known = text_of(source("vllm", server.version), "sampling_params.py", "entrypoints/**/protocol.py")
    sent = {key for route, body in server.calls if route == GENERATE for key in (*body, *body["sampling_params"])}
    unknown = sent - set(re.findall(r"^    (\w+): ", known, re.MULTILINE)) - {"no_such_key"}
    assert unknown <= ({"prompt_logprob_start", "prompt_logprob_token_ids"} if server.version == OLD else set())


def test_new_weights_come_within_a_turn(server, tmp_path, monkeypatch):
    """Last, as the stand-in does not get these weights."""
    assert_new_weights_come_within_a_turn(server, tmp_path, monkeypatch, {})


def test_the_oldest_adapts_the_head_without_a_flag_on_a_colocated_server(tmp_path):
    sampler = OWN | {"install": runnable(OLD), "colocate": True, "timeout": 300}
    model = {"lora": {"rank": 4, "targets": ["q_proj", "lm_head"]}}
    path = tiny.save_model(tmp_path / "model", **SIZES)
    assert worst_gap(toy.train(path, tmp_path / "run", model=model, rollout=rollout(OLD), sampler=sampler)) < 1e-4
