"""The bundled laptop recipes on pretrained models. `make test-real` runs these, in about half an hour on 2 cores."""

import math
import subprocess
import sys

import pytest
import toy

import truestep

pytestmark = pytest.mark.real_model


def assert_exact(lines):
    for line in lines[1:]:
        assert line["importance_ratio_mean"] == pytest.approx(1, abs=1e-5)
        assert line["logp_diff_abs_mean"] < 2e-5 and line["logp_diff_abs_max"] < 5e-4


@pytest.mark.parametrize(
    ("recipe", "overrides", "gain"),
    [
        *(("quickstart", [f"seed={seed}"], 0.2) for seed in range(3)),
        ("quickstart", ["model.lora.rank=32", "optimizer.lr=1e-4"], 0.2),
        ("distill-quickstart", [], 0.25),
        ("agent-quickstart", [], 0.3),
    ],
)
def test_held_out_accuracy_rises(tmp_path, recipe, overrides, gain):
    lines = truestep.train(recipe, [*overrides, f"output={tmp_path}", "model.dtype=fp32"]).metrics
    assert lines[-1]["eval_reward_mean"] - lines[0]["eval_reward_mean"] >= gain
    assert_exact(lines)


def test_the_held_out_divergence_on_pictures_falls(tmp_path):
    lines = truestep.train("distill-vision-quickstart", [f"output={tmp_path}", "model.dtype=fp32"]).metrics
    error = math.hypot(lines[0]["eval_divergence_stderr"], lines[-1]["eval_divergence_stderr"])
    assert lines[0]["eval_divergence"] - lines[-1]["eval_divergence"] > 3 * error
    assert_exact(lines)


def test_the_command_gives_the_same_samples_and_gap_on_sharded_engines(tmp_path):
    def first_completions(name, *engine):
        settings = ["steps=3", "data.eval=null", "model.dtype=fp32", "optimizer.schedule=constant"]
        command = [sys.executable, "-m", "truestep", "train", "quickstart", f"output={tmp_path / name}"]
        subprocess.run([*command, *settings, *engine], check=True)
        assert_exact([{}, *(lines := toy.lines(tmp_path / name / "metrics.jsonl"))])
        print(name, [(line["logp_diff_abs_mean"], line["logp_diff_abs_max"]) for line in lines])
        return [line["completion_ids"] for line in toy.lines(tmp_path / name / "samples/step-000001.jsonl")]

    alone = first_completions("one", "engine.data_parallel=1")
    for engine in (["engine.data_parallel=2"], ["engine.name=megatron", "engine.pipeline_parallel=2"]):
        same = [a == b for a, b in zip(alone, first_completions(engine[0].partition("=")[2], *engine), strict=True)]
        print(sum(same), "of", len(same), "completions are the same")
        assert sum(same) >= 0.9 * len(same)
