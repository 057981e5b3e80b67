"""The bundled laptop recipes on pretrained models. `make test-real` runs these, in about half an hour on 2 cores."""

import math

import pytest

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
