"""The service's released routes, settings, metrics and stored keys. Additions pass; removals and renames do not."""

import json
from pathlib import Path

import pytest
import tinker
from serving import WAIT, draw, rl_datum, serving, snapshot, step, text

from truestep.service.settings import load_settings

STORED = Path(__file__).parents[1] / "stored"
BASE, KEY = STORED / "format-1/base", "tml-stored"
CHECKPOINT = "training_runs/RUN/checkpoints/weights/NAME"
ROUTES = {
    "GET": f"""healthz get_server_capabilities samplers/ID checkpoints training_runs/RUN/checkpoints
        {CHECKPOINT}/adapter_config.json {CHECKPOINT}/adapter_model.safetensors
        training_runs/RUN training_runs {CHECKPOINT}/external_weights_urls {CHECKPOINT}/archive
        links/ID/RUN/weights/NAME/FILE""",  # later
    "POST": """client/config client/dynamic_config telemetry create_session session_heartbeat sessions/ID/finish
        create_model load_weights get_info forward_backward optim_step save_weights save_weights_for_sampler
        create_sampling_session asample retrieve_future weights_info
        save_weights_external""",  # later
    "PUT": f"{CHECKPOINT}/ttl",  # later
    "DELETE": f"{CHECKPOINT} training_runs/RUN/checkpoints/NAME",
}
DEFAULTS = {
    "max_request_megabytes": 64,
    "max_request_tokens": 2097152,
    "max_sampled_tokens": 131072,
    "max_sequence_tokens": 32768,
    "max_rank": 128,
    "max_queue": 256,
    "max_adapters": 16,
    "max_snapshots": 64,
    "replay_megabytes": 1024,
    "adapters_on_device": 8,
    "idle_seconds": 60,
    "session_minutes": 60,
}
RECIPE_KEYS = """model.device=cpu model.dtype=bf16 model.trust_remote_code=true model.lora.alpha=8 rollout.replay=false
    engine.tokens_per_pass=64 engine.gradient_checkpointing=true sampler.max_rows=2 model.compile=false"""
LATER = """service.batch_seeded=true model.processor_kwargs.max_pixels=64 cluster.timeout_minutes=5
    engine.data_parallel=2 engine.tensor_parallel=2 engine.context_parallel=2 engine.expert_parallel=2
    engine.offload=true engine.name=megatron
    engine.pipeline_parallel=2 engine.sequence_parallel=true engine.options.apply_rope_fusion=true teacher.path=c/d
    teacher.revision=main teacher.device=cpu teacher.dtype=bf16 teacher.quantize=nf4 teacher.compile=false
    teacher.trust_remote_code=true teacher.processor_kwargs.max_pixels=64 sampler.name=vllm sampler.devices=[0,1]
    sampler.tensor_parallel=2 sampler.memory_share=0.5 sampler.install=a sampler.args=[--a] sampler.timeout=9
    sampler.folder=a"""
METRICS = """loss:sum replayed_share:mean importance_ratio_mean:mean logp_diff_mean:mean logp_diff_abs_mean:mean
    logp_diff_abs_max:max logp_diff_tokens:sum"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(BASE, tmp_path_factory.mktemp("released") / "state", keys=[KEY]) as running:
        yield running


def test_routes_keep_their_paths(served):
    def answer(method, route):
        return served.http.request(method, route, headers={"X-API-Key": KEY}).text

    for method, routes in ROUTES.items():
        no_such_route = answer(method, "nowhere").partition("nowhere")[2]
        assert "not supported" in no_such_route
        assert [route for route in routes.split() if no_such_route in answer(method, route)] == []


def test_settings_keep_their_keys_and_defaults():
    assert load_settings("a/b").service.model_dump(include=set(DEFAULTS)) == DEFAULTS
    changed = load_settings("a/b", [f"service.{key}=3" for key in DEFAULTS]).service
    assert changed.model_dump(include=set(DEFAULTS)) == dict.fromkeys(DEFAULTS, 3)
    default = load_settings("a/b").recipe
    assert [word for word in RECIPE_KEYS.split() if load_settings("a/b", [word]).recipe == default] == []
    before = default
    for count in range(2, len(later := LATER.split()) + 1):
        assert before != (before := load_settings("a/b", later[:count]).recipe), later[count - 1]
    assert load_settings("a/b", later).service.batch_seeded and not load_settings("a/b").service.batch_seeded


def test_losses_and_metrics_keep_their_names(served):
    trainer, prompt = served.trainer(KEY), text(0)
    data = [rl_datum(prompt, sequence, 1.0) for sequence in draw(snapshot(trainer), prompt, 1)]
    for loss in ("importance_sampling", "ppo", "cispo", "dro"):
        assert set(METRICS.split()) <= trainer.forward_backward(data, loss).result(WAIT).metrics.keys()
    later = {name.partition(":")[0] for name in METRICS.split()[1:]}
    assert {"grad_norm", *later} <= trainer.optim_step(tinker.AdamParams()).result(WAIT).metrics.keys()


def test_saving_writes_every_file_and_key_of_the_stored_state_folder(served):
    def keys(value):
        return [key for name, item in value.items() for key in (name, *keys(item))] if isinstance(value, dict) else []

    def layout(state, run):
        found = {f"service.json: {key}" for key in keys(json.loads((state / "service.json").read_text()))}
        for file in run.rglob("*"):
            is_ours = file.suffix == ".json" and file.name != "adapter_config.json"
            name = str(file.relative_to(run))
            found |= {name, *(f"{name}: {key}" for key in (keys(json.loads(file.read_text())) if is_ours else []))}
        return found | {str(run.parent.relative_to(state))}

    trainer, prompt = served.trainer(KEY, rank=1), text(0)
    step(trainer, [rl_datum(prompt, sequence, 1.0) for sequence in draw(snapshot(trainer), prompt, 1)], "ppo")
    trainer.save_weights_for_sampler("step-2").result(WAIT)
    path = trainer.save_state("step-2", user_metadata={"step": "2"}).result(WAIT).path
    (stored,) = STORED.glob("service-1/state/tenants/*/*")
    released = layout(STORED / "service-1/state", stored)
    assert "weights/step-2/truestep-checkpoint.json: unembedding" in released
    assert released - layout(served.state, served.folder(path, KEY).parents[1]) == set()
