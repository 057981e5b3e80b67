"""The memory of LoRA on a base in 4 bits, beside the same run in bf16, each in a process of its own.

python benchmarks/nf4_memory.py [MODEL] [key=value ...]
"""

import multiprocessing
import sys
import threading
import time

import psutil
import torch

import truestep
from truestep.models.layers import decoder_layers


def frozen_bytes(module: torch.nn.Module) -> int:
    """Of all that the decoder's layers hold beside the adapter."""
    total = 0
    for part in (part for layer in decoder_layers(module) for part in layer.modules()):
        total += sum(weight.nbytes for weight in part.parameters(recurse=False) if not weight.requires_grad)
        packed = getattr(part, "packed", {})
        for one in packed.values() if isinstance(packed, dict) else [packed]:
            total += sum(x.nbytes for x in (one.codes, one.state.absmax, one.state.code))
    return total


def measure(overrides: list[str]) -> str:
    """On a CPU, a process's memory is its resident set. That also counts the pages of files that it has mapped."""
    parts = truestep.build("quickstart", overrides)
    is_cuda, process, seen, is_over = parts.device.type == "cuda", psutil.Process(), [], threading.Event()

    def watch() -> None:
        while not is_over.wait(0.01):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    groups = parts.rollouts.generate(parts.data.take(1), 1)
    sampled = time.perf_counter()
    metrics = parts.update(parts.algorithm.examples(groups, [range(len(group)) for group in groups]), 1)
    is_over.set()
    peak = torch.cuda.max_memory_allocated() if is_cuda else max(seen)
    memory = f"frozen layers {frozen_bytes(parts.model.module) / 1e6:,.0f} MB, peak in a step {peak / 1e6:,.0f} MB"
    times = f"sampling {sampled - start:.1f} s, update {time.perf_counter() - sampled:.1f} s"
    return f"{memory}, {times}, gap {metrics['logp_diff_abs_mean']:.2g}"


def main() -> None:
    words = [word if "=" in word else f"model.path={word}" for word in sys.argv[1:]]
    common = ["model.lora.rank=32", "model.dtype=bf16", "rollout.samples_per_prompt=4", "rollout.max_new_tokens=8"]
    for variant in ([], ["model.quantize=nf4"]):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            line = pool.apply(measure, [[*common, "scoring.in_process=true", *variant, *words]])
        print(f"{' '.join(variant) or 'unquantised'}: {line}", flush=True)


if __name__ == "__main__":
    main()
