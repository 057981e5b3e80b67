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


def without_times(run):
    return [{k: v for k, v in line.items() if "seconds" not in k} for line in lines(run / "metrics.jsonl")]


def best_weights(run):
    """As tensors, since the files' headers differ from one save to the next."""
    files = run.glob("checkpoints/best-*/weights/*.safetensors")
    return {file.relative_to(run): load_file(file) for file in files}


def assert_identical(run, other):
    assert without_times(run) == without_times(other)
    for pattern in ("samples/*", "model/*.safetensors"):
        ours, theirs = ({p.relative_to(x): p.read_bytes() for p in x.glob(pattern)} for x in (run, other))
        assert ours.keys() == theirs.keys() and ours
        assert [name for name in ours if ours[name] != theirs[name]] == []
    ours, theirs = (best_weights(folder) for folder in (run, other))
    assert ours
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_resumes_exactly(path, folder, **sections):
    """Returns the unbroken run. The other stops after its first step, and after its second."""
    sections |= {"eval_rows": sections.get("rows", ROWS)[:2], "eval": {"every": 1}}
    unbroken = train(path, folder / "unbroken", **sections, steps=3)
    starts = [train(path, folder / "resumed", **sections, steps=steps) for steps in (1, 2, 3)]
    assert_went_on(starts[0].metrics, starts[-1].metrics)
    assert_identical(starts[-1].path, unbroken.path)
    return unbroken
