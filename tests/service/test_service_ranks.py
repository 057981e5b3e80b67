"""The service on the sharded engines, against `peft` on one device."""

import contextlib
import os
import signal
import subprocess
import sys

import forked
import naive
import pytest
import tinker
import tiny
import torch
from serving import (
    ANN,
    BOB,
    WAIT,
    Served,
    ask,
    assert_close,
    assert_is_gradient,
    datum,
    drawn_logprobs,
    expected_logprobs,
    gradient_through,
    logprobs_of,
    rl_datum,
    serving,
    snapshot,
    supervised,
    text,
    trained,
)

from truestep.launch.group import join_ranks
from truestep.service.settings import load_settings
from truestep.service.shards import Shards

PROMPT = text(0, 7)

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "qwen2")


def assert_tenants_train_exactly(served, **params):
    """Their requests take turns, and one that fails comes between."""
    made = {ANN: trained(served, ANN, 2, 1), BOB: trained(served, BOB, 8, 2, train_mlp=False, train_unembed=False)}
    losses = dict.fromkeys(made, 0)
    for key, (trainer, module) in made.items():
        group = ask(snapshot(trainer), PROMPT, 3, max_tokens=3, **params).result(WAIT).sequences
        data = [rl_datum(PROMPT, one, number - 0.5) for number, one in enumerate(group)]
        metrics = trainer.forward_backward(data, "importance_sampling").result(WAIT).metrics
        assert metrics["replayed_share:mean"] == 1 and metrics["logp_diff_abs_max:max"] < 2e-5
        losses[key] -= sum(
            (n - 0.5) * drawn_logprobs(module, PROMPT, x.tokens, **params).sum() for n, x in enumerate(group)
        )
    with pytest.raises(tinker.RequestFailedError, match="not finite"):
        trainer.forward_backward([datum(text(1), weights=[3e38] * 11)], "cross_entropy").result(WAIT)
    for key, (trainer, module) in made.items():
        data = [*supervised(5), datum(text(6), target_tokens=torch.full((11, 2), 260), weights=torch.ones(11, 2) / 9)]
        expected = [expected_logprobs(module, one) for one in data]
        output = trainer.forward_backward(data, "cross_entropy").result(WAIT)
        for one, found, its in zip(data, logprobs_of(output), expected, strict=True):
            assert_close(found, its)
            losses[key] -= (one.loss_fn_inputs["weights"].to_torch() * its).sum()
        assert_is_gradient(gradient_through(served, trainer, "step", key), module, losses[key])


def with_ranks(model, state, overrides):
    settings = load_settings(model, ["model.device=cpu", *overrides])
    ranks, stops = join_ranks(settings.recipe), []
    shards = Shards(settings, ranks)
    if not ranks.is_main:
        return shards.follow()
    with serving(model, state, *overrides, shards=shards) as served:
        assert_tenants_train_exactly(served, temperature=0.8, top_k=7)
        shards.release()
        shards.on_failure, shards._shared = lambda: stops.append(shards.failure), lambda _: torch.empty(2**50)
        with pytest.raises(tinker.RequestFailedError, match="Its log has the details"):
            served.trainer().forward(supervised(0), "cross_entropy").result(WAIT)
    assert "lower service.max_sequence_tokens" in str(*stops)


def without_a_whole_model(served):
    assert_tenants_train_exactly(served, temperature=0.8)
    trainer, module = trained(served, seed=3)
    base = served.client().create_sampling_client(base_model=served.model).result(WAIT)
    for sampler, its in [(snapshot(trainer), module), (base, naive.load(served.model))]:
        scores = sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result(WAIT)
        assert_close(scores[1:], expected_logprobs(its, datum(PROMPT)))
    with pytest.raises(tinker.BadRequestError, match="--return-sampling-mask"):
        ask(base, PROMPT, top_k=3).result(WAIT)


def test_megatron_trains_each_tenants_adapter_and_its_failure_stops_the_service(model, tmp_path):
    overrides = ["engine.name=megatron", "engine.tensor_parallel=2", "service.max_rank=8"]
    forked.on_ranks(2, with_ranks, model, tmp_path, overrides)


def test_the_command_starts_ranks_beside_vllm_and_a_signal_ends_them(model, tmp_path, serve):
    words = ["serve", model, "--state", str(tmp_path), "--port", "0", "model.device=cpu", "engine.data_parallel=2"]
    words += ["service.max_rank=8", "sampler.name=vllm", f"sampler.url={serve(model, masks=False).url}"]
    command, environment = (
        [sys.executable, "-m", "truestep", *words],
        os.environ | {"TRUESTEP_API_KEYS": f"{ANN},{BOB}"},
    )
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            with contextlib.ExitStack() as cleanup:
                without_a_whole_model(Served(process.stdout.readline().split()[-1], model, tmp_path, None, cleanup))
            process.send_signal(signal.SIGTERM)
            assert process.wait(WAIT) == 0
        finally:
            process.kill()
