"""Sampling through vLLM: on a stand-in, and on a real server that the service starts."""

import io

import naive
import pytest
import tinker
import tiny
from fake_vllm import GENERATE, Answer
from PIL import Image
from serving import (
    ANN,
    BOB,
    WAIT,
    ask,
    assert_close,
    drawn_logprobs,
    rl_datum,
    serving,
    snapshot,
    step,
    supervised,
    text,
    trained,
    wait_until,
)
from vllm_releases import INSTALL, needs_install

PROMPT = text(0, 7)

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


def assert_tenants_sample_exactly(served, **params):
    made = [trained(served, ANN, 2, 1), trained(served, BOB, 8, 2, train_mlp=False)]
    samplers = [snapshot(trainer) for trainer, _ in made]
    samplers.append(served.client().create_sampling_client(base_model=served.model).result(WAIT))
    with served.held_up():  # so neither the built-in sampler nor the engine has a part in it
        groups = [future.result(WAIT).sequences for future in [ask(one, PROMPT, 9, **params) for one in samplers]]
    for group, module in zip(groups, [*(module for _, module in made), naive.load(served.model)], strict=True):
        for one in group[::4]:
            assert_close(one.logprobs, drawn_logprobs(module, PROMPT, one.tokens, **params), 1e-4)
    data = [rl_datum(PROMPT, one, 1.0) for one in groups[0]]
    metrics = made[0][0].forward_backward(data, "ppo").result(WAIT).metrics
    assert metrics["replayed_share:mean"] == 1 and metrics["logp_diff_abs_max:max"] < 1e-4
    return samplers, made[0][1]


def test_tenants_sample_on_a_server_which_may_restart_and_leave_it_as_they_found_it(tiny_llama, tmp_path, serve):
    server, short = serve(tiny_llama, masks=False), {"samples": 1, "max_tokens": 2}
    overrides = ["sampler.name=vllm", f"sampler.url={server.url}", "service.max_rank=8"]
    with serving(tiny_llama, tmp_path, *overrides) as served:
        (sampler, bobs, _), module = assert_tenants_sample_exactly(served, temperature=0.8, max_tokens=2)
        assert len(server.adapters) == 2
        server.restart()
        (one,) = ask(sampler, PROMPT, **short).result(WAIT).sequences
        assert_close(one.logprobs, drawn_logprobs(module, PROMPT, one.tokens))

        asked = len(server.samples_asked())
        for params in ({"top_k": 3}, {"temperature": 3}):  # the built-in sampler does what this server cannot
            (one,) = ask(sampler, PROMPT, **short, **params).result(WAIT).sequences
            assert_close(one.logprobs, drawn_logprobs(module, PROMPT, one.tokens, **params))
        assert len(server.samples_asked()) == asked
        served.client().close("success").result(WAIT)
        wait_until(lambda: not server.adapters and len(list(tmp_path.glob("vllm/weights/*"))) == 1)

        def refuse_to_load(route, _):
            if route == "/v1/load_lora_adapter":
                server.before = before
                raise Answer(400, "busy")

        before, server.before = server.before, refuse_to_load
        with pytest.raises(tinker.RequestFailedError):  # the restart has made it forget
            ask(bobs, PROMPT, **short).result(WAIT)
        assert ask(bobs, PROMPT, **short).result(WAIT).sequences

        def refuse(route, _):
            if route == GENERATE:
                raise Answer(400, "in /a/private/place")

        server.before = refuse
        with pytest.raises(tinker.RequestFailedError, match="Its log has the details"):
            ask(bobs, PROMPT).result(WAIT)
    assert not list(tmp_path.glob("vllm/weights/*"))


