"""What `check` says of memory and disk."""

import re
import shutil
import tracemalloc
from types import SimpleNamespace

import pytest
import tiny
import torch

from truestep import UserError
from truestep.models.chunks import _distinct
from truestep.recipes.load import load_recipe
from truestep.training.checks import resources


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tiny.save_model(tmp_path_factory.mktemp("wide"), vocab_size=49152)
    rollout = {"prompts_per_step": 1, "samples_per_prompt": 8, "max_new_tokens": 320}
    return {"model": {"path": path, "device": "cpu"}, "rollout": rollout, "engine": {"tokens_per_pass": 512}}


def memory_line(recipe, *overrides):
    return resources.estimate_resources(load_recipe(recipe, overrides), 350, resumes=False)[0]


def test_wide_supports_are_counted(recipe):
    """This run's memory was measured to rise by 1.8 GB. Its supports alone are 8 x 320 x 49,152 x 4 bytes."""
    line = memory_line(recipe, "rollout.top_p=0.999")
    assert "up to 1.5 GB for supports" in line and 1.5 <= float(re.search(r"about (\S+) GB", line)[1]) < 1.9


def test_the_supports_of_steps_that_are_sampled_ahead_are_counted(recipe):
    def gigabytes(*overrides):
        return float(re.search(r"up to (\S+) GB", memory_line(recipe, "rollout.top_p=0.999", *overrides))[1])

    assert gigabytes("sampler.max_staleness=3") == gigabytes("algorithm.resample_attempts=3") > 2 * gigabytes()


@pytest.mark.parametrize("overrides", [(), ("rollout.top_k=64", "rollout.top_p=0.999"), ("algorithm.name=sft",)])
def test_narrow_ones_and_none_are_not(recipe, overrides):
    assert re.fullmatch(r"Memory on cpu: about \S+ MB \([^;]*\), .*", memory_line(recipe, *overrides))


def test_the_remedy_for_them_is_top_k(recipe, monkeypatch, caplog):
    monkeypatch.setattr(resources, "free_memory", lambda _: 10**9)
    memory_line(recipe, "rollout.min_p=0.001")
    assert "may not fit" in caplog.text and "rollout.top_k" in caplog.text


def test_finding_their_distinct_ids_copies_nothing():
    pool = torch.tensor([7, 2, 7, 9] * 10**6, dtype=torch.int32)
    tracemalloc.start()
    found, (_, peak) = _distinct(pool, 10), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found.tolist() == [2, 7, 9] and peak < pool.nbytes / 10


@pytest.mark.parametrize(("folder", "wholes"), [("base", 0), ("start", 2), ("start/earlier-stages", 1)])
def test_the_disk_holds_a_copy_of_a_merged_start_and_an_export_that_can_be_no_adapter(recipe, tmp_path, folder, wholes):
    start = shutil.copytree(recipe["model"]["path"], tmp_path / folder.partition("/")[0])
    (tmp_path / folder).mkdir(exist_ok=True)
    line = resources.estimate_resources(load_recipe(recipe, [f"model.path={start}", "model.lora.rank=1"]), 9, False)[-1]
    size, unit = re.match(r"Disk: up to (\S+) (\w+)", line).groups()
    assert float(size) / {"kB": 1000, "MB": 1}[unit] == pytest.approx(wholes * 12.6, abs=0.2)  # 2 x 49,152 x 32 x 4


def test_small_sizes_do_not_round_to_nothing(recipe, monkeypatch):
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: SimpleNamespace(free=4096))
    with pytest.raises(UserError, match=r"\(37\.9 MB a checkpoint\), of 4\.1 kB free"):
        memory_line(recipe)
