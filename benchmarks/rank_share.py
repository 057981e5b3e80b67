"""A rank's memory and traffic as ranks are added, each with the same share of a step.

    python benchmarks/rank_share.py [RANKS ...]

The model is tiny, so that the samples are what takes room. Traffic is that of records, without weights and gradients.
"""

import json
import os
import pickle
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch.distributed as dist

import truestep
from truestep.engines.micro_batches import Deal
from truestep.selftest.models import save_text_model
from truestep.training import loop

PROMPTS, SAMPLES, TOKENS = 4, 8, 256  # for each rank
SIZES = {"vocab_size": 2048, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
COLUMNS = ("peak", "sampled", "trained", "received", "counts")


def tensor_bytes(rollouts: Any) -> int:
    return sum(x.nbytes for r in rollouts for x in (r.ids, r.logprobs, r.support.ids, r.support.offsets))


def measured_rank(recipe: dict[str, Any], rows: list[dict[str, str]], folder: Path) -> None:
    """Counts in the last step."""
    counted: Counter[str] = Counter()
    gather, exchange, deal, after_update = (
        dist.all_gather_object,
        dist.all_to_all_single,
        Deal.__init__,
        loop.Loop.after_update,
    )

    def gathering(values: list[Any], value: Any, **options: Any) -> None:
        gather(values, value, **options)
        counted["counts"] += (len(values) - 1) * max(len(pickle.dumps(one)) for one in values)

    def exchanging(received: Any, *others: Any, **options: Any) -> None:
        exchange(received, *others, **options)
        counted["received"] += received.nbytes

    def dealing(self: Deal, rollouts: Any, *others: Any) -> None:
        deal(self, rollouts, *others)
        if rollouts and rollouts[0].support:
            counted.update(sampled=tensor_bytes(rollouts), trained=tensor_bytes(self._rollouts))

    def ending(self: loop.Loop, *arguments: Any) -> None:
        after_update(self, *arguments)
        counted["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        (folder / f"rank-{os.environ['RANK']}").write_text(json.dumps(counted))
        counted.clear()

    dist.all_gather_object, dist.all_to_all_single, Deal.__init__, loop.Loop.after_update = (
        gathering,
        exchanging,
        dealing,
        ending,
    )
    truestep.train(
        recipe, rewards=[lambda completion_ids, **_: [sum(ids) % 97 for ids in completion_ids]], train_rows=rows
    )


def main() -> None:
    from truestep.launch.supervisor import launch
    from truestep.recipes.load import load_recipe

    print(
        "| Ranks | Peak memory, MB | Sampled, MB | Trained, MB | Received, MB | Counts and rewards, MB |\n"
        + "|---" * 6
        + "|"
    )
    for ranks in map(int, sys.argv[1:] or (2, 4, 8)):
        with tempfile.TemporaryDirectory() as name:
            folder, rows = Path(name), [{"question": f"{number} " * 64} for number in range(100, 999)]
            rollout = {"prompts_per_step": PROMPTS * ranks, "samples_per_prompt": SAMPLES, "max_new_tokens": TOKENS}
            recipe = {
                "model": {"path": save_text_model(folder / "model", "qwen3", **SIZES), "device": "cpu"},
                "rollout": rollout | {"top_k": 64},
                "engine": {"data_parallel": ranks},
                "scoring": {"in_process": True},
                "log": {"max_samples": 0},
                "steps": 2,
                "output": str(folder / "run"),
            }
            launch(lambda r=recipe, d=rows, f=folder: measured_rank(r, d, f), load_recipe(recipe))
            by_rank = [json.loads(path.read_text()) for path in folder.glob("rank-*")]
        cells = (f"{max(its[column] for its in by_rank) / 1e6:.3g}" for column in COLUMNS)
        print(f"| {ranks} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
