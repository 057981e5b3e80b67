"""Whole runs through a fake server: every way that weights travel, colocation, overlap, and several ranks."""

import contextlib
from itertools import groupby

import forked
import naive
import pytest
import tiny
import tiny_vision
import torch
import toy
from fake_vllm import GENERATE, Answer
from nf4 import rounded
from vllm_helpers import at, broadcast_to, worst_gap

import truestep
from truestep.engines.torch.engine import TorchEngine
from truestep.recipes.load import load_recipe
from truestep.samplers.vllm import weights
from truestep.training import assembly
from truestep.training.checks.settings import check_servers_see_weights

LORA = {"lora": {"rank": 4, "targets": ["q_proj", "down_proj", "lm_head"]}}


@pytest.mark.parametrize(("family", "model"), [("qwen2", {}), ("qwen3_moe", {}), ("llama", LORA)])
def test_a_run_stays_exact_over_large_updates_and_leaves_no_copies(serve, tmp_path, monkeypatch, family, model):
    monkeypatch.setattr(weights, "_BYTES_AT_ONCE", 10_000)
    path, copies = tiny.save_model(tmp_path / "model", family), []
    server = serve(path)
    server.before = lambda route, _: route == GENERATE and copies.append(len(list(tmp_path.glob("shared/*/*"))))
    sampler = at(server, folder=str(tmp_path / "shared"))
    result = toy.train(path, tmp_path / "run", model=model, sampler=sampler, steps=3, eval_rows=toy.ROWS[:2])
    assert worst_gap(result) < 1e-4
    assert all(line["grad_norm"] > 0 for line in result.metrics[1:])
    assert max(copies) == 1
    assert not any((tmp_path / "shared").iterdir()) and not server.adapters


@pytest.mark.parametrize(("family", "model"), [("qwen2_5_vl", {}), ("idefics3", {"freeze_vision": True})])
def test_images_reach_the_server_with_one_placeholder_each(serve, tmp_path, family, model):
    path = tiny_vision.save_vision_model(tmp_path / "model", family)
    pictures = [tiny_vision.picture(40, 24), tiny_vision.picture(32, 32, seed=1)]
    rows = [{"question": "Which?", "images": pictures}, {"question": "No image."}]
    result = toy.train(path, tmp_path / "run", rows=rows, model=model, sampler=at(serve(path)))
    assert worst_gap(result) < 1e-4


def test_sft_sends_its_weights_for_evaluations_alone(serve, tiny_llama, tmp_path):
    server, reloads = serve(tiny_llama), []
    server.before = lambda route, _: route == "/collective_rpc" and reloads.append(route)
    sft = {"algorithm": {"name": "sft"}, "eval_rows": toy.ROWS[:2], "steps": 5}
    served = toy.train(tiny_llama, tmp_path / "served", sampler=at(server), **sft)
    local = toy.train(tiny_llama, tmp_path / "local", **sft)
    first, last, expected = (
        [line["completion_ids"] for line in toy.lines(run.path / f"samples/eval-{step:06}.jsonl")]
        for run, step in ((served, 0), (served, 5), (local, 5))
    )
    assert first != last == expected and len(reloads) == 2


def test_supports_that_were_not_asked_for_are_not_reported(serve, tiny_llama, tmp_path):
    sampler = at(serve(tiny_llama, masks=False))
    result = toy.train(tiny_llama, tmp_path, rollout={"replay": False}, sampler=sampler, steps=1)
    assert not [name for name in result.metrics[0] if name.startswith("support_")]


def test_an_own_loop_needs_a_folder_that_a_server_on_another_machine_sees():
    def recipe(**keys):
        return load_recipe({"sampler": {"name": "vllm", "url": "http://node1.invalid:8000", **keys}})

    with pytest.raises(truestep.UserError, match=r"node1\.invalid.*sampler\.folder"):
        check_servers_see_weights(recipe())
    for keys in ({"folder": "shared"}, {"transfer": "broadcast"}):
        check_servers_see_weights(recipe(**keys))


