"""Memory and step time over a long run of a tiny model, with evaluations, checkpoints and the report.

python benchmarks/long_run.py
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import psutil
from tiny_models import save_model

import truestep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
steps = parser.parse_args().steps
marks: dict[int, tuple[float, float]] = {}


def reward(completion_ids: list[list[int]], trainer_state: Any, **_: Any) -> list[float]:
    """Cannot be learnt, so that every step does the same work. It also notes the time and the memory."""
    marks.setdefault(trainer_state.global_step, (time.process_time(), psutil.Process().memory_info().rss / 1e6))
    return [hash(tuple(ids)) % 1009 for ids in completion_ids]


with tempfile.TemporaryDirectory() as folder:
    recipe = {
        "model": {"path": save_model(f"{folder}/model"), "device": "cpu"},
        "data": {"train": {"task": "arithmetic"}, "eval": {"task": "arithmetic"}},
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 8, "top_k": 40},
        "scoring": {"in_process": True},
        "eval": {"every": 50, "max_rows": 8},
        "steps": steps,
        "output": f"{folder}/run",
    }
    truestep.train(recipe, rewards=[reward])

for first in range(0, steps, steps // 5):
    window = range(first + 1, min(first + steps // 5, steps - 1))
    seconds = [marks[step + 1][0] - marks[step][0] for step in window]
    print(
        f"steps {first + 1:5} to {first + steps // 5:5}: "
        f"CPU time per step, median {statistics.median(seconds) * 1e3:.0f} ms"
        f" and mean {statistics.mean(seconds) * 1e3:.0f} ms; memory at most {max(marks[s][1] for s in window):.0f} MB"
    )
