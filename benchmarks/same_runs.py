"""Holds a refactoring to the same numbers, bit for bit: short runs on tiny random models, before it and after.

python benchmarks/same_runs.py record before.json [--ranks] [--only NAME ...]
python benchmarks/same_runs.py compare before.json after.json

It goes through public names only. Two recordings compare if the CPU and the installed packages are the same.
"""

import argparse
import contextlib
import gc
import hashlib
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import truestep

ROOT = Path(__file__).resolve().parent.parent
OWN = ROOT / "examples" / "new_algorithm.py"
WORDS = ("a", "be", "sea", "deep", "eagle", "forest", "g", "hi")
ROWS = [{"question": f"Say {w}.", "answer": w, "data_source": "ab"[n % 2]} for n, w in enumerate(WORDS)]
PAIRS = [{"prompt": f"Say {word}.", "chosen": word, "rejected": "no"} for word in WORDS]
BASE = {
    "model": {"path": "llama", "device": "cpu"},
    "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 8, "top_k": 40, "top_p": 0.95},
    "optimizer": {"lr": 1e-2, "weight_decay": 0.01},
    "scoring": {"in_process": True},
    "log": {"supports": True},
    "steps": 3,
}
BASE["rollout"] |= {"temperature": 0.8, "stop_ids": list(range(100, 130))}  # so that completions differ in length


def low_ids(completion_ids: list[list[int]]) -> list[float]:
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def often_equal(completion_ids: list[list[int]]) -> list[bool]:
    return [ids[0] < 50 for ids in completion_ids]


def often_none(completion_ids: list[list[int]], answer: list[str]) -> list[float | None]:
    return [None if answer[0] == "be" or ids[0] % 3 == 0 else ids[0] / 262 for ids in completion_ids]


def noise(texts: list[str]) -> list[float]:
    return [random.random() for _ in texts]


def distill(loss: str, top_k: int = 8, **keys: Any) -> dict[str, Any]:
    return {"teacher": {"path": "qwen3", "top_k": top_k}, "algorithm": {"name": "distill", "loss": loss, **keys}}


UPDATES = {"algorithm": {"updates_per_step": 2, "epochs_per_step": 2, "kl_coef": 0.1, "entropy_coef": 0.01}}
EVAL = {"eval": {"every": 1, "samples": 2, "temperature": 1.0}, "eval_rows": ROWS[:3]}
LORA = {"model.lora": {"rank": 2}}
RUNS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "no-replay": {"rollout.replay": False, "algorithm": {"name": "dr_grpo", "mask_truncated": True}},
    "no-truncation": {"rollout": {"top_k": 0, "top_p": 1.0}, "algorithm.name": "rloo", "sampler.max_rows": 3},
    "updates": UPDATES | {"optimizer": {"schedule": "cosine", "warmup_steps": 1}},
    "no-signal": {"rewards": [often_equal], "algorithm": {"name": "cispo", "updates_per_step": 4}},
    "dapo": {"rewards": [often_equal], "algorithm": {"name": "dapo", "overlong_buffer": 4}},
    "gspo": {"algorithm": {"name": "gspo", "importance_weights": "sequence", "whiten": True, "updates_per_step": 2}},
    "sapo": {"algorithm": {"name": "sapo", "old_logprobs": "sampler", "updates_per_step": 2}},
    "own-loss": {"algorithm": {"advantage": f"{OWN}:above_median", "loss": f"{OWN}:soft_trust_region"}},
    "unscored": {"rewards": [often_none], "algorithm.name": "reinforce_pp"},
    "workers": {"rewards": [low_ids, {"fn": noise, "weight": 0.5}], "scoring": {"in_process": False, "workers": 1}},
    "duplicates": {"train_rows": [ROWS[0], ROWS[0], ROWS[1]]},
    "lora": UPDATES | LORA,
    "bf16": {"model.dtype": "bf16", "algorithm": {"importance_weights": "token", "kl_coef": 0.1}},
    "fp16": {"model.dtype": "fp16", "algorithm.updates_per_step": 2},
    "small-passes": UPDATES | {"engine": {"tokens_per_pass": 40, "gradient_checkpointing": True}},
    "recurrent": {"model.path": "qwen3_5_text", "steps": 2},
    "images": {"model.path": "qwen3_vl", "train_rows": None, "data.train": {"task": "shapes"}, "steps": 2},
    "distill-k1": distill("k1", policy_gradient=True, updates_per_step=2),
    "distill-top-k": distill("forward_kl_topk") | EVAL | {"rewards": []},
    "distill-exact": distill("jsd", top_k=0),
    "distill-rewards": distill("reverse_kl", reward_coef=0.5),
    "two-teachers": distill("k3")
    | {"teacher": [{"path": "qwen3", "serves": ["a"]}, {"path": "gpt2", "serves": ["b"]}]},
    "sft": {"algorithm.name": "sft", "rewards": [], "eval_rows": ROWS[:3]},
    "dpo": {"algorithm.name": "dpo", "rewards": [], "train_rows": PAIRS, "eval_rows": PAIRS[:3]},
}
ON_RANKS = {
    "fsdp": UPDATES | EVAL | {"engine.data_parallel": 2},
    "fsdp-distill": distill("forward_kl") | LORA | {"engine.data_parallel": 2},
    "megatron-tensor": UPDATES | EVAL | {"engine": {"name": "megatron", "tensor_parallel": 2}},
    "megatron-pipeline": distill("forward_kl") | {"engine": {"name": "megatron", "pipeline_parallel": 2}},
}


