"""Under torchrun: each way of splitting a model between these ranks, against the model's own forward and gradient."""

import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch.distributed as dist

from truestep.engines.megatron.check import find_in_package
from truestep.errors import UserError
from truestep.selftest.checks import describe_device, split_model
from truestep.selftest.worker import Check, Failed, Setting, Skipped

_SPLITS = {"torch": ("tensor", "context", "expert"), "megatron": ("tensor", "pipeline", "context", "expert")}


def check_layouts(device: str, dtypes: Sequence[str], ranks: int, show: Callable[[Check], None]) -> list[Check]:
    """In this process. An error that is not a wrong number ends it, since the other ranks could not go on."""
    setting = Setting(device, "fp32", Path())
    checks = [Check("device", "ok", describe_device(setting))]
    show(checks[0])
    for dtype in dtypes or ("fp32", setting.facts["half"]):
        for engine, splits in _SPLITS.items():
            for split in ("data", *splits):
                with tempfile.TemporaryDirectory() as folder:
                    checks.append(_checked(Setting(device, dtype, Path(folder)), engine, split, ranks))
                show(checks[-1])
    return checks


def _checked(setting: Setting, engine: str, split: str, ranks: int) -> Check:
    start, outcome = time.perf_counter(), _outcome(setting, engine, split, ranks)
    outcomes: list[Any] = [outcome] * ranks
    if dist.is_initialized():
        dist.all_gather_object(outcomes, outcome)
    failed = (("failed", f"On rank {rank}: {its[1]}") for rank, its in enumerate(outcomes) if its[0] == "failed")
    status: Any
    status, detail = next(failed, outcome)
    return Check(f"{engine}, {split} parallel ({setting.dtype})", status, detail, round(time.perf_counter() - start, 1))


def _outcome(setting: Setting, engine: str, split: str, ranks: int) -> Any:
    try:
        if engine == "megatron" and not find_in_package("megatron", "core"):
            raise Skipped("megatron-core is not installed")
        if split != "data" and ranks % 2:
            raise Skipped("only with an even number of ranks")
        if (engine, split) == ("torch", "expert") and not find_spec("transformers.distributed.expert_parallel"):
            raise Skipped("this release of transformers has no dispatch for experts")
        sizes = {} if split == "data" else {f"{split}_parallel": 2}
        return "ok", split_model(setting, {"name": engine, "data_parallel": "auto", **sizes})
    except Skipped as reason:
        return "skipped", str(reason)
    except (Failed, UserError) as error:
        return "failed", str(error)
