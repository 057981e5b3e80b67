"""Time a GRPO step of truestep and of TRL's GRPOTrainer, in turn, on the same work.

    python benchmarks/grpo_step.py gsm8k/train.jsonl truestep trl:4 trl:8 trl:4:continuous

`trl:N` is TRL at micro-batch N; `truestep:N` sets a token budget per pass. Each contender runs in a process of its
own, so that its peak memory is its own. Run it on a quiet machine, and compare only figures from one run.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PROMPTS, SAMPLES, NEW_TOKENS, TOP_K, TOP_P, LR = 4, 8, 128, 64, 0.95, 1e-6


def distinct_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs between any two different completions in practice, so that no group can be skipped."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def read_rows(args: argparse.Namespace) -> list[dict[str, Any]]:
    lines = args.data.read_text().splitlines()[: PROMPTS * args.steps]
    return [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]


def run_truestep(args: argparse.Namespace, output: Path, budget: str = "auto") -> list[tuple[float, float]]:
    import truestep

    recipe = {
        "model": {"path": args.model, "device": args.device, "dtype": args.dtype},
        "data": {"shuffle": False},
        "rollout": {
            "prompts_per_step": PROMPTS,
            "samples_per_prompt": SAMPLES,
            "max_new_tokens": NEW_TOKENS,
            "top_k": TOP_K,
            "top_p": TOP_P,
        },
        "optimizer": {"lr": LR},
        "engine": {"tokens_per_pass": budget if budget == "auto" else int(budget)},
        "steps": args.steps,
        "output": str(output / "run"),
    }
    steps = truestep.train(recipe, rewards=[distinct_reward], train_rows=read_rows(args)).metrics
    assert not any(step["no_signal_share"] for step in steps), "a skipped group would make the work unequal"
    return [(step["step_seconds"], step["completion_tokens"]) for step in steps]


def run_trl(args: argparse.Namespace, output: Path, micro_batch: str, mode: str = "") -> list[tuple[float, float]]:
    import datasets
    import transformers
    import trl

    seconds: list[float] = []
    tokens: list[float] = []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.start)

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return distinct_reward(completion_ids)

    config = trl.GRPOConfig(
        output_dir=str(output),
        use_cpu=args.device == "cpu",
        bf16=args.dtype == "bf16",
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=PROMPTS * SAMPLES // int(micro_batch),
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        top_k=TOP_K,
        top_p=TOP_P,
        learning_rate=LR,
        max_steps=args.steps,
        shuffle_dataset=False,
        use_transformers_continuous_batching=mode == "continuous",
        transformers_continuous_batching_config={"page_size": 32, "num_blocks": 512, "max_batch_tokens": 512},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list(read_rows(args))
    trl.GRPOTrainer(args.model, reward, args=config, train_dataset=rows, callbacks=[Stopwatch()]).train()
    return list(zip(seconds, tokens, strict=True))


def measure_here(args: argparse.Namespace) -> None:
    name, *settings = args.only.split(":")
    with tempfile.TemporaryDirectory() as output:
        steps = {"truestep": run_truestep, "trl": run_trl}[name](args, Path(output), *settings)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"steps": steps, "peak_gb": peak_bytes / 1e9}))


def compare(args: argparse.Namespace) -> None:
    medians = {}
    for contender in args.contenders:
        command = [sys.executable, *sys.argv, "--only", contender]
        child = subprocess.run(
            command, capture_output=True, text=True, check=False, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        )
        if child.returncode:
            print(f"{contender:20} failed: {child.stderr[-1000:]}", flush=True)
            continue
        result = json.loads(child.stdout.splitlines()[-1])
        seconds, tokens = zip(*result["steps"], strict=True)
        medians[contender] = statistics.median(seconds)
        print(
            f"{contender:20} median step {medians[contender]:6.1f} s ({', '.join(f'{s:.1f}' for s in seconds)}), "
            f"{statistics.mean(tokens):.0f} completion tokens a step, peak {result['peak_gb']:.2f} GB",
            flush=True,
        )
    peers = {name: median for name, median in medians.items() if name.startswith("trl")}
    for name in medians.keys() - peers.keys() if peers else ():
        best = min(peers, key=peers.__getitem__)
        print(f"{name} is {peers[best] / medians[name]:.2f} times as fast as {best}, TRL's best setting")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("contenders", nargs="*", default=["truestep", "trl:2", "trl:4", "trl:8", "trl:4:continuous"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (measure_here if arguments.only else compare)(arguments)