def timeless(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if "seconds" not in name}


def stored(folder: Path) -> dict[str, Any]:
    """Metrics, samples, and a hash of each tensor of the weights and the optimizer."""
    import torch
    from safetensors.torch import load_file

    found: dict[str, Any] = {}
    for file in sorted(folder.rglob("*.jsonl")):
        found[str(file.relative_to(folder))] = [timeless(json.loads(line)) for line in file.read_bytes().splitlines()]
    for file in sorted(folder.rglob("*.safetensors")):
        found[str(file.relative_to(folder))] = {
            name: hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).hexdigest()[:16]
            for name, tensor in load_file(file).items()
        }
    return found


def train(keys: dict[str, Any], output: Path) -> dict[str, Any]:
    given = {"rewards": [low_ids], "train_rows": ROWS, "eval_rows": None} | keys
    arguments = {name: given.pop(name) for name in ("rewards", "train_rows", "eval_rows")}
    return stored(truestep.train(BASE, given | {"output": str(output)}, **arguments).path)


def best(output: Path) -> dict[str, Any]:
    run = train(EVAL, output)
    sets = {"one": ROWS[:2], "two": ROWS[5:]}
    for name, rows in sets.items():
        Path(f"{name}.json").write_text(json.dumps(rows))
    keys = {"model.path": f"{output}@best", "data.eval": {name: f"{name}.json" for name in sets}}
    return run | {"evaluate": timeless(truestep.evaluate(BASE, keys, rewards=[low_ids]))}


def resume(output: Path) -> dict[str, Any]:
    stops = [signal.SIGTERM]

    def stopping(completion_ids: list[list[int]], trainer_state: Any) -> list[float]:
        if trainer_state.global_step == 2 and stops:
            signal.raise_signal(stops.pop())
        return low_ids(completion_ids)

    keys = UPDATES | EVAL | {"rewards": [stopping], "steps": 4, "rollout.prompts_per_step": 3}
    with contextlib.suppress(truestep.Interrupted):
        train(keys, output)
    return {"stopped": stored(output), "resumed": train(keys, output)}


def own_loop(output: Path) -> dict[str, Any]:
    parts, steps = truestep.build(BASE), []
    for step in (1, 2, 3):
        requests = [truestep.Request(prompt, 4, seed=(step, n)) for n, prompt in enumerate(parts.prompts(ROWS[:3]))]
        groups = parts.sampler.collect(parts.sampler.submit(requests, parts.recipe.rollout))
        rewards = [low_ids([rollout.ids.tolist() for rollout in group]) for group in groups]
        examples = [example for group in parts.algorithm.examples(groups, rewards) for example in group]
        loss, scores = parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
        drawn = [[parts.text(r), r.logprobs.tolist(), r.support.tolist()] for group in groups for r in group]
        steps.append({"drawn": drawn, "loss": loss, "logprobs": [score.logprobs.tolist() for score in scores]})
        steps[-1]["grad_norm"] = parts.engine.step(1e-2)
        parts.sampler.load_weights(parts.engine.weights(), step)
    parts.save(output)
    parts.close()
    return {"steps": steps} | stored(output)


def service(output: Path) -> dict[str, Any]:
    import tinker

    command = [sys.executable, "-m", "truestep", "serve", "llama", "--port=0", f"--state={output}", "model.device=cpu"]
    key = "tml-same-runs"
    with contextlib.ExitStack() as stack:
        environment = os.environ | {"TRUESTEP_API_KEYS": key}
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment))
        stack.callback(server.terminate)
        url = server.stdout.readline().split()[-1]
        os.environ |= {"TINKER_BASE_URL": url, "TINKER_TELEMETRY": "0"}
        client = tinker.ServiceClient(base_url=url, api_key=key)
        stack.callback(lambda: client.close("success").result())
        trainer = client.create_lora_training_client("llama", rank=4, seed=0).result()
        calls = dict(service_calls(trainer))
        folder = trainer.save_state("last").result().path.removeprefix("tinker://").replace(":", "-")
    return calls | stored(next(output.glob(f"tenants/*/{folder}")))


