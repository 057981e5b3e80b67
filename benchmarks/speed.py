"""Time a step of truestep and of TRL, in turn, on the same work.

    python benchmarks/speed.py gsm8k/train.jsonl grpo truestep trl:2 trl:4:continuous truestep

`trl:N` is TRL at micro-batch N, to which `:continuous` adds continuous batching, and `:checkpointing` gradient
checkpointing. `truestep:KEY=VALUE:KEY=VALUE` overrides recipe keys. Each contender runs in a process of its own,
so that its peak memory is its own. Run it on a quiet machine, and compare only figures from one run. The steps of a
contender that is named twice are pooled, which evens out a machine whose speed drifts.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median
from typing import Any

from contenders import Steps, run_trl, run_truestep
from workloads import WORKLOADS, needed_flops, read_rows


def measure(args: argparse.Namespace, contender: str) -> tuple[Steps, int]:
    """Also the peak memory of the device, in bytes."""
    import torch

    sys.stdout = sys.stderr
    work, (name, *settings) = WORKLOADS[args.workload], contender.split(":")
    overridden = dict(setting.split("=", 1) for setting in settings if "=" in setting)
    prompts = int(overridden.get("rollout.prompts_per_step", work.prompts))  # repeated prompts would be less work
    rows = read_rows(args.data, work, prompts * args.steps, args.model)
    with tempfile.TemporaryDirectory() as output:
        steps = {"truestep": run_truestep, "trl": run_trl}[name](args, work, rows, Path(output), *settings)
    if args.device != "cpu":
        return steps, torch.accelerator.max_memory_allocated()
    return steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def matrix_rate(device: str, dtype: str) -> float:
    """FLOP/s of the quickest of 20 large square products."""
    import torch

    size = 2048 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype={"fp32": torch.float32, "bf16": torch.bfloat16}[dtype])
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def share_of_rate(args: argparse.Namespace, steps: Steps, rate: float) -> float:
    prompts, completions = (round(sum(step[f"{kind}_tokens"] for step in steps)) for kind in ("prompt", "completion"))
    needed = in_fresh_process(needed_flops, WORKLOADS[args.workload], prompts, completions, args.model, args.teacher)
    return needed / sum(step["step_seconds"] for step in steps) / rate


def compare(args: argparse.Namespace) -> None:
    rate = in_fresh_process(matrix_rate, args.device, args.dtype)
    print(f"Matrix rate: {rate / 1e9:.0f} GFLOP/s", flush=True)
    pooled: dict[str, list[float]] = {}
    for contender in args.contenders:
        try:
            steps, peak = in_fresh_process(measure, args, contender)
        except Exception as error:  # one setting that runs out of memory should not cost the others' figures
            print(f"{contender} failed: {error!r}", flush=True)
            continue
        seconds = [step["step_seconds"] for step in steps]
        pooled.setdefault(contender, []).extend(seconds)
        share = f", {share_of_rate(args, steps, rate):.0%} of the rate" if contender.startswith("truestep") else ""
        print(
            f"{contender}: median step {median(seconds):.1f} s ({', '.join(f'{s:.1f}' for s in seconds)}), "
            f"{mean(step['completion_tokens'] for step in steps):.0f} completion tokens a step, "
            f"peak {peak / 1e9:.2f} GB{share}",
            flush=True,
        )
    medians = {name: median(seconds) for name, seconds in pooled.items()}
    if peers := [name for name in medians if name.startswith("trl")]:
        best = min(peers, key=medians.__getitem__)
        for name in (name for name in medians if name not in peers):
            print(f"{name} is {medians[best] / medians[name]:.2f} times as fast as {best}, TRL's best of these")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contenders", nargs="*", default=["truestep", "trl:1", "trl:2", "trl:4", "trl:8", "trl:16"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--steps", type=int, default=3)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    compare(parser.parse_args())
