"""`truestep verl` on parquet files of verl's shape, with tiny models."""

import io
import os
import subprocess
import sys
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import tiny_vision
import toy
from verl_scripts import DISTILL, GRPO, LOSS, TEACHER, words

from truestep.cli import verl
from truestep.launch.variables import Forwarded

SMALL = """
    data.train_files=train.parquet "data.val_files=['test.parquet']" data.train_batch_size=4 data.max_response_length=6
    @actor.ppo_mini_batch_size=2 @actor.optim.lr=1e-2 @rollout.name=vllm trainer.n_gpus_per_node=1
    algorithm.adv_estimator=grpo reward.num_workers=1 trainer.total_epochs=1 trainer.experiment_name=tiny
"""
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None, scale=1):
    assert (data_source, ground_truth, extra_info["split"]) == ("mine", "7", "train")
    return {"score": scale * sum(map(ord, solution_str)) % 7, "scale": scale}
"""


@pytest.fixture
def run(run, monkeypatch):
    monkeypatch.setattr(verl, "has_vllm", lambda: False)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return run


def write_files(sources, marker="", **columns):
    for name, numbers in (("train", range(8)), ("test", range(8, 10))):
        rows = [
            {
                "data_source": sources[number % len(sources)],
                "prompt": [{"role": "user", "content": f"{marker}Say {number}."}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": "7"},
                "extra_info": {"split": "train", "index": number},
                **columns,
            }
            for number in numbers
        ]
        pq.write_table(pa.Table.from_pylist(rows), f"{name}.parquet")


def test_a_grpo_script_trains_resumes_and_equals_its_printed_recipe(run, tiny_llama, tmp_path, caplog):
    caplog.set_level("INFO", "truestep")
    write_files(["mine"])
    (tmp_path / "mine.py").write_text(REWARD)
    script = words(f"""
        --config-path config --config-name=ppo_trainer {SMALL} @model.path={tiny_llama} @rollout.n=4
        @actor.use_kl_loss=True @actor.use_dynamic_bsz=True
        +reward.custom_reward_function={{path:mine.py,reward_kwargs:{{scale:3}}}}
    """)
    folder = tmp_path / "checkpoints/verl_examples/tiny"
    (tmp_path / "printed.yaml").write_text(run("verl", "--print", *script, "trainer.total_epochs=2"))
    assert not folder.exists()
    assert "built-in sampler" in caplog.text and "actor.use_dynamic_bsz" in caplog.text

    run("verl", *script)
    assert "--allow-change optimizer.lr" in run("verl", *script, *words("@actor.optim.lr=1"), status=2)
    run("verl", *script, "trainer.total_epochs=2", "--allow-change", "optimizer.lr")
    lines = toy.lines(folder / "metrics.jsonl")
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4] and "eval_reward_mean" in lines[-1]
    assert all(line["updates"] == 2 and line["logp_diff_abs_max"] < 1e-4 for line in lines[1:])
    assert lines[-1]["kl_mean"] > 0
    assert (os.environ["WANDB_PROJECT"], os.environ["WANDB_NAME"]) == ("verl_examples", "tiny")

    run("train", "printed.yaml", "output=again", "scoring.in_process=true")
    weights = "model/model.safetensors"
    assert (tmp_path / "again" / weights).read_bytes() == (folder / weights).read_bytes()


def test_a_distillation_script_trains_on_images_and_scores_by_data_source(run, tmp_path):
    student, teacher = (tiny_vision.save_vision_model(tmp_path / f"model-{seed}", "qwen3_vl", seed) for seed in (0, 1))
    tiny_vision.picture(40, 30).save(picture := io.BytesIO(), "png")
    write_files(["openai/gsm8k", "math_dapo"], "<image>", images=[{"bytes": picture.getvalue()}])
    loss = f"{LOSS}.loss_mode=k1 {LOSS}.use_policy_gradient=True"
    run("verl", *words(f"{SMALL} {DISTILL} {loss} @model.path={student} {TEACHER}.model_path={teacher}"))
    folder = tmp_path / "checkpoints/verl_examples/tiny"
    last = toy.lines(folder / "metrics.jsonl")[-1]
    assert (last["step"], last["updates"], last["unscored"]) == (2, 2, 0)
    # Every answer is wrong, which is 0 by the first source's rule and -1 by the second's.
    assert [line["reward"] for line in toy.lines(folder / "samples/eval-000002.jsonl")] == [0, -1]
    assert last["grad_norm"] > 0 and last["logp_diff_abs_max"] < 1e-4


def test_print_keeps_notices_off_standard_output_finds_vllm_on_the_path_and_imports_nothing_slow(tmp_path):
    (tmp_path / "vllm").touch(0o755)
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "truestep",
        "verl",
        *words(f"{SMALL} trainer.n_gpus_per_node=2"),
    ]
    environment = os.environ | {"PATH": str(tmp_path)}
    done = subprocess.run([*command, "--print"], capture_output=True, text=True, env=environment, check=True)
    assert done.stdout.startswith("model:") and "name: vllm" in done.stdout
    assert "Ignored, because they only tune verl's internals: reward.num_workers." in done.stderr
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "transformers"}


def test_a_script_that_names_no_estimator_trains_on_a_reward_model(run, tiny_llama, tmp_path):
    write_files(["mine"])
    classifier = tiny.save_classifier(tmp_path / "classifier", ("bad", "good"))
    script = f"{SMALL} @model.path={tiny_llama} trainer.critic_warmup=2 algorithm.use_kl_in_reward=True"
    script += f" reward.reward_model.enable=True reward.reward_model.model_path={classifier}"
    run("verl", *words(script.replace("algorithm.adv_estimator=grpo", "")))
    _, first, second = toy.lines(tmp_path / "checkpoints/verl_examples/tiny/metrics.jsonl")
    assert (first["updates"], second["updates"], second["reward_kl_coef"]) == (0, 2, 0.001)
    assert first["value_grad_norm"] > 0 and second["grad_norm"] > 0 and first["reward_std/reward_model"] > 0


def test_a_refusal_exits_with_2_and_writes_nothing(run, tmp_path):
    assert "is not built in" in run("verl", "algorithm.adv_estimator=remax", status=2)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def trained(monkeypatch):
    recipes = []
    monkeypatch.setattr("truestep.training.api.train", lambda recipe, **_: recipes.append(recipe))
    return recipes


@pytest.mark.parametrize(
    ("nodes", "sampler", "teacher"),
    [
        ((True, 16), {"name": "vllm", "tensor_parallel": 4}, [8, 9]),
        ((True, 0), {"name": "vllm", "tensor_parallel": 1}, []),
        ((False, 8), {"name": "builtin"}, None),
    ],
)
def test_a_run_for_a_cluster_is_planned_for_its_nodes(run, trained, monkeypatch, nodes, sampler, teacher):
    monkeypatch.setitem(sys.modules, "truestep.launch.ray_nodes", SimpleNamespace(survey=lambda _: nodes))
    layout = "trainer.nnodes=2 @rollout.tensor_model_parallel_size=4 distillation.n_gpus_per_node=2"
    script = words(f"{GRPO} {DISTILL} {layout}")
    run("verl", *script)
    assert sampler.items() <= trained[0]["sampler"].items() and trained[0]["teacher"].get("devices") == teacher
    assert "name: vllm" in run("verl", "--print", *script)


def test_a_scripts_variables_reach_the_ranks_and_their_values_nothing_else(run, trained, monkeypatch, caplog):
    caplog.set_level("INFO", "truestep")
    given = "+ray_kwargs.ray_init.runtime_env.env_vars"
    script = words(f"{GRPO} {given}.MY_KEY=secret {given}={{LEVEL:1}} trainer.logger=wandb")
    printed = run("verl", "--print", *script)
    assert "Export WANDB_PROJECT, WANDB_NAME, MY_KEY, LEVEL" in caplog.text and "MY_KEY" not in os.environ

    printed += run("verl", f"{given}.MY_KEY='secret", status=2)
    assert "MY_KEY: its value cannot be read" in printed

    monkeypatch.setattr(sys, "argv", ["truestep", "verl", *script])
    os.environ["LEVEL"] = "0"
    run("verl", *script)
    expected = {"MY_KEY": "secret", "LEVEL": "1", "WANDB_PROJECT": "verl_examples"}.items()
    assert expected <= os.environ.items() and expected <= Forwarded.from_shell().applied_to({"LEVEL": "2"}).items()
    assert "secret" not in f"{printed} {caplog.text} {trained} {sys.argv}" and "env_vars" not in caplog.text
