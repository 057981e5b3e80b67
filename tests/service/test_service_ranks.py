"""The service on the sharded engines, against `peft` on one device."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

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


def with_ranks(model, state, overrides, check):
    settings = load_settings(model, ["model.device=cpu", *overrides])
    ranks = join_ranks(settings.recipe)
    shards = Shards(settings, ranks)
    if not ranks.is_main:
        return shards.follow()
    with serving(model, state, *overrides, shards=shards) as served:
        check(served)
    shards.release()


def truncated(served):
    assert_tenants_train_exactly(served, temperature=0.8, top_k=7)


def without_a_whole_model(served):
    assert_tenants_train_exactly(served, temperature=0.8)
    trainer, module = trained(served, seed=3)
    base = served.client().create_sampling_client(base_model=served.model).result(WAIT)
    for sampler, its in [(snapshot(trainer), module), (base, naive.load(served.model))]:
        scores = sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result(WAIT)
        assert_close(scores[1:], expected_logprobs(its, datum(PROMPT)))
    with pytest.raises(tinker.BadRequestError, match="--return-sampling-mask"):
        ask(base, PROMPT, top_k=3).result(WAIT)


@pytest.mark.parametrize("split", ["tensor_parallel", "pipeline_parallel"])
def test_megatron_trains_each_tenants_adapter(model, tmp_path, split):
    overrides = ["engine.name=megatron", f"engine.{split}=2", "service.max_rank=8"]
    forked.on_ranks(2, with_ranks, model, tmp_path, overrides, truncated)


def test_beside_vllm_the_ranks_score_prompts(model, tmp_path, serve):
    overrides = ["engine.tensor_parallel=2", "service.max_rank=8"]
    overrides += ["sampler.name=vllm", f"sampler.url={serve(model, masks=False).url}"]
    forked.on_ranks(2, with_ranks, model, tmp_path, overrides, without_a_whole_model)


def test_the_command_starts_its_ranks_and_a_signal_ends_them(model, tmp_path):
    words = ["serve", model, "--state", str(tmp_path), "--port", "0", "model.device=cpu", "engine.data_parallel=2"]
    environment = os.environ | {"TRUESTEP_API_KEYS": f"{ANN},{BOB}"}
    command = [sys.executable, "-m", "truestep", *words, "service.max_rank=8"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            with contextlib.ExitStack() as cleanup:
                truncated(Served(process.stdout.readline().split()[-1], model, Path(tmp_path), None, cleanup))
            process.send_signal(signal.SIGTERM)
            assert process.wait(WAIT) == 0
        finally:
            process.kill()
