"""The self-test passes on a sound device, fails on a wrong number, and survives a check that spoils its process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from truestep import selftest
from truestep.engines.torch.engine import TorchEngine
from truestep.models import attention
from truestep.selftest import checks, worker
from truestep.selftest.worker import Failed, Setting


@pytest.mark.slow
def test_every_check_holds_on_this_cpu(run):
    printed = run("selftest", "--device", "cpu", "--out", "new/results.json")
    report = json.loads(Path("new/results.json").read_text())
    assert report["device"] == "cpu" and report["versions"]["torch"] == torch.__version__
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    for name in ("shared prompts", "GRPO step with replay", "distillation step", "LoRA", "image", "save and resume"):
        assert statuses[f"{name} (fp32)"] == statuses[f"{name} (bf16)"] == "ok"
    assert len(statuses) == 1 + 2 * len(selftest.CHECKS) and "failed" not in statuses.values()
    assert all(check["detail"] in printed for check in report["checks"])


def test_a_device_that_is_not_there_fails_with_its_cause(capsys, tmp_path):
    from truestep.cli import main

    with pytest.raises(SystemExit, match="1"):
        main(["selftest", "--device", "cuda:99", "--out", str(tmp_path / "out.json")])
    first, *others = json.loads((tmp_path / "out.json").read_text())["checks"]
    assert first["status"] == "failed" and "has no device 'cuda:99'" in first["detail"] in capsys.readouterr().out
    assert {check["status"] for check in others} == {"skipped"}


@pytest.mark.parametrize(("arguments", "cause"), [(["--dtype", "int8"], "Use fp32"), (["--out", "."], "cannot write")])
def test_a_wrong_argument_is_refused_before_any_check(run, arguments, cause):
    assert cause in run("selftest", *arguments, status=2)


def test_no_failure_hides_another_check(monkeypatch):
    monkeypatch.setattr(worker, "SECONDS", 3)
    monkeypatch.setattr(selftest, "DEVICE_CHECK", "spoilers:device")
    names = ["crashes", "sound", "spoils", "hangs", "skips"]
    tried = {f"{n} {name}": f"spoilers:{name}" for n, name in enumerate([*names[:3], "sound", *names[3:]])}
    report = selftest.run_selftest("cpu", ["fp32"], lambda _: None, tried)
    _, crashed, sound, spoilt, after, hung, skipped = report.checks
    assert [check.status for check in (sound, after, skipped)] == ["ok", "ok", "skipped"]
    assert [check.status for check in (crashed, spoilt, hung)] == ["failed"] * 3
    assert "Fatal Python error: Aborted" in crashed.detail
    assert "illegal memory access" in spoilt.detail and "did not end in 3 s" in hung.detail


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_reports_no_failure_and_leaves_no_worker_and_no_file(tmp_path, stop):
    script = "from truestep import cli, selftest; selftest.DEVICE_CHECK = 'spoilers:device'; selftest.CHECKS.clear(); "
    script += "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "  # background jobs ignore it
    script += "selftest.CHECKS.update(quick='spoilers:sound', slow='spoilers:hangs'); cli.main()"
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", script, "selftest", "--dtype", "fp32", "--out", tmp_path / "out.json"]
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": paths}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert any("quick" in line for line in process.stdout)
        children = psutil.Process(process.pid).children()
        process.send_signal(stop)
        assert "failed" not in process.stdout.read()
    assert process.returncode == 130 and not list(tmp_path.iterdir())
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=3)[1])


def without_window(monkeypatch):
    style = attention.Style
    monkeypatch.setattr(attention, "Style", lambda scale, window, cap: style(scale, window and 999, cap))


def with_small_gradients(monkeypatch):
    backward = torch.Tensor.backward
    monkeypatch.setattr(
        torch.Tensor, "backward", lambda self, gradient=None: backward(self, None if gradient is None else gradient / 2)
    )


def without_moments(monkeypatch):
    load = TorchEngine.load

    def forgetful(self, checkpoint):
        load(self, checkpoint)
        for tensor in self.optimizer.state().values():
            tensor.zero_()

    monkeypatch.setattr(TorchEngine, "load", forgetful)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("check", "fault", "what"),
    [
        (checks.window_and_soft_cap, without_window, "sampler"),
        (checks.shared_prompts, with_small_gradients, "gradient"),
        (checks.lora, with_small_gradients, "gradient"),
        (checks.image, with_small_gradients, "gradient"),
        (checks.grpo_step, with_small_gradients, "update"),
        (checks.distillation_step, with_small_gradients, "update"),
        (checks.save_and_resume, without_moments, "weights' change"),
    ],
)
def test_a_planted_fault_fails_its_check(tmp_path, monkeypatch, check, fault, what, dtype):
    fault(monkeypatch)
    with pytest.raises(Failed, match=f"{what}: off by"):
        check(Setting("cpu", dtype, tmp_path))
