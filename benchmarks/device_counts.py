"""Counts what a step asks of a GPU and of its host, on the test suite's pretended device. It times nothing.

    python benchmarks/device_counts.py [gpu | gpu-distill] [key=value ...]

The model has the layers, the hidden size and the vocabulary of Qwen2.5-0.5B. Its attention and feed-forward layers are
narrow, which changes no count. Operations are counted as torch dispatches them, so before a compiler fuses any.
"""

import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from workloads import WORKLOADS

import truestep
from truestep.records import Prompt, flat

TESTS = Path(__file__).parent.parent / "tests"
SHAPE = {"num_hidden_layers": 24, "hidden_size": 896, "intermediate_size": 16, "initializer_range": 0.02}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def show(name: str, counts: Counter[str], times: int = 1) -> None:
    kinds = ("operations", "launches", "waits", "attention calls", "compiled calls", "captures")
    print(f"{name}: {', '.join(f'{counts[kind] / times:.6g} {kind}' for kind in kinds)}", flush=True)


def count(path: str, workload: str = "gpu", *overrides: str) -> None:
    work = WORKLOADS[workload]
    recipe = {
        "model": {"path": path, "device": "cuda"},
        "rollout": {"max_new_tokens": work.new_tokens, "top_k": work.top_k, "top_p": work.top_p},
        **({"teacher": {"path": path, "temperature": 0.5}, "algorithm": {"name": "distill"}} if work.distills else {}),
    }
    ids = torch.randint(5, 150_000, (work.prompts, work.prompt_tokens), generator=torch.Generator().manual_seed(0))
    requests = [truestep.Request(Prompt(its), work.samples, (index,)) for index, its in enumerate(ids)]
    with runpy.run_path(str(TESTS / "pretended_gpu.py"))["pretended_gpu"]() as gpu:
        parts = truestep.build(recipe, overrides)
        with gpu.counting() as counts:
            groups = parts.sampler.collect(parts.sampler.submit(requests, parts.recipe.rollout))
        show("Sampling, for each token", counts, work.new_tokens)
        if parts.teacher:
            with gpu.counting() as counts:
                groups = parts.teacher.score(groups)
            show("The teacher", counts)
        examples = flat(parts.algorithm.examples(groups, [range(work.samples)] * len(groups)))
        with gpu.counting() as counts:
            parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
        show(f"Forward and backward, in passes of {parts.engine.tokens_per_pass} tokens", counts)


if __name__ == "__main__":
    from tiny_models import make_tokenizer, save_model

    with tempfile.TemporaryDirectory() as folder:
        tokenizer = make_tokenizer(filler=151_936 - 262)
        count(save_model(folder, "qwen2", tokenizer, **SHAPE), *sys.argv[1:])