def service_calls(trainer: Any) -> Iterator[tuple[str, Any]]:
    import tinker
    import torch

    def result(future: Any) -> list[Any]:
        output = future.result()
        return [output.metrics, [one["logprobs"].tolist() for one in output.loss_fn_outputs]]

    prompt, top_k = list(range(20, 32)), {"topk_prompt_logprobs": 3, "topk_sample_logprobs": 3}
    settings = tinker.SamplingParams(max_tokens=6, seed=1, temperature=0.8, top_k=20)
    for loss in ("cross_entropy", "importance_sampling", "ppo", "cispo", "top-k"):
        sampler = trainer.save_weights_and_get_sampling_client().result()
        drawn = sampler.sample(tinker.ModelInput.from_ints(prompt), 3, settings, True, **top_k).result()
        yield f"{loss}/prompt", [drawn.prompt_logprobs, drawn.topk_prompt_logprobs]
        yield f"{loss}/sampled", [[one.tokens, one.logprobs, one.topk_logprobs] for one in drawn.sequences]
        data, zeros = [], [0.0] * (len(prompt) - 1)
        for number, one in enumerate(drawn.sequences):
            tokens, signs = prompt + one.tokens, zeros + [number - 0.7] * len(one.tokens)
            inputs = {"target_tokens": tokens[1:], "logprobs": zeros + one.logprobs, "advantages": signs}
            if loss == "cross_entropy":
                inputs = {"target_tokens": tokens[1:], "weights": signs}
            if loss == "top-k":
                targets = torch.tensor(tokens[1:])[:, None] // torch.tensor([1, 2, 3])
                inputs = {"target_tokens": targets, "weights": targets / 500}
            data.append(tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), inputs))
        name = "cross_entropy" if loss == "top-k" else loss
        yield f"{loss}/forward", result(trainer.forward(data, name))
        yield f"{loss}/forward_backward", [result(trainer.forward_backward(part, name)) for part in (data, data[:1])]
        yield f"{loss}/optim_step", trainer.optim_step(tinker.AdamParams(learning_rate=1e-2)).result().metrics


def record(file: Path, ranks: bool, only: list[str]) -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    sys.path.append(str(ROOT / "tests"))
    from tiny import save_model
    from tiny_vision import save_vision_model

    jobs = {name: partial(train, keys) for name, keys in (RUNS | ON_RANKS).items()}
    jobs |= {"best": best, "resume": resume, "own-loop": own_loop, "service": service}
    logging.disable(logging.INFO)
    found = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for seed, family in enumerate(("llama", "qwen3", "gpt2", "qwen3_5_text")):
            save_model(family, family, seed=seed)
        save_vision_model("qwen3_vl", "qwen3_vl")
        for name in only or [name for name in jobs if ranks or name not in ON_RANKS]:
            gc.freeze()  # every run collects garbage, and need not search the libraries for it
            print(name, flush=True)
            found[name] = jobs[name](Path("runs", name))
    file.write_text(json.dumps(found))
    print(f"Recorded {len(found)} runs of {Path(truestep.__file__).parent}.")


def leaves(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """As text, which tells 1 from 1.0 and 0.0 from -0.0, and in which NaN equals itself."""
    if value and isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, f"{place} > {key}")
    else:
        yield place, repr(value)


def compare(before: Path, after: Path) -> bool:
    """Names each run's first difference."""
    recordings, same = [json.loads(file.read_text()) for file in (before, after)], []
    for name in recordings[0] | recordings[1]:
        old, new = (dict(leaves(recording[name], name)) if name in recording else {} for recording in recordings)
        place = next((place for place in old | new if old.get(place) != new.get(place)), None)
        same.append(place is None)
        if place:
            print(f"{place}: was {old.get(place, 'absent')}, is {new.get(place, 'absent')}")
    print(f"{sum(same)} of {len(same)} runs are the same.")
    return all(same)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("file", type=Path)
    recording.add_argument("--ranks", action="store_true", help="Also FSDP and Megatron, on two ranks.")
    recording.add_argument("--only", nargs="+", default=[], metavar="NAME", help="Only these runs.")
    commands.add_parser("compare").add_argument("files", type=Path, nargs=2)
    options = parser.parse_args()
    if options.command == "compare":
        sys.exit(0 if compare(*options.files) else 1)
    record(options.file, options.ranks, options.only)
