"""The command line, the examples and an installed wheel, as a user meets them."""

import json
import os
import re
import runpy
import shutil
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import naive
import pytest
import tiny
import tiny_vision
import torch
import toy
import yaml
from toy import as_sample, weights

from truestep import UserError
from truestep.recipes.load import bundled_names, dump_recipe, load_recipe
from truestep.training.api import check

ROOT = Path(__file__).parents[2]
SMALL = ["steps=1", "rollout.prompts_per_step=2", "rollout.max_new_tokens=4", "eval.max_rows=2", "model.device=cpu"]


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def test_train_eval_report_and_export_work_together(run, tiny_llama, tmp_path):
    (tmp_path / "project").mkdir()
    toy.write_rows(tmp_path / "project/rows.jsonl")
    (tmp_path / "project/mine.py").write_text("def length(completions, **_): return [len(str(c)) for c in completions]")
    recipe = toy.recipe(tiny_llama, "", data={"train": "rows.jsonl", "eval": 0.25}, rewards=["mine.py:length"])
    del recipe["output"], recipe["scoring"]
    (tmp_path / "project/short.yaml").write_text(yaml.safe_dump(recipe))

    findings = run("check", "project/short.yaml", "data.max_prompt_tokens=29")
    for finding in (
        "clip_low: 0.2",
        "<|im_start|>user\nSay",
        "over 29 are dropped",
        "Reward length",
        "Memory on",
        "Disk:",
    ):
        assert finding in findings
    assert not (tmp_path / "runs").exists()

    run("train", "project/short.yaml")
    assert "resume from step 2" in run("check", "project/short.yaml", "steps=3")
    assert "--allow-change optimizer.lr" in run("train", "project/short.yaml", "optimizer.lr=1e-3", status=2)
    lines = toy.lines(tmp_path / "runs/short/metrics.jsonl")
    for path, line in ((tiny_llama, lines[0]), ("runs/short/model", lines[-1]), ("runs/short@2", lines[-1])):
        printed = run("eval", "project/short.yaml", f"model.path={path}")
        assert json.loads(printed.splitlines()[-1])["eval_reward_mean"] == line["eval_reward_mean"]

    run("train", "runs/short/recipe.yaml", "output=again")
    assert (tmp_path / "again/model/model.safetensors").read_bytes() == (
        tmp_path / "runs/short/model/model.safetensors"
    ).read_bytes()
    assert run("report", "runs/short", "again").strip() == "report.html"
    run("export", "runs/short@best", "best", "--bf16")
    assert json.loads((tmp_path / "best/config.json").read_text())["dtype"] == "bfloat16"


def test_check_warns_of_rows_that_are_both_trained_and_evaluated(run, tiny_llama, tmp_path, caplog):
    rows = toy.write_rows(tmp_path / "rows.jsonl")
    run("check", "quickstart", f"model.path={tiny_llama}", f"data.train={rows}", f"data.eval={rows}")
    assert "8 evaluation rows are also trained on" in caplog.text


@pytest.mark.slow
def test_a_model_too_large_for_the_machine_is_refused_from_its_config_alone(run, tmp_path):
    path = Path(tiny.save_model(tmp_path / "huge"))
    (path / "model.safetensors").write_bytes(b"")
    config = json.loads((path / "config.json").read_text()) | {"hidden_size": 2**20, "intermediate_size": 2**20}
    (path / "config.json").write_text(json.dumps(config))
    assert "model.lora" in run("check", "quickstart", f"model.path={path}", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "quickstrat"], "Did you mean 'quickstart'"),
        (["train", "quickstart", "rollout.temprature=1"], "rollout.temperature"),
        (["train", "quickstart", "data.train=absent.jsonl"], "absent.jsonl"),
        (["train", "quickstart", "model.path=./absent"], "absent"),
        (["train", "quickstart", "rewards=[gsm9k]"], "Did you mean 'gsm8k'"),
        (["eval", "quickstart", "data.eval=null"], "data.eval is not set"),
        (["export", "absent", "out"], "not a run"),
        (["report", "absent"], "absent"),
        (["train", "quickstart", "model.branch=v2"], "give it as revision"),
        (["train", "quickstart", "optimizer.name=sgd"], "one of adamw, adamw_8bit"),
        (["recipes", "absent"], "quickstart"),
    ],
)
def test_a_mistake_exits_with_2_and_names_its_cause(run, arguments, message):
    assert message in run(*arguments, status=2)


