"""A run for a cluster is not judged by the machine that submits it."""

import pytest
import toy

from truestep import UserError
from truestep.training.api import check


@pytest.mark.parametrize(("engine", "device"), [("megatron", "cuda"), ("mindspeed_llm", "npu")])
def test_check_asks_this_machine_for_no_device_or_package(tiny_llama, tmp_path, monkeypatch, caplog, engine, device):
    monkeypatch.setattr("truestep.engines.megatron.check.find_in_package", lambda *_: None)
    monkeypatch.setattr("truestep.runs.trackers._is_installed", lambda _: False)
    recipe = toy.recipe(tiny_llama, tmp_path / "run", data={"train": toy.write_rows(tmp_path / "rows.jsonl")})
    recipe |= {"rewards": [toy.low_ids], "engine": {"name": engine}, "log": {"trackers": ["wandb"]}}
    there = ["cluster.address=auto", f"model.device={device}", "sampler.name=vllm", "sampler.colocate=true"]
    assert any("would start" in line for line in check(recipe, there, ())) and "wandb" not in caplog.text
    with pytest.raises(UserError, match=f"engine.name: {engine} needs"):
        list(check(recipe, (), ()))
