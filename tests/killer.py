"""Trains once unbroken, and once under kill -9 at seeded random moments. Prints how many kills fell inside a save.

Each start is a fork of this process, which has imported everything, so a start takes no time.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import toy
import transformers.models.llama.modeling_llama  # noqa: F401

import truestep.training.assembly
import truestep.training.loop

KILLS, STEPS = 24, 60
model, folder = sys.argv[1], Path(sys.argv[2])


def start(name):
    if child := os.fork():
        return child
    try:
        toy.train(
            model,
            folder / name,
            eval_rows=toy.ROWS[:2],
            steps=STEPS,
            algorithm={"kl_coef": 0.1, "updates_per_step": 2},
            optimizer={"lr": 1e-3, "schedule": "cosine", "warmup_steps": 5},
            rollout={"prompts_per_step": 3, "max_new_tokens": 3},
            checkpoint={"every": 2, "keep_last": 1},
            eval={"every": 5, "temperature": 1},
        )
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def staged():
    return {path.name for path in (folder / "killed/checkpoints").glob(".staging-step-*")}


def written():
    metrics = folder / "killed/metrics.jsonl"
    return metrics.stat().st_size if metrics.exists() else 0


assert truestep.training
began = time.monotonic()
assert os.waitpid(start("unbroken"), 0)[1] == 0
step_seconds = (time.monotonic() - began) / STEPS

chance, inside_a_save = random.Random(0), 0
for kill in range(KILLS):
    leftovers, size, child = staged(), written(), start("killed")
    if kill % 3 == 0:  # while it starts or recovers
        time.sleep(chance.uniform(0, 6 * step_seconds))
    elif kill % 3 == 1:  # within a step
        wait_for(lambda size=size: written() > size)
        time.sleep(chance.uniform(0, step_seconds))
    else:
        wait_for(lambda leftovers=leftovers: not staged() & leftovers)
        wait_for(staged)
        time.sleep(chance.uniform(0, step_seconds / 10))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL, "the run ended before it was killed"
    inside_a_save += bool(staged() - leftovers)
metrics = folder / "killed/metrics.jsonl"
earlier = [json.loads(line) for line in metrics.read_bytes().splitlines()[:2]]  # the last one may be torn
assert os.waitpid(start("killed"), 0)[1] == 0
toy.assert_went_on(earlier, toy.lines(metrics))
print(inside_a_save)
