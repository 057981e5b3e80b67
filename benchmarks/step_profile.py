"""Where a GRPO step's time goes: for each phase, the device's kernels and the host's functions.

    python benchmarks/step_profile.py gpu qwen2.5-0.5b model.device=cuda [key=value ...]

A phase whose kernels add up to much less than its time is waiting for the host.
"""

import cProfile
import pstats
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile
from workloads import LORA_RANKS, LR, WORKLOADS, Workload, save_shape

import truestep
from truestep.records import Prompt, flat

Measure = Callable[[str, Callable[[], Any]], Any]  # runs a phase of that name, and gives its result


def step(parts: Any, work: Workload, measure: Measure) -> None:
    ids = torch.randint(5, 150_000, (work.prompts, work.prompt_tokens or 64))
    requests = [truestep.Request(Prompt(its), work.samples, (index,)) for index, its in enumerate(ids)]
    groups = measure("sampling", lambda: parts.sampler.collect(parts.sampler.submit(requests, parts.recipe.rollout)))
    examples = flat(parts.algorithm.examples(groups, [range(work.samples)] * len(groups)))
    measure("forward and backward", lambda: parts.engine.forward_backward(examples, parts.algorithm.loss(examples)))
    measure("optimizer", lambda: parts.engine.step(LR))


def finished(phase: Callable[[], Any]) -> Any:
    result = phase()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return result


def show_times(parts: Any, work: Workload) -> None:
    seconds: dict[str, list[float]] = {}

    def timed(name: str, phase: Callable[[], Any]) -> Any:
        start, result = time.perf_counter(), finished(phase)
        seconds.setdefault(name, []).append(time.perf_counter() - start)
        return result

    for _ in range(4):
        step(parts, work, timed)
    print(", ".join(f"{name} {1e3 * median(its[1:]):.0f} ms (first {its[0]:.1f} s)" for name, its in seconds.items()))


def with_kernels(name: str, phase: Callable[[], Any]) -> Any:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        result = finished(phase)
    kernels = [event for event in trace.key_averages() if event.device_type == DeviceType.CUDA]
    print(
        f"\n{name}: {sum(k.count for k in kernels)} kernels, {sum(k.device_time_total for k in kernels) / 1e3:.1f} ms"
    )
    for kernel in sorted(kernels, key=lambda kernel: -kernel.device_time_total)[:40]:
        print(f"{kernel.device_time_total / 1e3:8.2f} ms {kernel.count:6} x {kernel.device_time:7.1f} us", end="  ")
        print(kernel.key[:130])
    return result


def with_functions(name: str, phase: Callable[[], Any]) -> Any:
    with cProfile.Profile() as trace:
        result = finished(phase)
    print(f"\n{name}, on the host:")
    pstats.Stats(trace).strip_dirs().sort_stats("cumulative").print_stats(45)
    return result


def build(work: Workload, shape: str, folder: Path, overrides: list[str]) -> Any:
    path = save_shape(shape, folder, 0, "cuda" if torch.cuda.is_available() else "cpu", None)
    lora = {"lora": {"rank": LORA_RANKS[shape]}} if shape in LORA_RANKS else {}
    rollout = {"max_new_tokens": work.new_tokens, "top_k": work.top_k, "top_p": work.top_p}
    return truestep.build({"model": {"path": path, **lora}, "rollout": rollout}, overrides)


if __name__ == "__main__":
    workload, shape, *overrides = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        work = WORKLOADS[workload]
        parts = build(work, shape, Path(folder), overrides)
        show_times(parts, work)
        for measure in (with_kernels, with_functions) if torch.cuda.is_available() else (with_functions,):
            step(parts, work, measure)