def test_a_server_that_expands_images_differently_is_named(serve, build, tmp_path):
    path = tiny_vision.save_vision_model(tmp_path, "idefics3")
    parts = build(path, sampler=at(serve(path, masks=False, processor_kwargs={"do_image_splitting": True})))
    with pytest.raises(truestep.UserError, match=r"expands images differently.*--mm-processor-kwargs"):
        naive.sample(parts, [{"question": "Which?", "image": tiny_vision.picture(32, 32)}], max_new_tokens=2)


def test_evaluation_leaves_a_servers_weights_alone(serve, tiny_llama, tmp_path):
    server = serve(tiny_llama, masks=False, raw=True)
    scores = [
        truestep.evaluate(
            toy.recipe(tiny_llama, tmp_path, sampler=sampler), rewards=toy.low_ids, eval_rows=toy.ROWS[:3]
        )
        for sampler in (at(server), {})
    ]
    assert scores[0]["eval_reward_mean"] == scores[1]["eval_reward_mean"]
    assert "/collective_rpc" not in server.routes()


def test_a_broadcast_forms_one_group_and_forms_it_again_after_a_restart(
    serve, build, tiny_llama, tmp_path, monkeypatch
):
    servers = [serve(tiny_llama), serve(tiny_llama)]
    groups = broadcast_to(monkeypatch, servers)
    monkeypatch.setattr(weights, "_BYTES_AT_ONCE", 50_000)
    parts = build(tiny_llama, rollout={"top_k": 20, "max_new_tokens": 4}, sampler=at(*servers, transfer="broadcast"))
    other = naive.load(tiny.save_model(tmp_path, seed=1))
    parts.model.module.load_state_dict(other.state_dict())
    servers[0].calls.clear()
    parts.sampler.load_weights(parts.engine.weights(), 1)
    order = [route.partition("?")[0] for route, _ in groupby(servers[0].routes()) if route != "/weight_info"]
    update = "/start_weight_update /update_weights /finish_weight_update"
    assert " ".join(order) == f"/pause /update_weight_version {update} /update_weight_version /resume"
    assert (groups, [server.group["rank_offset"] for server in servers]) == ([5], [1, 3])

    servers[1].restart()
    parts.sampler.load_weights(parts.engine.weights(), 2)
    for rollout in naive.flat(naive.sample(parts, ["hi", "ho"])):
        assert torch.allclose(rollout.logprobs, naive.logprobs(other, rollout), atol=1e-4)
    assert groups == [5, "destroyed", 5]


@pytest.mark.parametrize(
    ("model", "loading", "level"),
    [({}, "/collective_rpc /update_weight_version", 2), (LORA, "/v1/load_lora_adapter", 1)],
)
def test_colocated_servers_are_awake_only_while_the_engine_is_offloaded(
    serve, tiny_llama, tmp_path, monkeypatch, model, loading, level
):
    server, offloaded = serve(tiny_llama), TorchEngine.offloaded

    @contextlib.contextmanager
    def noted(engine):
        with offloaded(engine):
            server.calls.append(("park", None))
            yield
            assert server.asleep
        server.calls.append(("unpark", None))

    monkeypatch.setattr(TorchEngine, "offloaded", noted)
    sampler = {"name": "vllm", "colocate": True, "install": server.program(tmp_path / "venv")}
    assert worst_gap(toy.train(tiny_llama, tmp_path / "run", model=model, sampler=sampler)) < 1e-4
    routes = " ".join(route for route in server.routes() if route not in ("/v1/models", "/v1/unload_lora_adapter"))
    step = (
        f"park /wake_up?tags=weights {loading} /wake_up?tags=kv_cache {GENERATE} {GENERATE} /sleep?level={level} unpark"
    )
    assert routes.startswith("park /started") and routes.endswith(f"{step} {step}")