@pytest.mark.parametrize(
    ("arguments", "status"), [(["--help"], 0), (["recipes"], 0), (["train", "quickstart", "lr=1"], 2)]
)
def test_help_and_recipe_errors_import_nothing_slow(arguments, status):
    done = python("-X", "importtime", "-m", "truestep", *arguments)
    assert done.returncode == status and "Traceback" not in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "truestep.cli" in imported and not imported & {"torch", "transformers", "datasets", "plotly", "sympy"}


@pytest.mark.parametrize("name", bundled_names())
def test_every_bundled_recipe_runs_at_a_tiny_size(run, tmp_path, name):
    text = run("recipes", name)
    recipe = yaml.safe_load(text)
    if recipe.pop("engine", None):  # a layout for many accelerators, which gives way to one device
        del recipe["sampler"]
        recipe |= {"teacher": {"path": recipe["teacher"]["path"]}} if "teacher" in recipe else {}
        text = dump_recipe(load_recipe(recipe, {"output": "runs/copy"}))
    (tmp_path / "copy.yaml").write_text(text)
    family = "qwen3_vl" if "geo3k" in name else "idefics3" if "vision" in name else None
    overrides = []
    for seed, key in enumerate(key for key in ("model", "teacher") if key in recipe):
        folder = tmp_path / key
        path = tiny_vision.save_vision_model(folder, family, seed) if family else tiny.save_model(folder, seed=seed)
        overrides.append(f"{key}.path={path}")
    if "hub" in recipe["data"]["train"]:
        tiny_vision.picture(40, 30).save(tmp_path / "picture.png")
        rows = [row | ({"images": ["picture.png"]} if family else {}) for row in toy.ROWS]
        overrides += [f"data.train={toy.write_rows(tmp_path / 'rows.jsonl', rows)}", "data.eval=0.25"]
    run("train", "copy.yaml", *overrides, *SMALL, "scoring.in_process=true")
    assert toy.lines(tmp_path / "runs/copy/metrics.jsonl")[-1]["logp_diff_abs_max"] < 1e-4


@pytest.mark.slow
def test_a_closed_terminal_saves_and_exits_with_75_and_the_same_command_goes_on(run, tiny_llama, tmp_path):
    arguments = ["train", "quickstart", f"model.path={tiny_llama}", *SMALL]
    in_a_terminal = (
        "import os, signal, truestep.cli; os.login_tty(os.dup(0)); signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        "truestep.cli.main()"
    )
    command = [sys.executable, "-c", in_a_terminal, *arguments, "steps=100000", "checkpoint.every=0"]
    command.remove("steps=1")
    window, terminal = os.openpty()
    with subprocess.Popen(
        command, stdin=terminal, env=os.environ | {"TERM": "xterm", "PYTHONUNBUFFERED": ""}
    ) as process:
        os.close(terminal)
        shown = b""
        while not re.search(rb"step ([2-9]|\d\d+)/", shown):
            shown += os.read(window, 4096)
        os.close(window)
        process.send_signal(signal.SIGHUP)  # a shell passes on its own
    assert process.returncode == 75 and b"The first row, as the model gets it:\r\n<|im_start|>" in shown
    (checkpoint,) = (tmp_path / "runs/quickstart/checkpoints").glob("step-*")
    steps = int(checkpoint.name.removeprefix("step-")) + 1
    earlier = toy.lines(metrics := tmp_path / "runs/quickstart/metrics.jsonl")
    run(*[word for word in arguments if word != "steps=1"], f"steps={steps}")
    toy.assert_went_on(earlier, toy.lines(metrics))
    assert [line["step"] for line in toy.lines(metrics)] == list(range(steps + 1))


@pytest.fixture
def example(tiny_llama, tmp_path, monkeypatch):
    """Runs an example as a program, and gives the folder that holds its model."""

    def example(name, *overrides):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, f"model.path={tiny_llama}", *SMALL, *overrides])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        (model,) = tmp_path.glob("runs/*/model")
        return model.parent

    return example


