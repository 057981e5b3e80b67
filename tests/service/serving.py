"""A real service on a loopback port, in this process, and what its tests share."""

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import naive
import peft
import tinker
import torch
from safetensors.torch import load_file
from tinker.proto.request_conv import forward_backward_request_to_proto

from truestep.records import Prompt
from truestep.service.operations import Service
from truestep.service.scheduler import Job
from truestep.service.server import bind, server_for
from truestep.service.settings import load_settings
from truestep.service.store import State, tenant_name

# Without an address the client would turn to its vendor's. Nothing listens on this one.
os.environ["TINKER_BASE_URL"] = "http://127.0.0.1:1"
os.environ["TINKER_TELEMETRY"] = "0"

ANN, BOB = "tml-ann", "tml-bob"
WAIT = 120  # seconds, so that a lost request fails its test and hangs nothing


@dataclass
class Served:
    url: str
    model: str
    state: Path
    service: Service
    cleanup: contextlib.ExitStack

    def __post_init__(self):
        self.http = self.cleanup.enter_context(
            httpx.Client(base_url=f"{self.url}/api/v1", timeout=WAIT, trust_env=False)
        )
        self._clients = {}

    def connect(self, key=ANN):
        client = tinker.ServiceClient(base_url=self.url, api_key=key)
        self.cleanup.callback(lambda: client.close("success").result(WAIT))
        return client

    def client(self, key=ANN):
        if key not in self._clients:
            self._clients[key] = self.connect(key)
        return self._clients[key]

    def rest(self, key=ANN):
        return tinker.RestClient(base_url=self.url, api_key=key)

    def trainer(self, key=ANN, rank=4, seed=0, **switches):
        return self.client(key).create_lora_training_client(self.model, rank, seed, **switches).result(WAIT)

    def tenant(self, key=ANN):
        return self.service.tenants[tenant_name(key)]

    def folder(self, path, key=ANN):
        return self.state / "tenants" / tenant_name(key) / path.removeprefix("tinker://").replace(":", "-")

    def saved(self, trainer, name, key=ANN):
        return self.folder(trainer.save_weights_for_sampler(name).result(WAIT).path, key)

    def weights(self, trainer, name, key=ANN):
        return load_file(self.saved(trainer, name, key) / "adapter_model.safetensors")

    def post(self, route, key=ANN, **body):
        return self.http.post(route, headers={"X-API-Key": key}, **body)

    def result(self, reply, key=ANN):
        assert reply.status_code == 200, reply.text
        return self.post("retrieve_future", key, json={"request_id": reply.json()["request_id"]})

    def raw_model(self, key=ANN):
        session = self.post("create_session", key, json={}).json()["session_id"]
        request = {"session_id": session, "model_seq_id": 0, "base_model": self.model}
        reply = self.post("create_model", key, json=request | {"lora_config": {"rank": 4, "seed": 0}})
        return self.result(reply, key).json()["model_id"]

    @contextlib.contextmanager
    def held_up(self):
        """No job runs meanwhile."""
        began, go_on = threading.Event(), threading.Event()
        self.service.scheduler.submit("the test", Job.of(lambda: (began.set(), go_on.wait(WAIT), {})[-1]))
        assert began.wait(WAIT)
        try:
            yield
        finally:
            go_on.set()


@contextlib.contextmanager
def serving(model, state_folder, *overrides, keys=(ANN, BOB), aliases=(), shards=None):
    settings = load_settings(str(model), ["model.device=cpu", *overrides], aliases)
    with contextlib.closing(State(state_folder)) as state, bind("127.0.0.1", 0) as listener:
        state.open_for(settings.recipe.model.path)
        service = Service(settings, list(keys), state, shards)
        server, url = server_for(service), f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with contextlib.ExitStack() as cleanup:
                yield Served(url, str(model), state_folder, service, cleanup)
        finally:
            server.should_exit = True
            thread.join(WAIT)
            service.close()


def text(seed, length=12):
    return torch.randint(5, 260, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def datum(tokens, **inputs):
    return tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), {"target_tokens": tokens[1:]} | inputs)


def supervised(seed, count=3):
    texts = [text(100 * seed + index, 8 + index) for index in range(count)]
    return [datum(tokens, weights=[0.0, 0.0] + [0.1] * (len(tokens) - 3)) for tokens in texts]