def test_a_critic_leaves_the_device_to_colocated_servers_too(serve, tiny_llama, tmp_path, monkeypatch):
    server, offloaded, away, seen = serve(tiny_llama), TorchEngine.offloaded, [], set()

    @contextlib.contextmanager
    def noted(engine):
        away.append(engine)
        with offloaded(engine):
            yield
        away.remove(engine)

    monkeypatch.setattr(TorchEngine, "offloaded", noted)
    server.before = lambda route, _: route == GENERATE and seen.add(len(set(away)))
    sampler = {"name": "vllm", "colocate": True, "install": server.program(tmp_path / "venv")}
    assert worst_gap(toy.train(tiny_llama, tmp_path / "run", algorithm={"name": "ppo"}, sampler=sampler)) < 1e-4
    assert seen == {2}


def test_servers_start_on_the_weights_that_a_4_bit_base_is_rounded_to(serve, tiny_llama, tmp_path):
    rounded(tiny_llama).save_pretrained(plain := tiny.save_model(tmp_path / "plain"))
    server, started_on = serve(plain), {}
    written = tmp_path / "run/vllm/served"
    server.before = lambda route, body: route == "/started" and started_on.update(toy.weights(written), words=str(body))
    sampler = {"name": "vllm", "install": server.program(tmp_path / "venv")}
    model = {"quantize": "nf4", "lora": {"rank": 4, "alpha": 2, "rslora": True}}
    assert worst_gap(toy.train(tiny_llama, tmp_path / "run", model=model, sampler=sampler)) < 1e-4
    assert str(written) in started_on.pop("words") and not written.exists()
    torch.testing.assert_close(started_on, toy.weights(plain))


@pytest.mark.parametrize("asleep", [set(), {"kv_cache"}])
def test_a_colocated_server_of_the_users_sleeps_before_any_weights_are_loaded(
    serve, build, tiny_llama, monkeypatch, asleep
):
    server, load, found = serve(tiny_llama, masks=False), assembly.load_trainable, []
    server.asleep = asleep
    monkeypatch.setattr(assembly, "load_trainable", lambda *given: found.append(set(server.asleep)) or load(*given))
    build(tiny_llama, sampler=at(server, colocate=True))
    assert found == [{"weights", "kv_cache"}]


def train_each(path, runs):
    return [toy.train(path, output, **sections) for output, sections in runs]


@pytest.mark.ranks
def test_two_ranks_share_the_servers_and_recover_together(serve, tiny_llama, tmp_path):
    servers, own, teacher = (
        [serve(tiny_llama), serve(tiny_llama)],
        serve(tiny_llama),
        tiny.save_model(tmp_path / "t", seed=1),
    )

    def crash_once(route, _):
        if route == GENERATE and len(servers[1].samples_asked()) == 3:
            servers[1].before = lambda *_: None
            servers[1].restart()
            raise Answer

    servers[1].before = crash_once
    colocated = {"name": "vllm", "colocate": True, "install": own.program(tmp_path / "venv")}
    distilled = {"algorithm": {"name": "distill"}, "teacher": {"path": teacher} | at(serve(teacher)), "model": LORA}
    runs = {"url": {"sampler": at(*servers)}, "own": {"sampler": colocated, **distilled}}
    runs["ahead"] = {"sampler": at(*servers, max_staleness=1)}
    runs["megatron"] = {"sampler": at(*servers), "engine": {"name": "megatron", "tensor_parallel": 2}}
    settings = {"engine": {"data_parallel": 2}, "optimizer": {"lr": 1e-3, "eps": 1e-4}}
    results, _ = forked.on_ranks(2, train_each, tiny_llama, [(tmp_path / n, settings | run) for n, run in runs.items()])
    assert max(map(worst_gap, results)) < 1e-4
    assert len(own.starts) == 1 and len(servers[1].samples_asked()) > 3
    alone = toy.train(tiny_llama, tmp_path / "alone", sampler=at(servers[0]), optimizer=settings["optimizer"])
    assert [s["completion_ids"] for s in toy.samples(results[0], 2)] == [
        s["completion_ids"] for s in toy.samples(alone, 2)
    ]
