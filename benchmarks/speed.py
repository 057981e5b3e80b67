"""Time a step of truestep and of TRL, in turn, on the same work.

    python benchmarks/speed.py gsm8k/train.jsonl grpo truestep trl:2 trl:4:continuous truestep
    python benchmarks/speed.py random gpu truestep trl:16 trl:32 --model qwen2.5-0.5b --device cuda --dtype bf16

The second needs no download: its prompts are random letters, and its model has random weights in a known shape.

`trl:N` is TRL at micro-batch N, to which `:continuous` adds continuous batching, and `:checkpointing` gradient
checkpointing. `trl:N:truestep` is that same script with `truestep.trl` as its import.
`truestep:KEY=VALUE:KEY=VALUE` overrides recipe keys. Each contender runs in a process of its own,
so that its peak memory is its own. Run it on a quiet machine, and compare only figures from one run. The steps of a
contender that is named twice are pooled, which evens out a machine whose speed drifts.
"""

import argparse
import os
import re
import resource
import sys
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from contenders import DTYPES, Steps, run_trl, run_truestep
from workloads import (
    LORA_RANKS,
    SHAPES,
    WORKLOADS,
    Workload,
    decoding_bytes,
    given_tokens,
    needed_flops,
    read_rows,
    save_shape,
)

from truestep.errors import UserError
from truestep.system.devices import describe, pick_device


def work_of(args: argparse.Namespace, contender: str) -> Workload:
    work = WORKLOADS[args.workload]
    overridden = dict(setting.split("=", 1) for setting in contender.split(":") if "=" in setting)
    return replace(work, prompts=int(overridden.get("rollout.prompts_per_step", work.prompts)))


def measure(args: argparse.Namespace, contender: str) -> tuple[Steps, int]:
    """Also the peak memory of the device, in bytes."""
    sys.stdout = sys.stderr
    work, (name, *settings) = work_of(args, contender), contender.split(":")
    rows = read_rows(args.data, work, work.prompts * args.steps, args.model)  # repeated prompts would be less work
    with tempfile.TemporaryDirectory() as output:
        steps = {"truestep": run_truestep, "trl": run_trl}[name](args, work, rows, Path(output), *settings)
    if args.device != "cpu":  # reserved, so that the pools of CUDA graphs count
        return steps, torch.accelerator.max_memory_reserved()
    return steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def device_rates(device: str, dtype: str) -> tuple[str, float, float]:
    """Its name, the FLOP/s of a large square product, and the bytes/s that a large copy reads and writes."""
    size = 2048 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=getattr(torch, DTYPES[dtype]))
    source, target = torch.zeros(2, 8 * size, size, device=device)

    def quickest(work: Callable[[], torch.Tensor]) -> float:
        return min(timeit.repeat(lambda: work()[0, 0].item(), number=1, repeat=20))

    flops, copied = 2 * size**3 / quickest(lambda: matrix @ matrix), quickest(lambda: target.copy_(source))
    return describe(torch.device(device)), flops, 2 * source.nbytes / copied


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def against_ceilings(args: argparse.Namespace, contender: str, steps: Steps, flops: float, bandwidth: float) -> str:
    work, itemsize = work_of(args, contender), 4 if args.dtype == "fp32" else 2
    means = {name: mean(step[name] for step in steps) for name in steps[0]}
    (prompts, replies), sampled = given_tokens(work, means), means["completion_tokens"]
    whole, update = needed_flops(work, prompts + replies, sampled, args.model, args.teacher, bool(args.lora))
    per_token = means["sample_seconds"] / (work.turns * work.new_tokens)
    floor = decoding_bytes(prompts, replies + sampled, args.model, itemsize)
    return (
        f"    {whole / means['step_seconds'] / flops:.0%} of the matrix rate. The update takes "
        f"{means['update_seconds']:.3g} s, at {update / means['update_seconds'] / flops:.0%}. Sampling takes "
        f"{1e3 * per_token:.3g} ms a token, prefill included: {per_token / (floor / bandwidth):.1f} times the reading "
        f"of weights and cache. The log-prob gap is {means['logp_diff_abs_mean']:.2g}."
    )


