import json
import struct
import sys
import threading
from unittest.mock import Mock

import pydantic
import pytest

from truestep.runs import trackers
from truestep.runs.trackers import Trackers, missing_trackers


def crash_and_resume(name, folder):
    """Gets to step 3 with a checkpoint at step 2, then resumes from there."""
    with pytest.raises(KeyboardInterrupt), Trackers([name], folder, {"optimizer": {"lr": 0.5}}, 0) as tracking:
        tracking.log({"step": 0, "eval_reward_mean": 0.25})
        for step in (1, 2, 3):
            tracking.log({"step": step, "loss": step / 4, "kl_mean": None, "note": "text"})
        raise KeyboardInterrupt
    with Trackers([name], folder, {"optimizer": {"lr": 0.5}}, 2) as tracking:
        tracking.log({"step": 2, "loss": 0.5})
        tracking.log({"step": 3, "loss": 0.75, "eval_reward_mean": 0.5})
        tracking.log({"step": 4, "loss": 1.0})


EXPECTED = {"eval_reward_mean": [(0, 0.25), (3, 0.5)], "loss": [(1, 0.25), (2, 0.5), (3, 0.75), (4, 1.0)]}


def wandb_records(path):
    """A run file is a 7-byte header, then LevelDB's log format: checksummed fragments in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, payload = path.read_bytes(), 7, b""
    while offset + 7 <= len(content):
        if (rest := -offset % 32768) < 7:
            offset += rest
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        payload += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):
            yield Record.FromString(payload)
            payload = b""


def test_tensorboard_reads_a_resumed_run_with_each_step_once(tmp_path, caplog):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    crash_and_resume("tensorboard", tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]} == EXPECTED
    assert not [record for record in caplog.records if record.name.startswith("truestep")]


def test_wandb_continues_one_run_with_each_value_once(tmp_path, monkeypatch, caplog):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_API_KEY", key := "5ec7e7" * 6 + "abcd")
    # Both starts fall in one second, as on a fast machine. wandb 0.22.0 then writes over the first one's log.
    monkeypatch.setattr(wandb.Settings, "timespec", property(lambda settings: "20260101_000000"))
    try:
        crash_and_resume("wandb", tmp_path)
    finally:
        wandb.teardown()
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and key.encode() in file.read_bytes()]
    records = [r for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")) for r in wandb_records(path)]
    logged = {}
    for record in records:
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for key in row.keys() - {"step"}:
            if not key.startswith("_"):
                logged.setdefault(key, []).append((row["step"], row[key]))
    assert logged == EXPECTED
    starts = [record.run for record in records if record.HasField("run")]
    assert len(starts) >= 2 and len({start.run_id for start in starts}) == 1
    assert {item.key: json.loads(item.value_json) for item in starts[0].config.update}["optimizer"] == {"lr": 0.5}
    assert not [record for record in caplog.records if record.name.startswith("truestep")]


def test_wandb_before_0_27_is_not_given_the_setting_that_it_would_refuse(tmp_path, monkeypatch):
    class Settings(pydantic.BaseModel, extra="forbid"):
        console: str
        silent: bool
        login_timeout: float

    wandb = Mock(Settings=Settings)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    with Trackers(["wandb"], tmp_path, {}, 0) as tracking:
        tracking.log({"step": 1, "loss": 0.5})
    wandb.init.return_value.log.assert_called_once_with({"step": 1, "loss": 0.5})


@pytest.mark.parametrize("stage", ["start", "log", "close"])
@pytest.mark.parametrize("fault", ["raises", "exits", "hangs"])
def test_a_failing_tracker_is_one_warning_and_spares_the_others(stage, fault, tmp_path, monkeypatch, caplog):
    released, seen = threading.Event(), []

    def reach(point):
        if point == stage and fault == "hangs":
            released.wait()
        elif point == stage:
            raise OSError("disk full") if fault == "raises" else SystemExit(1)

    class Faulty:
        def __init__(self, *arguments):
            reach("start")

        def log(self, step, values):
            reach("log")

        def close(self, failed):
            reach("close")

    class Sound:
        def __init__(self, *arguments):
            self.log = lambda step, values: seen.append(step)
            self.close = lambda failed: seen.append("closed")

    monkeypatch.setattr(trackers, "_KINDS", {"wandb": Faulty, "tensorboard": Sound})
    if fault == "hangs":
        monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 1.0)
    with Trackers(["wandb", "tensorboard"], tmp_path, {}, 0) as tracking:
        tracking.log({"step": 1, "loss": 1.0})
        tracking.log({"step": 2, "loss": 1.0})
    released.set()
    assert seen == [1, 2, "closed"]
    [message] = caplog.messages
    assert f"wandb tracker failed to {stage}" in message


def test_a_missing_tracker_is_named_with_its_install_command(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    [message] = missing_trackers(["tensorboard", "wandb"])
    assert 'pip install ".[wandb]"' in message
    with Trackers(["wandb"], tmp_path, {}, 0) as tracking:
        tracking.log({"step": 1, "loss": 1.0})
    [warning] = caplog.messages
    assert 'pip install ".[wandb]"' in warning


def test_a_folder_of_wandb_runs_is_not_taken_for_the_package(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert len(missing_trackers(["wandb"])) == 1
