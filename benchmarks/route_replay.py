"""The log-prob gap of a mixture of experts in bf16, with and without route replay, on the same samples.

python benchmarks/route_replay.py [key=value ...]
"""

import sys
import tempfile
from pathlib import Path

import torch

import truestep
from truestep.records import Prompt
from truestep.selftest.models import save_text_model

SIZES = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 8, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 32, "num_experts_per_tok": 4}
SIZES |= {"moe_intermediate_size": 32, "norm_topk_prob": True}
PROMPTS, SAMPLES, TOKENS = 8, 8, 64


def main() -> None:
    print("| Weights' deviation | Choices that flip | Gap without, mean / largest | With replay |\n" + "|---" * 4 + "|")
    for deviation in (0.1, 0.2):
        with tempfile.TemporaryDirectory() as folder:
            path = save_text_model(Path(folder), "qwen3_moe", initializer_range=deviation, **SIZES)
            recipe = {"model": {"path": path, "dtype": "bf16"}, "rollout": {"max_new_tokens": TOKENS}}
            parts = truestep.build(recipe | {"optimizer": {"lr": 0}}, sys.argv[1:])
            ids = torch.randint(5, 2048, (PROMPTS, 32), generator=torch.Generator().manual_seed(0))
            requests = [truestep.Request(Prompt(its), SAMPLES, (number,)) for number, its in enumerate(ids)]
            groups = parts.sampler.collect(parts.sampler.submit(requests, parts.recipe.rollout))
            groups = parts.algorithm.examples(groups, [range(SAMPLES)] * PROMPTS)
            replayed = parts.update(groups, 1)
            free = parts.update([[rollout.routing_freely() for rollout in group] for group in groups], 1)
        gaps = (f"{its['logp_diff_abs_mean']:.2g} / {its['logp_diff_abs_max']:.2g}" for its in (free, replayed))
        print(f"| {deviation} | {replayed['route_mismatch_share']:.1%} | {' | '.join(gaps)} |", flush=True)


if __name__ == "__main__":
    main()
