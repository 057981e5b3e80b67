"""A toy task that a tiny random model learns in a few steps, and whole runs on it."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

import truestep

ROWS = [
    {"question": f"Say {word}.", "answer": "7"} for word in ("a", "be", "sea", "deep", "eagle", "forest", "g", "hi")
]
STOP_IDS = list(range(100, 150))  # so that completions differ in length


def low_ids(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def recipe(path, output, /, **sections):
    defaults = {
        "model": {"path": path, "device": "cpu"},
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 6, "top_k": 40, "top_p": 0.95},
        "optimizer": {"lr": 1e-2},
        "scoring": {"in_process": True},
        "steps": 2,
        "output": str(output),
    }
    merged = {
        key: defaults[key] | value if isinstance(defaults.get(key), dict) else value for key, value in sections.items()
    }
    return defaults | merged


def train(path, output, /, rewards=(low_ids,), rows=ROWS, eval_rows=None, allow_change=(), **sections):
    return truestep.train(
        recipe(path, output, **sections),
        rewards=list(rewards),
        train_rows=rows,
        eval_rows=eval_rows,
        allow_change=allow_change,
    )


def assert_went_on(earlier, later):
    """Of two starts' metrics. A run that began again would repeat every number of the first step but its times."""
    first = next(line for line in earlier if line["step"] == 1)
    assert first in later and len(later) > len(earlier)


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def samples(result, step=1):
    return lines(result.path / "samples" / f"step-{step:06}.jsonl")


def write_rows(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def as_sample(line):
    supports = line.get("supports")
    return SimpleNamespace(
        prompt=SimpleNamespace(ids=line["prompt_ids"], vision={}),
        ids=torch.tensor(line["completion_ids"]),
        support=supports and SimpleNamespace(tolist=lambda: supports),
    )