def rl_datum(prompt, sequence, advantage):
    """With 0 for the prompt's targets, as many Tinker programs have it."""
    zeros = [0] * (len(prompt) - 1)
    return datum(
        prompt + sequence.tokens,
        target_tokens=zeros + sequence.tokens,
        logprobs=zeros + sequence.logprobs,
        advantages=zeros + [advantage] * len(sequence.tokens),
    )


def draw(sampler, prompt, samples=4, **params):
    settings = tinker.SamplingParams(**({"max_tokens": 6, "seed": 0} | params))
    return sampler.sample(tinker.ModelInput.from_ints(prompt), samples, settings).result(WAIT).sequences


def snapshot(trainer):
    return trainer.save_weights_and_get_sampling_client().result(WAIT)


def step(trainer, data, loss="cross_entropy", **adam):
    output = trainer.forward_backward(data, loss)
    trainer.optim_step(tinker.AdamParams(**({"learning_rate": 1e-2} | adam))).result(WAIT)
    return output.result(WAIT)


def logprobs_of(output):
    return [one["logprobs"].to_torch() for one in output.loss_fn_outputs]


def scored(trainer, data=None):
    return torch.cat(logprobs_of(trainer.forward(data or supervised(9), "cross_entropy").result(WAIT)))


def encoded(model_id, seq_id, data, loss="cross_entropy"):
    batch = tinker.types.ForwardBackwardInput(data=data, loss_fn=loss, loss_fn_config=None)
    request = tinker.types.ForwardBackwardRequest(forward_backward_input=batch, model_id=model_id, seq_id=seq_id)
    return forward_backward_request_to_proto(request).SerializeToString()


def with_peft(model, adapter):
    """The independent reference: the saved adapter, as `peft` alone loads it."""
    return peft.PeftModel.from_pretrained(naive.load(model), adapter, is_trainable=True).eval()


def distributions(module, tokens, temperature=1.0):
    """[N, V]: row n is for the token after tokens[n]."""
    return (naive.logits(module, Prompt(torch.tensor(tokens[:1])), [*tokens[1:], 0]) / temperature).log_softmax(1)


def expected_logprobs(module, one):
    targets = one.loss_fn_inputs["target_tokens"].to_torch()
    rows = distributions(module, one.model_input.to_ints())
    return rows.gather(1, targets.view(len(rows), -1)).view(targets.shape)


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(
        torch.as_tensor(actual).double(), torch.as_tensor(expected).double(), atol=tolerance, rtol=tolerance
    )


def trained(served, key=ANN, rank=4, seed=0, **switches):
    """A trainer whose adapter differs from the base model, and the same as `peft` loads it."""
    trainer = served.trainer(key, rank, seed, **switches)
    step(trainer, supervised(seed))
    return trainer, with_peft(served.model, served.saved(trainer, "trained", key))


def drawn_logprobs(module, prompt, tokens, temperature=1.0, top_k=-1, **_):
    """Of these tokens after the prompt, as they should have been drawn."""
    rows = distributions(module, prompt + tokens[:-1], temperature or 1.0)[len(prompt) - 1 :]
    if (top_k := top_k if temperature else 1) > 0:
        rows = rows.masked_fill(rows < rows.topk(top_k).values[:, -1:], -torch.inf).log_softmax(1)
    return rows[range(len(tokens)), tokens]


def ask(sampler, prompt, samples=2, **params):
    settings = tinker.SamplingParams(**({"max_tokens": 6, "stop": []} | params))
    return sampler.sample(tinker.ModelInput.from_ints(prompt), samples, settings)


def wait_until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def gradient_through(served, trainer, name, key=ANN):
    """By peft's names. With a large eps and no momentum, Adam's step is the gradient."""
    before = served.weights(trainer, f"{name}-before", key)
    trainer.optim_step(tinker.AdamParams(learning_rate=1e6, beta1=0, beta2=0, eps=1e6)).result(WAIT)
    return {name: before[name] - weight for name, weight in served.weights(trainer, f"{name}-after", key).items()}


def assert_is_gradient(found, module, loss, tolerance=2e-4):
    weights = {name.replace(".default", ""): x for name, x in module.named_parameters() if x.requires_grad}
    assert found.keys() == weights.keys()
    for name, expected in zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True):
        assert (found[name] - expected).norm() <= tolerance * expected.norm() + 1e-6, name