def test_a_stored_adapter_of_a_rank_above_a_lowered_limit_is_refused(tiny_llama, tmp_path, serve):
    with serving(tiny_llama, tmp_path) as served:
        path = trained(served, ANN, 8, 1)[0].save_weights_for_sampler("wide").result(WAIT).path
    overrides = ["sampler.name=vllm", f"sampler.url={serve(tiny_llama, masks=False).url}", "service.max_rank=4"]
    with serving(tiny_llama, tmp_path, *overrides) as served:
        sampler = served.client().create_sampling_client(model_path=path).result(WAIT)
        with pytest.raises(tinker.RequestFailedError, match=r"Start the service with service\.max_rank=8"):
            ask(sampler, PROMPT, 1, max_tokens=2).result(WAIT)


def test_an_adapter_on_the_head_is_kept_from_a_server_that_would_drop_it(tiny_llama, tmp_path, serve, caplog):
    server = serve(tiny_llama, drops=["lm_head"])
    with serving(
        tiny_llama, tmp_path, "sampler.name=vllm", f"sampler.url={server.url}", "service.max_rank=4"
    ) as served:
        for on_head in (True, False):
            (trainer, module), asked = trained(served, train_unembed=on_head), len(server.samples_asked())
            (one,) = ask(snapshot(trainer), PROMPT, 1, max_tokens=2).result(WAIT).sequences
            assert_close(one.logprobs, drawn_logprobs(module, PROMPT, one.tokens))
            assert len(server.samples_asked()) - asked == (not on_head)
    assert "train_unembed=False" in caplog.text


@pytest.mark.vllm
@pytest.mark.real_model  # for the time that its server takes to start
@needs_install
def test_tenants_sample_and_replay_on_a_real_server(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # so that it starts sooner
    model = tiny.save_model(
        tmp_path / "model", hidden_size=64, head_dim=32, intermediate_size=64, initializer_range=0.1
    )
    overrides = ["sampler.name=vllm", f"sampler.install={INSTALL}", "service.max_rank=8"]
    words = "sampler.args=[--return-sampling-mask, --max-num-seqs=32]"
    with serving(model, tmp_path / "state", *overrides, words, "service.max_sequence_tokens=256") as served:
        assert_tenants_sample_exactly(served, temperature=0.8, top_k=7)


@pytest.mark.vllm
@pytest.mark.real_model
@needs_install
def test_an_image_is_sampled_from_on_a_real_server_and_replayed(tmp_path):
    overrides = ["sampler.name=vllm", f"sampler.install={INSTALL}", "sampler.args=[--max-num-seqs=32]"]
    overrides += [
        "service.max_rank=8",
        "service.max_sequence_tokens=256",
        "model.processor_kwargs.do_image_splitting=false",
    ]
    with serving("HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path, *overrides) as served:
        step(trainer := served.trainer(train_unembed=False), supervised(0), learning_rate=1e-3)
        tokenizer, file = trainer.get_tokenizer(), io.BytesIO()
        Image.new("RGB", (90, 60), "red").save(file, "PNG")
        before, after = map(
            tokenizer.encode, ["<|im_start|>User:", "Which colour is it?<end_of_utterance>\nAssistant:"]
        )
        image = tinker.types.ImageChunk(data=file.getvalue(), format="png", expected_tokens=67)
        prompt = tinker.ModelInput.from_ints(before).append(image).append(tinker.types.EncodedTextChunk(tokens=after))
        params = tinker.SamplingParams(max_tokens=6, temperature=0.3, seed=0)
        sampler = snapshot(trainer)
        with served.held_up():
            (one,) = sampler.sample(prompt, 1, params).result(WAIT).sequences
        inputs = {"target_tokens": one.tokens, "logprobs": one.logprobs, "advantages": [1.0] * len(one.tokens)}
        whole = prompt.append(tinker.types.EncodedTextChunk(tokens=one.tokens[:-1]))
        datum = tinker.Datum(whole, {name: [0] * (prompt.length - 1) + values for name, values in inputs.items()})
        metrics = trainer.forward_backward([datum], "ppo").result(WAIT).metrics
    assert "red" in tokenizer.decode(one.tokens).lower()
    assert metrics["replayed_share:mean"] == 1 and metrics["logp_diff_abs_max:max"] < 2e-3