def compare(args: argparse.Namespace) -> None:
    name, flops, bandwidth = in_fresh_process(device_rates, args.device, args.dtype)
    print(f"{name}. Matrix rate: {flops / 1e9:.0f} GFLOP/s. Memory: {bandwidth / 1e9:.0f} GB/s", flush=True)
    pooled: dict[str, list[float]] = {}
    for contender in args.contenders:
        try:
            steps, peak = in_fresh_process(measure, args, contender)
        except Exception as error:  # one setting that runs out of memory should not cost the others' figures
            print(f"{contender} failed: {error!r}", flush=True)
            continue
        warming, steps = sum(step["step_seconds"] for step in steps[: args.warm_up]), steps[args.warm_up :]
        seconds = [step["step_seconds"] for step in steps]
        pooled.setdefault(contender, []).extend(seconds)
        print(
            f"{contender}: median step {median(seconds):.3g} s ({', '.join(f'{s:.3g}' for s in seconds)}), "
            f"{mean(step['completion_tokens'] for step in steps):.0f} completion tokens a step, "
            f"peak {peak / 1e9:.2f} GB" + (f", after {warming:.3g} s of warm-up" if warming else ""),
            flush=True,
        )
        if contender.startswith("truestep"):
            print(in_fresh_process(against_ceilings, args, contender, steps, flops, bandwidth), flush=True)
    if not pooled:
        sys.exit("Every contender failed.")
    medians = {name: median(seconds) for name, seconds in pooled.items()}
    if peers := [name for name in medians if "truestep" not in name]:
        best = min(peers, key=medians.__getitem__)
        for name in (name for name in medians if name not in peers):
            print(f"{name} is {medians[best] / medians[name]:.2f} times as fast as {best}, TRL's best of these")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl, or `random`")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contenders", nargs="*", default=["truestep", "trl:1", "trl:2", "trl:4", "trl:8", "trl:16"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"or {', '.join(SHAPES)}")
    parser.add_argument("--teacher", help="by default SmolLM2-360M-Instruct, or beside a shape, qwen3-1.7b")
    parser.add_argument("--layers", type=int, help="cuts a shape down, for a trial")
    parser.add_argument("--lora", type=int, metavar="RANK", help="by default 32 for qwen3-8b, and else 0: full tuning")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="fp32", choices=DTYPES)
    parser.add_argument("--steps", type=int, default=3, help="that are timed")
    parser.add_argument("--warm-up", type=int, help="steps before those: by default 0 on a CPU, and else 1")
    args = parser.parse_args()
    if odd := [name for name in args.contenders if not re.fullmatch(r"truestep(:.+)?|trl:\d+(:\w+)?", name)]:
        parser.error(f"{odd[0]} is no contender. Use truestep, truestep:KEY=VALUE, trl:N or trl:N:MODE")
    if args.layers and args.model not in SHAPES:
        parser.error(f"--layers needs one of these as --model: {', '.join(SHAPES)}")
    args.lora = LORA_RANKS.get(args.model, 0) if args.lora is None else args.lora
    args.teacher = args.teacher or ("qwen3-1.7b" if args.model in SHAPES else "HuggingFaceTB/SmolLM2-360M-Instruct")
    args.warm_up = int(args.device != "cpu") if args.warm_up is None else args.warm_up
    args.steps += args.warm_up
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        pick_device(args.device, "--device")
    except UserError as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as folder:
        for seed, role in enumerate(["model", "teacher"] if WORKLOADS[args.workload].distills else ["model"]):
            if (shape := getattr(args, role)) in SHAPES:
                path = in_fresh_process(save_shape, shape, Path(folder, role), seed, args.device, args.layers)
                setattr(args, role, path)
        compare(args)


if __name__ == "__main__":
    main()