@pytest.mark.parametrize(("name", "printed"), [("train_in_python", "held-out reward"), ("own_loop", "step 1: reward")])
def test_the_examples_train(example, tiny_llama, monkeypatch, capsys, name, printed):
    # A random model gets no sum right, and would learn nothing from that.
    monkeypatch.setattr("truestep.rewards.gsm8k", lambda completions, answer: list(range(len(answer))))
    trained, start = weights(example(name) / "model"), weights(tiny_llama)
    assert printed in capsys.readouterr().out
    assert not torch.equal(trained["lm_head.weight"], start["lm_head.weight"])


def test_the_example_of_a_new_algorithm_trains_with_its_advantage_and_its_loss(example, tiny_llama):
    """Without replay the ratios are far from 1, where the example's loss differs from the clipped one."""
    keys = [f"rewards=[{toy.__file__}:low_ids]", "scoring.in_process=true", "optimizer.lr=0", "rollout.replay=false"]
    keys += ["algorithm.old_logprobs=sampler", "rollout.top_k=5", "rollout.temperature=1"]
    folder = example("new_algorithm", *keys)
    lines, module = toy.lines(folder / "samples/step-000001.jsonl"), naive.load(tiny_llama)
    losses = []
    for group in ([line for line in lines if line["group"] == number] for number in (0, 1)):
        median = statistics.median_low(line["reward"] for line in group)
        assert [line["advantage"] for line in group] == [line["reward"] > median for line in group]
        ratios = [
            (naive.logprobs(module, as_sample(line), replay=False) - torch.tensor(line["logprobs"])).exp()
            for line in group
        ]
        losses.append(
            torch.cat([(r - 1) ** 2 / 0.4 - line["advantage"] * r for r, line in zip(ratios, group, strict=True)])
            .mean()
            .item()
        )
    assert any(line["advantage"] for line in lines)
    assert toy.lines(folder / "metrics.jsonl")[-1]["loss"] == pytest.approx(statistics.fmean(losses), rel=1e-4)


@pytest.mark.slow
def test_a_built_wheel_runs_a_bundled_recipe_anywhere_even_if_optional_packages_are_broken(tiny_llama, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    built = python("-m", "build", "--wheel", "--no-isolation", source)
    assert built.returncode == 0, built.stderr
    shutil.unpack_archive(next((source / "dist").glob("*.whl")), site, "zip")
    for optional in ("wandb", "tensorboard"):
        (site / f"{optional}.py").write_text("raise ImportError('broken')")

    script = "import truestep.cli; print(truestep.__file__); truestep.cli.main()"
    arguments = ["train", "quickstart", f"model.path={tiny_llama}", "log.trackers=[wandb]", *SMALL]
    done = python("-c", script, *arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(site)) and "broken" in done.stderr
    assert (tmp_path / "runs/quickstart/report.html").exists()
    assert {"torch", "transformers"} <= json.loads((tmp_path / "runs/quickstart/run.json").read_text())[
        "versions"
    ].keys()


def test_a_stop_names_its_signal_and_the_way_on(run, monkeypatch):
    monkeypatch.setattr("truestep.training.api.train_here", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert "Stopped by SIGTERM. Run the same command" in run("train", "quickstart", status=75)


def test_a_model_object_is_named_and_not_printed():
    with pytest.raises(UserError, match=r"model\.path is a LlamaForCausalLM, but must be text\. Give its name"):
        load_recipe({"model": {"path": tiny.make_model()}})


def test_check_prints_the_recipe_in_few_lines_and_none_before_an_error(run, tiny_llama, tmp_path):
    rows = toy.write_rows(tmp_path / "rows.jsonl")
    arguments = ["quickstart", f"model.path={tiny_llama}", f"data.train={rows}", "data.eval=null", "eval.every=0"]
    printed = run("check", *arguments, "optimizer.lr=0")
    recipe = printed.partition("The first row")[0]
    assert len(recipe.splitlines()) < 35 and printed.endswith("See the warning above.\n")
    assert yaml.safe_load(recipe) == yaml.safe_load(
        dump_recipe(load_recipe(arguments[0], [*arguments[1:], "optimizer.lr=0"]))
    )
    with pytest.raises(UserError, match="absent"):
        next(check("quickstart", ["data.train=absent.jsonl"], ()))
