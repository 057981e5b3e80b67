"""`truestep selftest`: proves a device on random weights. Checks run in workers, so this process never touches it."""

import platform
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from truestep.plugins import package_versions
from truestep.selftest.worker import Check, Task, Worker

_HOME = "truestep.selftest.checks"
DEVICE_CHECK = f"{_HOME}:describe_device"
CHECKS = {
    name: f"{_HOME}:{function}"
    for name, function in {
        "plain path": "plain_path",
        "shared prompts": "shared_prompts",
        "support head": "support_head",
        "cached decoding": "cached_decoding",
        "fp32 residual": "fp32_residual",
        "FlexAttention": "flex_attention",
        "paged kernel": "paged_kernel",
        "compiled layers": "compiled_layers",
        "CUDA graphs": "cuda_graphs",
        "window and soft cap": "window_and_soft_cap",
        "GRPO step with replay": "grpo_step",
        "distillation step": "distillation_step",
        "episodes": "episodes",
        "LoRA": "lora",
        "4-bit base": "packed_base",
        "experts with replayed routes": "experts",
        "image": "image",
        "save and resume": "save_and_resume",
    }.items()
}


@dataclass(frozen=True)
class Report:
    versions: dict[str, str]
    device: str
    checks: list[Check]


def versions() -> dict[str, str]:
    return package_versions() | {"platform": platform.platform()}


def run_on_ranks(device: str, dtypes: Sequence[str], ranks: int, show: Callable[[Check], None]) -> Report:
    from truestep.selftest.layouts import check_layouts  # imports torch

    return Report(versions(), device, check_layouts(device, dtypes, ranks, show))


def run_selftest(
    device: str, dtypes: Sequence[str], show: Callable[[Check], None], checks: Mapping[str, str] = CHECKS
) -> Report:
    """Without `dtypes`: fp32, and the half precision that the device has. Each dtype has a worker of its own."""
    with closing(Worker()) as first:
        found, facts = first.run(Task("device", DEVICE_CHECK, device, "fp32"))
        show(found)
        if found.status != "ok":
            return Report(versions(), device, [found, *(Check(name, "skipped", "no device") for name in checks)])
        device, dtypes = facts["device"], dtypes or ("fp32", facts["half"])
        workers = [first, *(Worker() for _ in dtypes[1:])]

        def run_all(worker: Worker, dtype: str) -> list[Check]:
            results = []
            for name, function in checks.items():
                results.append(worker.run(Task(f"{name} ({dtype})", function, device, dtype))[0])
                show(results[-1])
            return results

        with ThreadPoolExecutor(len(workers)) as threads:
            try:
                by_dtype = list(threads.map(run_all, workers, dtypes))
            finally:
                for worker in workers:
                    worker.close()
    installed = {package: facts.get(package, version) for package, version in versions().items()}
    return Report(installed, device, [found, *(check for results in by_dtype for check in results)])
