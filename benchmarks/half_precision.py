"""The log-prob gap between sampler and trainer in half precision, on a real model at unchanged weights.

    python benchmarks/half_precision.py gsm8k/train.jsonl [key=value ...]

The keys override the recipe, as in `model.device=cuda`, `rollout.temperature=0.7` or `sampler.name=vllm`.
"""

import argparse
import json
from contextlib import closing
from itertools import islice
from pathlib import Path

import truestep
from truestep.metrics.gap import gap_metrics

RECIPE = {"rollout": {"prompts_per_step": 8, "samples_per_prompt": 4, "max_new_tokens": 96, "top_k": 64, "top_p": 0.95}}


def measure(data: Path, dtype: str, overrides: list[str]) -> dict[str, float]:
    with closing(truestep.build(RECIPE, [f"model.dtype={dtype}", *overrides])) as parts, data.open() as lines:
        rollout = parts.recipe.rollout
        rows = [{"question": json.loads(line)["question"]} for line in islice(lines, rollout.prompts_per_step)]
        requests = [truestep.Request(p, rollout.samples_per_prompt, (i,)) for i, p in enumerate(parts.prompts(rows))]
        groups = parts.sampler.collect(parts.sampler.submit(requests, rollout))
        examples = [one for group in groups for one in group]
        return gap_metrics(
            examples, [scores.logprobs for scores in parts.engine.forward(examples, parts.algorithm.options)]
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--dtypes", nargs="+", default=["bf16", "fp16"])
    args = parser.parse_args()
    for name in args.dtypes:
        gap = measure(args.data, name, args.overrides)
        print(
            f"{name}: {gap['logp_diff_choice_abs_mean']:.2g} over tokens that had a choice, "
            f"{gap['logp_diff_abs_mean']:.2g} over all {gap['logp_diff_tokens']}, "
            f"{gap['logp_diff_abs_max']:.2g} at most",
            flush=True,
        )
